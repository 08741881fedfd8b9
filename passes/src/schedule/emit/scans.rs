//! Running totals: along a thread's *stretch* of elements, then across a warp's threads, then a team's warps, and then
//! from stretch to stretch.
//!
//! Where a team's threads are neighbours, each point's lanes are a stretch. Where they lie a stride apart, as down a column,
//! all the points of a sweep are one.

use primfuse_dialects::{Combine, Expr, KernelOp, Val};

use super::memory::Address;
use super::reducers::{combine, identity, or_identity};
use super::team::WARP;
use super::{Emitter, Frame};
use crate::group::{NodeId, Reducer};
use crate::schedule::mapping::{Counter, below};

/// One stretch's part of a scan.
struct Partial<'b> {
    /// The running totals of the thread's own elements, for each point.
    prefixes: Vec<Val<'b>>,
    /// The totals of the threads before this one, and of all.
    before: Val<'b>,
    total: Val<'b>,
}

impl<'b> Emitter<'_, 'b> {
    /// Gives the `scan` its values at consecutive `frames`. `carry` is the total of all earlier points.
    pub(super) fn scan(&self, scan: NodeId, how: Combine, frames: &mut [Frame<'_, 'b>], carry: &mut Val<'b>) {
        let (operand, team) = (self.group.nodes[scan].operands[0], self.mapping.team);
        let points = if team.size > 1 && team.stride > 1 { frames.len().max(1) } else { 1 };
        let mut partials =
            Vec::from_iter(frames.chunks(points).map(|stretch| self.scan_in_warp(how, stretch, operand)));
        if team.size > 1 && team.size * team.stride > WARP {
            self.scan_warps(how, &mut partials);
        }
        for (stretch, Partial { prefixes, before, total }) in frames.chunks_mut(points).zip(partials) {
            let start = if team.size > 1 { combine(how, *carry, before) } else { *carry };
            for (frame, prefix) in stretch.iter_mut().zip(prefixes) {
                frame.values[scan] = Some(combine(how, start, prefix));
            }
            *carry = combine(how, *carry, total);
        }
    }

    fn scan_in_warp(&self, how: Combine, stretch: &[Frame<'_, 'b>], operand: NodeId) -> Partial<'b> {
        let (reducer, team) = (Reducer::Plain(how.into()), self.mapping.team);
        let (first, mut total) = self.scan_lanes(how, &stretch[0], operand);
        let mut prefixes = vec![first];
        for frame in &stretch[1..] {
            let (prefix, own) = self.scan_lanes(how, frame, operand);
            prefixes.push(combine(how, total, prefix));
            total = combine(how, total, own);
        }
        let mut before = identity(reducer, &[total])[0];
        for bit in team.stride.ilog2()..(team.stride * team.size).min(WARP).ilog2() {
            let other = self.exchange(total, 1 << bit);
            let comes_later = (self.scalar_index(&self.thread()) & (1_i64 << bit)).ne(0);
            (before, total) = (comes_later.select(combine(how, before, other), before), combine(how, total, other));
        }
        Partial { prefixes, before, total }
    }

    /// The running totals of a point's lanes, and the last of them. Lanes of different rows stay apart.
    fn scan_lanes(&self, how: Combine, frame: &Frame<'_, 'b>, operand: NodeId) -> (Val<'b>, Val<'b>) {
        let (reducer, lanes) = (Reducer::Plain(how.into()), frame.point.lanes.count());
        let mut prefix =
            or_identity(reducer, vec![frame.value(operand).splat(lanes)], self.holds(&frame.point.mask, frame))[0];
        if lanes <= self.mapping.row.lanes.count() {
            return (prefix, prefix);
        }
        for distance in (0..lanes.ilog2()).map(|bit| 1 << bit) {
            let pick = KernelOp::Pick { lanes: (lanes - distance..2 * lanes - distance).collect() };
            let shifted = self.builder.op(pick, &[identity(reducer, &[prefix])[0], prefix], prefix.ty());
            prefix = combine(how, shifted, prefix);
        }
        (prefix, prefix.pick([lanes - 1]))
    }

    /// Widens the totals of each warp to those of its team. All the stretches share one barrier.
    fn scan_warps(&self, how: Combine, partials: &mut [Partial<'b>]) {
        let Some(first) = partials.first() else { return };
        let (reducer, row) = (Reducer::Plain(how.into()), self.frame(&self.mapping.row));
        let (thread, stride, lanes) = (self.thread(), self.mapping.team.stride, row.point.lanes.count() as i64);
        let (warps, all_warps) = (self.mapping.team.size * stride / WARP, self.mapping.threads as i64 / WARP);
        let totals = self.shared(first.total.dtype(), partials.len() as i64 * all_warps * stride * lanes);
        let cell = |stretch: i64, warp: Expr, guard: Vec<Expr>| Address {
            index: ((warp + stretch * all_warps) * stride + thread.modulo(stride)) * lanes + Counter::Lane.up_to(lanes),
            guard,
        };
        // An earlier trip may still be reading them.
        if self.mapping.row_trips.is_some() || self.mapping.sweeps.iter().any(|sweep| sweep.trips.is_some()) {
            self.barrier(false);
        }
        for (stretch, partial) in (0..).zip(&*partials) {
            let own = cell(stretch, thread.floor_div(WARP), vec![below(&thread.modulo(WARP), &stride.into())]);
            self.store(&totals, &own, partial.total, &row);
        }
        self.barrier(false);

        // A warp's threads of one row each read a share of the warps' totals, and then join those.
        let (readers, first_warp) = ((WARP / stride).min(warps), thread.floor_div(WARP * warps) * warps);
        for (stretch, partial) in (0..).zip(partials) {
            let read = |turn: i64| {
                let warp = thread.floor_div(stride).modulo(readers) + turn * readers;
                let total = self.load(&totals, &[(&cell(stretch, &first_warp + &warp, Vec::new()), &row)])[0];
                let is_earlier = self.holds(&[below(&warp, &thread.floor_div(WARP).modulo(warps))], &row);
                vec![or_identity(reducer, vec![total], is_earlier)[0], total]
            };
            let share =
                (1..warps / readers).fold(read(0), |own, turn| self.join_each(&[reducer; 2], &own, &read(turn)));
            let joined = self.join_in_warp(&[reducer; 2], share, stride, stride * readers);
            (partial.before, partial.total) = (combine(how, joined[0], partial.before), joined[1]);
        }
    }
}
