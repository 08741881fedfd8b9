// RUN: primfuse-opt %s --decompose --split-input-file | FileCheck %s

// A returned view computes nothing, and its sizes stay symbolic.
// CHECK-LABEL: func @view
// CHECK-NOT: guards
// CHECK-NEXT: %0 = prims.as_strided(%x) : tensor<2x(3*n)xf32, strides [1, 4], offset 1>
// CHECK-NEXT: return %0
func @view[n = 8 from 2](%x: tensor<(n)x3x4xf32, contiguous>) {
  %0 = aten.view(%x, [-1, 4]) : ?
  %1 = aten.slice(%0, 1, 1, 3) : ?
  %2 = aten.t(%1) : ?
  return %2
}

// -----

// A result is nested as its operand is, and is stored once for all its views.
// CHECK-LABEL: func @layout
// CHECK: %[[STORED:.*]] = prims.materialize{{.*}} : tensor<4x3xf32, strides [1, 4]>
// CHECK-NEXT: %[[ROW:.*]] = prims.as_strided(%[[STORED]]) : tensor<3xf32, strides [4], offset 2>
// CHECK-NEXT: mine.inspect(%[[ROW]])
// CHECK-NEXT: return %[[STORED]]
func @layout(%x: tensor<3x4xf32, contiguous>) {
  %0 = aten.t(%x) : ?
  %1 = aten.neg(%0) : ?
  %2 = aten.select(%1, 0, 2) : ?
  mine.inspect(%2)
  return %1
}

// -----

// CHECK-LABEL: func @copy
// CHECK-NEXT: %0 = prims.materialize(%x)
func @copy(%x: tensor<4xf32, contiguous>) {
  %0 = aten.clone(%x) : ?
  return %0
}

// -----

// An update through a view is seen by later reads, and only the part that changed is written back.
// CHECK-LABEL: func @update
// CHECK: %[[NEW:.*]] = prims.cat
// CHECK: prims.reduce(%[[NEW]], kind = sum
// CHECK: %[[PART:.*]] = prims.as_strided(%x) : tensor<4xf32, contiguous, offset 4>
// CHECK-NEXT: prims.write_back(%[[PART]],
func @update(%x: tensor<3x4xf32, contiguous>) {
  %0 = aten.select(%x, 0, 1) : ?
  %1 = aten.mul_(%0, 2) : ?
  %2 = aten.sum(%x) : ?
  return %2
}

// -----

// The functional spelling of the same update is narrowed too.
// CHECK-LABEL: func @cache
// CHECK-NEXT: %0 = prims.as_strided(%cache) : tensor<2x4xf32, contiguous, offset 20>
// CHECK-NEXT: prims.write_back(%0, %new)
func @cache(%cache: tensor<9x4xf32, contiguous>, %new: tensor<2x4xf32, contiguous>) {
  %0 = aten.slice_scatter(%cache, %new, 0, 5, 7) : ?
  %1 = aten.copy_(%cache, %0) : ?
  return
}
