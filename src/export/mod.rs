//! Compiling a function ahead of time, into a program that the runtime alone can run.

mod cover;
mod function;
mod interval;
mod weights;

use std::collections::{BTreeMap, HashMap};

use primfuse_dialects::interrupt;
use primfuse_dialects::plan::{PlacedEntry, Slot};
use primfuse_dialects::{self as ir, CpuTarget, Device, Expr, Function, Module, Plan, Target, Targets, ensure, verify};
use primfuse_passes::{Lowerings, Pass, check_standalone, decompose, standalone};
use primfuse_runtime::Tensor;
use primfuse_runtime::saved::{Dimension, Interface, SavedProgram, Writer};

use self::cover::Domain;
use self::interval::Interval;
use crate::fork::delaying_forks;
use crate::{Error, Options, Result, cache, catch_panic, pipeline};

/// No machine holds a tensor of more elements, so sizes that would make one need no code. This is what bounds a
/// dimension that has no maximum.
const MAX_ELEMENTS: i64 = 1 << 40;

/// What to make of a function in [`export`]. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The machines to generate code for, none of which has to be present. Empty means this CPU.
    pub targets: Vec<Target>,
    /// The parameters to store in the file, by name. The others are the program's inputs.
    pub weights: Vec<(String, Tensor)>,
    /// The greatest value of each symbol that has one, by name. Narrower ranges need less code.
    pub maxima: BTreeMap<String, i64>,
    /// Allows rewrites that change results.
    pub fast_math: bool,
    /// The user's own refs, which come before the built-in ones.
    pub lowerings: Lowerings,
    /// Any text, which [`SavedProgram::note`] gives back.
    pub note: String,
}

/// Compiles `function` for every size that its symbols may take.
///
/// Its tensors move to each target's device, whichever their types name. An op that neither generated code nor a matrix
/// product can run is an error, and so is an update of an input.
pub fn export(function: &Function, options: &ExportOptions) -> Result<SavedProgram> {
    catch_panic(|| {
        delaying_forks(primfuse_passes::initialize);
        let module = Module::from(function.clone());
        verify(&module)?;
        ensure!(Pass::remaining(&module) == Pass::ALL, "cannot export a program that is already fused");
        let this_cpu = [Target::Cpu(CpuTarget::host())];
        let targets = if options.targets.is_empty() { &this_cpu[..] } else { &options.targets };
        let mut function = function::placed_on(function, Device::Cpu);
        let for_cpu = targets.iter().any(|target| matches!(target, Target::Cpu(_)));
        let weights = weights::lay_out(&mut function, &options.weights, for_cpu)?;
        function::copy_results(&mut function);

        let mut lowerings = options.lowerings.clone();
        lowerings.standalone = true;
        let dimensions = dimensions(&function, &options.maxima)?;
        let (typed, note) = (decompose(&function, &lowerings)?, options.note.clone());
        let is_complex = |&result: &ir::Value| typed.ty(result).dtype().is_some_and(ir::DType::is_complex);
        if typed.body.results.iter().any(is_complex) {
            return Err(ir::Error::unsupported("cannot export a complex result: return its `view_as_real`").into());
        }
        let mut writer = Writer::new(Interface { function: &typed, dimensions: dimensions.clone(), weights, note })?;
        for guard in &function.sizes.guards {
            ensure!(function.sizes.hint(guard) >= 0, "the guard {guard} is negative at the example's sizes");
            writer.require(guard, format!("sizes at which {guard} is not negative"))?;
        }
        let options = Options { fast_math: options.fast_math, lowerings, ..Options::default() };
        let exporter = Exporter { function, options, dimensions };
        for (position, target) in targets.iter().enumerate() {
            if !targets[..position].contains(target) {
                exporter.add_build(&mut writer, target)?;
            }
        }
        Ok(writer.finish()?)
    })
}

fn dimensions(function: &Function, maxima: &BTreeMap<String, i64>) -> Result<Vec<Dimension>> {
    for name in maxima.keys() {
        ensure!(function.sizes.symbols.iter().any(|(own, _)| *own.name == **name), "there is no size called `{name}`");
    }
    let dimension = |&(ref symbol, example): &(ir::Symbol, i64)| {
        let (min, max) = (symbol.min.unwrap_or(0).max(0), maxima.get(&*symbol.name).copied());
        let dimension = Dimension { name: symbol.name.to_string(), min, max, example };
        ensure!((min..=max.unwrap_or(i64::MAX)).contains(&example), "the example, {example}, is not {dimension}");
        Ok(dimension)
    };
    function.sizes.symbols.iter().map(dimension).collect()
}

