//! Data that passes through a block's own memory: spans of short rows, and what a long row's passes share.

use indexmap::IndexMap;
use primfuse_dialects::{Expr, KernelOp, Layout};

use super::memory::{Address, Pointer};
use super::{Emitter, Frame};
use crate::group::{Kind, NodeId};
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::mapping::{Counter, Lanes, Point, Span, below};
use crate::schedule::tandem::MAX_LEGS;

/// The instructions an element above which a value is cheaper to read back than to compute again.
const WORTH_CACHING: u32 = 10;
/// Threads' stacks may be small. The legs of a tandem share this.
const MAX_CACHE_BYTES: i64 = 512 << 10;

impl<'a, 'b> Emitter<'a, 'b> {
    /// Runs `body` with each span's buffer replaced by a copy in shared memory.
    pub(super) fn through_spans(&mut self, body: impl FnOnce(&Self)) {
        let mut staged = Vec::new();
        for span in &self.mapping.spans {
            let global = self.pointers[&span.buffer].clone();
            let shared = Pointer { origin: span.start.clone(), ..self.shared(global.val.dtype(), span.capacity) };
            self.pointers[&span.buffer] = shared.clone();
            staged.push((span, global, shared));
        }
        let barrier = || self.builder.effect(KernelOp::Barrier { cluster: false }, &[]);
        let inputs: Vec<_> =
            staged.iter().filter(|(span, ..)| self.group.read_buffers().any(|read| read == span.buffer)).collect();
        inputs.iter().for_each(|(span, global, shared)| self.copy_span(span, global, shared));
        if !inputs.is_empty() {
            barrier();
        }
        body(self);
        let outputs: Vec<_> = staged
            .iter()
            .filter(|(span, ..)| self.group.writes.iter().any(|write| write.buffer == span.buffer))
            .collect();
        if !outputs.is_empty() {
            barrier();
        }
        outputs.iter().for_each(|(span, global, shared)| self.copy_span(span, shared, global));
    }

    fn copy_span(&self, span: &Span, from: &Pointer<'b>, to: &Pointer<'b>) {
        let threads = self.mapping.threads as i64;
        let thread = Counter::Thread.up_to(threads);
        let lanes = Expr::from(span.capacity).alignment(MAX_ACCESS_BYTES / from.val.dtype().size() as i64);
        let (remaining, capacity) = (span.remaining.floor_div(lanes), Expr::from(span.capacity / lanes));
        let mut moves = Vec::new();
        for first in (0..span.capacity / lanes).step_by(threads as usize) {
            let vector = &thread + first;
            moves.push((
                &vector * lanes + Counter::Lane.up_to(lanes),
                lanes,
                vec![below(&vector, &remaining), below(&vector, &capacity)],
            ));
        }
        if span.remaining.alignment(lanes) < lanes {
            let element = remaining * lanes + &thread;
            moves.push((
                element.clone(),
                1,
                vec![below(&element, &span.remaining), below(&element, &span.capacity.into())],
            ));
        }
        let points: Vec<Point> =
            moves.iter().map(|(_, lanes, _)| Point::new(Vec::new(), Lanes::line(*lanes), [])).collect();
        let frames: Vec<Frame> = points.iter().map(|point| Frame { point, values: Vec::new() }).collect();
        let addresses = |pointer: &Pointer| -> Vec<Address> {
            moves
                .iter()
                .map(|(offset, _, guard)| Address {
                    index: &span.start + offset - &pointer.origin,
                    guard: guard.clone(),
                })
                .collect()
        };
        let sources = addresses(from);
        let values = self.load(from, &sources.iter().zip(&frames).collect::<Vec<_>>());
        for ((address, value), frame) in addresses(to).iter().zip(values).zip(&frames) {
            self.store(to, address, value, frame);
        }
    }

    /// Makes room for the mapping's held reads, or for the costly values that one pass computes and a later one needs.
    pub(super) fn allocate_row_caches(&self) -> IndexMap<NodeId, (usize, Pointer<'b>)> {
        let mut caches = IndexMap::new();
        if let Some(held) = &self.mapping.held_reads {
            let by_pass = self.job.nodes_by_pass();
            for &id in &held.nodes {
                let first = by_pass.iter().position(|nodes| nodes.contains(&id)).unwrap_or(0);
                caches.insert(id, (first, self.shared(self.group.nodes[id].dtype, held.capacity)));
            }
        }
        let Some(length) =
            self.mapping.row_cache.filter(|_| self.mapping.sweeps.iter().all(|sweep| sweep.trips.is_some()))
        else {
            return caches;
        };
        let length = length * self.mapping.row.lanes.count() as i64;
        let mut costs: Vec<u32> = Vec::new();
        for (node, timing) in self.group.nodes.iter().zip(&self.timings) {
            let own = if let Kind::Map { op, .. } = node.kind { op.cost() } else { 0 };
            costs.push(if timing.varies {
                node.inputs().iter().fold(own, |cost, &input| cost.saturating_add(costs[input]))
            } else {
                0
            });
        }
        let mut computed_in: Vec<Option<usize>> = vec![None; costs.len()];
        let mut room = MAX_CACHE_BYTES / if self.facts.copies() > 1 { MAX_LEGS as i64 } else { 1 };
        for (level, pass) in self.job.passes().iter().enumerate() {
            let is_known =
                |id: NodeId| !self.timings[id].varies || computed_in[id].is_some() && costs[id] >= WORTH_CACHING;
            let needed = self.group.needed_by(pass.roots(), is_known);
            let known: Vec<bool> = (0..needed.len()).map(is_known).collect();
            for id in (0..needed.len()).filter(|&id| needed[id] && self.timings[id].varies) {
                let (first, dtype) = (*computed_in[id].get_or_insert(level), self.group.nodes[id].dtype);
                let bytes = length * dtype.size() as i64;
                if known[id] && !caches.contains_key(&id) && bytes <= room {
                    room -= bytes;
                    caches.insert(id, (first, self.shared(dtype, length)));
                }
            }
        }
        caches
    }

    /// Runs `body` at `frames` in the pass at `level`, between reading the cached values and writing the new ones.
    pub(super) fn with_row_caches(
        &self,
        level: usize,
        frames: &mut [Frame<'a, 'b>],
        body: impl FnOnce(&mut [Frame<'a, 'b>]),
    ) {
        let address = |frame: &Frame| {
            let strides = Layout::contiguous(self.group.reduced_axes()).strides;
            // Rows that lie side by side do so in the cache too.
            let rows = self.mapping.row.lanes.count() as i64;
            let in_row =
                || Expr::dot(&frame.point.axes[self.group.parallel..], &strides) * rows + Counter::Lane.up_to(rows);
            Address {
                index: if self.mapping.held_reads.is_some() { frame.point.held_at.clone() } else { in_row() },
                guard: self.mask(frame),
            }
        };
        for (&id, (_, cache)) in self.row_caches.iter().filter(|(_, (first, _))| *first < level) {
            frames
                .iter_mut()
                .for_each(|frame| frame.values[id] = Some(self.load(cache, &[(&address(frame), frame)])[0]));
        }
        body(frames);
        for (&id, (_, cache)) in self.row_caches.iter().filter(|(_, (first, _))| *first == level) {
            frames.iter().for_each(|frame| self.store(cache, &address(frame), frame.value(id), frame));
        }
    }
}
