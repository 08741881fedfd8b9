//! Copying parts of the factors into the order in which the microkernel reads them.

use super::STRIP_ROWS;
use super::microkernel::{HEIGHT, Rows};
use super::vectors::{LINE, Vector, prefetch};
use crate::matmul::cpu::Matrix;

const ROWS_TOGETHER: usize = 8;

/// Copies so many rows and columns to a strip: groups of `HEIGHT` rows, within which the rows take turns line by line. A
/// microkernel then reads a single stream.
#[inline(always)]
pub(super) unsafe fn to_strip<V: Vector>(from: Matrix<f32>, sides: [usize; 2], to: *mut f32) {
    let group = HEIGHT * sides[1].next_multiple_of(LINE);
    let starts: [_; STRIP_ROWS] =
        std::array::from_fn(|row| to.wrapping_add(row / HEIGHT * group + row % HEIGHT * LINE));
    // SAFETY: a strip has no more rows.
    let row_start = |row: usize| unsafe { *starts.get_unchecked(row) };
    let offset = |column: usize| column / LINE * LINE * HEIGHT + column % LINE;
    // SAFETY: the caller vouches for the matrix, and for room for whole groups.
    unsafe { copy::<V>(from, sides, row_start, offset, 2 * HEIGHT * LINE) }
}

/// The group that starts with this `row` of a `strip` of so many `columns`.
pub(super) fn in_strip(strip: *const f32, row: usize, columns: usize) -> Rows {
    let first = strip.wrapping_add(row * columns.next_multiple_of(LINE));
    Rows { first, pitches: [LINE, HEIGHT * LINE].map(|pitch| pitch as isize) }
}

/// Copies so many rows and columns to panels, one after the other.
#[inline(always)]
pub(super) unsafe fn to_panels<V: Vector>(from: Matrix<f32>, sides: [usize; 2], to: *mut f32) {
    let width = V::PANEL_WIDTH;
    let row_start = |row: usize| to.wrapping_add(row * width);
    let offset = |column: usize| column / width * width * sides[0] + column % width;
    // SAFETY: the caller vouches for the matrix, and for room for whole panels.
    unsafe { copy::<V>(from, sides, row_start, offset, ROWS_TOGETHER * width) }
}

/// Copies each element to the start of its row plus the offset of its column. The columns of a line lie side by side.
///
/// Stores wait for their lines one after another, so those that are due `later`, by so many elements, are fetched meanwhile.
#[inline(always)]
unsafe fn copy<V: Vector>(
    from: Matrix<f32>,
    [rows, columns]: [usize; 2],
    row_start: impl Fn(usize) -> *mut f32,
    offset: impl Fn(usize) -> usize,
    later: usize,
) {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let mut copied = 0;
        if from.strides[1] == 1 {
            copied = columns / LINE * LINE;
            // A few rows at a time, so that neither side's lines compete for places in the cache.
            for top in (0..rows).step_by(ROWS_TOGETHER) {
                for column in (0..copied).step_by(LINE) {
                    for row in top..rows.min(top + ROWS_TOGETHER) {
                        let (line, to) = (from.at(row, 0).first.add(column), row_start(row).add(offset(column)));
                        prefetch::<true>(to.wrapping_add(later));
                        for lane in (0..LINE).step_by(V::LANES) {
                            V::load(line.add(lane)).store(to.add(lane));
                        }
                    }
                }
            }
        } else if from.strides[0] == 1 && rows >= V::LANES {
            copied = columns / V::LANES * V::LANES;
            for column in (0..copied).step_by(V::LANES) {
                // The last square moves back to end with the rows.
                for row in (0..rows).step_by(V::LANES).map(|row| row.min(rows - V::LANES)) {
                    V::transpose(from.at(row, column).first, from.strides[1], |at| {
                        let to = row_start(row + at).add(offset(column));
                        prefetch::<true>(to.wrapping_add(2 * later));
                        to
                    });
                }
            }
        }
        for column in copied..columns {
            for row in 0..rows {
                row_start(row).add(offset(column)).write(from.at(row, column).first.read());
            }
        }
    }
}
