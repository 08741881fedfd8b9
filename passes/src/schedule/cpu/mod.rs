//! The CPU's schedulers. A block is a piece of work for one thread, large enough to be worth handing out.

mod borders;
mod panels;
mod prefetch;
mod ragged;
mod tables;

use std::ops::Range;

use primfuse_dialects::{CpuTarget, DType, Expr, Target};

use self::panels::Panels;
pub(super) use self::tables::tables;
use super::facts::Facts;
use super::job::Job;
use super::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};
use super::split::{Chunks, Scratch, split};
use crate::group::Access;

/// The elements of one block: few enough that threads share out the tensors of a small model evenly.
const BLOCK_ELEMENTS: i64 = 1 << 13;
/// The elements of one chunk of a split row.
const ROW_CHUNK: i64 = 1 << 15;
/// The vectors of one trip of a reduction's loop, which hide the latency of its additions.
const UNROLL: i64 = 4;
/// Rows of up to this many vectors stay in registers.
const MAX_HELD_VECTORS: i64 = 4;
/// Rows of up to this many elements stay in the cache between passes.
const MAX_CACHED_LENGTH: i64 = 1 << 17;
/// With this many rows, there is no need to split them to keep the threads busy.
const MANY_ROWS: i64 = 32;
/// Short enough that a running sum down a column stays accurate.
const COLUMN_CHUNK: i64 = 256;
/// Narrower vectors go two at a time.
const MIN_LINE_LANES: i64 = 16;
/// With more reads than this, two vectors of each would spill.
const MAX_DOUBLED_READS: usize = 12;
/// A square of this side, read and written in `f32`, fits the second-level cache of any CPU.
const TILE_SIDE: i64 = 128;

/// Whether a reduction's rows are too long to stay in the cache, or too few to keep the threads busy.
pub(super) fn is_long(job: &Job, facts: &Facts) -> bool {
    let group = &job.group;
    if !group.is_reduction() || group.has_scan() || job.bins().is_some() || Panels::find(job, facts).is_some() {
        return false;
    }
    let longest = if job.is_columnwise(facts) {
        2 * COLUMN_CHUNK
    } else if facts.at_most(&group.rows(), MANY_ROWS) {
        2 * ROW_CHUNK
    } else {
        8 * MAX_CACHED_LENGTH
    };
    !facts.at_most(&group.row_length(), longest)
}

