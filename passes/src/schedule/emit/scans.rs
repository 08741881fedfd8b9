//! Running totals: across a vector's lanes, then a warp's threads, then a team's warps, then from point to point.

use primfuse_dialects::{Combine, KernelOp, Val};

use super::memory::Address;
use super::reducers::{combine, identity, or_identity};
use super::team::WARP;
use super::{Emitter, Frame};
use crate::group::{NodeId, Reducer};
use crate::schedule::mapping::below;

/// One point's part of a scan.
struct Partial<'b> {
    /// The running totals of the thread's own lanes.
    prefix: Val<'b>,
    /// The totals of the threads before this one, and of all.
    before: Val<'b>,
    total: Val<'b>,
}

impl<'b> Emitter<'_, 'b> {
    /// Gives the `scan` its values at consecutive `frames`. `carry` is the total of all earlier points.
    pub(super) fn scan(&self, scan: NodeId, how: Combine, frames: &mut [Frame<'_, 'b>], carry: &mut Val<'b>) {
        let (operand, team) = (self.group.nodes[scan].operands[0], self.mapping.team.size);
        let mut partials = Vec::from_iter(frames.iter().map(|frame| self.scan_in_warp(how, frame, operand)));
        if team > WARP {
            self.scan_warps(how, &mut partials);
        }
        for (frame, Partial { prefix, before, total }) in frames.iter_mut().zip(partials) {
            let start = if team > 1 { combine(how, *carry, before) } else { *carry };
            frame.values[scan] = Some(combine(how, start, prefix));
            *carry = combine(how, *carry, total);
        }
    }

    fn scan_in_warp(&self, how: Combine, frame: &Frame<'_, 'b>, operand: NodeId) -> Partial<'b> {
        let (reducer, lanes) = (Reducer::Plain(how.into()), frame.point.lanes.count());
        let mut prefix =
            or_identity(reducer, vec![frame.value(operand).splat(lanes)], self.holds(&frame.point.mask, frame))[0];
        let mut total = prefix;
        if lanes > self.mapping.row.lanes.count() {
            for distance in (0..lanes.ilog2()).map(|bit| 1 << bit) {
                let pick = KernelOp::Pick { lanes: (lanes - distance..2 * lanes - distance).collect() };
                let shifted = self.builder.op(pick, &[identity(reducer, &[prefix])[0], prefix], prefix.ty());
                prefix = combine(how, shifted, prefix);
            }
            total = prefix.pick([lanes - 1]);
        }
        let mut before = identity(reducer, &[total])[0];
        for bit in 0..self.mapping.team.size.min(WARP).ilog2() {
            let other = self.exchange(total, 1 << bit);
            let comes_later = (self.scalar_index(&self.thread()) & (1_i64 << bit)).ne(0);
            (before, total) = (comes_later.select(combine(how, before, other), before), combine(how, total, other));
        }
        Partial { prefix, before, total }
    }

    /// Widens the totals of each warp to those of its team. All the points share one barrier.
    fn scan_warps(&self, how: Combine, partials: &mut [Partial<'b>]) {
        let Some(first) = partials.first() else { return };
        let (reducer, row) = (Reducer::Plain(how.into()), self.frame(&self.mapping.row));
        let (thread, warps, cells) = (self.thread(), self.mapping.team.size / WARP, self.mapping.threads as i64 / WARP);
        let totals = self.shared(first.total.dtype(), cells * partials.len() as i64);
        // An earlier trip may still be reading them.
        if self.mapping.row_trips.is_some() || self.mapping.sweeps.iter().any(|sweep| sweep.trips.is_some()) {
            self.barrier(false);
        }
        for (point, partial) in (0..).zip(&*partials) {
            let own = Address { index: thread.floor_div(WARP) + point * cells, guard: vec![-thread.modulo(WARP)] };
            self.store(&totals, &own, partial.total, &row);
        }
        self.barrier(false);

        // Each thread reads one warp's total, and its own warp joins those.
        let (read_warp, first_warp) = (thread.modulo(warps), thread.floor_div(WARP * warps) * warps);
        let is_earlier = self.holds(&[below(&read_warp, &thread.floor_div(WARP).modulo(warps))], &row);
        for (point, partial) in (0..).zip(partials) {
            let cell = Address { index: &first_warp + &read_warp + point * cells, guard: Vec::new() };
            let total = self.load(&totals, &[(&cell, &row)])[0];
            let earlier = or_identity(reducer, vec![total], is_earlier)[0];
            let joined = self.join_in_warp(&[reducer; 2], vec![earlier, total], 1, warps);
            (partial.before, partial.total) = (combine(how, joined[0], partial.before), joined[1]);
        }
    }
}
