//! Reads, as the widest loads that their addresses allow.

use indexmap::IndexMap;
use primfuse_dialects::{Expr, KernelOp, Type, Val};
use rustc_hash::FxHashMap;

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{BufferId, Kind, NodeId};
use crate::schedule::footprint::{Element, Footprint, at_lane};

impl<'b> Emitter<'_, 'b> {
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
        let masks = self.vector_bytes == 64 || dtype.size() >= 4;
        let by_runs: Vec<_> =
            requests.iter().filter(|(address, frame)| !self.needs_lane_addresses(address, frame, masks)).collect();
        let mut footprint = Footprint::default();
        let add =
            |(address, frame): &&(&Address, &Frame)| footprint.add(&address.index, &address.guard, frame.point.lanes);
        let elements = Vec::from_iter(by_runs.iter().map(add));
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
        let runs = covering.unwrap_or(runs);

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
}
