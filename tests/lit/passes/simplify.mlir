// RUN: primfuse-opt %s --decompose --simplify --split-input-file | FileCheck %s --check-prefixes=CHECK,EXACT
// RUN: primfuse-opt %s --decompose --simplify --split-input-file --fast-math | FileCheck %s --check-prefixes=CHECK,FAST

// CHECK-LABEL: @views_cancel
// CHECK-NEXT: prims.exp(%x)
func @views_cancel(%x: tensor<2x3xf32>) {
  %0 = aten.t(%x)
  %1 = aten.t(%0)
  %2 = aten.exp(%1)
  return %2
}

// -----

// CHECK-LABEL: @work_moves_below_a_broadcast
// CHECK-NEXT: prims.exp(%x) : tensor<3xf32>
func @work_moves_below_a_broadcast(%x: tensor<3xf32>) {
  %0 = aten.expand(%x, [1000, 3])
  %1 = aten.exp(%0)
  return %1
}

// -----

// CHECK-LABEL: @nan_times_zero_is_nan
// EXACT: prims.mul
// FAST-NOT: prims.mul
// CHECK: return
func @nan_times_zero_is_nan(%x: tensor<3xf32>) {
  %0 = aten.mul(%x, 0)
  return %0
}
