//! How many vectors take turns in a loop without reductions.
//!
//! Each op of a polynomial waits several cycles for the one before it, and a core does not look far enough ahead to start
//! on the loop's next trip meanwhile. So a long formula takes several vectors of a line at once, or several short lines.

use primfuse_dialects::{Expr, Target};

use super::lanes::{lane_axes, packing, vector_lanes};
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