struct Exporter {
    function: Function,
    options: Options,
    dimensions: Vec<Dimension>,
}

impl Exporter {
    fn add_build(&self, writer: &mut Writer, target: &Target) -> Result<()> {
        let plans = self.covering_plans(writer, target)?;
        // Most entries are the same in many variants.
        let (mut entries, mut positions) = (Vec::new(), HashMap::new());
        let mut intern = |placed: PlacedEntry| {
            interrupt::poll();
            *positions.entry(cache::key(&placed)).or_insert_with(|| {
                entries.push(placed);
                entries.len() - 1
            })
        };
        let mut variants = Vec::new();
        for plan in plans {
            let mut plan = standalone(plan, writer.params(), &self.function.sizes.symbols)?;
            let own = std::mem::take(&mut plan.entries).into_iter().map(&mut intern).collect();
            variants.push((plan, own));
        }
        let code = cache::code(&Vec::from_iter(&entries))?;
        Ok(writer.add_build(target, &Vec::from_iter(entries.into_iter().zip(code)), variants)?)
    }

    /// Plans for every size, the example's first.
    fn covering_plans(&self, writer: &mut Writer, target: &Target) -> Result<Vec<Plan>> {
        let device = if matches!(target, Target::Cpu(_)) { Device::Cpu } else { Device::Cuda(0) };
        let function = function::placed_on(&self.function, device);
        let compile = |point: &[i64]| -> Result<Plan> {
            let mut function = function.clone();
            function.sizes.symbols.iter_mut().zip(point).for_each(|((_, hint), value)| *hint = *value);
            let plan = pipeline::lower_for(function, &self.options, Targets::all(target.clone()), &[], |_, _| {})?.plan;
            check_standalone(&plan)?;
            Ok(plan)
        };
        let example: Vec<i64> = self.dimensions.iter().map(|dimension| dimension.example).collect();
        let mut plans = vec![compile(&example)?];
        let limits = memory_limits(&plans[0]);
        for limit in &limits {
            writer.require(limit, "tensors of at most 2^40 elements".into())?;
        }
        let range = |own: &Dimension| Interval { low: own.min.into(), high: own.max.unwrap_or(MAX_ELEMENTS).into() };
        let domain = Domain {
            symbols: function.sizes.symbols.iter().map(|(symbol, _)| symbol.clone()).collect(),
            ranges: self.dimensions.iter().map(range).collect(),
            conditions: [&function.sizes.guards[..], &limits].concat(),
            example,
        };
        cover::cover(&domain, vec![guards(&plans[0])], |point| {
            plans.push(compile(point).map_err(|error| self.at_sizes(error, point))?);
            Ok(guards(&plans[plans.len() - 1]))
        })?;
        Ok(plans)
    }

    /// Says at which sizes a program fails that compiles at the example's.
    fn at_sizes(&self, error: Error, point: &[i64]) -> Error {
        let Error::Program(error) = error else { return error };
        let values =
            self.dimensions.iter().zip(point).map(|(dimension, value)| format!("{} = {value}", dimension.name));
        let (values, cause) = (values.collect::<Vec<_>>().join(", "), error.message());
        let message = format!("{cause}; this is at {values}, which the ranges of the dynamic dimensions allow");
        ir::Error::unsupported(message).at(error.location()).into()
    }
}

fn guards(plan: &Plan) -> Vec<Expr> {
    plan.binding.guards.iter().map(|&guard| plan.expr(guard)).collect()
}

/// What is not negative while no tensor or dimension of `plan` exceeds [`MAX_ELEMENTS`].
fn memory_limits(plan: &Plan) -> Vec<Expr> {
    let buffers =
        plan.slots.iter().filter_map(|slot| if let Slot::Tensor(buffer) = slot { Some(buffer) } else { None });
    let sizes = buffers.map(|buffer| buffer.ty.numel()).chain(plan.symbols.iter().map(|(own, _)| own.clone().into()));
    let mut limits: Vec<Expr> =
        sizes.filter(|size| size.as_const().is_none()).map(|size| -size + MAX_ELEMENTS).collect();
    limits.sort();
    limits.dedup();
    limits
}
