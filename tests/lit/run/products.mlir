// Products and attention need no PyTorch, in either machine's schedules.
// RUN: primfuse-run %s --device=cpu --check | FileCheck %s
// RUN: primfuse-run %s --device=sim --check | FileCheck %s
// RUN: %if gpu %{ primfuse-run %s --device=cuda --check | FileCheck %s %}

// CHECK: output 0: tensor<2x3x5x8xf32
// CHECK: check: passed
func @main(%x: tensor<2x5x24xf32>, %w: tensor<24x24xf32>, %b: tensor<24xf32>, %kept: tensor<2x1x1x5xbool>) {
  %0 = aten.linear(%x, %w, %b)
  %1 = aten.view(%0, [2, 5, 3, 8])
  %2 = aten.transpose(%1, 1, 2)
  %3 = aten.scaled_dot_product_attention(%2, %2, %2, %kept, scale = 0.01)
  return %3
}
