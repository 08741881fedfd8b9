// Tiles go through shared memory to the tensor cores, inside a branch inside a loop and at the far end of all the
// shared memory that a block may have. The kernel asserts that this gives what a plain loop does.
// RUN: primfuse-run %s --device=sim
// RUN: %if gpu %{ sed 's/116224/1024/; s/115712/512/' %s > %t.small && primfuse-run %t.small --device=cuda %}
// RUN: primfuse-opt %s --emit=ptx --target=sm_90 -o %t.ptx && FileCheck %s --input-file=%t.ptx
// RUN: %if ptxas %{ ptxas -arch=sm_90 %t.ptx -o %t.cubin && nvdisasm -c %t.cubin | FileCheck %s --check-prefix=SASS %}
// RUN: not primfuse-opt %s --emit=ptx --target=sm_80 2>&1 | FileCheck %s --check-prefix=OLD
// RUN: primfuse-run %s --costs | FileCheck %s --check-prefix=COSTS

// CHECK: .extern .shared
// CHECK: bar.sync
// CHECK: cp.async.cg.shared.global [%r{{[0-9]+}}], [%rd{{[0-9]+}}], 16;
// CHECK: cp.async.cg.shared.global [%r{{[0-9]+}}], [%rd{{[0-9]+}}], 16, %r
// CHECK: cp.async.wait_all;
// CHECK: bar.sync
// CHECK: ldmatrix.sync.aligned.m8n8.x4.shared.b16
// CHECK-NOT: prmt
// CHECK: ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16
// CHECK-NOT: prmt
// CHECK: mma.sync.aligned.m16n8k16
// CHECK: shfl.sync.bfly

// Addresses a constant apart share a register.
// SASS-DAG: LDSM.16.M88.4 R{{[0-9]+}}, {{\[}}[[BASE:R[0-9]+]]
// SASS-DAG: LDSM.16.MT88.4 R{{[0-9]+}}, {{\[}}[[BASE]]
// SASS: HMMA.16816.F32.BF16

// OLD: error: sm_80 has less than 232448 bytes of shared memory for a block

// Rows 32 bytes apart put two of a matrix's eight on each bank, so the loads take twice the cycles of the copies.
// COSTS: conflicts
// COSTS-NEXT: 0.00 0.33 {{[0-9.]+}} primfuse_product

// The sum over the even `i` of `a[i] @ b[i]`, without the last four rows of `b[i]` and its last eight columns.
func @main(%a: tensor<3x16x16xbf16>, %b: tensor<3x16x16xbf16>) {
  %d = kernel.alloc() : tensor<128xf32, contiguous>
  kernel.launch(%a, %b, %d, members = [[@product]])
  return %d
}