/// The jobs that do the work of `job` in chunks, where that pays.
pub(super) fn split_up(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<Vec<Job>> {
    is_long(job, facts).then(|| {
        let along = || Chunks::along(ragged::whole_lines(job).unwrap_or(ROW_CHUNK));
        split(job, if job.is_columnwise(facts) { Chunks::down(COLUMN_CHUNK) } else { along() }, scratch)
    })
}

/// The job in register tiles, if it is a product with a factor in panels.
pub(super) fn with_panel_tiles(job: &Job, facts: &Facts) -> Option<Job> {
    let Target::Cpu(cpu) = facts.target else { return None };
    Some(Panels::find(job, facts)?.tiled(job, facts, cpu))
}

pub(super) fn map(job: &Job, facts: &Facts, cpu: &CpuTarget) -> Mapping {
    if let Some(mapping) = Panels::find(job, facts).and_then(|panels| panels.map(job, facts)) {
        return mapping;
    }
    let lanes = vector_lanes(job, cpu);
    if job.group.is_reduction() {
        if has_rows_in_lanes(job, facts, lanes) { columns(job, facts, lanes) } else { rows(job, facts, lanes) }
    } else {
        job.transposed_axis(facts)
            .and_then(|across| tiles(job, facts, lanes, across))
            .unwrap_or_else(|| lines(job, facts, lanes))
    }
}

fn vector_lanes(job: &Job, cpu: &CpuTarget) -> i64 {
    (cpu.vector_bytes / if job.computes_in(DType::F64) { 8 } else { 4 }) as i64
}

/// Whether each lane of a reduction has a row of its own.
fn has_rows_in_lanes(job: &Job, facts: &Facts, lanes: i64) -> bool {
    job.is_columnwise(facts) || short_rows(job, facts, lanes).is_some()
}

/// The length of rows along memory that would leave half of a vector idle, if there are enough of them to fill one.
fn short_rows(job: &Job, facts: &Facts, lanes: i64) -> Option<i64> {
    let group = &job.group;
    let length = group.row_length().as_const().filter(|length| (1..=lanes / 2).contains(length))?;
    let is_plain = job.remaining.is_none() && job.bins().is_none() && !group.has_dots() && !job.accumulates_in_memory();
    (is_plain && facts.hint(group.parallel_axes().last()?) >= lanes && !job.is_columnwise(facts)).then_some(length)
}

/// The axes that a vector's lanes run along. Those that are too short are walked together with the next ones out.
fn lane_axes(job: &Job, facts: &Facts, lanes: i64) -> Range<usize> {
    let (group, axes) = (&job.group, &job.group.axes);
    let end = if group.is_reduction() && has_rows_in_lanes(job, facts, lanes) { group.parallel } else { axes.len() };
    let is_first = |&first: &usize| {
        let length = facts.hint(&Expr::product(&axes[first..end]));
        if !group.is_reduction() {
            return length >= shortest_line(lanes);
        }
        let goes_on = |access: &Access| access.strides[first - 1] == access.strides[first] * facts.hint(&axes[first]);
        let is_ragged = end == group.parallel && length % lanes != 0 && length < UNROLL * lanes;
        !(is_ragged && first > 0 && job.main_accesses(facts).iter().all(goes_on))
    };
    (0..end).rev().find(is_first).unwrap_or(0)..end
}

/// How many vectors a trip of a reduction's loop takes: `wanted`, unless its formula is long enough to hide its own latency,
/// and would only spill.
fn vectors_together(job: &Job, wanted: i64) -> i64 {
    const MAX_INSTRUCTIONS: i64 = 192;
    if job.group.has_dots() {
        wanted
    } else {
        wanted.min(1 << (MAX_INSTRUCTIONS / job.element_cost().1.max(1)).max(1).ilog2())
    }
}

/// From this length on, a line gets vectors of its own. A vector across several lines would take gathers.
fn shortest_line(lanes: i64) -> i64 {
    (lanes / 2).min(5)
}

fn may_repeat_points(job: &Job) -> bool {
    !job.updates_in_place() && !job.accumulates_in_memory()
}

/// Whether the last `side` points along `extent` may move back to end with it, and do some again. Masked accesses are slow.
fn may_move_back(job: &Job, facts: &Facts, extent: &Expr, side: i64) -> bool {
    may_repeat_points(job) && facts.hint(extent) >= side && facts.at_least(extent, side)
}

/// Rows dealt out to blocks: the blocks, the trips of each one's loop over rows, and the row's number.
fn deal_rows(rows: &Expr, each: Option<i64>) -> (Expr, Expr, Expr) {
    let Some(each) = each else { return (rows.minimum(1), rows.clone(), Counter::Row.up_to(rows)) };
    let each = rows.as_const().map_or(each, |rows| each.min(rows)).max(1);
    let blocks = rows.ceil_div(each);
    let first = Counter::Block.up_to(&blocks) * each;
    (blocks, (rows - &first).minimum(each), first + Counter::Row.up_to(each))
}

/// Sweeps over `0..length`, which is at most `limit`: whole trips of `unroll` vectors, whole vectors, then a masked one.
fn line_sweeps(
    length: &Expr,
    limit: &Expr,
    lanes: i64,
    unroll: i64,
    at: impl Fn(&Expr, Option<Expr>) -> Point,
) -> Vec<Sweep> {
    let vector = |number: Expr| number * lanes + Counter::Lane.up_to(lanes);
    let vectors = length.floor_div(lanes);
    let trips = vectors.floor_div(unroll);
    let first = Counter::Trip.up_to(limit.floor_div(lanes * unroll).maximum(1)) * unroll;
    let body = (0..unroll).map(|step| at(&vector(&first + step), None)).collect();
    let rest = at(&vector(&trips * unroll + Counter::Trip.up_to(unroll)), None);
    let tail = vector(vectors.clone());
    vec![
        Sweep::repeated(trips, body),
        Sweep::repeated(vectors.modulo(unroll), vec![rest]),
        Sweep::when(length.modulo(lanes) - 1, vec![at(&tail, Some(below(&tail, length)))]),
    ]
}

/// Pointwise work, along the innermost axis.
fn lines(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let (outer, inner) = job.group.axes.split_at(lane_axes(job, facts, lanes).start);
    let length = Expr::product(inner);
    // Two narrow vectors at a time hide the latency of long formulas.
    let has_room = facts.hint(&length) >= 8 * lanes && job.group.read_buffers().count() <= MAX_DOUBLED_READS;
    let lanes = if lanes < MIN_LINE_LANES && has_room { 2 * lanes } else { lanes };
    let lanes = length.as_const().map_or(lanes, |length| lanes.min((length.max(1) as u64).next_power_of_two() as i64));
    let serial = job.accumulates_in_memory();
    let is_cut = !serial && !facts.at_most(&length, BLOCK_ELEMENTS);
    let pieces = if is_cut { length.ceil_div(BLOCK_ELEMENTS) } else { Expr::ONE };
    let each = (!serial).then(|| BLOCK_ELEMENTS / facts.bound(&length.minimum(BLOCK_ELEMENTS)).max(1));
    let (blocks, row_trips, number) = deal_rows(&(Expr::product(outer) * &pieces), each);

    let (line, start) = (number.floor_div(&pieces).unflatten(outer), number.modulo(&pieces) * BLOCK_ELEMENTS);
    let (own, limit) = if is_cut {
        ((&length - &start).minimum(BLOCK_ELEMENTS), BLOCK_ELEMENTS.into())
    } else {
        (length.clone(), length.clone())
    };
    let at = |position: &Expr, mask: Option<Expr>| {
        Point::new([line.clone(), (&start + position).unflatten(inner)].concat(), Lanes::line(lanes), mask)
    };
    let parts = own.as_const().filter(|_| inner.len() == 1);
    let sweeps = parts
        .and_then(|length| borders::apart(&job.group, length, lanes, may_repeat_points(job), at))
        .unwrap_or_else(|| {
            let is_ragged = length.alignment(lanes) < lanes;
            if is_ragged && may_move_back(job, facts, &length, lanes) {
                let first = (Counter::Trip.up_to(limit.ceil_div(lanes)) * lanes).minimum(&length - &start - lanes);
                return vec![Sweep::repeated(
                    own.ceil_div(lanes),
                    vec![at(&(first + Counter::Lane.up_to(lanes)), None)],
                )];
            }
            let mut sweeps = line_sweeps(&own, &limit, lanes, 1, at);
            sweeps.truncate(if is_ragged { 3 } else { 1 });
            sweeps
        });
    Mapping { row_trips: Some(row_trips), prefetches: prefetch::streams(job, facts), ..Mapping::new(blocks, 1, sweeps) }
}

/// Pointwise work with a transposed access: blocks that fit the cache, of tiles that are transposed in registers.
fn tiles(job: &Job, facts: &Facts, lanes: i64, across: usize) -> Option<Mapping> {
    const MAX_NARROW_SIDE: i64 = 4;
    let axes = &job.group.axes;
    let along = axes.len() - 1;
    let side = |axis: usize, widest: i64| {
        let narrow = axes[axis].as_const().filter(|&extent| extent <= MAX_NARROW_SIDE);
        let longest = widest.min(1 << facts.hint(&axes[axis]).max(1).ilog2());
        if may_repeat_points(job) && axes[axis].as_const().is_some() {
            // A tile costs about as much as if each side were two longer.
            let cost = |side: &i64| facts.hint(&axes[axis].ceil_div(*side)) * (side + 2);
            let sides = [longest, longest / 2, longest / 4].into_iter().filter(|&side| side >= MAX_NARROW_SIDE);
            return narrow.or(sides.min_by_key(cost)).unwrap_or(longest);
        }
        let dividing = Some(axes[axis].alignment(widest)).filter(|&side| side >= MAX_NARROW_SIDE);
        narrow.or(dividing).unwrap_or(longest)
    };
    let inner = side(along, lanes);
    // A square tile of 32-bit elements would spill from the registers.
    let is_square = inner <= MAX_NARROW_SIDE || job.main_accesses(facts).iter().all(|access| access.dtype.size() < 4);
    let lanes = Lanes { outer: side(across, if is_square { lanes } else { lanes / 2 }), inner };
    if job.accumulates_in_memory() || lanes.count() < 8 {
        return None;
    }
    let (cells_along, cells_across) = (axes[along].ceil_div(lanes.inner), axes[across].ceil_div(lanes.outer));
    let height = facts.hint(&cells_across).clamp(1, TILE_SIDE / lanes.outer);
    let width = facts.hint(&cells_along).clamp(1, TILE_SIDE * TILE_SIDE / (height * lanes.count() as i64));
    let mut grid = axes.clone();
    (grid[along], grid[across]) = (cells_along.ceil_div(width), cells_across.ceil_div(height));
    let blocks = Expr::product(&grid);
    let corner = Counter::Block.up_to(&blocks).unflatten(&grid);
    let (left, top) = (&corner[along] * width, &corner[across] * height);
    let cell_row = &top + Counter::Row.up_to(height);
    let is_ragged = |axis: usize, side: i64| !axes[axis].is_multiple_of(&side.into());
    let edges = [(along, lanes.inner), (across, lanes.outer)].map(|(axis, side)| (axis, side, is_ragged(axis, side)));
    let moves_back =
        edges.iter().all(|&(axis, side, is_ragged)| !is_ragged || may_move_back(job, facts, &axes[axis], side));
    let place = |cell: Expr, row_in_cell: Expr| {
        let mut position = corner.clone();
        let places = [(&left + cell, Counter::Lane.up_to(lanes.inner)), (cell_row.clone(), row_in_cell)];
        for ((axis, side, is_ragged), (cell, within)) in edges.into_iter().zip(places) {
            position[axis] =
                if is_ragged && moves_back { (cell * side).minimum(&axes[axis] - side) } else { cell * side } + within;
        }
        position
    };

    let [is_cut_along, is_cut_across] = edges.map(|(.., is_ragged)| is_ragged && !moves_back);
    let mut whole =
        (if is_cut_along { axes[along].floor_div(lanes.inner) } else { cells_along.clone() } - &left).minimum(width);
    if is_cut_across {
        whole = whole * (axes[across].floor_div(lanes.outer) - &cell_row).minimum(1);
    }
    let tile = Point::new(place(Counter::Trip.up_to(width), Counter::OuterLane.up_to(lanes.outer)), lanes, []);
    let mut sweeps = vec![Sweep::repeated(whole.clone(), vec![tile])];
    if is_cut_along || is_cut_across {
        // The cells that an edge cuts go line by line, under a mask, from the last cell back.
        let (cells, step) = ((cells_along - &left).minimum(width), Counter::Trip.up_to(width * lanes.outer));
        let position = place(&cells - 1 - step.floor_div(lanes.outer), step.modulo(lanes.outer));
        let mask = [along, across].map(|axis| below(&position[axis], &axes[axis]));
        let line = Point::new(position, Lanes::line(lanes.inner), mask);
        sweeps.push(Sweep::repeated((cells - whole) * lanes.outer, vec![line]));
    }
    let jumps = [along, across].iter().all(|&axis| facts.hint(&axes[axis]) > TILE_SIDE);
    let prefetches = if jumps { prefetch::tiles(job, facts, across, lanes.outer) } else { Vec::new() };
    Some(Mapping {
        row_trips: Some((cells_across - top).minimum(height)),
        prefetches,
        ..Mapping::new(blocks, 1, sweeps)
    })
}

/// Reductions along memory.
fn rows(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let group = &job.group;

    let limit = group.row_length();
    let (blocks, row_trips, number) = match job.bins() {
        Some(bins) => {
            let each = group.rows().ceil_div(bins);
            let first = Counter::Block.up_to(bins) * &each;
            (bins.into(), (group.rows() - &first).minimum(&each).maximum(0), first + Counter::Row.up_to(each))
        }
        None => deal_rows(&group.rows(), Some(BLOCK_ELEMENTS / facts.bound(&limit.minimum(BLOCK_ELEMENTS)).max(1))),
    };
    let row = Point::new(number.unflatten(group.parallel_axes()), Lanes::line(1), []);
    let length = job.length_of(&row);
    let at = |position: &Expr, mask: Option<Expr>| Point::in_row(group, &row, position, Lanes::line(lanes), mask);
    let sweeps = match length.as_const().filter(|&length| length <= MAX_HELD_VECTORS * lanes) {
        None if ragged::has_ragged_lines(job, facts, lanes) => ragged::line_by_line(job, &row, lanes),
        Some(known) => {
            let positions = (0..known).step_by(lanes as usize).map(|first| Counter::Lane.up_to(lanes) + first);
            vec![Sweep::once(positions.map(|position| at(&position, Some(below(&position, &length)))).collect())]
        }
        // Many sums hide each other's latency, and leave no registers for more loads.
        None => line_sweeps(
            &length,
            &limit,
            lanes,
            if !group.has_dots() {
                vectors_together(job, UNROLL)
            } else if job.state_size() > UNROLL {
                1
            } else {
                UNROLL
            },
            at,
        ),
    };
    let row_cache = facts.at_most(&limit, MAX_CACHED_LENGTH).then(|| facts.bound(&limit));
    Mapping {
        row_trips: Some(row_trips),
        row_cache,
        prefetches: if row_cache.is_some() { prefetch::rows(job, facts) } else { prefetch::streams(job, facts) },
        row,
        bin: Counter::Block.up_to(&blocks),
        ..Mapping::new(blocks, 1, sweeps)
    }
}

/// Reductions across memory, and short ones along it: each lane has a row of its own.
fn columns(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let group = &job.group;
    let (outer, inner) = group.parallel_axes().split_at(lane_axes(job, facts, lanes).start);
    let across = &Expr::product(inner);
    // Wide strips stream better, as far as the registers can hold their state.
    let (strip, unroll) = if job.state_size() == 1 { (2 * UNROLL, UNROLL / 2) } else { (UNROLL, UNROLL) };
    let room = vectors_together(job, strip * unroll);
    let short = short_rows(job, facts, lanes);
    let strip = if short.is_some() { 1 } else { strip.min(room.max(2)) };
    let unroll = (room / strip).max(1);
    // A strip costs about as much as if it were one vector wider.
    let widths = (0..=strip.ilog2()).rev().map(|bit| lanes << bit).filter(|&width| across.as_const() >= Some(width));
    let cheapest = widths.min_by_key(|&width| facts.hint(&across.ceil_div(width)) * (width + lanes));
    let covering = (strip * lanes).min((facts.hint(across).max(1) as u64).next_power_of_two() as i64);
    let lanes = cheapest.filter(|_| may_repeat_points(job)).unwrap_or(covering);
    let vectors = across.ceil_div(lanes);
    let each = BLOCK_ELEMENTS / (lanes * facts.bound(&group.row_length().minimum(BLOCK_ELEMENTS))).max(1);
    let (blocks, row_trips, number) = deal_rows(&(Expr::product(outer) * &vectors), Some(each));
    let moves_back = may_move_back(job, facts, across, lanes);
    let first = number.modulo(&vectors) * lanes;
    let column = if moves_back { first.minimum(across - lanes) } else { first } + Counter::Lane.up_to(lanes);
    let axes = [number.floor_div(&vectors).unflatten(outer), column.unflatten(inner)].concat();
    let row = Point::new(axes, Lanes::line(lanes), (!moves_back).then(|| below(&column, across)));
    let (length, limit) = (job.length_of(&row), group.row_length());
    let at = |position: Expr| Point::in_row(group, &row, &position, row.lanes, []);
    if let Some(length) = short {
        let sweeps = vec![Sweep::once((0..length).map(|position| at(position.into())).collect())];
        return Mapping { row_trips: Some(row_trips), row, ..Mapping::new(blocks, 1, sweeps) };
    }
    let (trips, first) = (length.floor_div(unroll), Counter::Trip.up_to(limit.floor_div(unroll).maximum(1)) * unroll);
    let rest = Sweep::repeated(length.modulo(unroll), vec![at(&trips * unroll + Counter::Trip.up_to(unroll))]);
    let sweeps = vec![Sweep::repeated(trips, (0..unroll).map(|step| at(&first + step)).collect()), rest];
    let prefetches = prefetch::columns(job, facts);
    Mapping { row_trips: Some(row_trips), row, prefetches, ..Mapping::new(blocks, 1, sweeps) }
}
