//! Requests for memory that later points will need.

use primfuse_dialects::{Expr, KernelOp};

use super::memory::Pointer;
use super::{Emitter, Frame};
use crate::group::data_of;
use crate::schedule::footprint::Footprint;
use crate::schedule::mapping::{CACHE_LINE_BYTES, LookAhead, Point, Stream, below};

impl<'b> Emitter<'_, 'b> {
    /// One thread asks for the block's share of each stream.
    pub(super) fn start_streams(&self) {
        for Stream { buffer, share, length, end } in &self.mapping.streams {
            self.only_if(&[-self.thread(), below(share, &end.floor_div(*length))], || {
                let pointer = self.pointers[buffer].val;
                let bytes = *length as usize * pointer.dtype().size();
                self.builder
                    .effect(KernelOp::PrefetchRange { bytes }, &[pointer, self.scalar_index(&(share * *length))]);
            });
        }
    }

    /// Asks for each cache line that the mapping wants at `frames` in this pass.
    pub(super) fn prefetch(&self, pass: usize, frames: &[Frame<'_, 'b>]) {
        let points = Vec::from_iter(frames.iter().map(|frame| frame.point));
        for prefetch in self.mapping.prefetches.iter().filter(|prefetch| prefetch.pass == pass) {
            self.request_runs(
                &self.pointers[&prefetch.buffer],
                &prefetch.index,
                &points,
                &self.frame(&self.mapping.row),
            );
        }
        let is_due = |own: &&LookAhead| own.pass == pass && !self.is_gpu && self.job.can_foresee(&own.index);
        self.mapping.looks_ahead.iter().filter(is_due).for_each(|own| self.look_ahead(own, &points));
    }

    fn look_ahead(&self, &LookAhead { buffer, ref index, axis, distance, .. }: &LookAhead, points: &[&Point]) {
        let later = |&point: &&Point| {
            let mut point = point.clone();
            point.axes[axis] = &point.axes[axis] + distance;
            // A request may go anywhere, but the reads that its index needs may not.
            point.mask.push(below(&point.axes[axis], &self.group.axes[axis]));
            point
        };
        let (points, pointer) = (Vec::from_iter(points.iter().map(later)), &self.pointers[&buffer]);
        let (data, moves) = (data_of(index), self.group.axes_of_nodes());
        let has_same_data = |left: &Point, right: &Point| {
            let is_followed = |axis: usize| data.iter().any(|&id| moves[id] >> axis & 1 == 1);
            (0..left.axes.len()).all(|axis| !is_followed(axis) || left.axes[axis] == right.axes[axis])
        };
        for points in points.chunk_by(has_same_data) {
            let mut first = self.frame(&points[0]);
            self.evaluate(std::slice::from_mut(&mut first), &data);
            if self.varies_by_data(index, &first) || !self.request_runs(pointer, index, &Vec::from_iter(points), &first)
            {
                let frames = points.iter().map(|point| Frame { point, values: first.values.clone() });
                frames.for_each(|frame| self.request_lanes(pointer, index, &frame));
            }
        }
    }

    /// Asks for the runs of elements that `index` has at `points` with the `data` of a frame, unless its lanes are
    /// scattered. Says whether it did.
    fn request_runs(&self, pointer: &Pointer<'b>, index: &Expr, points: &[&Point], data: &Frame<'_, 'b>) -> bool {
        let (dtype, mut footprint) = (pointer.val.dtype(), Footprint::default());
        for point in points {
            footprint.add(&point.locate(index), &[], point.lanes);
        }
        if self.is_too_scattered(&footprint, dtype) {
            return false;
        }
        for run in footprint.runs(dtype, None) {
            for offset in (0..run.length).step_by(CACHE_LINE_BYTES / dtype.size()) {
                let index = self.index(&(&footprint.anchor(&run).base + run.first.1 + offset), data);
                self.builder.effect(KernelOp::Prefetch, &[pointer.val, index]);
            }
        }
        true
    }

    /// Asks for the elements of as many lanes, evenly spaced, as are likely to have a cache line of their own.
    fn request_lanes(&self, pointer: &Pointer<'b>, index: &Expr, frame: &Frame<'_, 'b>) {
        let (base, offsets) = self.split_by_lanes(&frame.point.locate(index), frame);
        let (lanes, size) = (frame.point.lanes.count(), pointer.val.dtype().size());
        let span = self.sampled_span(&offsets, frame, lanes).unwrap_or(usize::MAX);
        let lines = span.saturating_mul(size).div_ceil(CACHE_LINE_BYTES).clamp(1, lanes);
        let (base, offsets) = (self.index(&base, frame), self.lane_index(&offsets, frame).splat(lanes));
        for line in 0..lines {
            let offset = offsets.pick([line * lanes / lines]).to(self.index_dtype);
            self.builder.effect(KernelOp::Prefetch, &[pointer.val, base + offset]);
        }
    }
}
