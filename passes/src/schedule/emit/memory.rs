//! What reads and writes share: pointers, addresses, and the forms that an access can take.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Builder, DType, Expr, KernelOp, Space, Type, Val};

use super::{Emitter, Frame};
use crate::schedule::footprint::{Footprint, MAX_ACCESS_BYTES, Run, uniform_condition};
use crate::schedule::mapping::{Counter, Point, is_lane};

#[derive(Clone)]
pub(super) struct Pointer<'b> {
    pub val: Val<'b>,
    /// In bytes, if vector accesses need alignment.
    pub alignment: Option<i64>,
    /// The index in the buffer of the element that it points to.
    pub origin: Expr,
}

/// An index and the conditions for using it, over the counters.
pub(super) struct Address {
    pub index: Expr,
    pub guard: Vec<Expr>,
}

impl Address {
    /// `index` and `guard` are over the group's axes.
    pub fn at(point: &Point, index: &Expr, guard: &[Expr], mask: &[Expr]) -> Self {
        let guard = guard.iter().map(|condition| point.locate(condition)).chain(mask.iter().cloned());
        Self { index: point.locate(index), guard: guard.filter(|condition| !condition.is_non_negative()).collect() }
    }
}

pub(super) fn shared_array(builder: &Builder, dtype: DType, elements: i64) -> Val<'_> {
    builder.op(KernelOp::Shared { elements: elements as usize }, &[], Type::Pointer(dtype, Space::Shared))
}

