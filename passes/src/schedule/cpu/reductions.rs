//! Mappings for reductions and scans.

use primfuse_dialects::{CpuTarget, Expr};

use super::lanes::{UNROLL, lane_axes, short_rows, vector_lanes, vectors_together};
use super::look_ahead::later_points;
use super::loops::{BLOCK_ELEMENTS, deal_lines, deal_rows, line_sweeps, may_move_back, may_repeat_points};
use super::stretches::{Line, Share};
use super::{MAX_CACHED_LENGTH, prefetch, ragged};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};

/// Rows of up to this many vectors stay in registers.
const MAX_HELD_VECTORS: i64 = 4;
/// The elements of a strip of columns whose costly values stay in the cache between passes.
const MAX_CACHED_STRIP: i64 = 1 << 15;
const MIN_STRIPS: i64 = 8;
/// With fewer, threads would write to one cache line.
const MIN_SCANNED_COLUMNS: i64 = 16;

/// Reductions along memory.
pub(super) fn rows(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let group = &job.group;
    let limit = group.row_length();
    let (blocks, row_trips, position, bin) = match job.bins() {
        Some(bins) => {
            let (blocks, rows) = (bins.batches(group) * bins.count, bins.rows_of_batch(group));
            let (block, each) = (Counter::Block.up_to(&blocks), rows.ceil_div(bins.count));
            let (batch, bin) = (block.floor_div(bins.count), block.modulo(bins.count));
            let first = &bin * &each;
            let trips = (rows - &first).minimum(&each).maximum(0);
            (blocks, trips, bins.row(group, &batch, &(first + Counter::Row.up_to(each))), bin)
        }
        None => {
            let each = BLOCK_ELEMENTS / facts.bound(&limit.minimum(BLOCK_ELEMENTS)).max(1);
            let (blocks, trips, position) = deal_lines(group.parallel_axes(), &limit, each, facts);
            (blocks, trips, position, Expr::ZERO)
        }
    };
    let row = Point::new(position, Lanes::line(1), []);
    let length = job.length_of(&row);
    let at = |position: &Expr, mask: Option<Expr>| Point::in_row(group, &row, position, Lanes::line(lanes), mask);
    let sweeps = match length.as_const().filter(|&length| length <= MAX_HELD_VECTORS * lanes) {
        None if ragged::has_ragged_lines(job, facts, lanes) => ragged::line_by_line(job, &row, lanes),
        Some(known) => {
            let positions = (0..known).step_by(lanes as usize).map(|first| Counter::Lane.up_to(lanes) + first);
            vec![Sweep::once(positions.map(|position| at(&position, Some(below(&position, &length)))).collect())]
        }
        None => in_parts(job, facts, &row, lanes)
            .unwrap_or_else(|| line_sweeps(&length, &limit, lanes, unroll(job, lanes), at)),
    };
    let row_cache = facts.at_most(&limit, MAX_CACHED_LENGTH).then(|| facts.bound(&limit));
    let mut prefetches = if row_cache.is_some() { prefetch::rows(job, facts) } else { prefetch::streams(job, facts) };
    let mut of_lines = prefetch::lines(job, facts, if row_cache.is_some() { 1 } else { job.passes().len() });
    of_lines.retain(|own| prefetches.iter().all(|other| other.buffer != own.buffer));
    prefetches.extend(of_lines);
    let looks_ahead = later_points(job, facts, &prefetches);
    Mapping {
        row_trips: Some(row_trips),
        row_cache,
        prefetches,
        looks_ahead,
        row,
        bin,
        ..Mapping::new(blocks, 1, sweeps)
    }
}

