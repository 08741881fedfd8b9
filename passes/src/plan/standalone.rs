//! Rewriting a plan so that it needs no host's objects, and can be saved.
//!
//! Products become steps, and each tensor becomes a fixed place in memory that the caller lends: an input, a weight,
//! the state, an output, or the scratch block.

use std::path::Path;

use primfuse_dialects::plan::{Binding, Buffer, OpaqueCall, Reference, Region, SizeId, SizeTable, Slot, SlotId, Step};
use primfuse_dialects::{Attr, Call, Error, Expr, Location, Plan, Result, Sizes, Symbol};

use super::scratch::{self, Request};
use super::{buffer, is_row_major, take_products};

/// Whether the call draws the seed that all of a program's random numbers come from.
pub fn is_seed(call: &Call) -> bool {
    let [Attr::Int(low), Attr::Int(high), Attr::List(shape)] = &call.args[..] else { return false };
    &*call.name == "aten.randint.low" && *low == i64::MIN && *high == i64::MAX && shape.is_empty()
}

/// The plan that does what `plan` does in lent memory. Its parameters lie in `params`, its seed in `seed`, and the
/// caller gives the values of `symbols`. It may need only generated kernels, matrix products and placed bodies.
pub fn standalone(plan: Plan, params: &[Region], seed: Option<Region>, symbols: &[(Symbol, i64)]) -> Result<Plan> {
    let plan = take_products(plan)?;
    let mut places: Vec<_> = params.iter().map(|&region| Some((region, Expr::ZERO))).collect();
    places.resize(plan.slots.len(), None);
    for step in &plan.steps {
        let Step::Call(index) = *step else { continue };
        let OpaqueCall { call, results, location, .. } = &plan.calls[index];
        let refusal = match (is_seed(call), seed) {
            (true, Some(region)) => {
                places[results[0]] = Some((region, Expr::ZERO));
                continue;
            }
            (true, None) => "cannot export random numbers inside a branch or a loop: draw them before it".into(),
            (false, _) => format!("cannot export `{}`: only PyTorch can run it; do that outside the module", call.name),
        };
        return Err(Error::unsupported(refusal).at(location));
    }
    let mut placer = Placer { plan: &plan, sizes: SizeTable::new(symbols), places };
    // First, so that choosing among variants evaluates only the start of each table.
    let binding = Binding { solutions: Vec::new(), guards: placer.ids(&plan.binding.guards)? };
    let output_shapes = placer.place_outputs()?;
    let scratch_bytes = Some(placer.place_scratch()?);
    let mut steps = Vec::new();
    for step in &plan.steps {
        match step {
            Step::Allocate(_) | Step::View { .. } | Step::Size(_) | Step::Call(_) | Step::Free(_) => {}
            Step::Capture { .. } => return Err(Error::unsupported("cannot export a program on two devices")),
            _ => steps.push(placer.relocated(step.clone())?),
        }
    }
    let bounds = placer.bounds()?;
    let (symbols, sizes, entries) = (symbols.to_vec(), placer.sizes.into_sizes(), plan.entries);
    Ok(Plan { sizes, binding, bounds, output_shapes, scratch_bytes, steps, symbols, entries, ..Plan::default() })
}

struct Placer<'p> {
    plan: &'p Plan,
    /// Those of the new plan.
    sizes: SizeTable,
    /// For each slot, its region and its offset there in bytes.
    places: Vec<Option<(Region, Expr)>>,
}

