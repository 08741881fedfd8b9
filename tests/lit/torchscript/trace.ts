# RUN: primfuse-opt %s | FileCheck %s
# RUN: primfuse-run %s --device=cpu --check | FileCheck %s --check-prefix=VALUES
# RUN: primfuse-run %s --device=sim --check | FileCheck %s --check-prefix=VALUES

# CHECK: func @main(%x.1: tensor<3x4xi32, strides [1, 3]>, %y: tensor<i32, contiguous>)
graph(%x.1 : Int(3, 4, strides=[1, 3], requires_grad=0, device=cpu),
      %y : Int(requires_grad=0, device=cpu)):
  %2 : int = prim::Constant[value=2]()
  %3 : int = prim::Constant[value=-1]()
  %0 : int = prim::Constant[value=0]()
  %1 : int = prim::Constant[value=1]()

  # CHECK-NEXT: [[A:%[0-9]+]], [[B:%[0-9]+]] = aten.chunk(%x.1, 2, -1)
  %4 : Tensor[] = aten::chunk(%x.1, %2, %3)
  %a : Int(3, 2, strides=[4, 1], requires_grad=0, device=cpu), %b : Int(3, 2, strides=[4, 1], requires_grad=0, device=cpu) = prim::ListUnpack(%4)

  # A Python number is traced as a 0-d double, but promotes as a number: the product is f32.
  # CHECK-NEXT: [[PRODUCT:%[0-9]+]] = aten.mul([[A]], 2.5)
  %7 : Double(requires_grad=0, device=cpu) = prim::Constant[value={2.5}]()
  %8 : Float(3, 2, strides=[2, 1], requires_grad=0, device=cpu) = aten::mul(%a, %7)

  # CHECK-NEXT: [[JOINED:%[0-9]+]] = aten.cat({{\[}}[[PRODUCT]], [[B]]], 1)
  %9 : Tensor[] = prim::ListConstruct(%8, %b)
  %11 : Float(3, 4, strides=[4, 1], requires_grad=0, device=cpu) = aten::cat(%9, %1)

  # Arithmetic on sizes is done during import.
  # CHECK-NEXT: aten.reshape([[JOINED]], [6, -1])
  %13 : int = aten::size(%11, %0)
  %14 : Long(device=cpu) = prim::NumToTensor(%13)
  %15 : int = aten::size(%11, %3)
  %16 : Long(device=cpu) = prim::NumToTensor(%15)
  %17 : Long(requires_grad=0, device=cpu) = aten::mul(%14, %16)
  %18 : Long(requires_grad=0, device=cpu) = prim::Constant[value={2}]()
  %19 : Long(requires_grad=0, device=cpu) = aten::floor_divide(%17, %18)
  %20 : int = aten::Int(%19)
  %21 : int[] = prim::ListConstruct(%20, %3)
  %22 : Float(6, 2, strides=[2, 1], requires_grad=0, device=cpu) = aten::reshape(%11, %21)

  # CHECK-NEXT: aten.add_(%x.1, %y, 2)
  %x : Int(3, 4, strides=[1, 3], requires_grad=0, device=cpu) = aten::add_(%x.1, %y, %2)

  # The strides that the trace records are false, and are not used.
  %23 : Int(4, 3, strides=[1, 4], requires_grad=0, device=cpu) = aten::t(%x)
  %24 : Long(3, strides=[1], requires_grad=0, device=cpu) = prim::Constant[value= 1  2 -3 [ CPULongType{3} ]]()
  %25 : (Tensor, Tensor) = prim::TupleConstruct(%23, %24)
  %26 : (Tensor, (Tensor, Tensor), int) = prim::TupleConstruct(%22, %25, %20)
  return (%26)

# VALUES: output 0: tensor<6x2xf32, contiguous>
# VALUES: output 1: tensor<4x3xi32, contiguous>
# VALUES: output 2: tensor<3xi64, contiguous> = [1, 2, -3]
# VALUES: output 3: 6
# VALUES: check: passed
