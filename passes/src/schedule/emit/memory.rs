//! Reads and writes as the widest accesses that their addresses allow.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Binary, Combine, DType, Expr, Fault, KernelOp, Space, Type, Val, VarKind};
use rustc_hash::FxHashMap;

use super::{Emitter, Frame};
use crate::group::{BufferId, Kind, NodeId, Write};
use crate::schedule::footprint::{Element, Footprint, MAX_ACCESS_BYTES, Run, at_lane, uniform_condition};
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

impl<'b> Emitter<'_, 'b> {
    pub(super) fn shared(&self, dtype: DType, elements: i64) -> Pointer<'b> {
        let val =
            self.builder.op(KernelOp::Shared { elements: elements as usize }, &[], Type::Pointer(dtype, Space::Shared));
        Pointer { val, alignment: self.is_gpu.then_some(MAX_ACCESS_BYTES), origin: Expr::ZERO }
    }

    pub(super) fn address(&self, pointer: &Pointer, index: &Expr, guard: &[Expr], frame: &Frame) -> Address {
        let address = Address::at(frame.point, index, guard, &self.mask(frame));
        Address { index: address.index - &pointer.origin, ..address }
    }

    /// The address of a CPU's read that is the same in all lanes, under the mask of the first, if that is the last to fail.
    /// Under all their masks it would give a vector, and what it indexes would be gathered.
    fn uniform_address(&self, pointer: &Pointer, index: &Expr, guard: &[Expr], frame: &Frame) -> Option<Address> {
        let mask = Some(self.mask(frame)).filter(|mask| !self.is_gpu && !mask.is_empty())?;
        let of_first = |condition: &Expr| {
            Some(at_lane(condition, frame.point.lanes, 0)).filter(|first| (first - condition).is_non_negative())
        };
        let address = Address::at(frame.point, index, guard, &mask.iter().map(of_first).collect::<Option<Vec<_>>>()?);
        let is_uniform = !address.guard.iter().chain([&address.index]).any(|expr| self.varies(expr, frame));
        is_uniform.then(|| Address { index: address.index - &pointer.origin, ..address })
    }

    /// Evaluates read nodes in every frame. Reads of one buffer share their loads.
    pub(super) fn read(&self, nodes: &[NodeId], frames: &mut [Frame<'_, 'b>]) {
        let mut by_buffer: IndexMap<BufferId, Vec<(NodeId, usize, Address)>> = IndexMap::new();
        for &id in nodes {
            let Kind::Read { buffer, index, guard } = &self.group.nodes[id].kind else { continue };
            for (position, frame) in frames.iter_mut().enumerate() {
                if let Some(array) = self.detours.of_read(id) {
                    frame.values[id] = Some(self.load(array, &[(&self.held_address(frame), frame)])[0]);
                    continue;
                }
                // Without their masks, points can share the read.
                let is_safe = self.is_gpu
                    && self.mapping.spans.is_empty()
                    && self.job.may_read_unmasked(*buffer, index, guard, frame.point);
                let address = if is_safe {
                    Address::at(frame.point, index, guard, &[])
                } else if let Some(address) = self.uniform_address(&self.pointers[buffer], index, guard, frame) {
                    address
                } else {
                    self.address(&self.pointers[buffer], index, guard, frame)
                };
                by_buffer.entry(*buffer).or_default().push((id, position, address));
            }
        }
        for (buffer, reads) in by_buffer {
            // Data variables have a value for each frame, so equal addresses in two frames need not be the same.
            let uses_data = reads.iter().any(|(id, ..)| !self.group.nodes[*id].inputs().is_empty());
            // A CPU loads from any address, so it gains nothing by cutting its vectors out of a common run.
            let together = if uses_data || !self.is_gpu { 1 } else { reads.len() };
            for batch in reads.chunks(together) {
                self.attribute_to(batch[0].0);
                let requests: Vec<(&Address, &Frame)> =
                    batch.iter().map(|(_, position, address)| (address, &frames[*position])).collect();
                let values = self.load(&self.pointers[&buffer], &requests);
                batch
                    .iter()
                    .zip(values)
                    .for_each(|((id, position, _), value)| frames[*position].values[*id] = Some(value));
            }
        }
    }

    /// Loads a vector for each address.
    pub(super) fn load(&self, pointer: &Pointer<'b>, requests: &[(&Address, &Frame<'_, 'b>)]) -> Vec<Val<'b>> {
        let dtype = pointer.val.dtype();
        let footprint_of = |requests: &[&(&Address, &Frame)]| {
            let mut footprint = Footprint::default();
            let elements: Vec<_> = requests
                .iter()
                .map(|(address, frame)| footprint.add(&address.index, &address.guard, frame.point.lanes))
                .collect();
            (footprint, elements)
        };
        let masks = self.vector_bytes == 64 || dtype.size() >= 4;
        let mut by_runs: Vec<_> =
            requests.iter().filter(|(address, frame)| !self.needs_lane_addresses(address, frame, masks)).collect();
        let (mut footprint, mut elements) = footprint_of(&by_runs);
        let runs = footprint.runs(dtype, pointer.alignment);
        let is_regular = || {
            runs.iter().all(|run| run.length.count_ones() == 1 && run.length >= 4)
                || runs.len() == 1 && runs[0].length == 1
        };
        let is_fixed =
            || !self.group.writes.iter().any(|write| self.pointers[&write.buffer].val.value == pointer.val.value);
        let covering = (!self.is_gpu && !is_regular() && is_fixed())
            .then(|| footprint.covering(self.vector_bytes / dtype.size().max(4) as i64))
            .flatten();
        let is_gathered = covering.is_none() && self.prefers_lane_addresses(&footprint, dtype);
        let runs = if is_gathered { Vec::new() } else { covering.unwrap_or(runs) };
        if is_gathered {
            by_runs.clear();
            (footprint, elements) = footprint_of(&by_runs);
        }

        let mut loaded: FxHashMap<Element, (Val, usize)> = FxHashMap::default();
        for run in runs {
            let (kind, operands) = (
                KernelOp::Load { align: self.alignment(pointer, &run) },
                self.run_operands(pointer, &footprint, &run, by_runs[0].1),
            );
            let vector = self.builder.op(kind, &operands, Type::Vector(dtype, run.length as usize));
            loaded.extend((0..run.length).map(|lane| ((run.first.0, run.first.1 + lane), (vector, lane as usize))));
        }
        let mut elements = by_runs.iter().zip(elements).peekable();
        let assemble = |request: &(&Address, &Frame<'_, 'b>)| match elements
            .next_if(|(own, _)| std::ptr::eq(**own, request))
        {
            Some((_, lanes)) => {
                let zero = || (self.builder.constant(0, Type::scalar(dtype)), 0);
                self.assemble(
                    &lanes
                        .iter()
                        .map(|element| element.map_or_else(zero, |element| loaded[&element]))
                        .collect::<Vec<_>>(),
                )
            }
            None => {
                let (address, frame) = *request;
                let gather = || {
                    let (operands, lanes) = (self.lane_operands(pointer, address, frame), frame.point.lanes.count());
                    self.builder.op(KernelOp::Load { align: dtype.size() }, &operands, Type::Vector(dtype, lanes))
                };
                let may_look_up = !self.is_gpu && masks && !self.is_consecutive(address, frame) && is_fixed();
                may_look_up.then(|| self.load_near(pointer, address, frame, gather)).flatten().unwrap_or_else(gather)
            }
        };
        requests.iter().map(assemble).collect()
    }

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
        let address = self.address(pointer, &write.index, self.validity(write).as_slice(), frame);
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
        if by_lane || self.prefers_lane_addresses(&footprint, dtype) {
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

    /// Asks for each cache line that the mapping wants at `frames` in this pass, unless the lanes are scattered.
    pub(super) fn prefetch(&self, pass: usize, frames: &[Frame<'_, 'b>]) {
        const CACHE_LINE_BYTES: usize = 64;
        for prefetch in self.mapping.prefetches.iter().filter(|prefetch| prefetch.pass == pass) {
            let (pointer, mut footprint) = (&self.pointers[&prefetch.buffer], Footprint::default());
            for frame in frames {
                footprint.add(&frame.point.locate(&prefetch.index), &[], frame.point.lanes);
            }
            let dtype = pointer.val.dtype();
            if self.is_too_scattered(&footprint, dtype) {
                continue;
            }
            for run in footprint.runs(dtype, None) {
                for offset in (0..run.length).step_by(CACHE_LINE_BYTES / dtype.size()) {
                    let index = self.scalar_index(&(&footprint.anchor(&run).base + run.first.1 + offset));
                    self.builder.effect(KernelOp::Prefetch, &[pointer.val, index]);
                }
            }
        }
    }

    /// Whether an access needs a vector of indices or of mask bits. A CPU has masked accesses; a GPU thread does
    /// better with one predicated access for each lane. `masks` says whether such a masked access is fast.
    fn needs_lane_addresses(&self, address: &Address, frame: &Frame, masks: bool) -> bool {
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

    /// Whether a CPU's gather or scatter beats the many short accesses of a footprint. Only AVX-512's do.
    fn prefers_lane_addresses(&self, footprint: &Footprint, dtype: DType) -> bool {
        self.vector_bytes == 64 && dtype.size() >= 4 && self.is_too_scattered(footprint, dtype)
    }

    fn is_too_scattered(&self, footprint: &Footprint, dtype: DType) -> bool {
        let runs = footprint.runs(dtype, None).len() as i64;
        !self.is_gpu && runs > 4 && footprint.elements() < 2 * runs
    }

    /// Whether the lanes lie one after the other, on a CPU.
    fn is_consecutive(&self, address: &Address, frame: &Frame) -> bool {
        let first = &address.index - Counter::Lane.up_to(frame.point.lanes.inner);
        !self.is_gpu && frame.point.lanes.outer == 1 && !first.contains(is_lane) && !self.varies_by_data(&first, frame)
    }

    /// The pointer, index and mask of an access to all of a frame's lanes at once.
    fn lane_operands(&self, pointer: &Pointer<'b>, address: &Address, frame: &Frame<'_, 'b>) -> Vec<Val<'b>> {
        let lanes = frame.point.lanes;
        let index = if self.is_consecutive(address, frame) {
            self.index(&(&address.index - Counter::Lane.up_to(lanes.inner)), frame)
        } else {
            self.index(&address.index, frame).splat(lanes.count())
        };
        [pointer.val, index].into_iter().chain(self.holds(&address.guard, frame)).collect()
    }

    fn run_operands(
        &self,
        pointer: &Pointer<'b>,
        footprint: &Footprint,
        run: &Run,
        frame: &Frame<'_, 'b>,
    ) -> Vec<Val<'b>> {
        let anchor = footprint.anchor(run);
        [pointer.val, self.index(&(&anchor.base + run.first.1), frame)]
            .into_iter()
            .chain(self.holds(&anchor.guard, frame))
            .collect()
    }

    fn alignment(&self, pointer: &Pointer, run: &Run) -> usize {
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
