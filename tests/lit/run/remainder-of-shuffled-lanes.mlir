// RUN: primfuse-run %s --device=cpu --check --edge-values --seed=55123
// RUN: primfuse-run %s --device=cpu --check --seed=3
// Each dividend is a lane of one of several loads.

func @main[n0 = 2 from 2](%n0: size<n0>, %x0: tensor<1x(n0)xf32, contiguous>, %x2: tensor<16xi64, contiguous>, %x3: tensor<6x2xi64, contiguous>) {
  %3 = aten.remainder(%x2, n0)
  %6 = aten.unfold(%3, 0, 1, 3)
  %7 = aten.cat([%6, %x3, %6], 1)
  %8 = aten.maximum(%6, %7)
  return %8
}
