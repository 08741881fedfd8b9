//! Compiling a function ahead of time, into a program that the runtime alone can run.

mod cover;
mod function;
mod interval;
mod variants;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;

use primfuse_dialects::{self as ir, CpuTarget, Device, Function, Module, OpKind, Target, ensure, verify};
use primfuse_passes::{Lowerings, Pass, decompose, is_seed};
use primfuse_runtime::Tensor;
use primfuse_runtime::saved::{Dimension, Interface, SavedProgram, Writer};

use self::variants::Exporter;
use crate::fork::delaying_forks;
use crate::{Options, Result, catch_panic};

/// What to make of a function in [`export`]. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The machines to generate code for, none of which has to be present. Empty means this CPU.
    pub targets: Vec<Target>,
    /// The parameters to store in the file, by name. Those that the function updates become the program's state.
    /// The other parameters are its inputs.
    pub weights: Vec<(String, Tensor)>,
    /// The greatest value of each symbol that has one, by name. Narrower ranges need less code.
    pub maxima: BTreeMap<String, i64>,
    /// Allows rewrites that change results.
    pub fast_math: bool,
    /// The user's own refs, which come before the built-in ones.
    pub lowerings: Lowerings,
    /// Any text, which [`SavedProgram::note`] gives back.
    pub note: String,
    /// The symbols, by name, that are declared to be at least 1, but for which the function also holds at 0.
    #[doc(hidden)]
    pub may_be_zero: Vec<String>,
    /// What branches and loops run, by number. Each has the function's symbols.
    #[doc(hidden)]
    pub bodies: Vec<Function>,
}

/// Compiles `function` for every size that its symbols may take.
///
/// Its tensors move to each target's device, whichever their types name. An op that neither generated code nor a matrix
/// product can run is an error, and so is an update of an input.
pub fn export(function: &Function, options: &ExportOptions) -> Result<SavedProgram> {
    catch_panic(|| Ok(compile(function, options)?.finish()?))
}

/// As [`export`] and then [`SavedProgram::save`], but with no second copy of the weights in memory.
pub fn export_to_file(function: &Function, options: &ExportOptions, path: impl AsRef<Path>) -> Result<()> {
    catch_panic(|| Ok(compile(function, options)?.save(path.as_ref())?))
}

fn compile(function: &Function, options: &ExportOptions) -> Result<Writer> {
    delaying_forks(primfuse_passes::initialize);
    for function in options.bodies.iter().chain([function]) {
        let module = Module::from(function.clone());
        verify(&module)?;
        ensure!(Pass::remaining(&module) == Pass::ALL, "cannot export a program that is already fused");
    }
    let this_cpu = [Target::Cpu(CpuTarget::host())];
    let targets = if options.targets.is_empty() { &this_cpu[..] } else { &options.targets };
    let mut function = function::placed_on(function, Device::Cpu);
    let for_cpu = targets.iter().any(|target| matches!(target, Target::Cpu(_)));
    let mut weights = weights::lay_out(&mut function, &options.weights, for_cpu)?;
    function::copy_results(&mut function);

    let mut lowerings = options.lowerings.clone();
    lowerings.standalone = true;
    let (dimensions, typed) = (dimensions(&function, options)?, decompose(&function, &lowerings)?);
    let is_complex = |&result: &ir::Value| typed.ty(result).dtype().is_some_and(ir::DType::is_complex);
    if typed.body.results.iter().any(is_complex) {
        return Err(ir::Error::unsupported("cannot export a complex result: return its `view_as_real`").into());
    }
    for param in function::updated_params(&typed) {
        let name = typed.param_label(param);
        let refusal =
            format!("cannot export a program that updates `{name}`: return the new value, or make it a weight");
        weights.iter_mut().find(|own| own.param == param).ok_or(ir::Error::unsupported(refusal))?.is_updated = true;
    }
    let is_seeded = typed.body.ops.iter().any(|op| matches!(&op.kind, OpKind::Aten(call) if is_seed(call)));
    let note = options.note.clone();
    let mut writer =
        Writer::new(Interface { function: &typed, dimensions: dimensions.clone(), weights, is_seeded, note })?;
    for guard in &function.sizes.guards {
        ensure!(function.sizes.hint(guard) >= 0, "the guard {guard} is negative at the example's sizes");
        writer.require(guard, format!("sizes at which {guard} is not negative"))?;
    }
    let compiled_with = Options { fast_math: options.fast_math, lowerings, ..Options::default() };
    let exporter = Exporter { function, bodies: &options.bodies, options: compiled_with, dimensions };
    for (position, target) in targets.iter().enumerate() {
        if !targets[..position].contains(target) {
            exporter.add_build(&mut writer, target)?;
        }
    }
    Ok(writer)
}

fn dimensions(
    function: &Function,
    ExportOptions { maxima, may_be_zero, .. }: &ExportOptions,
) -> Result<Vec<Dimension>> {
    for name in maxima.keys() {
        ensure!(function.sizes.symbols.iter().any(|(own, _)| *own.name == **name), "there is no size called `{name}`");
    }
    let dimension = |&(ref symbol, example): &(ir::Symbol, i64)| {
        let min = symbol.min.filter(|_| may_be_zero.iter().all(|name| **name != *symbol.name));
        let (min, max) = (min.unwrap_or(0).max(0), maxima.get(&*symbol.name).copied());
        let dimension = Dimension { name: symbol.name.to_string(), min, max, example };
        ensure!((min..=max.unwrap_or(i64::MAX)).contains(&example), "the example, {example}, is not {dimension}");
        Ok(dimension)
    };
    function.sizes.symbols.iter().map(dimension).collect()
}
