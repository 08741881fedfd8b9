//! How many vectors take turns in a loop.
//!
//! Each op of a polynomial waits several cycles for the one before it, and a core does not look far enough ahead to start
//! on the loop's next trip meanwhile. So a long formula takes several vectors of a line at once, or several short lines.
//! The passes of a short row make one long chain too, so several rows go together.

use primfuse_dialects::{Expr, Target};

use super::lanes::{has_rows_in_lanes, lane_axes, packing, vector_lanes};
use crate::group::Kind;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::neighbours::{POINTS_TO_FILL, even_side, tiled};

/// So many chains keep a core's units busy.
const CHAINS: i64 = 4;
/// In instructions. The trips of a loop with a shorter chain overlap by themselves.
const MIN_DEPTH: i64 = 16;
/// Of all the vectors of a trip. More would outgrow the cache of decoded instructions, and take LLVM long.
const MAX_INSTRUCTIONS: i64 = 400;
/// Narrower vectors go two at a time even in a short formula.
const MIN_LINE_LANES: i64 = 16;
/// With more reads than this, two vectors of each would spill.
const MAX_DOUBLED_READS: usize = 12;
/// The vectors may cover a line with one part in so many to spare.
const WASTE: i64 = 8;
/// In longer rows, the vectors of one pass keep a core busy. With a costly formula they must be twice as long.
const SHORT_ROW: i64 = 128;
/// For each element. Rows that move more wait for memory, and several at once only disturb its prefetching.
const MAX_ROW_BYTES: usize = 8;
/// Fewer rows do not repay the longer compilation.
const MIN_ROWS: i64 = 1 << 10;

/// How many vectors of `lanes` a trip takes from a line of this `length`.
pub(super) fn vectors_of_a_line(job: &Job, facts: &Facts, length: &Expr, lanes: i64) -> i64 {
    let is_long = |vectors: i64| facts.hint(length) >= vectors * lanes * WASTE / 2;
    let wastes_little = |&vectors: &i64| match length.as_const() {
        Some(length) => {
            let covered = |width: i64| (length as u64).next_multiple_of(width as u64) as i64;
            length >= vectors * lanes && WASTE * covered(vectors * lanes) <= (WASTE + 1) * covered(lanes)
        }
        None => is_long(vectors),
    };
    let is_doubled = lanes < MIN_LINE_LANES && is_long(2) && job.group.read_buffers().count() <= MAX_DOUBLED_READS;
    let packed = match packing(job, facts) {
        1 => 1,
        narrow => narrow * (MIN_LINE_LANES / lanes).max(1),
    };
    let wanted = (0..=vectors_wanted(job).max(packed).ilog2()).rev().map(|bits| 1 << bits).find(wastes_little);
    wanted.unwrap_or(1).max(if is_doubled { 2 } else { 1 })
}

/// The job with several lines at each point, if one has too few vectors to hide its formula's latency.
pub(in crate::schedule) fn with_lines_together(job: &Job, facts: &Facts) -> Option<Job> {
    let (group, Target::Cpu(cpu)) = (&job.group, facts.target) else { return None };
    let is_plain = !group.is_reduction() && !job.accumulates_in_memory() && !job.updates_in_place();
    (is_plain && facts.hint(&group.rows()) >= POINTS_TO_FILL && job.transposed_axis(facts).is_none()).then_some(())?;
    let lanes = vector_lanes(job, cpu);
    let along = lane_axes(job, facts, lanes);
    let lines = vectors_wanted(job) / vectors_of_a_line(job, facts, &Expr::product(&group.axes[along.clone()]), lanes);
    let (axis, mut sides) = (along.start.checked_sub(1).filter(|_| lines > 1)?, vec![1; group.axes.len()]);
    // A symbolic extent would need a guard, and so another variant.
    let extent = group.axes[axis].as_const()?;
    let repeats_little = |side: &i64| 2 * WASTE * (-extent).rem_euclid(*side) <= extent;
    let longest = even_side(extent, lines);
    sides[axis] = ((longest - 1).max(2)..=longest).rev().find(repeats_little).unwrap_or(longest);
    (sides[axis] > 1).then(|| Job::new(tiled(group, &sides, facts)))
}

/// The job with several rows at each point, if each is so short that its passes mostly wait for each other.
pub(in crate::schedule) fn with_rows_together(job: &Job, facts: &Facts) -> Option<Job> {
    let (group, Target::Cpu(cpu)) = (&job.group, facts.target) else { return None };
    let is_plain =
        group.reduced_axes().len() == 1 && !(job.accumulates_in_memory() || group.is_ordered() || group.has_dots());
    (is_plain && facts.hint(&group.rows()) >= MIN_ROWS && !has_rows_in_lanes(job, facts, vector_lanes(job, cpu)))
        .then_some(())?;
    let (passes, instructions) =
        (job.nodes_by_pass().iter().filter(|nodes| !nodes.is_empty()).count(), job.element_cost().1);
    let longest = if instructions < MIN_DEPTH / 2 { SHORT_ROW } else { 2 * SHORT_ROW };
    let is_short = group.row_length().as_const().is_some_and(|length| length <= longest);
    let streams = job.main_accesses(facts);
    let bytes: usize = streams.iter().map(|access| access.dtype.size()).sum();
    let is_light = bytes <= MAX_ROW_BYTES && streams.iter().all(|access| access.strides.last() == Some(&1));
    let gathers = group.nodes.iter().any(|node| node.buffer().is_some() && !node.inputs().is_empty());
    (passes > 1 && is_short && is_light && !gathers && job.remaining.is_none()).then_some(())?;

    let (axis, mut sides) = (group.parallel.checked_sub(1)?, vec![1; group.parallel]);
    let suits = |&side: &i64| {
        let may_repeat = facts.hint(&group.axes[axis]) >= WASTE * side && !job.updates_in_place();
        side * instructions <= MAX_INSTRUCTIONS && (may_repeat || facts.always_divides(side, &group.axes[axis]))
    };
    sides[axis] = (2..=CHAINS).rev().find(suits)?;
    Some(Job::new(tiled(group, &sides, facts)))
}

/// A power of two. A formula that has chains side by side, as a tile of neighbours does, needs fewer.
fn vectors_wanted(job: &Job) -> i64 {
    let (mut depths, mut instructions) = (Vec::<i64>::new(), 0);
    for node in &job.group.nodes {
        let own = match node.kind {
            Kind::Map { op, .. } => op.cost().into(),
            Kind::Constant(_) => 0,
            _ => 1,
        };
        depths.push(own + node.inputs().iter().map(|&input| depths[input]).max().unwrap_or(0));
        instructions += own;
    }
    let depth = depths.into_iter().max().unwrap_or(0);
    if depth < MIN_DEPTH {
        return 1;
    }
    let wanted = ((CHAINS * depth / instructions).max(1) as u64).next_power_of_two() as i64;
    wanted.min(1 << (MAX_INSTRUCTIONS / instructions).max(1).ilog2())
}
