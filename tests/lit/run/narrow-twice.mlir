// RUN: primfuse-run %s --device=cpu --check --edge-values

// LLVM makes one library call of both roundings, from f64 to f32 and on to f16.
func @main(%x: tensor<1x1xf64, contiguous>, %y: tensor<1x1x1xf16, contiguous>) {
  %0 = aten.tanh(%x)
  %1 = aten.copy_(%y, %0)
  return
}
