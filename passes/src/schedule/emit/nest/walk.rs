//! The loop over a block's tiles of columns. It copies one tile while it works on the one before, and passes over those
//! that the masks hide.

use primfuse_dialects::{Expr, KernelOp, Type, Val};

use super::{Products, Tiling};
use crate::group::NodeId;
use crate::schedule::mapping::{Counter, Lanes};

const WARP: i64 = 32;

/// The tiles that a block has to visit: those from `first` to `last` at which `test` holds.
pub(super) struct Shown<'b> {
    first: Val<'b>,
    last: Val<'b>,
    test: Option<NodeId>,
}

impl<'b> Tiling<'_, '_, 'b> {
    /// A test of the block's tile `Trip`.
    pub fn test(&self, node: NodeId) -> Val<'b> {
        let mut first = self.point(Some(&Expr::ZERO), Some(&Expr::ZERO), None, Lanes::line(1));
        first.mask.clear();
        self.value_at(node, &first)
    }

    fn count(
        &self,
        trips: Val<'b>,
        initial: &[Val<'b>],
        body: impl FnOnce(Val<'b>, &[Val<'b>]) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let (builder, operands) = (self.emitter.builder, [&[trips], initial].concat());
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect();
        let region = builder.region(types.clone(), |params| body(params[0], &params[1..]));
        builder.op_with(KernelOp::For, &operands, types[1..].to_vec(), vec![region])
    }

    /// Each warp tries all the tiles, a lane at a time, so that the walk need not.
    pub fn shown_tiles(&self, test: Option<NodeId>) -> Shown<'b> {
        let emitter = self.emitter;
        let trips = self.columns().ceil_div(self.tiles.columns);
        let end = emitter.scalar_index(&trips);
        let Some(node) = test else { return Shown { first: end.constant(0), last: end - 1, test } };
        let lanes = if emitter.is_gpu { WARP } else { 1 };
        let turns = emitter.scalar_index(&trips.ceil_div(lanes));
        let mut ends = self.count(turns, &[end, end.constant(-1)], |turn, ends| {
            let tile = (turn * lanes + emitter.scalar_index(&self.thread().modulo(lanes))).min(end - 1);
            self.set(Counter::Trip, tile);
            let is_shown = self.test(node);
            vec![is_shown.select(tile.min(ends[0]), ends[0]), is_shown.select(tile, ends[1])]
        });
        for bit in 0..lanes.ilog2() {
            ends = vec![
                ends[0].min(emitter.exchange(ends[0], 1 << bit)),
                ends[1].max(emitter.exchange(ends[1], 1 << bit)),
            ];
        }
        Shown { first: ends[0], last: ends[1], test }
    }

    /// Has the `products` copy each shown tile, and `work` then advance the state by it. Both see it as `Trip` and `Stage`.
    pub fn walk(
        &self,
        &Shown { first, last, test }: &Shown<'b>,
        products: &dyn Products<'b>,
        initial: Vec<Val<'b>>,
        work: &dyn Fn(&[Val<'b>]) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let enter = |tile: Val<'b>, half: Val<'b>| {
            self.set(Counter::Trip, tile);
            self.set(Counter::Stage, half);
        };
        let stage_if_any = |tile: Val<'b>, half: Val<'b>| {
            enter(tile, half);
            self.branch(tile.le(last), || (products.stage_columns(), Vec::new()).1, Vec::new);
        };
        let step = |tile: Val<'b>, half: Val<'b>, next: Val<'b>, state: &[Val<'b>]| {
            self.synchronize();
            stage_if_any(next, half ^ 1);
            enter(tile, half);
            work(state)
        };
        let (zero, trips) = (first.constant(0), (last + 1 - first).max(0));
        stage_if_any(first, zero);
        products.hold_rows();
        let Some(test) = test else {
            return self.count(trips, &initial, |tile, state| step(tile, tile & 1, tile + 1, state));
        };
        // A tile waits until the next shown one is known, or the end.
        let carried = self.count(trips, &[vec![first, zero], initial].concat(), |trip, carried| {
            let (waiting, half, next) = (carried[0], carried[1], first + trip + 1);
            self.set(Counter::Trip, next.min(last));
            let advance = || [vec![next, half ^ 1], step(waiting, half, next, &carried[2..])].concat();
            self.branch(self.test(test), advance, || carried.to_vec())
        });
        carried[2..].to_vec()
    }
}
