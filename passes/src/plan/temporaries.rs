//! Gathering a call's small temporaries into one block, so that the host allocates once for all of them.
//!
//! Large ones keep their own allocations. Their kernels take far longer than allocating does, and the host can give
//! them memory that inputs and results leave behind during the call, which a block could not.

use std::collections::BTreeMap;

use primfuse_dialects::plan::{Reference, Region, SizeTable, SlotId, Step};
use primfuse_dialects::{Atom, Device, Expr, Plan, Result, Sizes};
use rustc_hash::FxHashMap;

use super::scratch::{self, Request};
use super::{add_block, buffer, lifetimes};

/// A GPU moves a tensor of this size in about the time that its host takes to allocate and free it.
const MAX_MEMBER_BYTES: i64 = 8 << 20;
/// This bounds what a block adds to a call's peak. From 32 MiB on, glibc would also map new pages for every call.
const MAX_BLOCK_BYTES: i64 = 30 << 20;
const MIN_MEMBERS: usize = 4;

/// `plan`, with a block for each device that has enough small tensors which the host never sees.
pub fn gather_temporaries(mut plan: Plan) -> Result<Plan> {
    let (example, mut sizes) = (Sizes { symbols: plan.symbols.clone(), guards: Vec::new() }, SizeTable::of(&plan));
    // For each member, its block and its offset there.
    let mut places = FxHashMap::default();
    for (device, members) in temporaries(&plan)? {
        let Some(Block { members, bytes }) = Block::of(members, &example) else { continue };
        let block = add_block(&mut plan, &mut sizes, bytes, device)?;
        places.extend(members.into_iter().map(|(slot, offset)| (slot, (block, offset))));
    }
    if places.is_empty() {
        return Ok(plan);
    }
    let mut is_allocated = vec![false; plan.slots.len()];
    for mut step in std::mem::take(&mut plan.steps) {
        for reference in step.references() {
            match reference {
                Reference::Slot(slot) => *slot = places.get(slot).map_or(*slot, |&(block, _)| block),
                Reference::Pointer(pointer) => {
                    if let Some((block, start)) = pointer.region.slot().and_then(|slot| places.get(&slot)) {
                        pointer.offset = sizes.id(&(start + sizes.expr(pointer.offset)))?;
                        pointer.region = Region::Slot(*block);
                    }
                }
                Reference::Size(_) | Reference::Entry(_) => {}
            }
        }
        match step {
            Step::Free(_) => {}
            Step::Allocate(slot) if std::mem::replace(&mut is_allocated[slot], true) => {}
            _ => plan.steps.push(step),
        }
    }
    plan.sizes = sizes.into_sizes();
    lifetimes::free_after_last_use(&mut plan);
    Ok(plan)
}

/// For each device, the tensors that only kernels and products use, and whose sizes the inputs give.
fn temporaries(plan: &Plan) -> Result<BTreeMap<Device, Vec<(SlotId, Request)>>> {
    let (mut is_shown, mut last_uses) = (vec![false; plan.slots.len()], vec![0; plan.slots.len()]);
    plan.outputs.iter().for_each(|&slot| is_shown[slot] = true);
    for (time, step) in plan.steps.iter().enumerate() {
        match step {
            Step::View { .. } | Step::Call(_) => step.slots(&plan.calls).iter().for_each(|&slot| is_shown[slot] = true),
            Step::Free(slot) => last_uses[*slot] = time,
            _ => {}
        }
    }
    let given: Vec<_> = plan.binding.solutions.iter().map(|solution| &plan.symbols[solution.symbol].0).collect();
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (time, step) in plan.steps.iter().enumerate() {
        let &Step::Allocate(slot) = step else { continue };
        let buffer = buffer(plan, slot)?;
        let bytes = plan.expr(buffer.reach.end) * buffer.ty.dtype.size() as i64;
        let comes_later = bytes.contains(|atom| matches!(atom, Atom::Symbol(symbol) if !given.contains(&symbol)));
        if !is_shown[slot] && !buffer.overreaches && !comes_later {
            found.entry(buffer.ty.device).or_default().push((slot, Request { bytes, life: time..=last_uses[slot] }));
        }
    }
    Ok(found)
}

struct Block {
    /// Each with its offset.
    members: Vec<(SlotId, Expr)>,
    bytes: Expr,
}

impl Block {
    /// Leaves the largest candidates out until the others fit.
    fn of(mut candidates: Vec<(SlotId, Request)>, example: &Sizes) -> Option<Self> {
        let mut limit = MAX_MEMBER_BYTES;
        loop {
            candidates.retain(|(_, request)| example.hint(&request.bytes) <= limit);
            if candidates.len() < MIN_MEMBERS {
                return None;
            }
            let (offsets, bytes) = scratch::place(candidates.iter().map(|(_, request)| request), example);
            if example.hint(&bytes) <= MAX_BLOCK_BYTES {
                return Some(Self { members: candidates.iter().map(|&(slot, _)| slot).zip(offsets).collect(), bytes });
            }
            limit /= 2;
        }
    }
}
