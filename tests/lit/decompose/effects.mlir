// RUN: primfuse-opt %s --decompose --split-input-file --verify-diagnostics | FileCheck %s

// Declared effects overrule the name.
// CHECK-LABEL: func @pure
// CHECK-NEXT: %0 = mine.triple_(%x) effects() : tensor<4xf32, contiguous>
// CHECK-NEXT: return %0
func @pure(%x: tensor<4xf32>) {
  %0 = mine.triple_(%x) effects() : tensor<4xf32>
  return %0
}

// -----

// A written operand is a copy, and becomes a result if the op does not return it.
// CHECK-LABEL: func @unreturned
// CHECK-NEXT: %0 = prims.materialize(%y)
// CHECK-NEXT: %1, %2 = mine.accumulate(%x, %0) effects(writes = [1], aliases = [none, 1])
// CHECK-NEXT: prims.write_back(%y, %2)
// CHECK-NEXT: return %1
func @unreturned(%x: tensor<4xf32>, %y: tensor<4xf32>) {
  %0 = mine.accumulate(%x, %y) effects(writes = [1]) : tensor<4xf32>
  return %0
}

// -----

// CHECK-LABEL: func @through_a_dtype_view
// CHECK: %[[BITS:.*]] = prims.not
// CHECK-NEXT: %[[FLOATS:.*]] = prims.bitcast(%[[BITS]]) : tensor<4xf32>
// CHECK-NEXT: prims.write_back(%x, %[[FLOATS]])
func @through_a_dtype_view(%x: tensor<4xf32>) {
  %0 = aten.view(%x, i32)
  %1 = aten.bitwise_not_(%0)
}

// -----

func @stale_view(%x: tensor<4xf32>) {
  // expected-error @below {{only PyTorch can follow this view, and it is used after its base is updated}}
  %0 = mine.view(%x) effects(aliases = [0]) : tensor<2xf32>
  %1 = aten.zero_(%x)
  %2 = aten.neg(%0)
  return %2
}

// -----

func @written_view(%x: tensor<4xf32>) {
  // expected-error @below {{only PyTorch can follow this view, and it is updated}}
  %0 = mine.view(%x) effects(aliases = [0]) : tensor<2xf32>
  %1 = aten.zero_(%0)
}

// -----

func @missing_operand(%x: tensor<4xf32>) {
  // expected-error @below {{the effects name an operand that the call lacks}}
  mine.fill(%x) effects(writes = [1])
}

// -----

func @unknown_effect(%x: tensor<4xf32>) {
  // expected-error @below {{the effects of a call are `writes` and `aliases`, not `reads`}}
  mine.fill(%x) effects(reads = [0])
}

// -----

// PyTorch is left to refuse a dtype that it has no kernel for.
// CHECK-LABEL: func @refused_dtype
// CHECK-NEXT: aten.adaptive_avg_pool2d(%x, [2, 2])
func @refused_dtype(%x: tensor<1x3x3xi64>) {
  %0 = aten.adaptive_avg_pool2d(%x, [2, 2]) : tensor<1x2x2xi64>
  return %0
}
