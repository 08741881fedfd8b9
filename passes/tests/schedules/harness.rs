//! Runs a program of prims through fusion and scheduling, in the simulator, against the interpreter.

use pretty_assertions::assert_eq;
use primfuse_dialects::{
    Builder, CpuTarget, DType, Device, Expr, Function, FunctionKind, GpuTarget, HostOp, Layout, Module,
};
use primfuse_dialects::{OpKind, Scalar, Symbol, Target, Targets, TensorType, Val, parse};
use primfuse_passes::{Pass, PassManager, plan};
use primfuse_runtime::{Argument, Executable, Geometry, Tensor, interpret, run_library_op};

/// Makes the inputs of a test program. With `dynamic`, each extent above 1 is a symbol.
pub struct Inputs<'b> {
    pub builder: &'b Builder,
    dynamic: bool,
}

impl<'b> Inputs<'b> {
    pub fn shape(&self, shape: &[i64]) -> Vec<Expr> {
        let extent = |&extent: &i64| {
            if !self.dynamic || extent < 2 {
                return extent.into();
            }
            let symbol = (Symbol::new(&format!("s{extent}"), Some(2)), extent);
            let mut sizes = self.builder.sizes();
            if !sizes.symbols.contains(&symbol) {
                sizes.symbols.push(symbol.clone());
            }
            symbol.0.into()
        };
        shape.iter().map(extent).collect()
    }

    /// Integers lie in `0..5`.
    pub fn of(&self, dtype: DType, shape: &[i64]) -> Val<'b> {
        self.shaped(dtype, self.shape(shape))
    }

    pub fn shaped(&self, dtype: DType, shape: Vec<Expr>) -> Val<'b> {
        self.builder.param("", TensorType::new(dtype, shape, Device::Cpu).contiguous())
    }

    pub fn floats(&self, shape: &[i64]) -> Val<'b> {
        self.of(DType::F32, shape)
    }

    /// Stored in 16 bits, so that vectors have eight lanes.
    pub fn halves(&self, shape: &[i64]) -> Val<'b> {
        self.of(DType::BF16, shape).to(DType::F32)
    }
}

pub trait Program: for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>> {}
impl<F: for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>> Program for F {}

/// Tells the compiler that a closure serves any builder, so that it can be used twice.
pub fn program<F: for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>>(closure: F) -> F {
    closure
}

/// A small GPU, so that small tensors reach the schedules of large ones.
fn gpu(sm: u32) -> Target {
    Target::Gpu(GpuTarget { multiprocessors: 1, ..GpuTarget::typical(sm) })
}

