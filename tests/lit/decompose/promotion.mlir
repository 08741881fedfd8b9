// RUN: primfuse-opt %s --decompose --split-input-file | FileCheck %s

// Arithmetic on 16 bits is done in f32, and each op rounds once.
// CHECK-LABEL: func @rounding
// CHECK: %[[SUM:.*]] = prims.add{{.*}} : tensor<4xf32>
// CHECK-NEXT: %[[ROUNDED:.*]] = prims.convert(%[[SUM]]) : tensor<4xbf16>
// CHECK-NEXT: %[[WIDE:.*]] = prims.convert(%[[ROUNDED]]) : tensor<4xf32>
// CHECK-NEXT: prims.exp(%[[WIDE]], approx = true)
func @rounding(%x: tensor<4xbf16, contiguous>) {
  %0 = aten.add(%x, %x) : ?
  %1 = aten.exp(%0) : ?
  return %1
}

// -----

// A 0-d tensor or a number changes the dtype only if it is of a higher category.
// CHECK-LABEL: func @weak
// CHECK: prims.materialize{{.*}} : tensor<4xi8, contiguous>
// CHECK: prims.materialize{{.*}} : tensor<4xf64, contiguous>
// CHECK: prims.materialize{{.*}} : tensor<4xf32, contiguous>
func @weak(%x: tensor<4xi8, contiguous>, %long: tensor<i64, contiguous>, %double: tensor<f64, contiguous>) {
  %0 = aten.mul(%x, %long) : ?
  %1 = aten.mul(%x, %double) : ?
  %2 = aten.mul(%x, 0.5) : ?
  return %0, %1, %2
}

// -----

// CHECK-LABEL: func @host_scalar
// CHECK: prims.transfer(%rate) : tensor<f32, cuda:0>
func @host_scalar(%x: tensor<4xf32, cuda:0, contiguous>, %rate: tensor<f32, contiguous>) {
  %0 = aten.mul(%x, %rate) : ?
  return %0
}

// -----

// Only the CPU reports an integer division by zero.
// CHECK-LABEL: func @division
// CHECK: prims.check{{.*}}fault = zero_division) : tensor<4xi32>
// CHECK-NOT: prims.check
func @division(%x: tensor<4xi32, contiguous>, %y: tensor<4xi32, cuda:0, contiguous>) {
  %0 = aten.fmod(%x, %x) : ?
  %1 = aten.fmod(%y, %y) : ?
  return %0, %1
}
