//! The GPU's schedulers. All aim at one thing: enough 16-byte accesses in flight to saturate memory.

mod columns;
mod cut;
mod pointwise;
mod rows;

use primfuse_dialects::{Expr, GpuTarget};

use super::facts::Facts;
use super::footprint::{MAX_ACCESS_BYTES, vectorized_share};
use super::mapping::{Mapping, Point};
use super::online::with_online_reductions;
use super::split::{Scratch, split, split_scan};
use super::task::Task;
use crate::group::Access;

const WARP: i64 = 32;
const BLOCK: i64 = 256;
const MAX_LANES: i64 = 8;
/// The vectors that a thread loads before it uses the first.
const LOADS_IN_FLIGHT: i64 = 4;
/// With this many blocks for each multiprocessor, the last wave no longer matters.
const BLOCKS_TO_FILL: i64 = 16;

/// The kernels that a group runs as.
pub(super) fn stages(task: Task, facts: &Facts, gpu: &GpuTarget, scratch: &mut Scratch) -> Vec<Task> {
    let lanes = widest_lanes(&task.main_accesses(facts));
    let task = task.with_aligned_symbols(facts, lanes);
    if !task.group.is_reduction() || task.slots().is_some() {
        return vec![task];
    }
    let columnwise = task.is_columnwise(facts);
    if task.group.has_scan() {
        return scan_chunk(&task, facts, gpu, columnwise)
            .and_then(|chunk| split_scan(&task, chunk, columnwise, scratch))
            .unwrap_or_else(|| vec![task]);
    }
    let fits_a_block =
        if columnwise { columns::fits_a_block(&task, facts) } else { rows::fits_registers(&task, facts) };
    if fits_a_block {
        return vec![task];
    }
    let online = Task::new(with_online_reductions(&task.group));
    if !columnwise && rows::shared_memory_team(&online, facts, gpu).is_some() {
        return vec![online];
    }
    let chunk = if columnwise { columns::chunk(&online, facts, gpu) } else { rows::chunk(&online, facts, gpu) };
    match chunk {
        Some(chunk) => split(&online, chunk, columnwise, scratch),
        None => vec![online],
    }
}

/// The length of the chunks to cut a scan's rows into, if a warp or a thread for each row would be too few.
fn scan_chunk(task: &Task, facts: &Facts, gpu: &GpuTarget, columnwise: bool) -> Option<i64> {
    let (chunk, rows_a_warp) = if columnwise { (128, WARP) } else { (4096, 1) };
    let few_rows = facts.at_most(&task.group.rows(), 8 * rows_a_warp * gpu.multiprocessors as i64);
    (few_rows && !facts.at_most(&task.group.row_length(), 4 * chunk)).then_some(chunk)
}

pub(super) fn map(task: &Task, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    if !task.group.is_reduction() {
        pointwise::map(task, facts, gpu)
    } else if task.is_columnwise(facts) {
        columns::map(task, facts, gpu)
    } else {
        rows::map(task, facts, gpu)
    }
}

/// Lanes enough for a full access of the narrowest dtype, at no more than two accesses of the widest.
fn widest_lanes(accesses: &[Access]) -> i64 {
    let sizes = || accesses.iter().map(|access| access.dtype.size() as i64);
    (MAX_ACCESS_BYTES / sizes().min().unwrap_or(4))
        .min(2 * MAX_ACCESS_BYTES / sizes().max().unwrap_or(4))
        .min(MAX_LANES)
}

/// The most lanes, up to `limit`, with which a good part of the traffic moves in vectors.
fn useful_lanes(accesses: &[Access], facts: &Facts, limit: i64, sample: impl Fn(i64) -> Point) -> i64 {
    let widest = widest_lanes(accesses).min(limit);
    let mut candidates = (1..=widest.ilog2()).rev().map(|bits| 1 << bits);
    candidates.find(|&lanes| vectorized_share(accesses, &sample(lanes), facts) >= 0.3).unwrap_or(1)
}

fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

fn next_power_of_two(value: i64) -> i64 {
    (value.max(1) as u64).next_power_of_two() as i64
}

/// The length of the thread's row, which may be cut short in the last chunk of a split.
fn row_length(task: &Task, row: &Point) -> Expr {
    task.remaining
        .as_ref()
        .map_or(task.group.row_length(), |remaining| row.locate(remaining).minimum(task.group.row_length()))
}

/// A power of two, up to `limit`, that divides the length of every row.
fn row_alignment(task: &Task, limit: i64) -> i64 {
    task.remaining
        .iter()
        .fold(task.group.row_length().alignment(limit), |common, remaining| remaining.alignment(common))
}
