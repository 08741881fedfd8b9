// The kernel asserts that `kernel.mma` on `f32` matrices from shared memory gives what a plain loop does on their
// high 19 bits. Rounded or whole factors would differ by a hundred times the limit.
// RUN: primfuse-run %s --device=sim
// RUN: %if gpu %{ primfuse-run %s --device=cuda %}
// RUN: primfuse-opt %s --emit=ptx --target=sm_80 -o %t.ptx && FileCheck %s --input-file=%t.ptx
// RUN: %if ptxas %{ ptxas -arch=sm_80 %t.ptx -o /dev/null %}
// RUN: sed 's/(%%shared, %%a_row)/(%%shared, %%a_row, transposed = true)/' %s | not primfuse-opt - 2>&1 | FileCheck %s --check-prefix=TRANSPOSED

// CHECK-COUNT-2: ldmatrix.sync.aligned.m8n8.x4.shared.b16
// CHECK: mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32

// TRANSPOSED: error: `kernel.load_matrices` needs other operands, results or attributes

// The first eight rows of `%b` are the columns of the factor.
func @main(%a: tensor<16x8xf32>, %b: tensor<16x8xf32>) {
  %d = kernel.alloc() : tensor<128xf32, contiguous>
  kernel.launch(%a, %b, %d, members = [[@product]])
  return %d
}

kernel @product(%a: ptr<f32>, %b: ptr<f32>, %d: ptr<f32>) grid(blocks = 1, threads = 32, cluster = 1) {
  %shared = kernel.shared(elements = 128) : ptr<f32, shared>
  %other = kernel.shared(elements = 128) : ptr<f32, shared>
  %one = prims.constant(value = 1) : i32
  %two = prims.constant(value = 2) : i32
  %four = prims.constant(value = 4) : i32
  %eight = prims.constant(value = 8) : i32
  %sixteen = prims.constant(value = 16) : i32
  %zeros = prims.constant(value = 0.0) : vector<4xf32>
  %thread = kernel.thread_id() : i32

  %chunk = prims.mul(%thread, %four) : i32
  kernel.copy_async(%shared, %chunk, %a, %chunk)
  kernel.copy_async(%other, %chunk, %b, %chunk)
  kernel.await_copies()
  kernel.barrier()
  %row = prims.rem(%thread, %sixteen) : i32
  %half = prims.div(%thread, %sixteen) : i32
  %half_start = prims.mul(%half, %four) : i32
  %row_start = prims.mul(%row, %eight) : i32
  %a_row = prims.add(%row_start, %half_start) : i32
  %left = kernel.load_matrices(%shared, %a_row) : vector<4xf32>
  %rights = kernel.load_matrices(%other, %a_row) : vector<4xf32>
  %right = kernel.pick(%rights, lanes = [0, 2]) : vector<2xf32>
  %result = kernel.mma(%left, %right, %zeros) : vector<4xf32>
  kernel.store(%d, %chunk, %result, align = 16)

  %upper = prims.div(%thread, %four) : i32
  %lower = prims.add(%upper, %eight) : i32
  %q = prims.rem(%thread, %four) : i32
  %even = prims.mul(%q, %two) : i32
  %odd = prims.add(%even, %one) : i32
  %rows = kernel.pick(%upper, %lower, lanes = [0, 0, 1, 1]) : vector<4xi32>
  %columns = kernel.pick(%even, %odd, lanes = [0, 1, 0, 1]) : vector<4xi32>
  %stride = prims.constant(value = 8) : vector<4xi32>
  %row_starts = prims.mul(%rows, %stride) : vector<4xi32>
  %column_starts = prims.mul(%columns, %stride) : vector<4xi32>
  %high = prims.constant(value = -8192) : vector<4xi32>
  %plain = kernel.for(%eight, %zeros) : vector<4xf32> (%depth: i32, %sum: vector<4xf32>) {
    %depths = kernel.pick(%depth, lanes = [0, 0, 0, 0]) : vector<4xi32>
    %i = prims.add(%row_starts, %depths) : vector<4xi32>
    %j = prims.add(%column_starts, %depths) : vector<4xi32>
    %x = kernel.load(%a, %i, align = 4) : vector<4xf32>
    %y = kernel.load(%b, %j, align = 4) : vector<4xf32>
    %x_bits = prims.bitcast(%x) : vector<4xi32>
    %y_bits = prims.bitcast(%y) : vector<4xi32>
    %x_high = prims.and(%x_bits, %high) : vector<4xi32>
    %y_high = prims.and(%y_bits, %high) : vector<4xi32>
    %x_cut = prims.bitcast(%x_high) : vector<4xf32>
    %y_cut = prims.bitcast(%y_high) : vector<4xf32>
    %next = prims.fma(%x_cut, %y_cut, %sum) : vector<4xf32>
    yield %next
  }
  %difference = prims.sub(%result, %plain) : vector<4xf32>
  %error = prims.abs(%difference) : vector<4xf32>
  %limit = prims.constant(value = 0.0000152587890625) : vector<4xf32>
  %agrees = prims.lt(%error, %limit) : vector<4xbool>
  kernel.assert(%agrees, fault = domain)
}
