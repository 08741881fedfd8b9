// RUN: primfuse-opt %s --decompose --simplify --fuse --online --split --map --target=x86-64-v4 --split-input-file | FileCheck %s

// A gather asks for the row of a later index.
// CHECK-LABEL: func @rows
// CHECK: map.look_ahead({{.*}}64*v0[100000], axis = 0, distance = 8)
func @rows(%table: tensor<100000x64xf32>, %ids: tensor<50000xi64>) {
  %0 = aten.embedding(%table, %ids)
  return %0
}

// -----

// CHECK-LABEL: func @small_table
// CHECK: map.grid
// CHECK-NOT: map.look_ahead
func @small_table(%table: tensor<1000x64xf32>, %ids: tensor<50000xi64>) {
  %0 = aten.embedding(%table, %ids)
  return %0
}

// -----

// One distance in memory serves a plain stream.
// CHECK-LABEL: func @stream
// CHECK: map.prefetch
// CHECK-NOT: map.look_ahead
func @stream(%x: tensor<4096x1024xf32>) {
  %0 = aten.neg(%x)
  return %0
}

// -----

// Of the four lines under a tile of two windows, only the last two are new to the cache.
// CHECK-LABEL: func @window
// CHECK: map.look_ahead
// CHECK-SAME: + 2000,
// CHECK-NEXT: map.look_ahead
// CHECK-SAME: + 3000,
// CHECK-NOT: map.look_ahead
func @window(%x: tensor<2002x1000xf32>) {
  %0 = aten.slice(%x, 0, 0, 2000, 1)
  %1 = aten.slice(%x, 0, 1, 2001, 1)
  %2 = aten.slice(%x, 0, 2, 2002, 1)
  %3 = aten.add(%0, %1)
  %4 = aten.add(%3, %2)
  %5 = aten.slice(%4, 1, 0, 900, 1)
  %6 = aten.sum(%5, [1])
  return %6
}

// -----

// A transpose with one short side follows each of its long lines, since they lie far apart.
// CHECK-LABEL: func @planes
// CHECK: map.look_ahead({{.*}}distance = 64)
func @planes(%x: tensor<32x64x1024xf32>) {
  %0 = aten.transpose(%x, 0, 2)
  %1 = aten.contiguous(%0)
  return %1
}
