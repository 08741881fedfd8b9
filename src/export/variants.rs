//! Compiling the variants of one build.

use std::collections::HashMap;

use primfuse_dialects::plan::{PlacedEntry, Region, SizeTable, Slot};
use primfuse_dialects::{self as ir, Device, Expr, Function, OpKind, Plan, Target, Targets, Type, ensure, interrupt};
use primfuse_passes::{BodyOperand, place_bodies, standalone};
use primfuse_runtime::saved::{Dimension, Writer};

use super::cover::{self, Domain};
use super::function;
use super::interval::Interval;
use crate::{Error, Options, Result, cache, pipeline};

/// No machine holds a tensor of more elements, so sizes that would make one need no code. This is what bounds a
/// dimension that has no maximum.
const MAX_ELEMENTS: i64 = 1 << 40;

/// Each such dimension may double the variants.
const MAX_DIMENSIONS_PINNED_AT_ONE: usize = 2;

pub(super) struct Exporter<'e> {
    pub function: Function,
    pub bodies: &'e [Function],
    pub options: Options,
    pub dimensions: Vec<Dimension>,
}

impl Exporter<'_> {
    pub fn add_build(&self, writer: &mut Writer, target: &Target) -> Result<()> {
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
        for mut plan in plans {
            let own = std::mem::take(&mut plan.entries).into_iter().map(&mut intern).collect();
            variants.push((plan, own));
        }
        let code = cache::code(&Vec::from_iter(&entries))?;
        Ok(writer.add_build(target, &Vec::from_iter(entries.into_iter().zip(code)), variants)?)
    }

    /// Standalone plans for every size, the example's first.
    fn covering_plans(&self, writer: &mut Writer, target: &Target) -> Result<Vec<Plan>> {
        let (params, seed, sizes) = (writer.params().to_vec(), writer.seed(), &self.function.sizes);
        let finish = |plan: Plan| -> Result<Plan> { Ok(standalone(plan, &params, seed, &sizes.symbols)?) };
        let example: Vec<i64> = self.dimensions.iter().map(|dimension| dimension.example).collect();
        let first = self.compile(target, &example)?;
        let limits = memory_limits(&first);
        for limit in &limits {
            writer.require(limit, "tensors of at most 2^40 elements".into())?;
        }
        let range = |own: &Dimension| Interval { low: own.min.into(), high: own.max.unwrap_or(MAX_ELEMENTS).into() };
        let domain = Domain {
            symbols: sizes.symbols.iter().map(|(symbol, _)| symbol.clone()).collect(),
            ranges: self.dimensions.iter().map(range).collect(),
            conditions: [&sizes.guards[..], &limits].concat(),
            example,
        };
        let mut plans = vec![finish(first)?];
        cover::cover(&domain, vec![guards(&plans[0])], |point| {
            plans.push(self.compile(target, point).and_then(finish).map_err(|error| self.at_sizes(error, point))?);
            Ok(guards(&plans[plans.len() - 1]))
        })?;
        Ok(plans)
    }

    fn compile(&self, target: &Target, point: &[i64]) -> Result<Plan> {
        let mut plan = self.lower(&self.function, target, point, &[])?;
        let mut sizes = SizeTable::of(&plan);
        for (at, ((symbol, _), &value)) in self.function.sizes.symbols.iter().zip(point).enumerate() {
            let (size, least) = (Expr::from(symbol.clone()), self.least_unpinned(at));
            let limits = if value < least { vec![&size - value, -size + value] } else { vec![size - least] };
            if least > self.dimensions[at].min {
                plan.binding
                    .guards
                    .splice(..0, limits.iter().map(|own| sizes.id(own)).collect::<ir::Result<Vec<_>>>()?);
            }
        }
        Ok(Plan { sizes: sizes.into_sizes(), ..plan })
    }

    /// Each size of a dimension beneath this has variants of its own, in which it is a constant. That holds for 0 beneath
    /// a declared minimum, which code may rely on, and for 1: one token or one image is common, and needs other kernels.
    fn least_unpinned(&self, dimension: usize) -> i64 {
        let mut ops = self.bodies.iter().chain([&self.function]).flat_map(|function| &function.body.ops);
        let pins_one = self.dimensions.len() <= MAX_DIMENSIONS_PINNED_AT_ONE
            && self.dimensions[dimension].example > 1
            && ops.all(|op| matches!(op.kind, OpKind::Aten(_)));
        self.function.sizes.symbols[dimension].0.min.map_or(0, |min| if min == 1 && pins_one { 2 } else { min })
    }

    /// The plan of `function` for the sizes at `point`, with those of its bodies inside it.
    fn lower(&self, function: &Function, target: &Target, point: &[i64], misaligned: &[usize]) -> Result<Plan> {
        let device = if matches!(target, Target::Cpu(_)) { Device::Cpu } else { Device::Cuda(0) };
        let pinned: Vec<bool> = (0..point.len()).map(|at| point[at] < self.least_unpinned(at)).collect();
        let function = function::at_sizes(function::placed_on(function, device), point, &pinned);
        let plan =
            pipeline::lower_for(function, &self.options, Targets::all(target.clone()), misaligned, |_, _| {})?.plan;
        place_bodies(plan, |number, operands| self.lower_body(number, operands, target, point))
    }

    fn lower_body(&self, number: usize, operands: &[BodyOperand], target: &Target, point: &[i64]) -> Result<Plan> {
        let body = self.bodies.get(number).filter(|body| body.body.params.len() == operands.len());
        let mut body =
            body.ok_or_else(|| ir::Error::invalid(format!("there is no body {number} for this call")))?.clone();
        ensure!(body.sizes.symbols == self.function.sizes.symbols, "body {number} has symbols of its own");
        for (param, operand) in body.body.params.iter().zip(operands) {
            body.types[param.index()] = operand.ty.clone().into();
        }
        // It may use a size that none of its tensors has.
        for (symbol, _) in &self.function.sizes.symbols {
            let param = body.new_value(Type::Size(symbol.clone().into()));
            body.body.params.push(param);
        }
        body.param_names.resize(body.body.params.len(), String::new());
        let misaligned: Vec<usize> = (0..operands.len()).filter(|&at| !operands[at].is_aligned).collect();
        let inputs: Vec<Region> = (0..operands.len()).map(Region::Input).collect();
        Ok(standalone(self.lower(&body, target, point, &misaligned)?, &inputs, None, &body.sizes.symbols)?)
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