/// Rows of up to `longest` elements in one sweep with no loop, as a sort needs them. Short ones lie side by side.
pub(in crate::schedule) fn held_rows(job: &Job, facts: &Facts, cpu: &CpuTarget, longest: i64) -> Mapping {
    const MAX_SIDE_BY_SIDE: i64 = 32;
    let (group, lanes, length) = (&job.group, vector_lanes(job, cpu), job.group.row_length());
    let is_side_by_side = longest <= MAX_SIDE_BY_SIDE && job.is_columnwise(facts);
    let (across, along) = if is_side_by_side { (lanes, 1) } else { (1, lanes) };
    let (outer, inner) = group.parallel_axes().split_at(group.parallel - usize::from(is_side_by_side));
    let (line, vectors) = (Expr::product(inner), Expr::product(inner).ceil_div(across));
    let each = (BLOCK_ELEMENTS / (across * longest)).max(1);
    let (blocks, row_trips, number) = deal_rows(&(Expr::product(outer) * &vectors), Some(each));
    let column = number.modulo(&vectors) * across + Counter::Lane.up_to(across);
    let axes = [number.floor_div(&vectors).unflatten(outer), column.unflatten(inner)].concat();
    let row = Point::new(axes, Lanes::line(across), [below(&column, &line)]);
    let point = |first: i64| {
        let position = Counter::Lane.up_to(along) + first;
        Point::in_row(group, &row, &position, Lanes::line(lanes), [below(&position, &length)])
    };
    let sweeps = vec![Sweep::once((0..longest).step_by(along as usize).map(point).collect())];
    Mapping { row_trips: Some(row_trips), row, ..Mapping::new(blocks, 1, sweeps) }
}

fn unroll(job: &Job, lanes: i64) -> i64 {
    if !job.group.has_dots() {
        vectors_together(job, UNROLL, lanes)
    } else if job.state_size() > UNROLL {
        // Many sums hide each other's latency, and leave no registers for more loads.
        1
    } else {
        UNROLL
    }
}

/// Sweeps over a row that has borders. All are loops, so that passes share values through the row's cache.
fn in_parts(job: &Job, facts: &Facts, row: &Point, lanes: i64) -> Option<Vec<Sweep>> {
    let at = |position: &Expr, mask| Point::in_row(&job.group, row, position, Lanes::line(lanes), mask);
    let sweeps = row_as_line(job, lanes)?.in_parts(&job.group, facts, &Share::WHOLE, at)?.into_iter();
    Some(sweeps.map(|sweep| Sweep::repeated(sweep.trips.unwrap_or(Expr::ONE), sweep.points)).collect())
}

/// The row of a reduction, if it can be walked in parts.
pub(super) fn row_as_line(job: &Job, lanes: i64) -> Option<Line> {
    let group = &job.group;
    let is_plain = group.reduced_axes().len() == 1 && !group.has_dots() && job.remaining.is_none();
    is_plain.then_some(Line { first_axis: group.parallel, lanes, may_overlap: false })
}

/// Reductions across memory, and short ones along it: each lane has a row of its own.
pub(super) fn columns(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let group = &job.group;
    let (outer, inner) = group.parallel_axes().split_at(lane_axes(job, facts, lanes).start);
    let across = &Expr::product(inner);
    // Wide strips stream better, as far as the registers can hold their state.
    let (strip, unroll) = if job.state_size() == 1 { (2 * UNROLL, UNROLL / 2) } else { (UNROLL, UNROLL) };
    let room = vectors_together(job, strip * unroll, lanes);
    let short = short_rows(job, facts, lanes);
    let strip = if short.is_some() { 1 } else { strip.min(room.max(2)) };
    // A scan is never split down its columns, so only its strips can keep the threads busy.
    let is_too_wide = |strip: i64| {
        group.is_ordered()
            && strip * lanes > MIN_SCANNED_COLUMNS
            && facts.hint(&group.rows()) < MIN_STRIPS * strip * lanes
    };
    let strip = (0..=strip.ilog2()).rev().map(|bit| 1 << bit).find(|&strip| !is_too_wide(strip)).unwrap_or(1);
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
    let row_cache = limit.as_const().filter(|length| length * lanes <= MAX_CACHED_STRIP);
    Mapping { row_trips: Some(row_trips), row, prefetches, row_cache, ..Mapping::new(blocks, 1, sweeps) }
}
