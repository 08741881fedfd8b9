//! Groups with no reduction in which two accesses run across each other.
//!
//! Each thread transposes a small tile, its *cell*, in registers, so both sides move in vectors. Where the last axis is
//! odd or short, its side of a cell makes poor accesses. A block then takes whole rows, which are one span of memory, and
//! moves that through shared memory.

use std::collections::BTreeSet;

use primfuse_dialects::Expr;

use super::{
    BLOCK, LOADS_IN_FLIGHT, MAX_LANES, MAX_SPAN_BYTES, SECTOR_BYTES, WARP, ceil_div, is_too_heavy, next_power_of_two,
    widest_lanes,
};
use crate::schedule::facts::Facts;
use crate::schedule::footprint::MAX_ACCESS_BYTES;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Span, Sweep, below};

/// An axis this short goes whole into the lanes of a cell.
const MAX_NARROW_SIDE: i64 = 4;
/// A side of fewer elements may leave much of its sectors to other blocks.
const MAX_SHORT_SIDE: i64 = 128;
/// A side of so few cells is walked whole, since a block's rectangle would reach far past it.
const MAX_WHOLE_CELLS: i64 = 16;

pub(super) fn map(job: &Job, facts: &Facts, across: usize) -> Mapping {
    let cells = Cells::choose(job, facts, [vec![job.group.axes.len() - 1], vec![across]]);
    cells.through_spans(job, facts).unwrap_or_else(|| cells.walked())
}

/// The mappings in which a short side goes on along the axes that follow it in memory. Cells then straddle its lines.
pub(super) fn with_longer_sides(job: &Job, facts: &Facts, across: usize) -> impl Iterator<Item = Mapping> {
    let (axes, accesses) = (&job.group.axes, job.main_accesses(facts));
    let lengthened = |own: usize, other: &[usize]| {
        let mut side = vec![own];
        while let Some(length) = job.group.count(&side).as_const().filter(|&length| length < MAX_SHORT_SIDE) {
            let running = || accesses.iter().filter(|access| access.inner_axis() == Some(own));
            let follows = |axis: &usize| running().all(|access| access.strides[*axis] == length * access.strides[own]);
            let Some(next) =
                (0..axes.len()).find(|axis| follows(axis) && !other.contains(axis) && !side.contains(axis))
            else {
                break;
            };
            side.insert(0, next);
        }
        side
    };
    let (along, mut all) = (axes.len() - 1, BTreeSet::new());
    for along_side in [vec![along], lengthened(along, &[across])] {
        all.extend([vec![across], lengthened(across, &along_side)].map(|side| [along_side.clone(), side]));
    }
    let longer = all.into_iter().filter(|sides| sides.iter().any(|side| side.len() > 1));
    longer.map(|sides| Cells::choose(job, facts, sides).walked())
}

/// The domain, cut into cells.
struct Cells {
    along: usize,
    across: usize,
    /// The axes that each of those two stands for, and their extents. It is the last of them.
    sides: [(Vec<usize>, Vec<Expr>); 2],
    lanes: Lanes,
    /// The cells, or points, along each axis.
    grid: Vec<Expr>,
    /// The bytes of a cell's side in the accesses that run along the last axis.
    side_bytes: i64,
}

