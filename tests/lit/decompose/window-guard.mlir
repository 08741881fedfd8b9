// A window that fits at the declared sizes may not fit at others, so the program must guard against those.
// RUN: primfuse-opt %s --decompose | FileCheck %s

// CHECK: guards[n - 4]
func @main[n = 6 from 2](%x: tensor<1x1x2x(n)xf32>) {
  %0 = aten.avg_pool2d(%x, [2, 4], [1, 1])
  return %0
}
