// RUN: primfuse-opt %s --split-input-file --decompose --simplify --fuse --online --split --target=sm_90 | FileCheck %s

// A point has the sums of all 27 taps, whose products it adds without rounding them, and no address is clamped.
// CHECK-LABEL: func @main(%volume
// CHECK: group
// CHECK-NOT: {{max\(|prims.mul}}
// CHECK-COUNT-27: kernel.reduce

func @main(%volume: tensor<512x4x8x17x17xf32, contiguous>, %g: tensor<512x4x8x17x17xf32, contiguous>, %w: tensor<4x1x3x3x3xf32, contiguous>) {
  %0, %1, %2 = aten.convolution_backward(%g, %volume, %w, [4], [1, 1, 1], [1, 1, 1], [1, 1, 1], false, [0, 0, 0], 4, [false, true, false])
  return %1
}

// -----

// The taps are too many for one formula. It is cut, but only its end goes through memory to the pooling.
// CHECK-LABEL: func @main(%image
// CHECK: group @fused_{{[a-z_]*}}max
// CHECK-NOT: prims.fma

func @main(%image: tensor<16x32x64x64xf32, contiguous>, %w: tensor<32x1x5x5xf32, contiguous>) {
  %0 = aten.convolution(%image, %w, none, [1, 1], [2, 2], [1, 1], false, [0, 0], 32)
  %1 = aten.max_pool2d(%0, [3, 3], [2, 2], [1, 1])
  return %1
}

// -----

// The borders are computed apart, so a point of the whole takes one exponential and not nine.
// CHECK-LABEL: func @main(%padded
// CHECK: domain(parallel = [64, 96, 96]
// CHECK: prims.exp
// CHECK-NOT: prims.exp

func @main(%padded: tensor<1x64x98x98xf32, contiguous>, %x: tensor<1x64x96x96xf32, contiguous>) {
  %0 = aten.silu(%padded)
  %1 = aten.reflection_pad2d_backward(%0, %x, [1, 1, 1, 1])
  return %1
}

// -----

// Halving needs no index from floats.
// CHECK-LABEL: func @main(%large
// CHECK-NOT: prims.floor

func @main(%large: tensor<2x3x75x64xf32, contiguous>) {
  %0 = aten.upsample_bicubic2d(%large, [37, 32], false, 0.5, 0.5)
  return %0
}

// -----

// A point of the sum takes all four phases of the stride, and so chooses none.
// CHECK-LABEL: func @main(%strided
// CHECK: group @fused_sum
// CHECK-NOT: prims.select

func @main(%strided: tensor<16x32x32x32xf32, contiguous>, %x: tensor<16x32x64x64xf32, contiguous>, %w: tensor<32x1x3x3xf32, contiguous>) {
  %0, %1, %2 = aten.convolution_backward(%strided, %x, %w, [32], [2, 2], [1, 1], [1, 1], false, [0, 0], 32, [true, false, false])
  %3 = aten.mul(%0, %x)
  %4 = aten.sum(%3, [0, 2, 3])
  return %4
}