impl<'b> Emitter<'_, 'b> {
    pub(super) fn shared(&self, dtype: DType, elements: i64) -> Pointer<'b> {
        let val = shared_array(self.builder, dtype, elements);
        Pointer { val, alignment: self.is_gpu.then_some(MAX_ACCESS_BYTES), origin: Expr::ZERO }
    }

    pub(super) fn address(&self, pointer: &Pointer, index: &Expr, guard: &[Expr], frame: &Frame) -> Address {
        let address = Address::at(frame.point, index, guard, &self.mask(frame));
        Address { index: address.index - &pointer.origin, ..address }
    }

    /// The first lane's index and the mask of all, if on a GPU a line of lanes starts aligned for the widest access.
    pub(super) fn as_chunks(
        &self,
        pointer: &Pointer<'b>,
        address: &Address,
        frame: &Frame<'_, 'b>,
    ) -> Option<(Expr, Option<Val<'b>>)> {
        let (lanes, chunk) = (frame.point.lanes, MAX_ACCESS_BYTES / pointer.val.dtype().size() as i64);
        let first = &address.index - Counter::Lane.up_to(lanes.inner);
        let guard: Vec<Expr> = address.guard.iter().map(|condition| uniform_condition(condition, lanes)).collect();
        let is_uniform = |expr: &Expr| !expr.contains(is_lane) && !self.varies_by_data(expr, frame);
        let is_aligned = pointer.alignment? >= MAX_ACCESS_BYTES && first.alignment(chunk) == chunk;
        (is_aligned && guard.iter().chain([&first]).all(is_uniform)).then(|| (first, self.holds(&guard, frame)))
    }

    /// Whether an access needs a vector of indices or of mask bits. A CPU has masked accesses; a GPU thread does
    /// better with one predicated access for each lane. `masks` says whether such a masked access is fast.
    pub(super) fn needs_lane_addresses(&self, address: &Address, frame: &Frame, masks: bool) -> bool {
        let by_data = address.guard.iter().chain([&address.index]).any(|expr| self.varies_by_data(expr, frame));
        // A condition on the lane alone leaves out the same lanes every time. Consecutive ones still take one masked access.
        let is_known = |condition: &Expr| {
            let varies = condition.contains(|atom| !is_lane(atom) && !matches!(atom, Atom::Binary(..)));
            !(varies || masks && self.is_consecutive(address, frame))
        };
        let needs_mask = |condition: &Expr| {
            uniform_condition(condition, frame.point.lanes).contains(is_lane) && !is_known(condition)
        };
        by_data || !self.is_gpu && address.guard.iter().any(needs_mask)
    }

    pub(super) fn is_too_scattered(&self, footprint: &Footprint, dtype: DType) -> bool {
        let runs = footprint.runs(dtype, None).len() as i64;
        !self.is_gpu && runs > 4 && footprint.elements() < 2 * runs
    }

    /// Whether the lanes lie one after the other, on a CPU.
    pub(super) fn is_consecutive(&self, address: &Address, frame: &Frame) -> bool {
        let first = &address.index - Counter::Lane.up_to(frame.point.lanes.inner);
        !self.is_gpu && frame.point.lanes.outer == 1 && !first.contains(is_lane) && !self.varies_by_data(&first, frame)
    }

    /// The pointer, index and mask of an access to all of a frame's lanes at once.
    pub(super) fn lane_operands(
        &self,
        pointer: &Pointer<'b>,
        address: &Address,
        frame: &Frame<'_, 'b>,
    ) -> Vec<Val<'b>> {
        let lanes = frame.point.lanes;
        let index = if self.is_consecutive(address, frame) {
            self.index(&(&address.index - Counter::Lane.up_to(lanes.inner)), frame)
        } else {
            self.index(&address.index, frame).splat(lanes.count())
        };
        [pointer.val, index].into_iter().chain(self.holds(&address.guard, frame)).collect()
    }

    pub(super) fn run_operands(
        &self,
        pointer: &Pointer<'b>,
        footprint: &Footprint,
        run: &Run,
        frame: &Frame<'_, 'b>,
    ) -> Vec<Val<'b>> {
        let anchor = footprint.anchor(run);
        // A constant becomes part of the instruction only if it is added at the width of the address.
        let is_global = matches!(pointer.val.ty(), Type::Pointer(_, Space::Global));
        let index = if is_global && run.first.1 != 0 && anchor.base != 0 {
            self.index(&anchor.base, frame).to(DType::I64) + run.first.1
        } else {
            self.index(&(&anchor.base + run.first.1), frame)
        };
        [pointer.val, index].into_iter().chain(self.holds(&anchor.guard, frame)).collect()
    }

    pub(super) fn alignment(&self, pointer: &Pointer, run: &Run) -> usize {
        pointer.val.dtype().size() * if pointer.alignment.is_some() { run.length as usize } else { 1 }
    }

    /// A vector from single lanes of others; a scalar if they are all one.
    pub(super) fn assemble(&self, lanes: &[(Val<'b>, usize)]) -> Val<'b> {
        let (first, first_lane) = lanes[0];
        if lanes.iter().all(|(vector, lane)| vector.value == first.value && *lane == first_lane) {
            return first.pick([first_lane]);
        }
        let mut parts: IndexMap<_, (Val, usize)> = IndexMap::new();
        let mut end = 0;
        let mut position = |&(vector, lane): &(Val<'b>, usize)| {
            let next = || {
                end += vector.lanes();
                (vector, end - vector.lanes())
            };
            parts.entry(vector.value).or_insert_with(next).1 + lane
        };
        let picked: Vec<usize> = lanes.iter().map(&mut position).collect();
        if parts.len() == 1 {
            return first.pick(picked);
        }
        let parts: Vec<Val> = parts.into_values().map(|(vector, _)| vector).collect();
        let pick = |parts: &[Val<'b>]| {
            self.builder.op(KernelOp::Pick { lanes: picked }, parts, Type::Vector(parts[0].dtype(), lanes.len()))
        };
        // Setting one bit of a CPU's mask register takes five instructions, each of which waits for the last.
        if !self.is_gpu && first.dtype() == DType::Bool {
            return pick(&Vec::from_iter(parts.iter().map(|part| part.to(DType::U8)))).gt(0);
        }
        pick(&parts)
    }
}
