//! Scans down columns, as along the tokens of a sequence, where a thread for each column would leave the GPU waiting.
//!
//! A team goes down its columns in a loop. In each trip, each of its threads takes a stretch of consecutive lines.

use primfuse_dialects::GpuTarget;

use super::{BLOCK, LOADS_IN_FLIGHT, WARP, columns, next_power_of_two};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, Team, below};

/// The threads that a multiprocessor should get, and the most that wait for each other at a barrier.
const FILLING_THREADS: i64 = 1024;
const MAX_THREADS: i64 = 2 * BLOCK;
/// Each lane has its own running totals.
const MAX_LANES: i64 = 4;
/// What a block's threads cover of each line. Where that leaves few blocks, they cover half.
const LINE_BYTES: i64 = 128;
/// Longer formulas leave registers for only half as long a stretch.
const MAX_LIGHT_INSTRUCTIONS: i64 = 16;

/// `None` if `job` has no scan, or so many columns that each thread can have its own.
pub(super) fn by_teams(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<Mapping> {
    let group = &job.group;
    // The threads of a block meet in every trip, so their columns must be equally long.
    (group.is_ordered() && job.remaining.is_none() && job.bins().is_none()).then_some(())?;
    let (lanes, length) = (columns::shape(job, facts).0.min(MAX_LANES), group.row_length());
    let vectors = group.rows().floor_div(lanes);
    let (count, multiprocessors) = (facts.total(&vectors).max(1), gpu.multiprocessors as i64);
    let bytes = lanes * job.main_accesses(facts).iter().map(|access| access.dtype.size() as i64).min()?;
    let widest = (LINE_BYTES / bytes).min(WARP);
    let width = if count < 2 * widest * multiprocessors { widest / 2 } else { widest }.max(2);
    let stretch = LOADS_IN_FLIGHT * if job.element_cost().1 <= MAX_LIGHT_INSTRUCTIONS { 2 } else { 1 };
    let filling = next_power_of_two(FILLING_THREADS * multiprocessors / count);
    let size = filling.min(next_power_of_two(facts.hint(&length)) / stretch).min(MAX_THREADS / width);
    (size > 1).then_some(())?;

    let threads = (width * size).max(BLOCK / 2);
    let (thread, blocks) = (Counter::Thread.up_to(threads), vectors.ceil_div(threads / size));
    let in_block = thread.floor_div(width * size) * width + thread.modulo(width);
    let vector = Counter::Block.up_to(&blocks) * (threads / size) + in_block;
    let first = &vector * lanes + Counter::Lane.up_to(lanes);
    let row = Point::new(first.unflatten(group.parallel_axes()), Lanes::line(lanes), [below(&vector, &vectors)]);

    let trips = length.ceil_div(size * stretch);
    let start = (Counter::Trip.up_to(&trips) * size + thread.floor_div(width).modulo(size)) * stretch;
    let at = |step: i64| Point::in_row(group, &row, &(&start + step), row.lanes, [below(&(&start + step), &length)]);
    let sweeps = vec![Sweep::repeated(trips, (0..stretch).map(at).collect())];
    Some(Mapping { team: Team { size, stride: width, cluster: 1 }, row, ..Mapping::new(blocks, threads, sweeps) })
}
