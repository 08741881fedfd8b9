//! A factor's vectors for a block's rows, or for two tiles of columns, in the block's own memory.

use primfuse_dialects::{DType, Expr, GroupProduct, KernelOp, Multiplier};

use super::Tiling;
use crate::group::Kind;
use crate::group::nest::Factor;
use crate::schedule::emit::memory::{Address, Pointer};
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::mapping::{Counter, Lanes, Point, below};

const WIDEST_PANEL: i64 = 64;

/// Each vector has a *slot*. Past the end of a vector, or of the rows or columns, there are zeros.
pub(super) struct Staged<'b> {
    pub factor: Factor,
    pub pointer: Pointer<'b>,
    /// The elements of a slot that are written.
    pub length: i64,
    pub order: Order,
    slots: i64,
    is_of_columns: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    /// Slots follow each other at this distance.
    Pitched(i64),
    /// As a warp group takes its tiles, in panels of this width.
    Panels(i64),
}

impl Staged<'_> {
    /// The index of an element. For columns it lies in the half `Stage`.
    pub fn index(&self, slot: &Expr, inner: &Expr) -> Expr {
        let slot = Counter::Stage.up_to(1 + i64::from(self.is_of_columns)) * self.slots + slot;
        match self.order {
            Order::Pitched(pitch) => slot * pitch + inner,
            Order::Panels(panel) => {
                let slots = if self.is_of_columns { self.slots } else { GroupProduct::ROWS as i64 };
                slot.floor_div(slots) * slots * self.length
                    + GroupProduct::place(slots, panel, &slot.modulo(slots), inner)
            }
        }
    }
}

pub(super) fn find<'s, 'b>(all: &'s [Staged<'b>], factor: Factor) -> &'s Staged<'b> {
    all.iter().find(|staged| staged.factor == factor).expect("every factor is staged")
}

impl<'b> Tiling<'_, '_, 'b> {
    /// The lanes that one access of a staging thread moves.
    pub fn chunk(&self, dtype: DType) -> i64 {
        if self.emitter.is_gpu { MAX_ACCESS_BYTES / dtype.size() as i64 } else { self.tiles.rows / 2 }.max(1)
    }

    /// Room for a factor in `dtype`, with each vector padded to a multiple of `chunks`.
    pub fn allocate(&self, factor: Factor, dtype: DType, chunks: i64, is_of_columns: bool) -> Staged<'b> {
        let chunk = self.chunk(dtype);
        let length = (factor.width as u64).next_multiple_of((chunk * chunks) as u64) as i64;
        let is_tile = self.tiles.by == Multiplier::WarpGroups;
        // An odd number of chunks puts eight neighbouring slots into different banks.
        let pitch = if self.emitter.is_gpu && !is_tile { ((length / chunk) | 1) * chunk } else { length };
        let order =
            if is_tile { Order::Panels(Expr::from(length).alignment(WIDEST_PANEL)) } else { Order::Pitched(pitch) };
        let slots = if is_of_columns { self.tiles.columns } else { self.tiles.rows };
        let pointer = self.emitter.shared(dtype, (1 + i64::from(is_of_columns)) * slots * pitch);
        Staged { factor, pointer, length, order, slots, is_of_columns }
    }

    /// Has the block's threads fill the slots, each with the row or column at `place` of it.
    pub fn stage(&self, staged: &Staged<'b>, place: impl Fn(&Expr) -> Expr) {
        let (emitter, chunk) = (self.emitter, self.chunk(staged.pointer.val.dtype()));
        let (threads, a_slot) = (emitter.mapping.threads as i64, staged.length / chunk);
        let copy = |number: Expr| {
            let (slot, inner) = (number.floor_div(a_slot), number.modulo(a_slot) * chunk + Counter::Lane.up_to(chunk));
            let (at, index) = (place(&slot), staged.index(&slot, &inner));
            let (row, column) = if staged.is_of_columns { (None, Some(&at)) } else { (Some(&at), None) };
            let point = self.point(row, column, Some((inner, staged.factor.width)), Lanes::line(chunk));
            emitter.only_if(&[below(&number, &(staged.slots * a_slot).into())], || {
                if self.copy_asynchronously(staged, &index, &point).is_none() {
                    self.copy_through_registers(staged, index, &point);
                }
            });
        };
        emitter.attribute_to(staged.factor.node);
        if emitter.is_gpu {
            (0..staged.slots * a_slot).step_by(threads as usize).for_each(|first| copy(self.thread() + first));
        } else {
            emitter.repeat(Counter::Step, &staged.slots.into(), Vec::new(), |_| {
                (0..a_slot).for_each(|part| copy(Counter::Step.up_to(staged.slots) * a_slot + part));
                Vec::new()
            });
        }
    }

    fn copy_through_registers(&self, staged: &Staged<'b>, index: Expr, point: &Point) {
        let (emitter, frame) = (self.emitter, self.emitter.frame(point));
        let value = self.value_at(staged.factor.node, point).to(staged.pointer.val.dtype());
        let is_read = emitter.group.nodes[staged.factor.node].buffer().is_some();
        let exists = (!is_read).then(|| emitter.holds(&point.mask, &frame)).flatten();
        let value = exists.map_or(value, |exists| exists.select(value, 0));
        emitter.store(&staged.pointer, &Address { index, guard: Vec::new() }, value, &frame);
    }

    /// Copies a GPU thread's chunk without its registers, if that is an aligned piece of memory.
    fn copy_asynchronously(&self, staged: &Staged<'b>, to: &Expr, point: &Point) -> Option<()> {
        let (emitter, node) = (self.emitter, &self.emitter.group.nodes[staged.factor.node]);
        let Kind::Read { buffer, index, guard } = &node.kind else { return None };
        let (source, frame, lane) =
            (&emitter.pointers[buffer], emitter.frame(point), Counter::Lane.up_to(point.lanes.inner));
        (emitter.can_copy_asynchronously && node.dtype == staged.pointer.val.dtype() && node.inputs().is_empty())
            .then_some(())?;
        let (first, mask) = emitter.as_chunks(source, &emitter.address(source, index, guard, &frame), &frame)?;
        let operands =
            [staged.pointer.val, emitter.index(&(to - lane), &frame), source.val, emitter.index(&first, &frame)];
        emitter.builder.effect(KernelOp::CopyAsync, &Vec::from_iter(operands.into_iter().chain(mask)));
        Some(())
    }
}
