// The source of version1-branches.pfx and version2.pfx, which every later runtime must run. Do not write them again.
// Each was made by a release that wrote its version, with w = [[1, 2], [-1, 3]]:
//
//   primfuse-opt branches.mlir -o FILE --target=x86-64-v2,sm_80 --max n=24 --weight w=w.npy
//
// They have a condition, several variants, a product of a view, and a launch that is packed on the GPU.
func @branches[n = 4](%x: tensor<(n)x3xf32>, %y: tensor<(2*n + 1)xi64>, %w: tensor<2x2xf32>) guards[n - 1] {
  %0 = aten.slice(%x, 1, 1, 3)
  %1 = aten.mm(%0, %w)
  %2 = aten.sum(%1, [0])
  %3 = aten.neg(%x)
  %4 = aten.add(%y, %y)
  return %2, %3, %4
}
