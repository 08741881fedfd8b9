//! Copying parts of the factors into the order in which the microkernel reads them.

use super::STRIP_ROWS;
use super::vectors::{LINE, Vector, transpose};
use crate::matmul::cpu::Matrix;

const SQUARE: usize = 8;

/// Copies so many rows and columns to a strip: groups of `TALL` rows, within which the rows take turns line by line. A
/// microkernel then reads a single stream.
#[inline(always)]
pub(super) unsafe fn to_strip<V: Vector, const TALL: usize>(from: Matrix<f32>, sides: [usize; 2], to: *mut f32) {
    let group = TALL * sides[1].next_multiple_of(LINE);
    let starts: [_; STRIP_ROWS] = std::array::from_fn(|row| to.wrapping_add(row / TALL * group + row % TALL * LINE));
    // SAFETY: a strip has no more rows.
    let row_start = |row: usize| unsafe { *starts.get_unchecked(row) };
    // SAFETY: the caller vouches for the matrix, and for room for whole groups.
    unsafe { copy::<V>(from, sides, row_start, |column| column / LINE * LINE * TALL + column % LINE) }
}

/// Copies so many rows and columns to panels of two vectors' width, one after the other.
#[inline(always)]
pub(super) unsafe fn to_panels<V: Vector>(from: Matrix<f32>, sides: [usize; 2], to: *mut f32) {
    let width = 2 * V::LANES;
    let row_start = |row: usize| to.wrapping_add(row * width);
    // SAFETY: the caller vouches for the matrix, and for room for whole panels.
    unsafe { copy::<V>(from, sides, row_start, |column| column / width * width * sides[0] + column % width) }
}

/// Copies each element to the start of its row plus the offset of its column. The columns of a line lie side by side.
#[inline(always)]
unsafe fn copy<V: Vector>(
    from: Matrix<f32>,
    [rows, columns]: [usize; 2],
    row_start: impl Fn(usize) -> *mut f32,
    offset: impl Fn(usize) -> usize,
) {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let mut copied = 0;
        if from.strides[1] == 1 {
            copied = columns / LINE * LINE;
            // A few rows at a time, so that neither side's lines compete for places in the cache.
            for top in (0..rows).step_by(SQUARE) {
                for column in (0..copied).step_by(LINE) {
                    for row in top..rows.min(top + SQUARE) {
                        let (line, to) = (from.at(row, 0).first.add(column), row_start(row).add(offset(column)));
                        for lane in (0..LINE).step_by(V::LANES) {
                            V::load(line.add(lane)).store(to.add(lane));
                        }
                    }
                }
            }
        } else if from.strides[0] == 1 && rows >= SQUARE {
            copied = columns / SQUARE * SQUARE;
            for column in (0..copied).step_by(SQUARE) {
                // The last square moves back to end with the rows.
                for row in (0..rows).step_by(SQUARE).map(|row| row.min(rows - SQUARE)) {
                    transpose(from.at(row, column).first, from.strides[1], |at| {
                        row_start(row + at).add(offset(column))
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
