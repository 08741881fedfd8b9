//! Running one program at one stage, and comparing it with the interpreter.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fastrand::Rng;
use primfuse::codegen;
use primfuse::ir::{
    CpuTarget, DType, Device, Function, GpuTarget, Module, OpKind, Scalar, ScalarOp, Sizes, Target, Targets, Type,
    parse,
};
use primfuse::passes::{self, Pass, PassManager};
use primfuse::runtime::{self, Argument, Executable, Geometry, Kernel, Refusal, Tensor, interpret, refuse_opaque};

use crate::program::Program;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Simplified,
    Cpu,
    Simulator,
    /// An unsound rewrite, to show that the search finds one.
    Sabotaged,
}

/// Describes how `program` goes wrong at `stage`, at its hinted sizes or at others that its guards allow, or else
/// returns how many runs were compared. There are none if it does not decompose or faults, as it may once shrunk.
pub fn check(program: &Program, stage: Stage) -> std::result::Result<usize, String> {
    let Ok(function) = program.decomposed(&program.results) else { return Ok(0) };
    let outcome = catch_unwind(AssertUnwindSafe(|| compare_runs(program, &function, stage)));
    outcome.map_err(|_| "the compiler panicked".to_string())?.map_err(|error| error.to_string())
}

fn compare_runs(program: &Program, function: &Function, stage: Stage) -> Result<usize> {
    let compiled = compile(program, function, stage)?;
    let (mut sizes, mut random, mut compared) = (function.sizes.clone(), Rng::with_seed(program.seed), 0);
    for &step in if program.hints.is_empty() { &[0][..] } else { &[0, 1, 8] } {
        for ((_, value), hint) in sizes.symbols.iter_mut().zip(&program.hints) {
            *value = (hint - step * random.i64(-1..4)).max(2);
        }
        let pristine = inputs(program, function, &sizes)?;
        let (expected_inputs, actual_inputs) = (copy(&pristine)?, copy(&pristine)?);
        let Ok(expected) = interpret(function, &expected_inputs, &mut refuse_opaque) else { continue };
        let actual = match compiled(&actual_inputs) {
            Err(runtime::Error::Refused(Refusal::Guard { .. })) if step > 0 => continue,
            outcome => outcome?,
        };
        let names = program.results.iter().chain(program.params.iter().map(|(name, _)| name));
        for (name, pair) in names.zip(actual.iter().chain(&actual_inputs).zip(expected.iter().chain(&expected_inputs)))
        {
            let mut outcome = compare(pair, 0.0);
            if outcome.is_err() && !program.is_exact(name) {
                outcome = compare(pair, slack(program, &copy(&pristine)?)?);
            }
            outcome.map_err(|error| format!("{name} {error}, with sizes {:?}", hints(&sizes)))?;
        }
        compared += 1;
    }
    Ok(compared)
}

fn copy(arguments: &[Argument]) -> Result<Vec<Argument>> {
    let copy = |argument: &Argument| match argument {
        Argument::Tensor(tensor) => Ok(tensor.to_device(Device::Cpu)?.into()),
        other => Ok(other.clone()),
    };
    arguments.iter().map(copy).collect()
}

type Compiled = Box<dyn Fn(&[Argument]) -> runtime::Result<Vec<Argument>>>;

fn compile(program: &Program, function: &Function, stage: Stage) -> Result<Compiled> {
    let target = match stage {
        Stage::Simulator if program.seed.is_multiple_of(4) => Target::Gpu(GpuTarget { sm: 80, multiprocessors: 2 }),
        Stage::Simulator => Target::Gpu(GpuTarget::typical(90)),
        _ => Target::Cpu(CpuTarget { vector_bytes: CpuTarget::host().vector_bytes.min(16 << (program.seed % 3)) }),
    };
    let is_offset =
        |ty: &Type| ty.as_tensor().and_then(|ty| ty.layout.as_ref()).is_some_and(|layout| layout.offset != 0);
    let params = &function.body.params;
    let misaligned_inputs = (0..params.len()).filter(|&at| is_offset(function.ty(params[at]))).collect();
    let mut manager = PassManager { misaligned_inputs, ..PassManager::new(Targets::all(target)) };
    let mut module = manager.run(Pass::Simplify, &Module::from(function.clone()))?;
    if let Stage::Simplified | Stage::Sabotaged = stage {
        let mut simplified = module.main()?.clone();
        for op in simplified.body.ops.iter_mut().filter(|_| stage == Stage::Sabotaged) {
            if op.kind == OpKind::from(ScalarOp::Sub) {
                op.operands.reverse();
            }
        }
        return Ok(Box::new(move |inputs| interpret(&simplified, inputs, &mut refuse_opaque)));
    }
    for pass in [Pass::Fuse, Pass::Schedule] {
        module = manager.run(pass, &module)?;
        let text = module.to_string();
        if parse(&text, pass.name())?.to_string() != text {
            return Err(format!("the text after {} does not print back as it was read", pass.name()).into());
        }
    }
    let plan = passes::plan(&module, &manager.targets)?;
    let executable = if stage == Stage::Simulator {
        Executable::simulated(plan)?
    } else {
        let mut kernels = Vec::new();
        for placed in &plan.entries {
            kernels.push(Arc::new(Kernel::load(placed, &codegen::compile(&placed.entry, &placed.target)?)?));
        }
        // SAFETY: the kernels are the scheduler's, generated for these entries.
        unsafe { Executable::new(plan, kernels) }?
    };
    Ok(Box::new(move |inputs| executable.call(inputs)))
}

