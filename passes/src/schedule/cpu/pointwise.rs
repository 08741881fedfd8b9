//! Mappings for work without reductions.

use primfuse_dialects::Expr;

use super::chains::vectors_of_a_line;
use super::lanes::lane_axes;
use super::look_ahead::{later_points, later_tiles};
use super::loops::{BLOCK_ELEMENTS, deal_lines, deal_rows, line_sweeps, may_move_back, may_repeat_points};
use super::prefetch;
use super::stretches::{Line, Share};
use crate::group::Write;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, below};

/// A square of this side, read and written in `f32`, fits the second-level cache of any CPU.
const TILE_SIDE: i64 = 128;

/// The line that pointwise work runs along, on a machine whose vectors have `lanes`.
pub(super) fn line_of(job: &Job, facts: &Facts, lanes: i64) -> Line {
    let first_axis = lane_axes(job, facts, lanes).start;
    let length = Expr::product(&job.group.axes[first_axis..]);
    let lanes = lanes * vectors_of_a_line(job, facts, &length, lanes);
    let lanes = length.as_const().map_or(lanes, |length| lanes.min((length.max(1) as u64).next_power_of_two() as i64));
    Line { first_axis, lanes, may_overlap: may_repeat_points(job) }
}

/// Pointwise work, along the innermost axis.
pub(super) fn lines(job: &Job, facts: &Facts, lanes: i64) -> Mapping {
    let whole = line_of(job, facts, lanes);
    let (outer, inner) = job.group.axes.split_at(whole.first_axis);
    let (length, lanes) = (Expr::product(inner), whole.lanes);
    let is_cut = !job.accumulates_in_memory() && !facts.at_most(&length, BLOCK_ELEMENTS);
    let pieces = if is_cut { length.ceil_div(BLOCK_ELEMENTS) } else { Expr::ONE };
    let fitting = BLOCK_ELEMENTS / facts.bound(&length.minimum(BLOCK_ELEMENTS)).max(1);
    let (blocks, row_trips, line, piece) = if is_cut || job.accumulates_in_memory() {
        let together = || lines_that_may_meet(job, outer).map(|together| together * (fitting / together).max(1));
        let (blocks, trips, number) =
            deal_rows(&(Expr::product(outer) * &pieces), if is_cut { Some(fitting) } else { together() });
        (blocks, trips, number.floor_div(&pieces).unflatten(outer), number.modulo(&pieces))
    } else {
        let (blocks, trips, line) = deal_lines(outer, &length, fitting, facts);
        (blocks, trips, line, Expr::ZERO)
    };

    let start = &piece * BLOCK_ELEMENTS;
    let (own, limit) = if is_cut {
        ((&length - &start).minimum(BLOCK_ELEMENTS), BLOCK_ELEMENTS.into())
    } else {
        (length.clone(), length.clone())
    };
    let in_line = |position: &Expr, mask: Vec<Expr>| {
        Point::new([line.clone(), position.unflatten(inner)].concat(), Lanes::line(lanes), mask)
    };
    let at = |position: &Expr, mask: Option<Expr>| in_line(&(&start + position), Vec::from_iter(mask));
    let share = Share { piece, pieces };
    let sweeps = whole.in_parts(&job.group, facts, &share, in_line).unwrap_or_else(|| {
        let is_ragged = length.alignment(lanes) < lanes;
        if is_ragged && may_move_back(job, facts, &length, lanes) {
            let first = (Counter::Trip.up_to(limit.ceil_div(lanes)) * lanes).minimum(&length - &start - lanes);
            return vec![Sweep::repeated(own.ceil_div(lanes), vec![at(&(first + Counter::Lane.up_to(lanes)), None)])];
        }
        let mut sweeps = line_sweeps(&own, &limit, lanes, 1, at);
        sweeps.truncate(if is_ragged { 3 } else { 1 });
        sweeps
    });
    let prefetches = prefetch::streams(job, facts);
    let looks_ahead = later_points(job, facts, &prefetches);
    Mapping { row_trips: Some(row_trips), prefetches, looks_ahead, ..Mapping::new(blocks, 1, sweeps) }
}

/// The lines at one place of the first of their `outer` axes, if no other place's write to the same memory. A CPU's joins
/// are not atomic, so lines that may meet belong to one block.
fn lines_that_may_meet(job: &Job, outer: &[Expr]) -> Option<i64> {
    let (first, others) = outer.split_first()?;
    let (place, writes) = (Expr::axis(0, first), &job.group.writes);
    let own_part = |write: &Write| {
        let mut terms = write.index.terms().iter();
        let size = terms.find(|term| term.factors.len() == 1 && place.as_atom() == Some(&term.factors[0]))?.coefficient;
        (&write.index - &place * size).is_within(&size.into()).then_some((write.buffer, size))
    };
    let part = own_part(writes.first()?)?;
    (writes.iter().all(|write| own_part(write) == Some(part)) && !job.updates_in_place()).then_some(())?;
    Expr::product(others).as_const().filter(|&lines| lines > 0)
}

/// Pointwise work with a transposed access: blocks that fit the cache, of tiles that are transposed in registers.
pub(super) fn tiles(job: &Job, facts: &Facts, lanes: i64, across: usize) -> Option<Mapping> {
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
    let (prefetches, looks_ahead) = match jumps {
        true => (prefetch::tiles(job, facts, across, lanes.outer), Vec::new()),
        false => (Vec::new(), later_tiles(job, facts, across)),
    };
    let row_trips = Some((cells_across - top).minimum(height));
    Some(Mapping { row_trips, prefetches, looks_ahead, ..Mapping::new(blocks, 1, sweeps) })
}
