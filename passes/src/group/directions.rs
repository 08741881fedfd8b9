//! Which way a reduction's accesses run through memory: along its rows, or across them.

use std::collections::BTreeSet;

use super::{Access, BufferId, Group, Hint};

/// What a GPU's caches move at a time.
pub(crate) const SECTOR_BYTES: i64 = 32;

impl Group {
    /// Whether memory runs along a parallel axis of a reduction, so that neighbouring rows should go together.
    pub fn is_columnwise(&self, hint: Hint) -> bool {
        // Where a row's next element is also the next row's, as in a sliding window, neighbouring rows share it.
        let slides =
            |access: &Access, axis: usize| access.strides[..self.parallel].last() == Some(&access.strides[axis]);
        let vote = |access: &Access| match access.inner_axis() {
            Some(axis) if axis < self.parallel || slides(access, axis) => access.bytes as f64,
            // A walk along the rows would not serve it either.
            _ if access.strides.last().is_some_and(|last| last * access.dtype.size() as i64 >= SECTOR_BYTES) => 0.0,
            _ => -access.bytes as f64,
        };
        let along_row = |access: &&Access| access.strides[self.parallel..].iter().any(|&stride| stride != 0);
        let votes = Vec::from_iter(self.main_accesses(hint).iter().filter(along_row).map(vote));
        match self.bins() {
            None => votes.iter().sum::<f64>() > 0.0,
            // Neighbouring rows add to one bin.
            Some(bins) => bins.batch_axes.is_empty() && !votes.is_empty() && votes.iter().all(|&vote| vote > 0.0),
        }
    }

    /// The distinct `buffers` and the bytes of all their accesses at a point, if other threads than the point's own can make
    /// those: each is made once at every point, and its address needs no data.
    pub fn detoured(&self, buffers: impl IntoIterator<Item = BufferId>) -> Option<(Vec<BufferId>, i64)> {
        let (buffers, timings) = (Vec::from_iter(buffers.into_iter().collect::<BTreeSet<_>>()), self.timings());
        let reads =
            (0..self.nodes.len()).filter(|&id| self.nodes[id].buffer().is_some_and(|own| buffers.contains(&own)));
        let writes = self.writes.iter().filter(|write| buffers.contains(&write.buffer));
        let are_plain =
            reads.clone().all(|id| self.nodes[id].inputs().is_empty() && (timings[id].varies || !self.is_reduction()))
                && writes.clone().all(|write| write.inputs().len() == 1 && !write.per_row && write.combine.is_none());
        let bytes = reads.chain(writes.map(|write| write.value)).map(|id| self.nodes[id].dtype.size() as i64).sum();
        (are_plain && bytes > 0).then_some((buffers, bytes))
    }
}
