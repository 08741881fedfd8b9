// RUN: primfuse-opt %s --decompose --fuse --split-input-file | FileCheck %s --implicit-check-not=kernel.launch

// CHECK-LABEL: func @one_group_with_two_outputs
// CHECK: kernel.launch
// CHECK: group {{.*}} domain(parallel = [64], reduced = [128])
func @one_group_with_two_outputs(%x: tensor<64x128xf32>, %y: tensor<128xf32>) {
  %0 = aten.add(%x, %y)
  %1 = aten.softmax(%0, -1)
  return %0, %1
}

// -----

// CHECK-LABEL: func @no_cycle_through_an_opaque_op
// CHECK: kernel.launch
// CHECK: custom.op
// CHECK: kernel.launch
func @no_cycle_through_an_opaque_op(%x: tensor<64xf32>) {
  %0 = aten.exp(%x)
  %1 = custom.op(%0) : tensor<64xf32>
  %2 = aten.add(%0, %1)
  return %2
}

// -----

// CHECK-LABEL: func @independent_updates_share_a_launch
// CHECK-NEXT: kernel.launch(%x, %y,
func @independent_updates_share_a_launch(%x: tensor<64xf32>, %y: tensor<3x5xf32>) {
  aten._foreach_mul_([%x, %y], 2)
}

// -----

// CHECK-LABEL: func @a_view_launches_nothing
func @a_view_launches_nothing(%x: tensor<4x4xf32>) {
  %0 = aten.select(%x, 1, 2)
  return %0
}
