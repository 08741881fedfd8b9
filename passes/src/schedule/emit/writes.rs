//! Writes, as the widest stores that their addresses allow, or as joins in memory.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Binary, Combine, DType, Expr, Fault, KernelOp, ScalarOp, Space, Type, Val, VarKind};
use rustc_hash::FxHashMap;

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{BufferId, Kind, NodeId, Write};
use crate::schedule::footprint::{Element, Footprint};

impl<'b> Emitter<'_, 'b> {
    /// Does `writes` at one frame. Those to one buffer share their stores.
    pub(super) fn write(&self, writes: &[&Write], frame: &Frame<'_, 'b>) {
        self.write_together(writes, std::slice::from_ref(frame));
    }

    /// The same at frames of equal lanes, which share stores whose addresses need no data.
    pub(super) fn write_together(&self, writes: &[&Write], frames: &[Frame<'_, 'b>]) {
        let needs_data = writes.iter().any(|write| write.inputs().len() > 1 || self.validity(write).is_some());
        for frames in frames.chunks(if needs_data { 1 } else { frames.len() }) {
            let mut by_buffer: IndexMap<BufferId, (NodeId, Vec<(Address, Val)>)> = IndexMap::new();
            for (frame, write) in frames.iter().flat_map(|frame| writes.iter().map(move |write| (frame, write))) {
                if let Some(store) = self.unless_plain_store(write, frame) {
                    by_buffer.entry(write.buffer).or_insert((write.value, Vec::new())).1.push(store);
                }
            }
            for (buffer, (first, stores)) in by_buffer {
                self.attribute_to(first);
                let stores: Vec<(&Address, Val)> = stores.iter().map(|(address, value)| (address, *value)).collect();
                self.store_together(&self.pointers[&buffer], &stores, &frames[0]);
            }
        }
    }

    /// Does `write`, unless it is a plain store, whose address and value it returns.
    fn unless_plain_store(&self, write: &Write, frame: &Frame<'_, 'b>) -> Option<(Address, Val<'b>)> {
        self.attribute_to(write.value);
        let value = frame.value(write.value);
        if let Some(array) = self.detours.of_write(write) {
            self.store(array, &self.held_address(frame), value, frame);
            return None;
        }
        let pointer = &self.pointers[&write.buffer];
        let guard = self.validity(write).or_else(|| self.adds_something(write, frame));
        let address = self.address(pointer, &write.index, guard.as_slice(), frame);
        match write.combine {
            _ if write.bins.is_some() => self.add_to_bin(write, frame),
            Some(combine) => self.join_in_memory(pointer, combine, &address, value, frame),
            None => return Some((address, value)),
        }
        None
    }

    /// A CPU kernel goes on after a fault, so a scatter must not write where it has moved an index that was out of range.
    fn validity(&self, write: &Write) -> Option<Expr> {
        let (value, is_clamp) =
            (&self.group.nodes[write.value], |atom: &Atom| matches!(atom, Atom::Binary(Binary::Max, ..)));
        let is_scatter = write.inputs().len() > 1 || write.index.contains(is_clamp);
        (!self.is_gpu && is_scatter && value.kind == Kind::Check(Fault::Index))
            .then(|| Expr::var(VarKind::Data, value.operands[1], 2) - 1)
    }

    /// A negative zero changes no sum, so a GPU's thread skips the additions for which a select chooses one in all its lanes.
    fn adds_something(&self, write: &Write, frame: &Frame<'_, 'b>) -> Option<Expr> {
        (self.is_gpu && write.combine == Some(Combine::Sum) && write.bins.is_none()).then_some(())?;
        let mut node = &self.group.nodes[write.value];
        while node.dtype.is_float() && (matches!(node.kind, Kind::Check(_)) || node.is_map(ScalarOp::Convert)) {
            node = &self.group.nodes[node.operands[0]];
        }
        let (true, &[condition, _, otherwise]) = (node.is_map(ScalarOp::Select), &node.operands[..]) else {
            return None;
        };
        let Kind::Constant(zero) = self.group.nodes[otherwise].kind else { return None };
        let is_shared = frame.values.get(condition).copied().flatten().is_some_and(|own| own.lanes() == 1);
        (is_shared && zero.as_f64().to_bits() == (-0f64).to_bits()).then(|| Expr::var(VarKind::Data, condition, 2) - 1)
    }

    fn join_in_memory(
        &self,
        pointer: &Pointer<'b>,
        combine: Combine,
        address: &Address,
        value: Val<'b>,
        frame: &Frame<'_, 'b>,
    ) {
        let lanes = frame.point.lanes.count();
        if self.is_consecutive(address, frame) {
            // One CPU thread does all of a kernel's joins, and these lanes cannot meet.
            let old = self.load(pointer, &[(address, frame)])[0];
            return self.store(pointer, address, super::reducers::combine(combine, old, value), frame);
        }
        if combine == Combine::Sum && self.add_in_chunks(pointer, address, value, frame).is_some() {
            return;
        }
        let (index, mask) = (self.index(&address.index, frame), self.holds(&address.guard, frame));
        for lane in 0..lanes {
            let of_lane = |val: Val<'b>| val.pick([lane.min(val.lanes() - 1)]);
            let operands: Vec<Val> =
                [pointer.val].into_iter().chain([index, value].into_iter().chain(mask).map(of_lane)).collect();
            self.builder.effect(KernelOp::Atomic { combine }, &operands);
        }
    }

    /// Adds a GPU thread's lanes four at a time, if they are consecutive and aligned.
    fn add_in_chunks(
        &self,
        pointer: &Pointer<'b>,
        address: &Address,
        value: Val<'b>,
        frame: &Frame<'_, 'b>,
    ) -> Option<()> {
        const LANES: usize = 4;
        let (lanes, is_global) = (frame.point.lanes, pointer.val.ty() == Type::Pointer(DType::F32, Space::Global));
        let is_wide = is_global && lanes.outer == 1 && lanes.count().is_multiple_of(LANES);
        let (first, guard) = self.as_chunks(pointer, address, frame).filter(|_| is_wide)?;
        for lane in (0..lanes.count()).step_by(LANES) {
            let chunk = value.splat(lanes.count()).pick(lane..lane + LANES);
            let operands = [pointer.val, self.index(&(&first + lane as i64), frame), chunk].into_iter().chain(guard);
            self.builder.effect(KernelOp::Atomic { combine: Combine::Sum }, &Vec::from_iter(operands));
        }
        Some(())
    }

    pub(super) fn store(&self, pointer: &Pointer<'b>, address: &Address, value: Val<'b>, frame: &Frame<'_, 'b>) {
        self.store_together(pointer, &[(address, value)], frame);
    }

    fn store_together(&self, pointer: &Pointer<'b>, stores: &[(&Address, Val<'b>)], frame: &Frame<'_, 'b>) {
        let (dtype, lanes) = (pointer.val.dtype(), frame.point.lanes);
        let (mut footprint, mut sources) = (Footprint::default(), FxHashMap::<Element, (Val, usize)>::default());
        let by_lane =
            stores.iter().any(|(address, _)| self.needs_lane_addresses(address, frame, self.vector_bytes == 64));
        for &(address, value) in stores.iter().filter(|_| !by_lane) {
            let elements = footprint.add(&address.index, &address.guard, lanes).into_iter().enumerate();
            sources.extend(elements.filter_map(|(lane, at)| Some((at?, (value, lane.min(value.lanes() - 1))))));
        }
        if by_lane {
            for (address, value) in stores {
                let mut operands = self.lane_operands(pointer, address, frame);
                operands.insert(2, value.splat(lanes.count()));
                self.builder.effect(KernelOp::Store { align: dtype.size() }, &operands);
            }
            return;
        }
        for run in footprint.runs(dtype, pointer.alignment) {
            let mut operands = self.run_operands(pointer, &footprint, &run, frame);
            let own: Vec<_> = (0..run.length).map(|lane| sources[&(run.first.0, run.first.1 + lane)]).collect();
            operands.insert(2, self.assemble(&own).splat(own.len()));
            self.builder.effect(KernelOp::Store { align: self.alignment(pointer, &run) }, &operands);
        }
    }
}
