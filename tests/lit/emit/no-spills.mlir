// The kernels of each family, at the benchmarks' sizes, keep everything in registers.
// REQUIRES: ptxas
// RUN: split-file %s %t
// RUN: for program in %t/*; do primfuse-opt $program --emit=ptx -o %t.ptx && ptxas -v -arch=sm_90 %t.ptx -o /dev/null || exit 1; done > %t.log 2>&1
// RUN: FileCheck %s --input-file=%t.log --implicit-check-not='{{[1-9][0-9]* bytes (spill|stack)}}'
// CHECK-COUNT-14: 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads

//--- bias_gelu
func @main(%a: tensor<32768x3072xbf16, cuda:0>, %b: tensor<3072xbf16, cuda:0>) {
  %0 = aten.add(%a, %b)
  %1 = aten.gelu(%0, approximate = "tanh")
  return %1
}

//--- add_transposed
func @main(%a: tensor<8192x8192xbf16, cuda:0>, %b: tensor<8192x8192xbf16, cuda:0>) {
  %0 = aten.t(%b)
  %1 = aten.add(%a, %0)
  %2 = aten.relu(%1)
  return %2
}

//--- normalize_images
func @main(%a: tensor<512x224x224x3xu8, cuda:0>, %b: tensor<3x1x1xf32, cuda:0>) {
  %0 = aten.permute(%a, [0, 3, 1, 2])
  %1 = aten.div(%0, %b)
  %2 = aten.contiguous(%1)
  return %2
}

//--- rms_norm
func @main(%a: tensor<32768x4096xbf16, cuda:0>, %b: tensor<4096xbf16, cuda:0>) {
  %0 = aten.rms_norm(%a, [4096], %b)
  return %0
}

//--- long_rms_norm
func @main(%a: tensor<2048x65536xbf16, cuda:0>, %b: tensor<65536xbf16, cuda:0>) {
  %0 = aten.rms_norm(%a, [65536], %b)
  return %0
}

//--- short_softmax
func @main(%a: tensor<2097152x49xbf16, cuda:0>) {
  %0 = aten.softmax(%a, -1)
  return %0
}

//--- long_softmax
func @main(%a: tensor<1024x131072xbf16, cuda:0>) {
  %0 = aten.softmax(%a, -1)
  return %0
}

//--- cross_entropy
func @main(%a: tensor<4096x50257xbf16, cuda:0>, %b: tensor<4096xi64, cuda:0>) {
  %0 = aten.to(%a, f32)
  %1 = aten.cross_entropy_loss(%0, %b)
  return %1
}

//--- greedy_token
func @main(%a: tensor<1024x128256xbf16, cuda:0>) {
  %0 = aten.argmax(%a, -1)
  return %0
}

//--- column_sum
func @main(%a: tensor<65536x3072xbf16, cuda:0>) {
  %0 = aten.sum(%a, [0])
  return %0
}

//--- batch_norm
func @main(%a: tensor<128x256x56x56xbf16, cuda:0>, %b: tensor<256xbf16, cuda:0>) {
  %0 = aten.batch_norm(%a, %b, %b, none, none, true, 0.1, 1e-5, false)
  return %0
}

//--- channels_last_batch_norm
func @main(%a: tensor<128x256x56x56xbf16, cuda:0, strides [802816, 1, 14336, 256]>, %b: tensor<256xbf16, cuda:0>) {
  %0 = aten.batch_norm(%a, %b, %b, none, none, true, 0.1, 1e-5, false)
  return %0
}

//--- group_norm
func @main(%a: tensor<64x320x64x64xbf16, cuda:0>, %b: tensor<320xbf16, cuda:0>) {
  %0 = aten.group_norm(%a, 32, %b, %b)
  %1 = aten.silu(%0)
  return %1
}

//--- layer_norm_backward
func @main(%a: tensor<65536x1024xbf16, cuda:0>, %b: tensor<65536x1024xbf16, cuda:0>, %mean: tensor<65536x1xf32, cuda:0>,
           %scale: tensor<65536x1xf32, cuda:0>, %w: tensor<1024xbf16, cuda:0>) {
  %0, %1, %2 = aten.native_layer_norm_backward(%a, %b, [1024], %mean, %scale, %w, %w, [true, true, true])
  return %0, %1, %2
}