kernel @product(%a: ptr<bf16>, %b: ptr<bf16>, %d: ptr<f32>) grid(blocks = 1, threads = 32, cluster = 1) {
  %shared = kernel.shared(elements = 116224) : ptr<bf16, shared>
  %far = prims.constant(value = 115712) : i32
  %zero = prims.constant(value = 0) : i32
  %one = prims.constant(value = 1) : i32
  %two = prims.constant(value = 2) : i32
  %three = prims.constant(value = 3) : i32
  %four = prims.constant(value = 4) : i32
  %eight = prims.constant(value = 8) : i32
  %depth = prims.constant(value = 12) : i32
  %sixteen = prims.constant(value = 16) : i32
  %tile = prims.constant(value = 256) : i32
  %zeros = prims.constant(value = 0.0) : vector<4xf32>
  %thread = kernel.thread_id() : i32

  %chunk = prims.mul(%thread, %eight) : i32
  %chunk_row = prims.div(%thread, %two) : i32
  %inside = prims.lt(%chunk_row, %depth) : bool
  %a_chunk = prims.add(%chunk, %far) : i32
  %b_chunk = prims.add(%a_chunk, %tile) : i32
  %row = prims.rem(%thread, %sixteen) : i32
  %half = prims.div(%thread, %sixteen) : i32
  %half_start = prims.mul(%half, %eight) : i32
  %row_start = prims.mul(%row, %sixteen) : i32
  %within = prims.add(%row_start, %half_start) : i32
  %a_row = prims.add(%within, %far) : i32
  %b_row = prims.add(%a_row, %tile) : i32

  %upper = prims.div(%thread, %four) : i32
  %lower = prims.add(%upper, %eight) : i32
  %q = prims.rem(%thread, %four) : i32
  %even = prims.mul(%q, %two) : i32
  %odd = prims.add(%even, %one) : i32
  %rows = kernel.pick(%upper, %lower, lanes = [0, 0, 1, 1]) : vector<4xi32>
  %columns = kernel.pick(%even, %odd, lanes = [0, 1, 0, 1]) : vector<4xi32>
  %stride = prims.constant(value = 16) : vector<4xi32>
  %row_starts = prims.mul(%rows, %stride) : vector<4xi32>

  %result, %plain = kernel.for(%three, %zeros, %zeros) : vector<4xf32>, vector<4xf32> (%i: i32, %sum: vector<4xf32>, %plain_sum: vector<4xf32>) {
    %is_open = prims.ne(%i, %one) : bool
    %next, %plain_next = kernel.if(%is_open) : vector<4xf32>, vector<4xf32> () {
      %start = prims.mul(%i, %tile) : i32
      %source = prims.add(%start, %chunk) : i32
      kernel.barrier()
      kernel.copy_async(%shared, %a_chunk, %a, %source)
      kernel.copy_async(%shared, %b_chunk, %b, %source, %inside)
      kernel.await_copies()
      kernel.barrier()
      %left = kernel.load_matrices(%shared, %a_row) : vector<8xbf16>
      %rights = kernel.load_matrices(%shared, %b_row, transposed = true) : vector<8xbf16>
      %right = kernel.pick(%rights, lanes = [0, 1, 2, 3]) : vector<4xbf16>
      %added = kernel.mma(%left, %right, %sum) : vector<4xf32>
      %away = kernel.exchange(%added, xor = 1) : vector<4xf32>
      %back = kernel.exchange(%away, xor = 1) : vector<4xf32>

      %plain_added = kernel.for(%depth, %plain_sum) : vector<4xf32> (%k: i32, %partial: vector<4xf32>) {
        %a_step = prims.add(%start, %k) : i32
        %b_offset = prims.mul(%k, %sixteen) : i32
        %b_step = prims.add(%start, %b_offset) : i32
        %a_steps = kernel.pick(%a_step, lanes = [0, 0, 0, 0]) : vector<4xi32>
        %b_steps = kernel.pick(%b_step, lanes = [0, 0, 0, 0]) : vector<4xi32>
        %a_index = prims.add(%row_starts, %a_steps) : vector<4xi32>
        %b_index = prims.add(%columns, %b_steps) : vector<4xi32>
        %x = kernel.load(%a, %a_index, align = 2) : vector<4xbf16>
        %y = kernel.load(%b, %b_index, align = 2) : vector<4xbf16>
        %wide_x = prims.convert(%x) : vector<4xf32>
        %wide_y = prims.convert(%y) : vector<4xf32>
        %more = prims.fma(%wide_x, %wide_y, %partial) : vector<4xf32>
        yield %more
      }
      yield %back, %plain_added
    } () {
      yield %sum, %plain_sum
    }
    yield %next, %plain_next
  }
  %place = prims.mul(%thread, %four) : i32
  kernel.store(%d, %place, %result, align = 16)
  %difference = prims.sub(%result, %plain) : vector<4xf32>
  %error = prims.abs(%difference) : vector<4xf32>
  %limit = prims.constant(value = 0.0009765625) : vector<4xf32>
  %agrees = prims.lt(%error, %limit) : vector<4xbool>
  kernel.assert(%agrees, fault = domain)
}
