// RUN: primfuse-opt %s --decompose --split-input-file | FileCheck %s

// CHECK-LABEL: @promotes_and_broadcasts
// CHECK-DAG: prims.convert({{.*}}xf32>
// CHECK-DAG: prims.broadcast
// CHECK: prims.add({{.*}} : tensor<2x3xf32>
func @promotes_and_broadcasts(%x: tensor<2x3xf32>, %y: tensor<3xi32>) {
  %0 = aten.add(%x, %y)
  return %0
}

// -----

// CHECK-LABEL: @rounds_after_each_op
// CHECK: prims.mul
// CHECK-NEXT: prims.convert({{.*}} : tensor<4xbf16>
// CHECK: prims.add
// CHECK-NEXT: prims.convert({{.*}} : tensor<4xbf16>
func @rounds_after_each_op(%x: tensor<4xbf16>) {
  %0 = aten.mul(%x, %x)
  %1 = aten.add(%0, %x)
  return %1
}

// -----

// CHECK-LABEL: @returns_a_view
// CHECK-NEXT: prims.as_strided(%x) : tensor<3x2xf32, strides [1, 3]>
// CHECK-NEXT: return
func @returns_a_view(%x: tensor<2x3xf32>) {
  %0 = aten.t(%x)
  return %0
}

// -----

// CHECK-LABEL: @writes_back
// CHECK: prims.write_back(%x,
// CHECK-NEXT: return %x
func @writes_back(%x: tensor<4xf32>) {
  %0 = aten.mul_(%x, 2)
  return %0
}

// -----

// CHECK-LABEL: @keeps_an_opaque_op
// CHECK: [[STORED:%[0-9]+]] = prims.materialize
// CHECK-NEXT: custom.op([[STORED]])
func @keeps_an_opaque_op(%x: tensor<4xf32>) {
  %0 = aten.neg(%x)
  %1 = custom.op(%0) : tensor<4xf32>
  return %1
}
