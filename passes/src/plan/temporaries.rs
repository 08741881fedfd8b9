//! Gathering a call's small temporaries into one block, so that the host allocates once for all of them.
//!
//! Large ones keep their own allocations. Their kernels take far longer than allocating does, and the host can give
//! them memory that inputs and results leave behind during the call, which a block could not.

use std::collections::BTreeMap;

use primfuse_dialects::plan::{Buffer, Reference, Region, SizeTable, SlotId, Step};
use primfuse_dialects::{Device, Expr, Plan, Result, Sizes};
use rustc_hash::{FxHashMap, FxHashSet};

use super::scratch::{self, Request};
use super::{add_block, buffer, is_given, lifetimes};

/// This bounds what a block adds to a call's peak. From 32 MiB on, glibc would also map new pages for every call.
const MAX_BLOCK_BYTES: i64 = 30 << 20;
/// On a GPU it may also add this fraction of what the call leaves allocated, as a forward graph's saved tensors are.
const SHARE_OF_RESULTS: i64 = 32;
/// A member takes about this fraction of a block at most. A GPU moves 8 MiB in about the time that its host allocates them.
const SHARE_OF_BLOCK: i64 = 4;
const MIN_MEMBERS: usize = 4;

/// `plan`, with a block for each device that has enough small tensors which the host never sees.
pub(super) fn gather_temporaries(mut plan: Plan) -> Result<Plan> {
    let (example, mut sizes) = (Sizes { symbols: plan.symbols.clone(), guards: Vec::new() }, SizeTable::of(&plan));
    // For each member, its block and its offset there.
    let mut places = FxHashMap::default();
    for (device, members) in temporaries(&plan)? {
        let room = room(&plan, device, &example)?;
        let Some(Block { members, bytes }) = Block::of(members, room, &example) else { continue };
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

/// The most bytes that the block for `device` may have.
fn room(plan: &Plan, device: Device, example: &Sizes) -> Result<i64> {
    let (outputs, mut left_allocated) = (FxHashSet::from_iter(&plan.outputs), 0i64);
    for step in plan.steps.iter().filter(|_| device != Device::Cpu) {
        if let &Step::Allocate(slot) = step
            && outputs.contains(&slot)
            && buffer(plan, slot)?.ty.device == device
        {
            left_allocated = left_allocated.saturating_add(example.hint(&bytes(plan, buffer(plan, slot)?)));
        }
    }
    Ok(MAX_BLOCK_BYTES.max(left_allocated / SHARE_OF_RESULTS))
}

fn bytes(plan: &Plan, buffer: &Buffer) -> Expr {
    plan.expr(buffer.reach.end) * buffer.ty.dtype.size() as i64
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
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (time, step) in plan.steps.iter().enumerate() {
        let &Step::Allocate(slot) = step else { continue };
        let buffer = buffer(plan, slot)?;
        let bytes = bytes(plan, buffer);
        if !is_shown[slot] && !buffer.overreaches && is_given(plan, &bytes) {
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
    fn of(mut candidates: Vec<(SlotId, Request)>, room: i64, example: &Sizes) -> Option<Self> {
        let mut limit = ((room / SHARE_OF_BLOCK) as u64).next_power_of_two() as i64;
        loop {
            candidates.retain(|(_, request)| example.hint(&request.bytes) <= limit);
            if candidates.len() < MIN_MEMBERS {
                return None;
            }
            let (offsets, bytes) = scratch::place(candidates.iter().map(|(_, request)| request), example);
            if example.hint(&bytes) <= room {
                return Some(Self { members: candidates.iter().map(|&(slot, _)| slot).zip(offsets).collect(), bytes });
            }
            limit /= 2;
        }
    }
}
