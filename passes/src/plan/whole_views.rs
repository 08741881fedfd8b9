//! Allocating a tensor in the form in which the host will see it.
//!
//! A product's result is a matrix, but is saved as a batch of them, and a copy of weights is saved transposed. Making
//! such a view costs the host as much as allocating its base did.

use primfuse_dialects::plan::{Buffer, Pointer, Reference, Region, Slot, SlotId, Step};
use primfuse_dialects::{Expr, Plan, Result};
use rustc_hash::FxHashMap;

use super::{buffer, is_given, lifetimes, span};

/// `plan`, in which a view of all of an allocation takes its place, if the host sees that allocation only through views.
pub(super) fn allocate_whole_views(mut plan: Plan) -> Result<Plan> {
    let views = whole_views(&plan)?;
    if views.is_empty() {
        return Ok(plan);
    }
    for (&base, &view) in &views {
        let Buffer { ty, shape, strides, .. } = buffer(&plan, view)?.clone();
        plan.slots[view] = Slot::Tensor(Buffer { ty, shape, strides, ..buffer(&plan, base)?.clone() });
    }
    plan.steps.retain(|step| match step {
        Step::View { slot, base, .. } => views.get(base) != Some(slot),
        step => !matches!(step, Step::Free(_)),
    });
    for reference in plan.steps.iter_mut().flat_map(Step::references) {
        let slot = match reference {
            Reference::Slot(slot) => slot,
            Reference::Pointer(Pointer { region: Region::Slot(slot), .. }) => slot,
            _ => continue,
        };
        *slot = views.get(slot).copied().unwrap_or(*slot);
    }
    lifetimes::free_after_last_use(&mut plan);
    Ok(plan)
}

/// For each allocation that has one, the first view that can stand in for it.
fn whole_views(plan: &Plan) -> Result<FxHashMap<SlotId, SlotId>> {
    let (mut is_hidden, mut views) = (vec![false; plan.slots.len()], FxHashMap::default());
    for step in &plan.steps {
        match *step {
            Step::Allocate(slot) => is_hidden[slot] = true,
            Step::Call(index) => plan.calls[index].operands.iter().for_each(|&slot| is_hidden[slot] = false),
            _ => {}
        }
    }
    plan.outputs.iter().for_each(|&slot| is_hidden[slot] = false);
    for step in &plan.steps {
        let &Step::View { slot, base, offset } = step else { continue };
        let (view, whole) = (buffer(plan, slot)?, buffer(plan, base)?);
        let is_whole =
            plan.expr(offset) == Expr::ZERO && view.ty.dtype == whole.ty.dtype && span(&view.ty) == span(&whole.ty);
        let is_known = view.shape.iter().chain(&view.strides).all(|&size| is_given(plan, &plan.expr(size)));
        if is_hidden[base] && is_whole && is_known {
            views.entry(base).or_insert(slot);
        }
    }
    Ok(views)
}
