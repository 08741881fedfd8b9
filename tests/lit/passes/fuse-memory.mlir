// RUN: primfuse-opt %s --split-input-file --decompose --simplify --fuse | FileCheck %s

// An update that reads only the element that it overwrites needs no buffer.
// CHECK-LABEL: func @in_place
// CHECK-NEXT: kernel.launch(%x, %y, members
// CHECK-NEXT: }
func @in_place(%x: tensor<8x8xf32>, %y: tensor<8x8xf32>) {
  %0 = aten.add_(%x, %y)
}

// -----

// CHECK-LABEL: func @reads_elsewhere
// CHECK-NEXT: %[[NEW:.*]] = kernel.alloc
// CHECK-NEXT: kernel.launch(%x, %[[NEW]], members
// CHECK-NEXT: kernel.launch(%[[NEW]], %x, members
func @reads_elsewhere(%x: tensor<8x8xf32>) {
  %0 = aten.flip(%x, [1])
  %1 = aten.add_(%x, %0)
}

// -----

// Independent groups share a launch, and a body too if only their extents differ.
// CHECK-LABEL: func @packed
// CHECK: members = {{\[}}[@[[BODY:.*]], 15], [@[[BODY]], 70]])
// CHECK-NOT: kernel.launch
func @packed(%x: tensor<3x5xf32>, %y: tensor<70xf32>) {
  %0 = aten.exp(%x)
  %1 = aten.exp(%y)
  return %0, %1
}
