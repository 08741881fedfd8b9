//! Groups with no reduction: a flat walk in memory order, or tiles where two accesses run across each other.

use primfuse_dialects::{Expr, GpuTarget};

use super::{BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_LANES, WARP, next_power_of_two, useful_lanes, widest_lanes};
use crate::schedule::facts::Facts;
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};

/// An axis this short goes whole into the lanes of a tile.
const MAX_NARROW_SIDE: i64 = 4;

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    match job.transposed_axis(facts).filter(|_| !job.accumulates_in_memory()) {
        Some(across) => tiles(job, facts, across),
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
    let lanes = useful_lanes(&accesses, facts, limit, |lanes| {
        at(&Counter::Thread.up_to(total.ceil_div(lanes) + 1), lanes, None)
    });

    let read_bytes: i64 =
        accesses.iter().filter(|access| !access.is_write).map(|access| access.dtype.size() as i64).sum();
    let wanted = (2 * MAX_ACCESS_BYTES / (read_bytes.max(1) * lanes)).clamp(1, LOADS_IN_FLIGHT);
    let fills_the_gpu = total
        .as_const()
        .is_none_or(|total| total >= BLOCK * lanes * wanted * BLOCKS_TO_FILL * gpu.multiprocessors as i64);
    let steps = if fills_the_gpu { wanted } else { 1 };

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

/// Each thread transposes a small tile in its registers, so both sides move in vectors with no shared memory.
fn tiles(job: &Job, facts: &Facts, across: usize) -> Mapping {
    let (axes, accesses) = (&job.group.axes, job.main_accesses(facts));
    let along = axes.len() - 1;
    let side = |axis: usize| match axes[axis].as_const() {
        Some(extent) if extent <= MAX_NARROW_SIDE => extent,
        _ => {
            let own: Vec<_> = accesses.iter().filter(|access| access.inner_axis() == Some(axis)).cloned().collect();
            axes[axis].alignment(widest_lanes(&own))
        }
    };
    let lanes = Lanes { outer: side(across), inner: side(along) };
    let (cells_along, cells_across) = (axes[along].floor_div(lanes.inner), axes[across].floor_div(lanes.outer));

    // A warp's cells are arranged so that it covers whole sectors in both directions.
    let warp_width = match (lanes.inner, lanes.outer) {
        (1, 1) => WARP / 2,
        (along, across) if along >= 4 * across => WARP / 8,
        (along, across) if across >= 4 * along => WARP / 2,
        _ => WARP / 4,
    };
    let room = |cells: &Expr| cells.as_const().map_or(BLOCK, next_power_of_two);
    let threads_across = (BLOCK / warp_width.min(room(&cells_along))).min(room(&cells_across));
    let threads_along = BLOCK / threads_across;
    // A thread takes several small cells, to have enough loads in flight and for the cache to join their sectors.
    let steps = 2 * MAX_LANES / lanes.count() as i64;
    let steps_across = steps.clamp(1, LOADS_IN_FLIGHT).min((room(&cells_across) / threads_across).max(1));
    let steps_along = (steps / steps_across).min(room(&cells_along) / threads_along).max(1);

    let mut grid = axes.clone();
    (grid[along], grid[across]) =
        (cells_along.ceil_div(threads_along * steps_along), cells_across.ceil_div(threads_across * steps_across));
    let blocks = Expr::product(&grid);
    let (tile, thread) = (Counter::Block.up_to(&blocks).unflatten(&grid), Counter::Thread.up_to(BLOCK));
    let step = |step: i64| {
        let cell_along =
            (&tile[along] * steps_along + step / steps_across) * threads_along + thread.modulo(threads_along);
        let cell_across =
            (&tile[across] * steps_across + step % steps_across) * threads_across + thread.floor_div(threads_along);
        let mut position = tile.clone();
        position[along] = &cell_along * lanes.inner + Counter::Lane.up_to(lanes.inner);
        position[across] = &cell_across * lanes.outer + Counter::OuterLane.up_to(lanes.outer);
        Point::new(position, lanes, [below(&cell_along, &cells_along), below(&cell_across, &cells_across)])
    };
    Mapping::new(blocks, BLOCK, vec![Sweep::once((0..steps_along * steps_across).map(step).collect())])
}
