//! Sharing out the result of a product among threads.
//!
//! The result is cut into *tiles*, and each of those into *slices* along its longer side. A thread claims a run of slices
//! at a time. Long runs pack the factors less often, so they come first; the last are short, so that threads of unequal
//! speed finish together. Where a run ends does not depend on who claims it, so a result repeats to the bit.

use std::iter;
use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering};

/// With more rows, a tile's sums would leave the cache between one block of terms and the next.
const MAX_HEIGHT: i64 = 1024;
/// A slice's rows and columns are multiples of these, and so of what the widest microkernel computes at once.
const ROW_STEP: i64 = 24;
const COLUMN_STEP: i64 = 64;
/// Each run of rows packs the right factor again, so a slice has at least so many.
const MIN_SLICE_ROWS: i64 = 192;
/// A run of columns visits the page of each of the right factor's rows. If those lie apart, a slice has at least so many.
const MIN_SLICE_OF_ROW_MAJOR: i64 = 384;

/// Some rows and columns of one member of the batch.
#[derive(Debug)]
pub(super) struct Part {
    pub member: i64,
    pub rows: Range<i64>,
    pub columns: Range<i64>,
}

pub(super) struct Dealer {
    /// Rows and columns: of a member, and of a tile.
    sides: [i64; 2],
    tile: [i64; 2],
    /// Whether a slice has some of a tile's rows, rather than of its columns.
    slices_rows: bool,
    slices_a_tile: i64,
    slices: i64,
    workers: i64,
    next: AtomicI64,
}

impl Dealer {
    /// No size may be zero.
    pub fn new(batch: i64, sides: [i64; 2], is_right_row_major: bool, workers: i64) -> Self {
        let tile = tile_shape(sides, ceil_div(workers, batch));
        let slices_rows = is_tall(tile);
        let min_columns = if is_right_row_major { MIN_SLICE_OF_ROW_MAJOR } else { COLUMN_STEP };
        let slices_a_tile = if slices_rows { tile[0] / MIN_SLICE_ROWS } else { tile[1] / min_columns }.max(1);
        let slices = batch * ceil_div(sides[0], tile[0]) * ceil_div(sides[1], tile[1]) * slices_a_tile;
        Self { sides, tile, slices_rows, slices_a_tile, slices, workers: workers.min(slices), next: AtomicI64::new(0) }
    }

    /// How many threads it has work for.
    pub fn workers(&self) -> usize {
        self.workers as usize
    }

    /// About how many columns a thread computes of the same rows.
    pub fn columns_a_thread(&self) -> usize {
        self.tile[1].min(self.sides[1]) as usize
    }

    /// What one thread is to compute. All the threads' parts cover the result once.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let runs = iter::from_fn(|| {
            let advance = |first| (first < self.slices).then(|| self.end_of_run(first));
            let first = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()?;
            Some(first..self.end_of_run(first))
        });
        let parts = runs.flat_map(move |run| {
            let tiles = run.start / self.slices_a_tile..ceil_div(run.end, self.slices_a_tile);
            tiles.map(move |tile| self.part(tile, &run))
        });
        parts.filter(|part| !part.rows.is_empty() && !part.columns.is_empty())
    }

    /// A run is two thirds of a fair share of what is left, which a thread at half the others' speed still ends in time.
    fn end_of_run(&self, first: i64) -> i64 {
        if self.workers == 1 {
            return self.slices;
        }
        first + (2 * (self.slices - first) / (3 * self.workers)).max(1)
    }

    /// What `run` has of the tile with this `number`.
    fn part(&self, number: i64, run: &Range<i64>) -> Part {
        let [down, across] = [0, 1].map(|side| ceil_div(self.sides[side], self.tile[side]));
        let (sliced, step) = if self.slices_rows { (0, ROW_STEP) } else { (1, COLUMN_STEP) };
        let range = |side: usize, place: i64| {
            let within = |slice: i64| {
                let slice = (slice - number * self.slices_a_tile).clamp(0, self.slices_a_tile);
                slice * (self.tile[side] / step) / self.slices_a_tile * step
            };
            let ends = if side == sliced { [run.start, run.end].map(within) } else { [0, self.tile[side]] };
            let [start, end] = ends.map(|end| self.sides[side].min(place * self.tile[side] + end));
            start..end
        };
        Part {
            member: number / (down * across),
            rows: range(0, number % down),
            columns: range(1, number / down % across),
        }
    }
}

/// Each part packs its own columns, so rows are divided only where they are far more.
fn is_tall([rows, columns]: [i64; 2]) -> bool {
    columns < 2 * COLUMN_STEP || rows > 2 * columns
}

/// The rows and columns of tiles of which about `wanted` cover a matrix.
fn tile_shape([rows, columns]: [i64; 2], wanted: i64) -> [i64; 2] {
    let (mut down, mut across) = (1, 1);
    while down * across < wanted || rows / down > MAX_HEIGHT {
        if is_tall([rows / down, columns / across]) || rows / down > MAX_HEIGHT { down *= 2 } else { across *= 2 }
    }
    [ceil_div(rows, down * ROW_STEP) * ROW_STEP, ceil_div(columns, across * COLUMN_STEP) * COLUMN_STEP]
}

fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_cover_each_element_once() {
        for (batch, rows, columns) in
            [(1, 1, 1), (1, 128, 768), (1, 2500, 70), (1, 1100, 900), (7, 50, 33), (40, 3, 130)]
        {
            for (workers, is_row_major) in [1, 2, 3, 16, 96].into_iter().flat_map(|all| [(all, false), (all, true)]) {
                let mut visits = vec![0; (batch * rows * columns) as usize];
                for part in Dealer::new(batch, [rows, columns], is_row_major, workers).parts() {
                    for (row, column) in part.rows.flat_map(|row| part.columns.clone().map(move |at| (row, at))) {
                        visits[((part.member * rows + row) * columns + column) as usize] += 1;
                    }
                }
                assert!(visits.iter().all(|&count| count == 1), "{batch}x{rows}x{columns} for {workers}");
            }
        }
    }

    #[test]
    fn the_last_parts_are_the_shortest() {
        let widths = |columns, is_row_major| {
            Vec::from_iter(Dealer::new(1, [128, columns], is_row_major, 2).parts().map(|part| part.columns.count()))
        };
        assert_eq!(widths(768, false), [256, 128, 128, 64, 64, 64, 64]);
        assert_eq!(widths(2304, true), [768, 384, 384, 384, 384]);
    }
}
