// The strides that eager gives to a result, where the program does not state them.
// RUN: primfuse-opt %s --decompose --split-input-file | FileCheck %s

// These copy their base row-major. `index_fill` and `index_put` keep its order.
// CHECK-LABEL: func @copies_of_a_base
// CHECK-COUNT-3: prims.materialize{{.*}} : tensor<4x3xf32, contiguous>
// CHECK: prims.materialize{{.*}} : tensor<4x3xf32, strides [1, 4]>
func @copies_of_a_base(%x: tensor<4x3xf32, strides [1, 4]>, %all: tensor<4x3xi64>, %rows: tensor<4xi64>) {
  %0 = aten.scatter_add(%x, 0, %all, %x)
  %1 = aten.index_add(%x, 0, %rows, %x)
  %mask = aten.gt(%x, 0)
  %2 = aten.masked_fill(%x, %mask, 1)
  %3 = aten.index_fill(%x, 0, %rows, 1)
  return %0, %1, %2, %3
}

// -----

// An expanded operand has no say in the order, until the CPU copies it to promote it.
// CHECK-LABEL: func @promoted_on_the_cpu
// CHECK: prims.materialize{{.*}} : tensor<4x3xf32, contiguous>
func @promoted_on_the_cpu(%x: tensor<4x3xi32, strides [0, 0]>, %y: tensor<4x3xf32, strides [1, 4]>) {
  %0 = aten.add(%x, %y)
  return %0
}

// -----

// CHECK-LABEL: func @promoted_on_a_gpu
// CHECK: prims.materialize{{.*}} : tensor<4x3xf32, cuda:0, strides [1, 4]>
func @promoted_on_a_gpu(%x: tensor<4x3xi32, cuda:0, strides [0, 0]>, %y: tensor<4x3xf32, cuda:0, strides [1, 4]>) {
  %0 = aten.add(%x, %y)
  return %0
}

// -----

// CHECK-LABEL: func @padding_that_only_crops
// CHECK: prims.materialize{{.*}} : tensor<4x2xf32, strides [1, 4]>
func @padding_that_only_crops(%x: tensor<4x3xf32, strides [1, 4]>) {
  %0 = aten.constant_pad_nd(%x, [-1, 0])
  return %0
}

// -----

// This reshape copies, but would be a view if the sizes were equal.
// CHECK-LABEL: func @copy_only_at_some_sizes
// CHECK-SAME: guards[{{.*}}m - n - 1
func @copy_only_at_some_sizes[m = 3 from 2, n = 2 from 2](%x: tensor<(m)x(n)xf32>) {
  %0 = aten.t(%x)
  %1 = aten.reshape(%0, [m, n])
  return %1
}

// -----

// An image of one pixel is channels-last if the strides of its sides say so.
// CHECK-LABEL: func @padded_pixel
// CHECK: tensor<2x2x1x3xf32, strides [6, 1, 6, 2]>
func @padded_pixel(%x: tensor<2x1x1x2xf32, contiguous>) {
  %0 = aten.transpose(%x, 1, 3)
  %1 = aten.constant_pad_nd(%0, [2, 0], 1)
  return %1
}

// -----

// A GPU's mirrored padding and shuffles of pixels are row-major, whatever the image is.
// CHECK-LABEL: func @row_major_on_a_gpu
// CHECK-DAG: tensor<2x4x5x5xf32, cuda:0, contiguous>
// CHECK-DAG: tensor<2x4x3x5xf32, cuda:0, contiguous>
// CHECK-DAG: tensor<2x1x6x6xf32, cuda:0, contiguous>
func @row_major_on_a_gpu(%x: tensor<2x4x3x3xf32, cuda:0, strides [36, 1, 12, 4]>) {
  %0 = aten.reflection_pad2d(%x, [1, 1, 1, 1])
  %1 = aten.pad(%x, [1, 1, 0, 0], "replicate")
  %2 = aten.pixel_shuffle(%x, 2)
  return %0, %1, %2
}