/// Checks every target, with static and dynamic sizes. Returns the static module for `sm_90`.
#[track_caller]
pub fn check(program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> Module {
    run(&program, true, gpu(90));
    run(&program, true, Target::Cpu(CpuTarget { vector_bytes: 32 }));
    run(&program, false, Target::Cpu(CpuTarget { vector_bytes: 64 }));
    run(&program, false, Target::Gpu(GpuTarget::typical(80)));
    run(&program, false, gpu(90))
}

/// Checks both widths of a CPU, with static and dynamic sizes. Returns the static module for the wider.
#[track_caller]
pub fn check_on_cpus(program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> Module {
    let on = |dynamic, vector_bytes| run(&program, dynamic, Target::Cpu(CpuTarget { vector_bytes }));
    on(true, 32);
    on(false, 32);
    on(true, 64);
    on(false, 64)
}

/// Checks the wider CPU alone, for a program that is slow to simulate.
#[track_caller]
pub fn check_on_a_cpu(dynamic: bool, program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> Module {
    run(&program, dynamic, Target::Cpu(CpuTarget { vector_bytes: 64 }))
}

/// Checks the small GPU with static sizes, and returns the module.
#[track_caller]
pub fn check_on_small_gpu(program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> Module {
    run(&program, false, gpu(90))
}

/// Checks the small GPU with dynamic sizes, and returns the module.
#[track_caller]
pub fn check_dynamic(program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> Module {
    run(&program, true, gpu(90))
}

pub fn launches(module: &Module) -> usize {
    module.main().unwrap().body.ops.iter().filter(|op| matches!(op.kind, OpKind::Host(HostOp::Launch { .. }))).count()
}

pub fn launches_that_read_an_input(module: &Module) -> usize {
    let body = &module.main().unwrap().body;
    let launches = body.ops.iter().filter(|op| matches!(op.kind, OpKind::Host(HostOp::Launch { .. })));
    launches.filter(|op| op.operands.iter().any(|operand| body.params.contains(operand))).count()
}

pub fn allocations(module: &Module) -> usize {
    module.main().unwrap().body.ops.iter().filter(|op| op.kind == HostOp::Alloc.into()).count()
}

fn kernels(module: &Module) -> String {
    module.functions[1..].iter().map(Function::to_string).collect()
}

/// The groups of a program on the small GPU, once they have been split.
pub fn split(program: impl for<'b> Fn(&Inputs<'b>) -> Vec<Val<'b>>) -> String {
    let mut manager = PassManager::new(Targets::all(gpu(90)));
    let run = |module, pass| manager.run(pass, &module).unwrap();
    kernels(&[Pass::Fuse, Pass::Online, Pass::Split].into_iter().fold(build(&program, false).into(), run))
}

fn build(program: &impl Program, dynamic: bool) -> Function {
    let builder = Builder::new(&Function::new("main", FunctionKind::Program));
    let results = program(&Inputs { builder: &builder, dynamic });
    let results: Vec<Val> =
        results.iter().map(|result| result.materialize(&Layout::contiguous(&result.shape()).strides)).collect();
    builder.finish(&results).unwrap()
}

#[track_caller]
fn run(program: &impl Program, dynamic: bool, target: Target) -> Module {
    let function = build(program, dynamic);
    let targets = Targets::all(target);
    let mut manager = PassManager::new(targets.clone());
    let mut through_text = |module: &Module, pass| {
        let next = manager.run(pass, module).unwrap_or_else(|error| panic!("{error}\n{module}"));
        parse(&next.to_string(), pass.name()).unwrap()
    };
    let fused = through_text(&function.clone().into(), Pass::Fuse);
    let scheduled = through_text(&fused, Pass::Schedule);
    let stages = [Pass::Online, Pass::Split, Pass::Map, Pass::Schedule];
    let in_stages = stages.into_iter().fold(fused.clone(), |module, pass| through_text(&module, pass));
    assert_eq!(kernels(&in_stages), kernels(&scheduled));

    let (inputs, reference_inputs) = (arguments(&function), arguments(&function));
    let expected = interpret(&function, &reference_inputs, &mut run_library_op).unwrap();
    let executable = Executable::simulated(plan(&scheduled, &targets).unwrap()).unwrap();
    let context = format!("on {:?} with dynamic = {dynamic}\n{fused}", targets.cpu);
    let actual = executable.call(&inputs).unwrap_or_else(|error| panic!("{error} {context}"));
    for (actual, expected) in actual.iter().chain(&inputs).zip(expected.iter().chain(&reference_inputs)) {
        let tolerance = if actual.tensor().unwrap().dtype().is_half() { 1e-2 } else { 2e-5 };
        let [actual, expected] = [actual, expected].map(|argument| argument.tensor().unwrap().to_scalars().unwrap());
        let scale =
            expected.iter().map(|value| value.as_f64().abs()).filter(|value| value.is_finite()).fold(0.0, f64::max);
        for (position, (a, b)) in actual.iter().zip(&expected).enumerate() {
            let is_close = matches!(b, Scalar::Float(_)) && (a.as_f64() - b.as_f64()).abs() <= tolerance * scale;
            assert!(a == b || is_close, "element {position} is {a}, not {b}, {context}");
        }
    }
    scheduled
}

fn arguments(function: &Function) -> Vec<Argument> {
    let mut state = 1_u64;
    let mut argument = |ty: &TensorType| {
        let shape: Vec<i64> = ty.shape.iter().map(|extent| function.sizes.hint(extent)).collect();
        let tensor = Tensor::empty(&Geometry::contiguous(ty.dtype, Device::Cpu, &shape)).unwrap();
        let next = |_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let bits = (state >> 40) as i64;
            if ty.dtype.is_float() {
                Scalar::Float(bits as f64 / f64::from(1 << 22) - 1.5)
            } else {
                Scalar::Int(bits % 5)
            }
        };
        tensor.write_scalars((0..shape.iter().product()).map(next)).unwrap();
        Argument::Tensor(tensor)
    };
    function.body.params.iter().map(|&param| argument(function.ty(param).as_tensor().unwrap())).collect()
}
