// Work that shares a pass over its data.
// RUN: primfuse-opt %s --split-input-file --decompose --simplify --fuse --split --target=sm_90 | FileCheck %s

// An activation's gradient overwrites its operand in the pass that sums it.
// CHECK-LABEL: func @in_place_beside_a_sum
// CHECK: [[PRODUCT:%.*]] = aten.mm
// CHECK: kernel.launch([[PRODUCT]],
// CHECK-NOT: kernel.launch([[PRODUCT]],
// CHECK: return
func @in_place_beside_a_sum(%x: tensor<8192x1024xf32>, %w: tensor<1024x1024xf32>) {
  %0 = aten.mm(%x, %w)
  %1 = aten.relu(%0)
  %2 = aten.sum(%1, [0])
  %3 = aten.mm(%1, %w)
  return %2, %3
}

// -----

// CHECK-LABEL: func @sum_beside_padding
// CHECK: kernel.launch({{.*}}%x
// CHECK-NOT: kernel.launch({{.*}}%x
// CHECK: return
func @sum_beside_padding(%x: tensor<8192x1001xf32>) {
  %0 = aten.relu(%x)
  %1 = aten.constant_pad_nd(%0, [0, 7])
  %2 = aten.sum(%0, [0])
  return %1, %2
}

// -----

// The gate is not left to the end of the sums, so the large product, which needs it, shares their first pass.
// CHECK-LABEL: func @hoisted_gate
// CHECK: kernel.launch({{.*}}%g,
// CHECK-NOT: kernel.launch({{.*}}%g,
// CHECK: return
func @hoisted_gate(%g: tensor<512x128x1024xf32>, %x: tensor<512x128x1024xf32>, %b: tensor<1024xf32>) {
  %0 = aten.erf(%b)
  %1 = aten.mul(%g, %x)
  %2 = aten.sum(%1, [0])
  %3 = aten.sum(%2, [0])
  %4 = aten.mul(%3, %0)
  %5 = aten.mul(%g, %0)
  return %2, %4, %5
}

// -----

// A point takes a place in each half, as the rotations do, and so reads two elements.
// CHECK-LABEL: func @the_simplest_fold
// CHECK-COUNT-2: kernel.read(%0,
// CHECK-NOT: kernel.read(%0,
func @the_simplest_fold(%x: tensor<4096x32xf32>) {
  %0 = aten.slice(%x, 1, 0, 16)
  %1 = aten.slice(%x, 1, 16, 32)
  %2 = aten.sub(%0, %1)
  %3 = aten.add(%0, %1)
  %4 = aten.cat([%2, %3], 1)
  %5 = aten.softmax(%4, 1)
  %6 = aten.slice(%5, 1, 0, 16)
  %7 = aten.slice(%5, 1, 16, 32)
  %8 = aten.mul(%6, %7)
  return %8
}

// -----

// A view by positions is no window, so the costly gradient after it is stored for its nine taps.
// CHECK-LABEL: func @stored_for_taps
// CHECK: prims.erf
// CHECK-NOT: prims.erf
func @stored_for_taps(%g: tensor<64x32x28x28xf32, strides [25088, 1, 896, 32]>, %flat: tensor<4096xf32>,
    %x: tensor<64x32x56x56xf32, strides [100352, 1, 1792, 32]>, %w: tensor<32x1x3x3xf32>) {
  %0 = aten.neg(%flat)
  %1 = aten.as_strided(%0, [64, 32, 1, 1], [1, 64, 1, 1])
  %2 = aten.add(%g, %1)
  %3 = aten.erf(%2)
  %4, %5, %6 = aten.convolution_backward(%3, %x, %w, none, [2, 2], [1, 1], [1, 1], false, [0, 0], 32, [true, true, true])
  return %4
}

// -----

// The many short sums beside it do not make a long one wide enough to stay whole.
// CHECK-LABEL: func @long_product_in_a_pack
// CHECK-NOT: reduced = [131072]
func @long_product_in_a_pack(%g: tensor<131072x256xbf16>, %x: tensor<131072x16xbf16>, %w: tensor<256x16xbf16>) {
  %0 = aten.t(%g)
  %1 = aten.mm(%0, %x)
  %2 = aten.mm(%g, %w)
  return %1, %2
}
