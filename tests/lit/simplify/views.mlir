// RUN: primfuse-opt %s --simplify --split-input-file | FileCheck %s

// CHECK-LABEL: func @chain
// CHECK-NEXT: %0 = prims.slice(%x, starts = [0, 7], steps = [1, -2]) : tensor<(n)x3xf32>
// CHECK-NEXT: return %0
func @chain[n = 4 from 2](%x: tensor<(n)x8xf32, contiguous>) {
  %0 = prims.permute(%x, dims = [1, 0]) : tensor<8x(n)xf32>
  %1 = prims.permute(%0, dims = [1, 0]) : tensor<(n)x8xf32>
  %2 = prims.reshape(%1) : tensor<(8*n)xf32>
  %3 = prims.reshape(%2) : tensor<(n)x8xf32>
  %4 = prims.slice(%3, starts = [0, 7], steps = [1, -1]) : tensor<(n)x6xf32>
  %5 = prims.slice(%4, starts = [0, 0], steps = [1, 2]) : tensor<(n)x3xf32>
  return %5
}

// -----

// Work on a broadcast is done once, on the smaller tensor.
// CHECK-LABEL: func @below_a_broadcast
// CHECK-NEXT: %0 = prims.constant(value = 1.0) : tensor<64xf32>
// CHECK-NEXT: %1 = prims.add(%scale, %0) : tensor<64xf32>
// CHECK-NEXT: %2 = prims.rsqrt(%1) : tensor<64xf32>
// CHECK-NEXT: %3 = prims.broadcast(%2, dims = [0]) : tensor<64x512xf32>
// CHECK-NEXT: %4 = prims.mul(%x, %3)
func @below_a_broadcast(%x: tensor<64x512xf32, contiguous>, %scale: tensor<64xf32, contiguous>) {
  %column = prims.reshape(%scale) : tensor<64x1xf32>
  %wide = prims.broadcast(%column, dims = [0, 1]) : tensor<64x512xf32>
  %one = prims.constant(value = 1.0) : tensor<64x512xf32>
  %sum = prims.add(%wide, %one) : tensor<64x512xf32>
  %root = prims.rsqrt(%sum) : tensor<64x512xf32>
  %scaled = prims.mul(%x, %root) : tensor<64x512xf32>
  return %scaled
}
