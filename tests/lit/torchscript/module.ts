# RUN: primfuse-opt %s | FileCheck %s

# `self` is dropped. An op without a ref has the type that was traced, and shapes propagate through it.
# CHECK: func @main(%x: tensor<2x4xbf16, cuda:1, contiguous>)
# CHECK-NEXT: custom.activation(%x, "a \"b\"", none, -inf, true, cuda:1, [1, 2], []) : tensor<2x5xbf16, cuda:1, contiguous>
# CHECK-NEXT: aten.view(%{{.*}}, [2, 5, 1]) : ?
graph(%self.1 : __torch__.___torch_mangle_3.Model,
      %x : BFloat16(2, 4, strides=[4, 1], requires_grad=1, device=cuda:1)):
  %act : __torch__.torch.nn.modules.activation.GELU = prim::GetAttr[name="act"](%self.1)
  %1 : str = prim::Constant[value="a \"b\""](), scope: __module.act # model.py:8:0
  %2 : NoneType = prim::Constant(), scope: __module.act
  %3 : float = prim::Constant[value=-inf]()
  %4 : bool = prim::Constant[value=1]()
  %5 : Device = prim::Constant[value="cuda:1"]()
  %6 : int[] = prim::Constant[value=[1, 2]]()
  %7 : int[] = prim::Constant[value=annotate(List[int], [])]()
  %8 : BFloat16(2, 5, strides=[5, 1], device=cuda:1) = custom::activation(%x, %1, %2, %3, %4, %5, %6, %7)
  %9 : int[] = aten::size(%8)
  %10 : int[] = prim::Constant[value=[1]]()
  %11 : int[] = aten::add(%9, %10)
  %12 : Tensor = aten::view(%8, %11)
  return (%12)
