// A mapping written by hand: two threads share each row, and take every other element.
// RUN: primfuse-opt %s --schedule --target=sm_90 | primfuse-run - --device=sim | FileCheck %s
// CHECK: [6, 22, 38]

// RUN: sed 's/map.sweep(trips = 2)/map.sweep()/' %s | not primfuse-opt - 2>&1 | FileCheck %s --check-prefix=COUNTER
// COUNTER: 24:3: error: {{.*}} names a variable that has no value here

// RUN: sed 's/size = 2/size = 3/' %s | not primfuse-opt - 2>&1 | FileCheck %s --check-prefix=TEAM
// TEAM: 21:3: error: a block holds whole teams

func @main() {
  %0 = kernel.alloc() : tensor<3xi64, contiguous>
  kernel.launch(%0, members = [[@rows]])
  return %0
}
group @rows(%0: ptr<i64>) domain(parallel = [3], reduced = [4], stage = mapped) {
  %1 = kernel.index(value = 4*i0[3] + i1[4]) : i64
  %2 = kernel.reduce(%1, kind = sum) : i64
  kernel.write(%0, %2, index = i0[3], per_row = true)
  map.grid(blocks = 1, threads = 32)
  map.team(size = 2, stride = 1, cluster = 1)
  map.row(axes = [div(thread[32], 2)], lanes = [1, 1], mask = [2 - div(thread[32], 2)])
  map.sweep(trips = 2)
  map.point(axes = [div(thread[32], 2), 2*trip[2] + mod(thread[32], 2)], lanes = [1, 1])
}
