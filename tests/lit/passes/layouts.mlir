// RUN: primfuse-opt %s --decompose --layouts --simplify --fuse --split-input-file | FileCheck %s

// One launch converts both operands, and another adds the bias, applies the activation and converts back.
// CHECK-LABEL: func @activated
// CHECK: kernel.launch
// CHECK-NEXT: aten.convolution.default({{.*}}, none, {{.*}}) : tensor<64x128x126x126xbf16, cuda:0, strides [2032128, 1, 16128, 128]>
// CHECK-NEXT: kernel.alloc() : tensor<64x128x126x126xbf16, cuda:0, contiguous>
// CHECK-NEXT: kernel.launch
// CHECK-NEXT: return
func @activated(%x: tensor<64x64x128x128xbf16, cuda:0>, %w: tensor<128x64x3x3xbf16, cuda:0>, %b: tensor<128xbf16, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, %b, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) : tensor<64x128x126x126xbf16, cuda:0>
  %1 = aten.mish(%0)
  return %1
}

// -----

// A result that only kernels read is never converted back.
// CHECK-LABEL: func @reduced
// CHECK: aten.convolution.default({{.*}}) : tensor<64x128x128x128xbf16, cuda:0, strides [2097152, 1, 16384, 128]>
// CHECK-NEXT: kernel.alloc() : tensor<64x128xbf16, cuda:0, contiguous>
// CHECK-NEXT: kernel.launch
// CHECK-NEXT: return
func @reduced(%x: tensor<64x64x64x64xbf16, cuda:0>, %w: tensor<64x128x4x4xbf16, cuda:0>, %b: tensor<128xbf16, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, %b, [2, 2], [1, 1], [1, 1], true, [0, 0], 1) : tensor<64x128x128x128xbf16, cuda:0>
  %1 = aten.tanh(%0)
  %2 = aten.mean(%1, [2, 3])
  return %2
}

// -----

// Our copies would cost what the library's do.
// CHECK-LABEL: func @alone
// CHECK-NEXT: aten.convolution.default(%x, %w, none, {{.*}}) : tensor<8x64x30x30xf16, cuda:0, contiguous>
// CHECK-NEXT: return
func @alone(%x: tensor<8x64x32x32xf16, cuda:0>, %w: tensor<64x64x3x3xf16, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) : tensor<8x64x30x30xf16, cuda:0>
  return %0
}

// -----

// A sequence becomes an image of one row.
// CHECK-LABEL: func @sequence
// CHECK: aten.convolution.default({{.*}}, none, [1, 2], [0, 1], [1, 1], false, [0, 0], 1) : tensor<8x64x1x16xf16, cuda:0, strides [1024, 1, 1024, 64]>
func @sequence(%x: tensor<8x64x32xf16, cuda:0>, %w: tensor<64x64x3xf16, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, none, [2], [1], [1], false, [0], 1) : tensor<8x64x16xf16, cuda:0>
  %1 = aten.relu(%0)
  return %1
}

// -----

// Without the tensor cores, only the bias moves.
// CHECK-LABEL: func @exact
// CHECK-NEXT: aten.convolution.default(%x, %w, none, {{.*}}) : tensor<8x64x30x30xf32, cuda:0, contiguous>
func @exact(%x: tensor<8x64x32x32xf32, cuda:0>, %w: tensor<64x64x3x3xf32, cuda:0>, %b: tensor<64xf32, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, %b, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) : tensor<8x64x30x30xf32, cuda:0>
  %1 = aten.relu(%0)
  return %1
}

// -----

// A `cat` of many images, which is written part by part, stays channels-last.
// CHECK-LABEL: func @joined
// CHECK: kernel.alloc() : tensor<8x320x30x30xf16, cuda:0, strides [288000, 1, 9600, 320]>
func @joined(%x: tensor<8x64x32x32xf16, cuda:0>, %w: tensor<64x64x3x3xf16, cuda:0>) {
  %0 = aten.convolution.default(%x, %w, none, [1, 1], [0, 0], [1, 1], false, [0, 0], 1) : tensor<8x64x30x30xf16, cuda:0>
  %1 = aten.cat([%0, %0, %0, %0, %0], 1)
  %2 = aten.sum(%1, [2, 3])
  return %2
}
