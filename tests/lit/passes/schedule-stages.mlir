// Few rows, each too long to hold: every stage of scheduling has work to do.

// RUN: primfuse-opt %s --decompose --fuse --online --target=sm_90 -o %t.online && FileCheck %s --check-prefix=ONLINE < %t.online
// ONLINE: domain(parallel = [2], reduced = [1000000], stage = online)
// ONLINE: kernel.state(%[[X:.*]], reducer = sum_exp, part = 0)
// ONLINE: kernel.state(%[[X]], reducer = sum_exp, part = 1)

// RUN: primfuse-opt %t.online --split --target=sm_90 -o %t.split && FileCheck %s --check-prefix=SPLIT < %t.split
// SPLIT-COUNT-3: kernel.launch
// SPLIT: domain(parallel = [2, 123], reduced = [8192], remaining = -8192*i1[123] + 1000000, stage = split)
// SPLIT: domain(parallel = [2], reduced = [123], stage = split)
// SPLIT: kernel.state(%{{[0-9]+}}, %{{[0-9]+}}, reducer = sum_exp, part = 1)
// SPLIT: domain(parallel = [2, 1000000], reduced = [], stage = split)

// RUN: primfuse-opt %t.split --map --target=sm_90 -o %t.map && FileCheck %s --check-prefix=MAP < %t.map
// MAP: stage = mapped
// MAP: map.grid(blocks = 246, threads = 512
// MAP-NEXT: map.team(size = 512, stride = 1, cluster = 1)
// MAP-NEXT: map.row(axes = [div(block[246], 123), mod(block[246], 123)], lanes = [1, 1])
// MAP-NEXT: map.sweep()
// MAP-NEXT: map.point(axes = [{{.*}}4*thread[512] + lane[4]], lanes = [1, 4]

// The stages together are --schedule, wherever it takes over.
// RUN: primfuse-opt %s --decompose --fuse --schedule --target=sm_90 -o %t.kernels
// RUN: primfuse-opt %t.online --schedule --target=sm_90 | diff - %t.kernels
// RUN: primfuse-opt %t.split --schedule --target=sm_90 | diff - %t.kernels
// RUN: primfuse-opt %t.map --schedule --target=sm_90 | diff - %t.kernels

// Alone, a stage leaves out the earlier ones: without --online, the sum has a pass, and so two kernels, of its own.
// RUN: primfuse-opt %s --decompose --fuse --split --target=sm_90 | FileCheck %s --check-prefix=ALONE
// ALONE-COUNT-5: kernel.launch
// ALONE-NOT: kernel.state

// RUN: not primfuse-opt %t.map --schedule --target=cpu 2>&1 | FileCheck %s --check-prefix=MACHINE
// MACHINE: error: @{{.*}} is mapped for another machine than

func @main(%x: tensor<2x1000000xf32>) {
  %0 = aten.softmax(%x, -1)
  return %0
}
