//! Which points share a vector, and how many vectors go together.

use std::ops::Range;

use primfuse_dialects::{CpuTarget, DType, Expr};

use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;

/// The vectors of one trip of a reduction's loop, which hide the latency of its additions.
pub(super) const UNROLL: i64 = 4;

pub(super) fn vector_lanes(job: &Job, cpu: &CpuTarget) -> i64 {
    (cpu.vector_bytes / if job.computes_in(DType::F64) { 8 } else { 4 }) as i64
}

/// Whether each lane of a reduction has a row of its own.
pub(super) fn has_rows_in_lanes(job: &Job, facts: &Facts, lanes: i64) -> bool {
    job.is_columnwise(facts) || short_rows(job, facts, lanes).is_some()
}

/// The length of rows along memory that would leave half of a vector idle, if there are enough of them to fill one.
pub(super) fn short_rows(job: &Job, facts: &Facts, lanes: i64) -> Option<i64> {
    let group = &job.group;
    let length = group.row_length().as_const().filter(|length| (1..=lanes / 2).contains(length))?;
    let is_plain = job.remaining.is_none() && job.bins().is_none() && !group.has_dots() && !job.accumulates_in_memory();
    (is_plain && facts.hint(group.parallel_axes().last()?) >= lanes && !job.is_columnwise(facts)).then_some(length)
}

/// The axes that a vector's lanes run along. Those that are too short are walked together with the next ones out.
pub(super) fn lane_axes(job: &Job, facts: &Facts, lanes: i64) -> Range<usize> {
    let (group, axes) = (&job.group, &job.group.axes);
    let end = if group.is_reduction() && has_rows_in_lanes(job, facts, lanes) { group.parallel } else { axes.len() };
    let is_first = |&first: &usize| {
        let length = facts.hint(&Expr::product(&axes[first..end]));
        if !group.is_reduction() {
            // Two lines of half a vector fill one, for two loads at most.
            let are_pairs = 2 * length == lanes && first > 0 && axes[first - 1].alignment(2) == 2;
            let are_whole = || job.main_accesses(facts).iter().all(|access| access.strides[end - 1] == 1);
            return length >= shortest_line(lanes) && !(are_pairs && are_whole());
        }
        let goes_on = |access: &Access| access.strides[first - 1] == access.strides[first] * facts.hint(&axes[first]);
        let is_ragged = end == group.parallel && length % lanes != 0 && length < UNROLL * lanes;
        !(is_ragged && first > job.first_even_axis() && job.main_accesses(facts).iter().all(goes_on))
    };
    (0..end).rev().find(is_first).unwrap_or(0)..end
}

/// How many vectors a trip of a reduction's loop takes: `wanted`, unless its formula is long enough to hide its own latency,
/// and would only spill.
pub(super) fn vectors_together(job: &Job, wanted: i64) -> i64 {
    const MAX_INSTRUCTIONS: i64 = 192;
    if job.group.has_dots() {
        wanted
    } else {
        wanted.min(1 << (MAX_INSTRUCTIONS / job.element_cost().1.max(1)).max(1).ilog2())
    }
}

/// From this length on, a line gets vectors of its own. A vector across several lines would take gathers.
pub(super) fn shortest_line(lanes: i64) -> i64 {
    (lanes / 2).min(5)
}