impl Cells {
    fn choose(job: &Job, facts: &Facts, sides: [Vec<usize>; 2]) -> Self {
        let (mut axes, accesses) = (job.group.axes.clone(), job.main_accesses(facts));
        let [along, across] = sides.each_ref().map(|side| side[side.len() - 1]);
        for side in &sides {
            side.iter().for_each(|&axis| axes[axis] = Expr::ONE);
            axes[side[side.len() - 1]] = job.group.count(side);
        }
        let sides = sides.map(|side| (side.clone(), job.group.extents(&side)));
        let running =
            |axis: usize| Vec::from_iter(accesses.iter().filter(|access| access.inner_axis() == Some(axis)).cloned());
        let whole = |axis: usize| axes[axis].as_const().filter(|&extent| extent <= MAX_NARROW_SIDE);
        let side = |axis: usize| whole(axis).unwrap_or_else(|| axes[axis].alignment(widest_lanes(&running(axis))));
        let size = running(along).iter().map(|access| access.dtype.size() as i64).max().unwrap_or(4);
        let with = |lanes: Lanes| {
            let mut grid = axes.clone();
            (grid[along], grid[across]) = (axes[along].floor_div(lanes.inner), axes[across].floor_div(lanes.outer));
            Self { along, across, sides: sides.clone(), lanes, grid, side_bytes: size * lanes.inner }
        };

        let mut cells = with(Lanes { outer: side(across), inner: side(along) });
        let is_heavy = |cells: &Self| {
            let sample = cells.cell(Counter::Thread.up_to(Expr::product(&cells.grid)).unflatten(&cells.grid), []);
            is_too_heavy(job, facts, &sample)
        };
        // A thread whose own consecutive bytes are more than a sector leaves each of its stores partial.
        let has_long_stores =
            |cells: &Self| cells.grid[along] == 1 && cells.side_bytes * cells.lanes.outer > SECTOR_BYTES;
        while is_heavy(&cells) || has_long_stores(&cells) && cells.lanes.outer > 2 {
            let Lanes { outer, inner } = cells.lanes;
            cells = with(match (outer % 2, inner % 2) {
                (0, _) if outer >= inner || inner % 2 == 1 || has_long_stores(&cells) => {
                    Lanes { outer: outer / 2, inner }
                }
                (_, 0) => Lanes { outer, inner: inner / 2 },
                _ => break,
            });
        }
        cells
    }

    /// The cell at `position` of the grid.
    fn cell(&self, mut position: Vec<Expr>, mask: impl IntoIterator<Item = Expr>) -> Point {
        position[self.along] = &position[self.along] * self.lanes.inner + Counter::Lane.up_to(self.lanes.inner);
        position[self.across] = &position[self.across] * self.lanes.outer + Counter::OuterLane.up_to(self.lanes.outer);
        for ((axes, extents), own) in self.sides.iter().zip([self.along, self.across]) {
            axes.iter().zip(position[own].unflatten(extents)).for_each(|(&axis, at)| position[axis] = at);
        }
        Point::new(position, self.lanes, mask)
    }

    /// A thread takes several small cells, to have enough loads in flight and for the cache to join their sectors.
    fn steps(&self) -> i64 {
        (2 * MAX_LANES / self.lanes.count() as i64).max(1)
    }

    /// Each block takes a few whole rows of cells, with neighbouring threads going across them.
    fn through_spans(&self, job: &Job, facts: &Facts) -> Option<Mapping> {
        /// The rows of cells that make the accesses across them two sectors long.
        const FEWEST_ROWS: i64 = 4;
        const MAX_STEPS: i64 = 16;
        let width = self.grid[self.along].as_const().filter(|_| self.across + 1 == self.along)?;
        let is_poor = self.side_bytes * 4 <= MAX_ACCESS_BYTES && width > 1 && self.lanes.outer >= 4;
        is_poor.then_some(())?;
        let height = next_power_of_two(ceil_div(BLOCK * self.steps().min(LOADS_IN_FLIGHT), width)).max(FEWEST_ROWS);
        let (steps, row) = (ceil_div(height * width, BLOCK), width * self.lanes.count() as i64);
        let buffers = job.dense_buffers(facts, MAX_SPAN_BYTES / (height * row));
        (steps <= MAX_STEPS && job.group.writes.iter().all(|write| buffers.contains(&write.buffer))).then_some(())?;

        let outer = &self.grid[..self.along];
        let (rows, blocks) = (Expr::product(outer), Expr::product(outer).ceil_div(height));
        let first = Counter::Block.up_to(&blocks) * height;
        let step = |step: i64| {
            let number = Counter::Thread.up_to(BLOCK) + step * BLOCK;
            let (down, along) = (&first + number.modulo(height), number.floor_div(height));
            let mask = [below(&down, &rows), below(&along, &width.into())];
            self.cell([down.unflatten(outer), vec![along]].concat(), mask)
        };
        let span =
            |buffer| Span { buffer, start: &first * row, capacity: height * row, remaining: (&rows - &first) * row };
        let sweeps = vec![Sweep::once((0..steps).map(step).collect())];
        Some(Mapping { spans: buffers.into_iter().map(span).collect(), ..Mapping::new(blocks, BLOCK, sweeps) })
    }