/// The same on every call, and for each parameter whichever others there are.
fn inputs(program: &Program, function: &Function, sizes: &Sizes) -> Result<Vec<Argument>> {
    let input = |(name, &param): (&String, _)| {
        let ty = match function.ty(param) {
            Type::Tensor(ty) => ty,
            Type::Size(size) => return Ok(sizes.hint(size).into()),
            other => return Err(format!("no input is a {other}").into()),
        };
        let layout = ty.layout.as_ref().ok_or("an input has a layout")?;
        let [shape, strides] =
            [&ty.shape, &layout.strides].map(|dims| dims.iter().map(|dim| sizes.hint(dim)).collect());
        let (geometry, offset) =
            (Geometry { dtype: ty.dtype, device: Device::Cpu, shape, strides }, sizes.hint(&layout.offset));
        let storage = Tensor::empty(&Geometry::contiguous(ty.dtype, Device::Cpu, &[offset + geometry.span()]))?;
        let mut random =
            Rng::with_seed(name.bytes().fold(program.seed, |seed, byte| seed.wrapping_mul(257) ^ u64::from(byte)));
        let has_extremes = random.usize(..5) == 0;
        storage.write_scalars((0..storage.shape()[0]).map(|_| element(&mut random, ty.dtype, has_extremes)))?;
        Ok(storage.as_strided(&geometry.shape, &geometry.strides, offset)?.into())
    };
    function.param_names.iter().zip(&function.body.params).map(input).collect()
}

fn element(random: &mut Rng, dtype: DType, has_extremes: bool) -> Scalar {
    match random.usize(..if has_extremes { 100 } else { 96 }) {
        96 => Scalar::lowest(dtype),
        97 => Scalar::highest(dtype),
        98 if dtype.is_float() => Scalar::Float(f64::NAN),
        99 if dtype.is_float() => Scalar::Float(-0.0),
        _ if dtype == DType::Bool => Scalar::Bool(random.bool()),
        _ if dtype.is_float() => Scalar::Float(f64::from(random.i32(-32..=32)) / 16.0),
        _ => Scalar::Int(random.i64(-20..=20)),
    }
}

/// How far rounding may move an inexact result: a few ulps, in the coarsest dtype, of the largest float computed.
fn slack(program: &Program, inputs: &[Argument]) -> Result<f64> {
    let params = program.params.iter().map(|(name, _)| name.clone());
    let everything: Vec<String> = params.chain(program.lines.iter().map(|line| line.name.clone())).collect();
    let values = interpret(&program.decomposed(&everything)?, inputs, &mut refuse_opaque)?;
    let (mut largest, mut precision) = (1.0, 0.0);
    for tensor in values.iter().filter_map(|value| value.tensor().ok()).filter(|tensor| tensor.dtype().is_float()) {
        let magnitudes = tensor.to_scalars()?.into_iter().map(|value| value.as_f64().abs());
        largest = magnitudes.filter(|magnitude| magnitude.is_finite()).fold(largest, f64::max);
        precision = f64::max(
            precision,
            match tensor.dtype() {
                DType::BF16 => 3e-2,
                DType::F16 => 4e-3,
                DType::F32 => 1e-4,
                _ => 1e-11,
            },
        );
    }
    Ok(largest * precision)
}

fn compare(pair: (&Argument, &Argument), slack: f64) -> Result<()> {
    let (Argument::Tensor(actual), Argument::Tensor(expected)) = pair else { return Ok(()) };
    if actual.geometry() != expected.geometry() {
        return Err(format!("is {actual:?}, not {expected:?}").into());
    }
    if actual.to_bytes()? == expected.to_bytes()? {
        return Ok(());
    }
    for (position, (actual, expected)) in actual.to_scalars()?.into_iter().zip(expected.to_scalars()?).enumerate() {
        // This lets the two zeros pass for each other, as the sign of a maximum of both is open.
        let is_close = matches!((actual, expected), (Scalar::Float(a), Scalar::Float(b)) if (a - b).abs() <= slack);
        if actual != expected && !is_close {
            return Err(format!("has {actual} at element {position}, not {expected}").into());
        }
    }
    Ok(())
}

fn hints(sizes: &Sizes) -> Vec<i64> {
    sizes.symbols.iter().map(|&(_, hint)| hint).collect()
}
