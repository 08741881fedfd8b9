// RUN: primfuse-opt %s --simplify --split-input-file | FileCheck %s
// RUN: primfuse-opt %s --simplify --split-input-file --fast-math | FileCheck %s --check-prefix=FAST

// For floats, x + 0 changes -0 and x * 0 keeps NaN. For integers, neither matters.
// CHECK-LABEL: func @zeros
// CHECK: prims.add(%x,
// CHECK: prims.mul(%x,
// CHECK-NOT: prims.add
// CHECK: return {{.*}}, %i
// FAST-LABEL: func @zeros
// FAST-NEXT: %0 = prims.constant(value = 0.0)
// FAST-NEXT: return %x, %0, %i
func @zeros(%x: tensor<8xf32, contiguous>, %i: tensor<8xi32, contiguous>) {
  %zero = prims.constant(value = 0.0) : tensor<8xf32>
  %sum = prims.add(%x, %zero) : tensor<8xf32>
  %product = prims.mul(%x, %zero) : tensor<8xf32>
  %whole = prims.convert(%zero) : tensor<8xi32>
  %same = prims.add(%i, %whole) : tensor<8xi32>
  return %sum, %product, %same
}

// -----

// A round trip through a wider dtype goes. One through a narrower dtype is a rounding, and stays.
// CHECK-LABEL: func @conversions
// CHECK-NEXT: %0 = prims.convert(%x) : tensor<8xbf16>
// CHECK-NEXT: %1 = prims.convert(%0) : tensor<8xf32>
// CHECK-NEXT: return %x, %1
// FAST-LABEL: func @conversions
// FAST-NEXT: return %x, %x
func @conversions(%x: tensor<8xf32, contiguous>) {
  %wide = prims.convert(%x) : tensor<8xf64>
  %back = prims.convert(%wide) : tensor<8xf32>
  %narrow = prims.convert(%back) : tensor<8xbf16>
  %rounded = prims.convert(%narrow) : tensor<8xf32>
  return %back, %rounded
}

// -----

// Only a power of two has an exact reciprocal, and a mean keeps the form that the scheduler looks for.
// CHECK-LABEL: func @division
// CHECK: prims.constant(value = 0.125)
// CHECK-NEXT: prims.mul(%x,
// CHECK: prims.div(%x,
// CHECK: %[[SUM:.*]] = prims.reduce
// CHECK: prims.div(%[[SUM]],
// FAST-LABEL: func @division
// FAST-NOT: prims.div
// FAST: %[[SUM:.*]] = prims.reduce
// FAST: prims.div(%[[SUM]],
func @division(%x: tensor<8xf32, contiguous>) {
  %eight = prims.constant(value = 8.0) : tensor<8xf32>
  %eighth = prims.div(%x, %eight) : tensor<8xf32>
  %three = prims.constant(value = 3.0) : tensor<8xf32>
  %third = prims.div(%x, %three) : tensor<8xf32>
  %sum = prims.reduce(%x, kind = sum, dims = [0]) : tensor<f32>
  %count = prims.constant(value = 8.0) : tensor<f32>
  %mean = prims.div(%sum, %count) : tensor<f32>
  return %eighth, %third, %mean
}
