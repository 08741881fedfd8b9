// The kernel asserts that `kernel.mma` on the documented lanes gives what a plain loop does.
// RUN: sed s/bf16/f16/g %s > %t.f16
// RUN: primfuse-run %s --device=sim
// RUN: primfuse-run %t.f16 --device=sim
// RUN: %if gpu %{ primfuse-run %s --device=cuda && primfuse-run %t.f16 --device=cuda %}
// RUN: primfuse-opt %s --emit=ptx --target=sm_80 -o %t.ptx && FileCheck %s --input-file=%t.ptx -DTYPE=bf16
// RUN: %if ptxas %{ ptxas -arch=sm_80 %t.ptx -o /dev/null %}
// RUN: primfuse-opt %t.f16 --emit=ptx --target=sm_90 -o %t.ptx && FileCheck %s --input-file=%t.ptx -DTYPE=f16
// RUN: %if ptxas %{ ptxas -arch=sm_90 %t.ptx -o /dev/null %}

// CHECK: mma.sync.aligned.m16n8k16.row.col.f32.[[TYPE]].[[TYPE]].f32

// Each of two warps has matrices of its own. A row of `%b` is a column of the factor.
func @main(%a: tensor<2x16x16xbf16>, %b: tensor<2x8x16xbf16>, %c: tensor<2x16x8xf32>) {
  %d = kernel.alloc() : tensor<2x16x8xf32, contiguous>
  kernel.launch(%a, %b, %c, %d, members = [[@product]])
  return %d
}

kernel @product(%a: ptr<bf16>, %b: ptr<bf16>, %c: ptr<f32>, %d: ptr<f32>) grid(blocks = 1, threads = 64, cluster = 1) {
  %one = prims.constant(value = 1) : i32
  %two = prims.constant(value = 2) : i32
  %four = prims.constant(value = 4) : i32
  %eight = prims.constant(value = 8) : i32
  %sixteen = prims.constant(value = 16) : i32
  %warp_size = prims.constant(value = 32) : i32
  %thread = kernel.thread_id() : i32
  %warp = prims.div(%thread, %warp_size) : i32
  %first = prims.mul(%warp, %eight) : i32
  %q = prims.rem(%thread, %four) : i32
  %near = prims.mul(%q, %two) : i32
  %near1 = prims.add(%near, %one) : i32
  %far = prims.add(%near, %eight) : i32
  %far1 = prims.add(%far, %one) : i32
  %column = prims.div(%thread, %four) : i32
  %upper = prims.add(%column, %first) : i32
  %lower = prims.add(%upper, %eight) : i32

  %a_rows = kernel.pick(%upper, %lower, lanes = [0, 0, 1, 1, 0, 0, 1, 1]) : vector<8xi32>
  %a_depths = kernel.pick(%near, %near1, %far, %far1, lanes = [0, 1, 0, 1, 2, 3, 2, 3]) : vector<8xi32>
  %a_stride = prims.constant(value = 16) : vector<8xi32>
  %a_starts = prims.mul(%a_rows, %a_stride) : vector<8xi32>
  %a_index = prims.add(%a_starts, %a_depths) : vector<8xi32>
  %left = kernel.load(%a, %a_index, align = 2) : vector<8xbf16>

  %stride = prims.constant(value = 16) : vector<4xi32>
  %b_rows = kernel.pick(%column, lanes = [0, 0, 0, 0]) : vector<4xi32>
  %b_depths = kernel.pick(%near, %near1, %far, %far1, lanes = [0, 1, 2, 3]) : vector<4xi32>
  %b_starts = prims.mul(%b_rows, %stride) : vector<4xi32>
  %b_index = prims.add(%b_starts, %b_depths) : vector<4xi32>
  %right = kernel.load(%b, %b_index, align = 2) : vector<4xbf16>

  %rows = kernel.pick(%upper, %lower, lanes = [0, 0, 1, 1]) : vector<4xi32>
  %columns = kernel.pick(%near, %near1, lanes = [0, 1, 0, 1]) : vector<4xi32>
  %c_stride = prims.constant(value = 8) : vector<4xi32>
  %c_starts = prims.mul(%rows, %c_stride) : vector<4xi32>
  %c_index = prims.add(%c_starts, %columns) : vector<4xi32>
  %addend = kernel.load(%c, %c_index, align = 4) : vector<4xf32>
  %result = kernel.mma(%left, %right, %addend) : vector<4xf32>
  kernel.store(%d, %c_index, %result, align = 4)

  %firsts = kernel.pick(%first, lanes = [0, 0, 0, 0]) : vector<4xi32>
  %own_columns = prims.add(%firsts, %columns) : vector<4xi32>
  %row_starts = prims.mul(%rows, %stride) : vector<4xi32>
  %column_starts = prims.mul(%own_columns, %stride) : vector<4xi32>
  %plain = kernel.for(%sixteen, %addend) : vector<4xf32> (%depth: i32, %sum: vector<4xf32>) {
    %depths = kernel.pick(%depth, lanes = [0, 0, 0, 0]) : vector<4xi32>
    %i = prims.add(%row_starts, %depths) : vector<4xi32>
    %j = prims.add(%column_starts, %depths) : vector<4xi32>
    %x = kernel.load(%a, %i, align = 2) : vector<4xbf16>
    %y = kernel.load(%b, %j, align = 2) : vector<4xbf16>
    %wide_x = prims.convert(%x) : vector<4xf32>
    %wide_y = prims.convert(%y) : vector<4xf32>
    %next = prims.fma(%wide_x, %wide_y, %sum) : vector<4xf32>
    yield %next
  }
  %difference = prims.sub(%result, %plain) : vector<4xf32>
  %error = prims.abs(%difference) : vector<4xf32>
  %limit = prims.constant(value = 0.0009765625) : vector<4xf32>
  %agrees = prims.lt(%error, %limit) : vector<4xbool>
  kernel.assert(%agrees, fault = domain)
}
