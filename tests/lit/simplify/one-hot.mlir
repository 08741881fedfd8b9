// RUN: primfuse-opt %s --decompose --simplify | FileCheck %s
// RUN: primfuse-run %s --check

// The gradient of a loss on each row's label has one number in a row, so its sum takes no pass over the row.
// CHECK-LABEL: func @main
// CHECK-NOT: prims.reduce
// CHECK: return
func @main(%gradient: tensor<6xf32>, %scores: tensor<6x100xf32>, %total: tensor<f32>) {
  %rows = aten.arange(6)
  %labels = aten.mul.Tensor(%rows, 19)
  %0 = aten.nll_loss_backward(%gradient, %scores, %labels, none, 0, 38, %total)
  %1 = aten.sum.dim_IntList(%0, [1])
  return %1
}