impl Placer<'_> {
    /// Has steps write straight into the caller's tensors, and returns their shapes.
    fn place_outputs(&mut self) -> Result<Vec<Vec<SizeId>>> {
        let (plan, mut shapes) = (self.plan, Vec::new());
        for (position, &slot) in plan.outputs.iter().enumerate() {
            let buffer = buffer(plan, slot)?;
            let is_view = plan.steps.iter().any(|step| matches!(*step, Step::View { slot: own, .. } if own == slot));
            if is_view || self.places[slot].is_some() || !is_row_major(&buffer.ty) {
                return Err(Error::invalid(format!("output {position} is not a new row-major tensor")));
            }
            self.places[slot] = Some((Region::Output(position), Expr::ZERO));
            shapes.push(self.ids(&buffer.shape)?);
        }
        Ok(shapes)
    }

    /// Places every other buffer that a step points into, and returns the bytes that they take.
    fn place_scratch(&mut self) -> Result<SizeId> {
        let plan = self.plan;
        let (mut first_uses, mut last_uses) = (Vec::new(), vec![None; plan.slots.len()]);
        for (time, step) in plan.steps.iter().enumerate() {
            for reference in step.clone().references() {
                if let Reference::Pointer(pointer) = reference
                    && let Some(slot) = pointer.region.slot().filter(|&slot| self.places[slot].is_none())
                    && last_uses[slot].replace(time).is_none()
                {
                    first_uses.push((slot, time));
                }
            }
        }
        let request = |&(slot, first): &(SlotId, usize)| {
            let buffer = buffer(plan, slot)?;
            let bytes = plan.expr(buffer.reach.end) * buffer.ty.dtype.size() as i64;
            Ok(Request { bytes, life: first..=last_uses[slot].unwrap_or(first) })
        };
        let requests = first_uses.iter().map(request).collect::<Result<Vec<_>>>()?;
        let (offsets, total) = scratch::place(&requests, &Sizes { symbols: plan.symbols.clone(), guards: Vec::new() });
        for (&(slot, _), offset) in first_uses.iter().zip(offsets) {
            self.places[slot] = Some((Region::Scratch, offset));
        }
        self.sizes.id(&total)
    }

    /// `step`, with its tensors in their places and its sizes in the new table.
    fn relocated(&mut self, mut step: Step) -> Result<Step> {
        let misplaced = || Error::invalid("a tensor is not in memory");
        for reference in step.references() {
            match reference {
                Reference::Size(size) => *size = self.sizes.id(&self.plan.expr(*size))?,
                Reference::Pointer(pointer) => {
                    let place = pointer.region.slot().and_then(|slot| self.places[slot].as_ref());
                    let (region, start) = place.ok_or_else(misplaced)?;
                    pointer.offset = self.sizes.id(&(start + self.plan.expr(pointer.offset)))?;
                    pointer.region = *region;
                }
                Reference::Entry(_) => {}
                Reference::Slot(_) => return Err(misplaced()),
            }
        }
        if let Step::Launch(launch) = &mut step {
            launch.location = portable(&launch.location);
        }
        Ok(step)
    }

    /// What must not be negative for every view to lie inside its tensor, where the compiler could not prove it.
    fn bounds(&mut self) -> Result<Vec<SizeId>> {
        let (plan, mut slacks) = (self.plan, Vec::new());
        slacks.extend(plan.bounds.iter().map(|&slack| plan.expr(slack)));
        for (slot, place) in plan.slots.iter().zip(&self.places) {
            if let (Slot::Tensor(buffer @ Buffer { overreaches: true, .. }), Some((region, _))) = (slot, place) {
                slacks.push(plan.expr(buffer.reach.start));
                // Scratch buffers are as long as their views reach.
                slacks.extend((*region != Region::Scratch).then(|| buffer.ty.numel() - plan.expr(buffer.reach.end)));
            }
        }
        slacks.retain(|slack| !slack.is_non_negative());
        slacks.sort();
        slacks.dedup();
        slacks.iter().map(|slack| self.sizes.id(slack)).collect()
    }

    fn ids(&mut self, ids: &[SizeId]) -> Result<Vec<SizeId>> {
        ids.iter().map(|&id| self.sizes.id(&self.plan.expr(id))).collect()
    }
}

/// Only the file's own name and the line are kept: its folders say nothing on another machine.
fn portable(location: &Location) -> Location {
    let name = location.file.as_deref().and_then(|file| Path::new(file).file_name());
    Location { file: name.map(|name| name.to_string_lossy().into()), line: location.line, ..Location::default() }
}
