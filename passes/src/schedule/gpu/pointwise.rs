//! Groups with no reduction: a flat walk in memory order, unless two accesses run across each other.

use primfuse_dialects::{Expr, GpuTarget};

use super::{BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_LANES, is_too_heavy, transposes, useful_lanes};
use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};

/// The nodes of all the points that a thread takes together.
const MAX_UNROLLED_NODES: i64 = 256;

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    match job.transposed_axis(facts).filter(|_| !job.accumulates_in_memory()) {
        Some(across) => transposes::map(job, facts, across),
        None => flat(job, facts, gpu),
    }
}

fn flat(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let (axes, total, accesses) = (&job.group.axes, job.group.rows(), job.main_accesses(facts));
    let at = |vector: &Expr, lanes: i64, mask: Option<Expr>| {
        Point::new((vector * lanes + Counter::Lane.up_to(lanes)).unflatten(axes), Lanes::line(lanes), mask)
    };
    // Atomics go one element at a time, and do best when a warp's are neighbours.
    let limit = if job.accumulates_in_memory() { 1 } else { total.as_const().unwrap_or(MAX_LANES).clamp(1, MAX_LANES) };
    let sample = |lanes: i64| at(&Counter::Thread.up_to(total.ceil_div(lanes) + 1), lanes, None);
    let mut lanes = useful_lanes(&accesses, facts, limit, sample);
    // Less than a word for each thread would waste most of every access.
    let fewest = (4 / accesses.iter().map(|access| access.dtype.size() as i64).min().unwrap_or(4)).max(1);
    while lanes > fewest && is_too_heavy(job, facts, &sample(lanes)) {
        lanes /= 2;
    }

    // The reads of a window mostly find the same data, so they count by the results that they serve.
    let results =
        accesses.iter().filter(|access| access.is_write && access.buffer == job.group.writes[0].buffer).count();
    let reads: Vec<_> = accesses.iter().filter(|access| !access.is_write).collect();
    let is_new = |(position, read): &(usize, &&Access)| {
        reads[..*position].iter().filter(|earlier| earlier.buffer == read.buffer).count() < results.max(2)
    };
    let read_bytes: i64 = reads.iter().enumerate().filter(is_new).map(|(_, read)| read.dtype.size() as i64).sum();
    let wanted = (2 * MAX_ACCESS_BYTES / (read_bytes.max(1) * lanes)).clamp(1, LOADS_IN_FLIGHT);
    let fills_the_gpu = total
        .as_const()
        .is_none_or(|total| total >= BLOCK * lanes * wanted * BLOCKS_TO_FILL * gpu.multiprocessors as i64);
    let steps = if fills_the_gpu { wanted.min((MAX_UNROLLED_NODES / job.group.nodes.len() as i64).max(1)) } else { 1 };

    let (vectors, blocks) = (total.floor_div(lanes), total.ceil_div(BLOCK * steps * lanes));
    let (block, thread) = (Counter::Block.up_to(&blocks), Counter::Thread.up_to(BLOCK));
    let step = |step: i64| {
        let vector = (&block * steps + step) * BLOCK + &thread;
        at(&vector, lanes, Some(below(&vector, &vectors)))
    };
    let mut sweeps = vec![Sweep::once((0..steps).map(step).collect())];
    if total.alignment(lanes) < lanes {
        let element = &vectors * lanes + &thread;
        sweeps.push(Sweep::when(-block, vec![at(&element, 1, Some(below(&element, &total)))]));
    }
    Mapping::new(blocks, BLOCK, sweeps)
}
