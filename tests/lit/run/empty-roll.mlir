// A dimension may be empty at some sizes only, and the shift is taken modulo its extent.
// RUN: primfuse-run %s --device=cpu --check
// RUN: primfuse-run %s --device=cpu --check --input n=9

func @main[n = 2 from 2](%n: size<n>, %x: tensor<1x(n)xi8>) {
  %0 = aten.slice(%x, 1, 2, 9223372036854775807, 2)
  %1 = aten.roll(%0, [2], [-1])
  return %1
}
