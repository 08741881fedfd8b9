//! Sorts, by a bitonic network over a row that a team holds in its registers.
//!
//! Each step pairs the places whose numbers differ in some bits, and leaves the smaller key in the lower one. The bits of a
//! place are those of its lane, its thread and its point, so a partner is a pick, a shuffle or another register.

use primfuse_dialects::{DType, KernelOp, Reduction, Val};

use super::reducers::or_identity;
use super::{Emitter, Frame};
use crate::group::{NodeId, Reducer};

/// Some bits of a place, by what they select.
#[derive(Clone, Copy)]
struct Bits {
    lane: usize,
    member: usize,
    point: usize,
}

impl<'b> Emitter<'_, 'b> {
    /// Gives the `sort` its values at `frames`, which are the thread's part of the whole row.
    pub(super) fn sort(&self, sort: NodeId, frames: &mut [Frame<'_, 'b>]) {
        // Places past the end of the row have the largest key, and so stay there.
        let key = |frame: &Frame<'_, 'b>| {
            let key = frame.value(self.group.nodes[sort].operands[0]).splat(frame.point.lanes.count());
            or_identity(Reducer::Plain(Reduction::Min), vec![key], self.holds(&frame.point.mask, frame))[0]
        };
        let mut keys = Vec::from_iter(frames.iter().map(key));
        let lanes = frames[0].point.lanes.count() / self.mapping.row.lanes.count();
        let (members, points) = (self.mapping.team.size as usize, frames.len().next_power_of_two());
        let split = |bits: usize| {
            let (lane, rest) = (bits % lanes, bits / lanes);
            match self.mapping.team.stride {
                1 => Bits { lane, member: rest % members, point: rest / members },
                _ => Bits { lane, member: rest / points, point: rest % points },
            }
        };
        for merged in 0..(lanes * members * points).ilog2() {
            for bit in (0..=merged).rev() {
                // Two sorted runs first meet back to back.
                let differing = if bit == merged { (2 << bit) - 1 } else { 1 << bit };
                keys = self.ordered_in_pairs(&keys, split(differing), split(1 << bit));
            }
        }
        frames.iter_mut().zip(keys).for_each(|(frame, key)| frame.values[sort] = Some(key));
    }

    /// One step. Of two places with these `differing` bits, the one that has the `highest` gets the larger key.
    fn ordered_in_pairs(&self, keys: &[Val<'b>], differing: Bits, highest: Bits) -> Vec<Val<'b>> {
        let (stride, lanes) = (self.mapping.team.stride as usize, keys[0].lanes());
        let step = |(point, &own): (usize, &Val<'b>)| {
            let Some(other) = keys.get(point ^ differing.point) else { return own };
            let other = other.pick((0..lanes).map(|lane| lane ^ differing.lane));
            let other = if differing.member == 0 { other } else { self.exchange(other, differing.member * stride) };
            if highest.member != 0 {
                let thread = self.scalar_index(&self.thread()).to(DType::I32);
                let is_upper = (thread & (highest.member * stride) as i64).ne(0);
                (own.lt(other) ^ is_upper.splat(lanes)).select(own, other)
            } else if highest.lane != 0 {
                let chosen = (0..lanes).map(|lane| if lane & highest.lane == 0 { lane } else { lanes + lane });
                self.builder.op(KernelOp::Pick { lanes: chosen.collect() }, &[own.min(other), own.max(other)], own.ty())
            } else if point & highest.point == 0 {
                own.min(other)
            } else {
                own.max(other)
            }
        };
        keys.iter().enumerate().map(step).collect()
    }
}
