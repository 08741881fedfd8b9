// The source of version2-state.pfx, which every later runtime must run. Do not write that file again. It was made by
//
//   primfuse-opt counter.mlir -o version2-state.pfx --target=x86-64-v2,sm_80 --weight total=total.npy
//
// with total = [10]. It has state and a seed.
func @counter(%step: tensor<1xf32>, %total: tensor<1xf32>) {
  %0 = aten.add_(%total, %step)
  %1 = aten.rand_like(%step)
  return %0, %1
}
