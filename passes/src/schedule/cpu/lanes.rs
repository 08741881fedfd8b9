//! Which points share a vector, and how many vectors go together.

use std::ops::Range;

use primfuse_dialects::{CpuTarget, DType, Expr, Reduction};

use crate::group::nest::moves_along;
use crate::group::{Access, Kind, Node, Reducer};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;

/// The vectors of one trip of a reduction's loop, which hide the latency of its additions.
pub(super) const UNROLL: i64 = 4;

/// The `f32` in a register, or the `f64` if they have most of the work. Otherwise those take two registers, as in a `cumsum`.
pub(super) fn vector_lanes(job: &Job, cpu: &CpuTarget) -> i64 {
    let floats = || job.group.nodes.iter().filter(|node| node.dtype.is_float());
    let cost = |is_wide| floats().filter(|node| (node.dtype == DType::F64) == is_wide).map(Node::cost).sum::<u32>();
    (cpu.vector_bytes / if job.computes_in(DType::F64) && cost(true) > cost(false) { 8 } else { 4 }) as i64
}

/// How many times those lanes fit a register, if no value has 32 bits and each access goes straight along the last axis.
pub(super) fn packing(job: &Job, facts: &Facts) -> i64 {
    let widest = job.group.nodes.iter().map(|node| node.dtype.size()).max().unwrap_or(4);
    let is_straight = |access: &Access| access.strides.last().is_some_and(|&stride| stride <= 1);
    if widest < 4 && job.main_accesses(facts).iter().all(is_straight) { 4 / widest as i64 } else { 1 }
}

/// The lanes of a reduction along memory: more of narrow values, if its lines are long. A position has 32 bits or more.
pub(super) fn row_lanes(job: &Job, facts: &Facts, lanes: i64) -> i64 {
    let (group, packed) = (&job.group, lanes * packing(job, facts));
    let has_position =
        |node: &Node| matches!(node.kind, Kind::Reduce { reducer: Reducer::Plain(kind), .. } if kind.is_positional());
    let is_long = group.axes.last().is_some_and(|line| facts.hint(line) >= 4 * UNROLL * packed);
    if is_long && !group.is_ordered() && !group.nodes.iter().any(has_position) { packed } else { lanes }
}

/// Whether each lane of a reduction has a row of its own.
pub(super) fn has_rows_in_lanes(job: &Job, facts: &Facts, lanes: i64) -> bool {
    job.is_columnwise(facts) || short_rows(job, facts, lanes).is_some()
}

/// The length of rows along memory that do better side by side, if there are enough of them to fill a vector. They would
/// leave half of one idle, or have much to do once for each row.
pub(super) fn short_rows(job: &Job, facts: &Facts, lanes: i64) -> Option<i64> {
    let group = &job.group;
    let suits = |&length: &i64| length > 0 && (length <= lanes / 2 || repays_transposing(job, facts, length, lanes));
    let length = group.row_length().as_const().filter(suits)?;
    let is_plain = job.remaining.is_none() && job.bins().is_none() && !group.has_dots() && !job.accumulates_in_memory();
    (is_plain && facts.hint(group.parallel_axes().last()?) >= lanes && !job.is_columnwise(facts)).then_some(length)
}

/// Whether what a row does once, with one lane at work, costs more than moving each of its elements into a lane.
fn repays_transposing(job: &Job, facts: &Facts, length: i64, lanes: i64) -> bool {
    const MAX_LENGTH: i64 = 32;
    /// Each position of the row has code of its own.
    const MAX_NODES: i64 = 1024;
    /// In instructions: moving an element, and joining the lanes of a sum. A maximum minds NaN, and a position its ties.
    /// A scan joins the lanes of each vector.
    const MOVE: f64 = 1.4;
    const JOIN: i64 = 6;
    let group = &job.group;
    let is_small = length <= MAX_LENGTH && length * group.nodes.len() as i64 <= MAX_NODES;
    if !is_small || group.reduced_axes().len() > 1 {
        return false;
    }
    let once = group.nodes.iter().zip(group.timings()).map(|(node, timing)| match node.kind {
        Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), .. } => JOIN,
        Kind::Reduce { reducer: Reducer::Plain(kind), .. } if kind.is_positional() => 4 * JOIN,
        Kind::Reduce { .. } => 2 * JOIN,
        Kind::Scan(_) => 3 * JOIN * (length + lanes - 1).div_euclid(lanes),
        Kind::Map { op, .. } if !timing.varies => op.cost().into(),
        _ => 0,
    });
    let idle = (-length).rem_euclid(lanes) * job.element_cost().1 / lanes;
    let accesses = job.main_accesses(facts);
    let moved = accesses.iter().filter(|access| access.strides[group.parallel] != 0).count();
    (once.sum::<i64>() + idle) as f64 >= MOVE * (length * moved as i64) as f64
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
        let is_ragged = end == group.parallel && length % lanes != 0 && length < UNROLL * lanes;
        let gains = || length < shortest_line(lanes) || goes_on(job, facts, first);
        !(is_ragged && first > job.first_even_axis() && gains())
    };
    (0..end).rev().find(is_first).unwrap_or(0)..end
}

/// The same, with the next axis out if the lines are short and only small operands tell them apart, as the statistics of a
/// channels-last group norm do. With those in tables, the two axes become one.
pub(super) fn table_axes(job: &Job, facts: &Facts, lanes: i64) -> Range<usize> {
    let (group, own) = (&job.group, lane_axes(job, facts, lanes));
    let length = facts.hint(&Expr::product(&group.axes[own.clone()]));
    let is_unguarded = || {
        let mut conditions =
            group.nodes.iter().flat_map(|node| node.exprs().skip(usize::from(node.buffer().is_some())));
        !conditions.any(|expr| moves_along(expr, own.start) || moves_along(expr, own.start - 1))
    };
    let is_inner = ![0, group.parallel].contains(&own.start);
    let may_join =
        is_inner && length % lanes != 0 && length < 2 * lanes && goes_on(job, facts, own.start) && is_unguarded();
    own.start - usize::from(may_join)..own.end
}

/// Whether each large access runs from the end of `axis` straight into the next place of the axis before.
fn goes_on(job: &Job, facts: &Facts, axis: usize) -> bool {
    let extent = facts.hint(&job.group.axes[axis]);
    job.main_accesses(facts).iter().all(|access| access.strides[axis - 1] == access.strides[axis] * extent)
}

/// How many vectors a trip of a reduction's loop takes: `wanted`, unless its formula is so long that they would only spill.
pub(super) fn vectors_together(job: &Job, wanted: i64, lanes: i64) -> i64 {
    // AVX-512 alone has 16 lanes, and it has twice the registers.
    let most = if lanes < 16 { 192 } else { 512 };
    if job.group.has_dots() { wanted } else { wanted.min(1 << (most / job.element_cost().1.max(1)).max(1).ilog2()) }
}

/// From this length on, a line gets vectors of its own. A vector across several lines would take gathers.
pub(super) fn shortest_line(lanes: i64) -> i64 {
    (lanes / 2).min(5)
}
