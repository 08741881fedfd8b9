// RUN: primfuse-opt %s --simplify --split-input-file | FileCheck %s

// Equal ops become one, also where only a rewrite shows that they are equal.
// CHECK-LABEL: func @common
// CHECK-NEXT: %0 = prims.exp(%x)
// CHECK-NEXT: %1 = prims.add(%0, %0)
// CHECK-NEXT: return %1
func @common(%x: tensor<8xf32, contiguous>) {
  %one = prims.constant(value = 1.0) : tensor<8xf32>
  %same = prims.mul(%one, %x) : tensor<8xf32>
  %a = prims.exp(%x) : tensor<8xf32>
  %b = prims.exp(%same) : tensor<8xf32>
  %sum = prims.add(%a, %b) : tensor<8xf32>
  return %sum
}

// -----

// The `approx` mark is part of an op.
// CHECK-LABEL: func @marked
// CHECK-NEXT: prims.exp(%x) :
// CHECK-NEXT: prims.exp(%x, approx = true)
func @marked(%x: tensor<8xf32, contiguous>) {
  %a = prims.exp(%x) : tensor<8xf32>
  %b = prims.exp(%x, approx = true) : tensor<8xf32>
  return %a, %b
}

// -----

// Copies, opaque ops and write-backs stay distinct, and in order.
// CHECK-LABEL: func @pinned
// CHECK-NEXT: %0 = prims.materialize(%x)
// CHECK-NEXT: %1 = prims.materialize(%x)
// CHECK-NEXT: %2 = aten.rand_like(%0)
// CHECK-NEXT: %3 = aten.rand_like(%0)
// CHECK-NEXT: prims.write_back(%x, %2)
// CHECK-NEXT: prims.write_back(%x, %3)
// CHECK-NEXT: return %0, %1
func @pinned(%x: tensor<8xf32, contiguous>) {
  %minus = prims.neg(%x) : tensor<8xf32>
  %plus = prims.neg(%minus) : tensor<8xf32>
  %a = prims.materialize(%plus) : tensor<8xf32, contiguous>
  %b = prims.materialize(%plus) : tensor<8xf32, contiguous>
  %r = aten.rand_like(%a) : tensor<8xf32, contiguous>
  %s = aten.rand_like(%a) : tensor<8xf32, contiguous>
  prims.write_back(%x, %r)
  prims.write_back(%x, %s)
  return %a, %b
}

// -----

// The square is needed anyway, so the fourth power costs one more multiply.
// CHECK-LABEL: func @powers
// CHECK-NEXT: %0 = prims.mul(%x, %x)
// CHECK-NEXT: %1 = prims.mul(%0, %0)
// CHECK-NEXT: return %0, %1
func @powers(%x: tensor<8xf32, contiguous>) {
  %two = prims.constant(value = 2.0) : tensor<8xf32>
  %four = prims.add(%two, %two) : tensor<8xf32>
  %a = prims.pow(%x, %two) : tensor<8xf32>
  %b = prims.pow(%x, %four) : tensor<8xf32>
  return %a, %b
}

// -----

// The rounding changes nothing, but its result is in memory anyway, so later ops go on from there.
// CHECK-LABEL: func @residual
// CHECK: [[NARROW:%[0-9]+]] = prims.convert({{.*}}) : tensor<8xbf16>
// CHECK: prims.convert([[NARROW]]) : tensor<8xf32>
func @residual(%x: tensor<8xbf16, contiguous>) {
  %wide = prims.convert(%x) : tensor<8xf32>
  %size = prims.abs(%wide) : tensor<8xf32>
  %narrow = prims.convert(%size) : tensor<8xbf16>
  %saved = prims.materialize(%narrow) : tensor<8xbf16, contiguous>
  %again = prims.convert(%narrow) : tensor<8xf32>
  %next = prims.exp(%again) : tensor<8xf32>
  return %saved, %next
}

// -----

// So it is if it is padded. The other taps of a window read it, and the middle one should not read its operands.
// CHECK-LABEL: func @padded
// CHECK: [[SIZE:%.*]] = prims.abs
// CHECK: [[NARROW:%.*]] = prims.convert([[SIZE]]) : tensor<8xbf16>
// CHECK: prims.convert([[NARROW]]) : tensor<8xf32>
func @padded(%x: tensor<8xbf16, contiguous>) {
  %wide = prims.convert(%x) : tensor<8xf32>
  %size = prims.abs(%wide) : tensor<8xf32>
  %narrow = prims.convert(%size) : tensor<8xbf16>
  %edge = prims.constant(value = 0.0) : tensor<1xbf16>
  %padded = prims.cat(%edge, %narrow, %edge, dim = 0) : tensor<10xbf16>
  %again = prims.convert(%narrow) : tensor<8xf32>
  %next = prims.exp(%again) : tensor<8xf32>
  return %padded, %next
}