    fn walked(&self) -> Mapping {
        self.in_order().unwrap_or_else(|| self.in_rectangles())
    }

    /// One thread after another takes the cells, those of a short side first.
    fn in_order(&self) -> Option<Mapping> {
        let cells_of = |axis: usize| self.grid[axis].as_const().filter(|&cells| cells <= MAX_WHOLE_CELLS);
        // Going across first leaves few neighbours along the last axis, so their accesses there must be wide.
        let may_go_first = |&axis: &usize| {
            cells_of(axis)
                .is_some_and(|cells| axis == self.along || (WARP / cells).max(1) * self.side_bytes >= SECTOR_BYTES)
        };
        let short = [self.along, self.across].into_iter().filter(may_go_first).min_by_key(|&axis| cells_of(axis))?;
        let others = (0..self.along).filter(|&axis| axis != self.across);
        let order: Vec<usize> = others.chain([self.along + self.across - short, short]).collect();
        let extents: Vec<Expr> = order.iter().map(|&axis| self.grid[axis].clone()).collect();

        let (cells, steps) = (Expr::product(&self.grid), self.steps().min(LOADS_IN_FLIGHT));
        let blocks = cells.ceil_div(BLOCK * steps);
        let step = |step: i64| {
            let number = (Counter::Block.up_to(&blocks) * steps + step) * BLOCK + Counter::Thread.up_to(BLOCK);
            let mut position = self.grid.clone();
            order.iter().zip(number.unflatten(&extents)).for_each(|(&axis, at)| position[axis] = at);
            self.cell(position, [below(&number, &cells)])
        };
        Some(Mapping::new(blocks.clone(), BLOCK, vec![Sweep::once((0..steps).map(step).collect())]))
    }

    /// Each block takes a rectangle, in which a warp covers whole sectors in both directions.
    fn in_rectangles(&self) -> Mapping {
        let (along, across) = (self.along, self.across);
        let (cells_along, cells_across) = (&self.grid[along], &self.grid[across]);
        let warp_width = match (self.lanes.inner, self.lanes.outer) {
            (1, 1) => WARP / 2,
            (along, across) if along >= 4 * across => WARP / 8,
            (along, across) if across >= 4 * along => WARP / 2,
            _ => WARP / 4,
        };
        let room = |cells: &Expr| cells.as_const().map_or(BLOCK, next_power_of_two);
        let threads_across = (BLOCK / warp_width.min(room(cells_along))).min(room(cells_across));
        let threads_along = BLOCK / threads_across;
        let steps_across = self.steps().min(LOADS_IN_FLIGHT).min((room(cells_across) / threads_across).max(1));
        let steps_along = (self.steps() / steps_across).min(room(cells_along) / threads_along).max(1);

        let mut grid = self.grid.clone();
        (grid[along], grid[across]) =
            (cells_along.ceil_div(threads_along * steps_along), cells_across.ceil_div(threads_across * steps_across));
        let blocks = Expr::product(&grid);
        let (corner, thread) = (Counter::Block.up_to(&blocks).unflatten(&grid), Counter::Thread.up_to(BLOCK));
        let step = |step: i64| {
            let mut position = corner.clone();
            position[along] =
                (&corner[along] * steps_along + step / steps_across) * threads_along + thread.modulo(threads_along);
            position[across] = (&corner[across] * steps_across + step % steps_across) * threads_across
                + thread.floor_div(threads_along);
            let mask = [below(&position[along], cells_along), below(&position[across], cells_across)];
            self.cell(position, mask)
        };
        Mapping::new(blocks, BLOCK, vec![Sweep::once((0..steps_along * steps_across).map(step).collect())])
    }
}
