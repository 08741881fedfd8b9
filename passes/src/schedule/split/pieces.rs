//! Rows that lie in short pieces between those of their neighbours, as the groups of a channels-last image do.
//!
//! A walk along one such row would use a little of every line of memory. So each place in a piece becomes a column of its
//! own, and the kernel that joins the chunks joins those too.

use primfuse_dialects::Expr;

use super::{Chunks, Scratch, split};
use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::gpu::SECTOR_BYTES;
use crate::schedule::job::Job;

/// Longer pieces waste less than a second pass over the data costs.
const MAX_BYTES: i64 = 63;
/// With fewer pieces, neighbouring rows find each other's lines in the cache.
const MIN_COUNT: i64 = 128;
/// For each multiprocessor. Fewer do not repay two more launches.
const MIN_ELEMENTS: i64 = 1 << 14;

pub(in crate::schedule) struct Pieces {
    /// The elements of each.
    pub length: i64,
    /// In one row.
    pub count: Expr,
}

impl Pieces {
    pub fn find(job: &Job, facts: &Facts) -> Option<Self> {
        let group = &job.group;
        let (length, outer) = group.reduced_axes().split_last().filter(|(_, outer)| !outer.is_empty())?;
        let (length, count) = (length.as_const()?, Expr::product(outer));
        let accesses = job.main_accesses(facts);
        let is_in_pieces = |access: &Access| {
            let bytes = length * access.dtype.size() as i64;
            // A point that takes several pieces, as a gate's does, has its neighbour beyond all of them.
            let pieces = accesses.iter().filter(|other| other.buffer == access.buffer).count() as i64;
            bytes <= MAX_BYTES
                && !(facts.is_gpu() && bytes == SECTOR_BYTES)
                && access.strides.last() == Some(&1)
                && access.strides[..group.parallel]
                    .last()
                    .is_some_and(|apart| [length, pieces * length].contains(apart))
        };
        let mut largest = accesses.first().into_iter().chain(accesses.iter().find(|access| !access.is_write));
        let are_between = largest.any(is_in_pieces) && !job.is_columnwise(facts);
        let is_large = facts.hint(&count) >= MIN_COUNT
            && facts.total(&Expr::product(&group.axes)) >= MIN_ELEMENTS * facts.multiprocessors();
        let may_split = !group.is_ordered() && !group.has_dots() && job.bins().is_none();
        (are_between && is_large && may_split).then_some(Self { length, count })
    }

    /// The jobs that do the work of `job`, with so many pieces in a `chunk`.
    pub fn split(&self, job: &Job, chunk: i64, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
        // A CPU's lanes would gather the values of their rows.
        let copies = if facts.is_gpu() { 1 } else { self.length };
        split(job, Chunks { turns: self.length, copies, ..Chunks::down(chunk) }, facts, scratch)
    }
}
