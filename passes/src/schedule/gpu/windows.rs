//! A second opinion on the tile of a window.
//!
//! A count of instructions has grown that tile, and knows nothing of lanes, cache lines or registers. Where the kernel is
//! long and far from its memory's speed, the tiles next to it are mapped too, and their times estimated.

use primfuse_dialects::Target;

use super::{estimate, pointwise};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::neighbours::{MAX_NODES, even_side, tiled, widest_window};

/// Less than this beyond its memory's time does not repay the longer compilation. It is about 10 µs.
const MIN_EXCESS_CYCLES: f64 = 16e3;
const CLEARLY: f64 = 0.95;

/// The sides and the job of a tile of `job` that is clearly faster than `tile`, which has these `sides`.
pub(in crate::schedule) fn faster_tile(
    job: &Job,
    tile: &Job,
    sides: &[i64],
    most_points: i64,
    facts: &Facts,
) -> Option<(Vec<i64>, Job)> {
    let (group, Target::Gpu(gpu)) = (&job.group, facts.target) else { return None };
    (!group.is_reduction() && !job.updates_in_place() && job.transposed_axis(facts).is_none()).then_some(())?;
    let axes = Some(window_axes(job, facts)).filter(|axes| !axes.is_empty())?;
    let cycles = |job: &Job| estimate::cycles(job, facts, gpu, &pointwise::map(job, facts, gpu));
    let to_beat = cycles(tile);
    (to_beat >= estimate::memory_cycles(job, facts, gpu) + MIN_EXCESS_CYCLES).then_some(())?;

    let mut others = Vec::new();
    for (axis, extent) in axes {
        // Twice a side may cover the axis so badly that only the next one gains.
        let is_ragged = extent % (2 * sides[axis]) != 0;
        for most in [sides[axis] / 2, 2 * sides[axis]].into_iter().chain(is_ragged.then_some(4 * sides[axis])) {
            let mut other = sides.to_vec();
            other[axis] = even_side(extent, most);
            if other != sides && other.iter().product::<i64>() <= most_points && !others.contains(&other) {
                others.push(other);
            }
        }
    }
    let tiles = others.into_iter().map(|sides| (Job::new(tiled(group, &sides, facts)), sides));
    let timed =
        tiles.filter(|(job, _)| job.group.nodes.len() <= MAX_NODES).map(|(job, sides)| (cycles(&job), sides, job));
    let (least, sides, job) = timed.min_by(|left, right| left.0.total_cmp(&right.0))?;
    (least < CLEARLY * to_beat).then_some((sides, job))
}

/// The axes of constant extent along which a step or two lead from one tap of a window to another.
fn window_axes(job: &Job, facts: &Facts) -> Vec<(usize, i64)> {
    let reads = Vec::from_iter(job.main_accesses(facts).into_iter().filter(|access| !access.is_write));
    let Some(first) = widest_window(&reads) else { return Vec::new() };
    let own = reads.iter().filter(|read| read.buffer == first.buffer);
    let distances = Vec::from_iter(own.filter_map(|read| (&read.index - &first.index).as_const()).map(i64::abs));
    let slides = |&axis: &usize| {
        let step = first.strides[axis];
        step != 0 && distances.iter().any(|&distance| distance == step || distance == 2 * step)
    };
    (0..job.group.parallel).filter(slides).filter_map(|axis| Some((axis, job.group.axes[axis].as_const()?))).collect()
}
