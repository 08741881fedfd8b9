//! Putting the bodies of branches and loops into the plan that calls them.
//!
//! `primfuse.run_if_(updated, others, body)` runs the function with the number `body` if the first of `updated` is true,
//! and `primfuse.run_while_` for as long as it is. The function takes all those tensors, and updates the first list.

use primfuse_dialects::plan::{Body, OpaqueCall, Pointer, Reference, Region, SizeId, SizeTable, SlotId, Step};
use primfuse_dialects::{Attr, Error, Expr, Layout, Plan, Result, TensorType};
use rustc_hash::FxHashMap;

use super::{add_block, buffer};
use crate::schedule::STORAGE_ALIGNMENT;

/// A tensor that a body is called with.
pub struct BodyOperand {
    /// Its first element is the first of its memory.
    pub ty: TensorType,
    /// Whether its address is a multiple of 16 bytes.
    pub is_aligned: bool,
}

/// Replaces each call of a body with a [`Step::Body`]. `compile` gives the standalone plan of the body with a number,
/// whose inputs are these operands.
pub fn place_bodies<E: From<Error>>(
    mut plan: Plan,
    mut compile: impl FnMut(usize, &[BodyOperand]) -> Result<Plan, E>,
) -> Result<Plan, E> {
    if plan.calls.iter().all(|opaque| body_of(opaque).is_none()) {
        return Ok(plan);
    }
    let (mut sizes, mut views, mut updated) = (SizeTable::of(&plan), FxHashMap::default(), FxHashMap::default());
    for mut step in std::mem::take(&mut plan.steps) {
        let rename = |slot: &mut SlotId| *slot = *updated.get(slot).unwrap_or(slot);
        for reference in step.references() {
            match reference {
                Reference::Slot(slot) | Reference::Pointer(Pointer { region: Region::Slot(slot), .. }) => rename(slot),
                _ => {}
            }
        }
        match step {
            // What was freed may now live on under an earlier name.
            Step::Free(_) => continue,
            Step::View { slot, base, offset } => _ = views.insert(slot, (base, sizes.expr(offset))),
            Step::Call(index) => plan.calls[index].operands.iter_mut().for_each(rename),
            _ => {}
        }
        if let Step::Call(index) = step
            && let Some((number, repeats)) = body_of(&plan.calls[index])
        {
            let OpaqueCall { call, operands, results, .. } = plan.calls[index].clone();
            let same = |at| Some((results[at], operands[call.effects.as_ref()?.updated_by(at)?]));
            updated.extend((0..results.len()).filter_map(same));
            let placed = operands.iter().map(|&slot| operand(&plan, slot, views.get(&slot)));
            let (places, operands): (Vec<_>, Vec<_>) = placed.collect::<Result<_>>()?;
            let body = compile(number, &operands)?;
            let flag = Pointer { region: Region::Slot(places[0].0), offset: sizes.id(&places[0].1)? };
            let steps = adopt(&mut plan, &mut sizes, body, &places)?;
            step = Step::Body(Body { flag, repeats, steps });
        }
        plan.steps.push(step);
    }
    plan.outputs.iter_mut().for_each(|slot| *slot = *updated.get(slot).unwrap_or(slot));
    Ok(Plan { sizes: sizes.into_sizes(), ..plan })
}

/// The number of the body that the call runs, and whether it repeats.
fn body_of(OpaqueCall { call, operands, .. }: &OpaqueCall) -> Option<(usize, bool)> {
    let [_, _, Attr::Int(number)] = &call.args[..] else { return None };
    let repeats = match &*call.name {
        _ if operands.is_empty() => return None,
        "primfuse.run_if_.default" => false,
        "primfuse.run_while_.default" => true,
        _ => return None,
    };
    Some((number.as_const()?.try_into().ok()?, repeats))
}

/// The slot whose memory the tensor in `slot` lies in, with its offset there in bytes, and what a body knows of it.
fn operand(plan: &Plan, slot: SlotId, view: Option<&(SlotId, Expr)>) -> Result<((SlotId, Expr), BodyOperand)> {
    let (ty, (base, offset)) = (&buffer(plan, slot)?.ty, view.cloned().unwrap_or((slot, Expr::ZERO)));
    let bytes = offset * ty.dtype.size().min(buffer(plan, base)?.ty.dtype.size()) as i64;
    let layout = ty.layout.clone().ok_or_else(|| Error::invalid("a body's operand is not in memory"))?;
    let (ty, is_aligned) =
        (ty.with_layout(Layout { offset: Expr::ZERO, ..layout }), bytes.is_multiple_of(&STORAGE_ALIGNMENT.into()));
    Ok(((base, bytes), BodyOperand { ty, is_aligned }))
}

/// Gives `plan` the guards, code and scratch memory of `body`, and returns its steps for inputs in these `places`.
fn adopt(plan: &mut Plan, sizes: &mut SizeTable, mut body: Plan, places: &[(SlotId, Expr)]) -> Result<Vec<Step>> {
    let (mut steps, entries) = (std::mem::take(&mut body.steps), std::mem::take(&mut body.entries));
    let mut copies = |ids: &[SizeId]| ids.iter().map(|&id| sizes.id(&body.expr(id))).collect::<Result<Vec<_>>>();
    plan.binding.guards.extend(copies(&body.binding.guards)?);
    plan.bounds.extend(copies(&body.bounds)?);
    let (bytes, device) =
        (body.scratch_bytes.map_or(Expr::ZERO, |id| body.expr(id)), buffer(plan, places[0].0)?.ty.device);
    let scratch = (add_block(plan, sizes, bytes, device)?, Expr::ZERO);
    for reference in steps.iter_mut().flat_map(Step::references) {
        match reference {
            Reference::Size(size) => *size = sizes.id(&body.expr(*size))?,
            Reference::Pointer(pointer) => {
                let (slot, start) = if let Region::Input(at) = pointer.region { &places[at] } else { &scratch };
                *pointer =
                    Pointer { region: Region::Slot(*slot), offset: sizes.id(&(start + body.expr(pointer.offset)))? };
            }
            Reference::Entry(entry) => *entry += plan.entries.len(),
            Reference::Slot(_) => return Err(Error::invalid("a body needs a host")),
        }
    }
    plan.entries.extend(entries);
    Ok(steps)
}
