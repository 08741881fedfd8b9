// An extent that comes to -1 is worked out from the others, as a literal -1 is.
// RUN: primfuse-run %s --device=cpu --check | FileCheck %s
// CHECK: tensor<4x3xf32

func @main[n = 2](%n: size<n>, %x: tensor<6x(n)xf32>) {
  %0 = aten.reshape(%x, [4, n - 3])
  %1 = aten.neg(%0)
  return %1
}
