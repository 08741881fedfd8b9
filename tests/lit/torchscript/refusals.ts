# RUN: primfuse-opt %s --split-input-file --verify-diagnostics

# expected-error @+1 {{the shape of the input %x is not known: annotate it as in `Float(3, 4)`}}
graph(%x : Tensor):
  return (%x)

// -----

graph(%x : Float(*, 4)): # expected-error {{the shape of the input %x is not known}}
  return (%x)

// -----

graph(%x : ComplexHalf(2, strides=[1])): # expected-error {{must be a tensor of a supported dtype}}
  return (%x)

// -----

graph(%x : Float(2, device=mps:0)): # expected-error {{primfuse runs on `cpu` and `cuda`, not on `mps:0`}}
  return (%x)

// -----

graph(%x : Float(2)):
  %1 : bool = prim::Constant[value=1]()
  %2 : Tensor = prim::If(%1) # expected-error {{`prim::If` is control flow}}
    block0():
      -> (%x)
    block1():
      -> (%x)
  return (%2)

// -----

graph(%self : __torch__.Model, %x : Float(2)):
  %weight : Tensor = prim::GetAttr[name="weight"](%self) # expected-error {{reads a module's state}}
  %2 : Tensor = aten::mul(%x, %weight)
  return (%2)

// -----

graph(%self : __torch__.Model, %x : Float(2)):
  %1 : Tensor = prim::CallMethod[name="forward"](%self, %x) # expected-error {{print its `inlined_graph`}}
  return (%1)

// -----

graph(%x : Float(2)):
  # expected-error @+1 {{does not hold this tensor's exact values}}
  %1 : Float(2) = prim::Constant[value=-0.3563 -0.3710 [ CPUFloatType{2} ]]()
  %2 : Tensor = aten::mul(%x, %1)
  return (%2)

// -----

graph(%x : Long()):
  %1 : int = aten::Int(%x) # expected-error {{depends on a tensor's data}}
  return (%1)

// -----

graph(%x : Float(2)):
  %1 : int = prim::Constant[value=one]() # expected-error {{`one` is not a value of the constant's type}}
  return (%x)

// -----

graph(%x : Float(2)):
  %1 : Tensor = aten::neg(%y) # expected-error {{%y is not defined}}
  return (%1)
