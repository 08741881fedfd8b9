# REQUIRES: numpy
# RUN: python -c 'import numpy; numpy.save("%t.npy", numpy.arange(6, dtype="f4").reshape(2, 3))'
# RUN: primfuse-run %s --device=cpu --input x=%t.npy --input k=10 --check | FileCheck %s

# A scripted graph has no shapes. They come from the inputs.
# CHECK: output 0: tensor<3x2xf32, contiguous> = [0.0, 10.0, 20.0, 30.0, 40.0, 50.0]
graph(%x.1 : Tensor,
      %k.1 : int):
  %1 : int = prim::Constant[value=-1]()
  %2 : Tensor = aten::mul(%x.1, %k.1)
  %3 : int[] = aten::size(%2) # <string>:13:9
  %4 : int = aten::__getitem__(%3, %1)
  %5 : int[] = prim::ListConstruct(%4, %1)
  %6 : Tensor = aten::view(%2, %5)
  return (%6)
