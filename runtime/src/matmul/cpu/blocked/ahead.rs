//! Fetching a part of a factor into the cache, a little at a time.

use super::vectors::{LINE, prefetch};
use crate::matmul::cpu::Matrix;

/// The cache lines that are still to be asked for. They lie in runs of equal length.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    next: *const f32,
    left_in_run: usize,
    run_lines: usize,
    /// From the end of a run to the start of the next.
    gap: isize,
    runs: usize,
    lines_a_turn: usize,
}

impl Ahead {
    /// For so many rows and columns of `matrix`, in so many `turns`.
    pub fn of(matrix: Matrix<f32>, [rows, columns]: [usize; 2], turns: usize) -> Self {
        let (length, runs, stride) = match matrix.strides {
            [stride, 1] => (columns, rows, stride),
            [1, stride] => (rows, columns, stride),
            _ => return Self::default(),
        };
        let is_aligned = matrix.first.addr().is_multiple_of(4 * LINE) && stride % LINE as isize == 0;
        let run_lines = length.div_ceil(LINE) + usize::from(!is_aligned);
        let (gap, lines_a_turn) = (stride - (run_lines * LINE) as isize, (run_lines * runs).div_ceil(turns.max(1)));
        Self { next: matrix.first, left_in_run: run_lines, run_lines, gap, runs, lines_a_turn }
    }

    #[inline(always)]
    pub fn take_turn(&mut self) {
        for _ in 0..self.lines_a_turn {
            prefetch::<false>(self.next);
            (self.next, self.left_in_run) = (self.next.wrapping_add(LINE), self.left_in_run - 1);
            if self.left_in_run == 0 {
                (self.next, self.left_in_run) = (self.next.wrapping_offset(self.gap), self.run_lines);
                self.runs -= 1;
                if self.runs == 0 {
                    self.lines_a_turn = 0;
                    return;
                }
            }
        }
    }
}
