// The source of version1.pfx, which every later runtime must run. Do not write that file again. It was made by
//
//   primfuse-opt version1.mlir -o version1.pfx --target=x86-64-v2,sm_80 --max n=100 --weight w=w.npy --weight b=b.npy
//
// with w = [[1, 2, 3], [-1, 0, 1]] and b = [0.5, -0.5].
func @layer[n = 4](%x: tensor<(n)x3xf32>, %w: tensor<2x3xf32>, %b: tensor<2xf32>) {
  %0 = aten.linear(%x, %w, %b)
  %1 = aten.relu(%0)
  %2 = aten.sum(%1, [1])
  return %1, %2
}
