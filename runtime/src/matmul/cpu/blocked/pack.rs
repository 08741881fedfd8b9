//! Copying parts of the factors into the order in which the microkernel reads them.

use super::vectors::{Vector, transpose};
use crate::matmul::cpu::Matrix;

const SQUARE: usize = 8;

/// Copies so many rows and columns to rows that start `pitch` apart. Both sides must be valid for them.
#[inline(always)]
pub(super) unsafe fn copy<V: Vector>(from: Matrix<f32>, [rows, columns]: [usize; 2], to: *mut f32, pitch: usize) {
    // SAFETY: the caller vouches for the memory. The last vector or square of a side moves back to end with it.
    unsafe {
        if from.strides[1] == 1 && columns >= V::LANES {
            for row in 0..rows {
                for column in (0..columns).step_by(V::LANES) {
                    let column = column.min(columns - V::LANES);
                    V::load(from.at(row, 0).first.add(column)).store(to.add(row * pitch + column));
                }
            }
        } else if from.strides[0] == 1 && rows.min(columns) >= SQUARE {
            for column in (0..columns).step_by(SQUARE) {
                for row in (0..rows).step_by(SQUARE) {
                    let (row, column) = (row.min(rows - SQUARE), column.min(columns - SQUARE));
                    transpose(from.at(row, column).first, from.strides[1], to.add(row * pitch + column), pitch);
                }
            }
        } else {
            for row in 0..rows {
                for column in 0..columns {
                    to.add(row * pitch + column).write(from.at(row, column).first.read());
                }
            }
        }
    }
}

/// Copies so many rows and columns to panels of two vectors' width, one after the other.
#[inline(always)]
pub(super) unsafe fn to_panels<V: Vector>(from: Matrix<f32>, [rows, columns]: [usize; 2], to: *mut f32) {
    // Rows that run along memory are read a few at a time, from end to end.
    let (width, together) = (2 * V::LANES, if from.strides[1] == 1 { SQUARE } else { rows });
    for top in (0..rows).step_by(together) {
        for left in (0..columns).step_by(width) {
            let sides = [together.min(rows - top), width.min(columns - left)];
            // SAFETY: the caller vouches for the matrix, and for room for whole panels.
            unsafe { copy::<V>(from.at(top, left), sides, to.add(left * rows + top * width), width) };
        }
    }
}
