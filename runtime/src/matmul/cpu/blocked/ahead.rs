//! Fetching a part of a factor into the cache, a little at a time.

use std::hint::select_unpredictable;
use std::ptr;

use super::vectors::{LINE, prefetch};
use crate::matmul::cpu::Matrix;

const LINE_BYTES: usize = LINE * size_of::<f32>();

/// The cache lines that are still to be asked for. They lie in runs of equal length.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    next: usize,
    run_end: usize,
    /// In bytes: between the starts of two runs, and from the end of one to the start of the next.
    stride: usize,
    gap: usize,
    /// How many are left.
    pub lines: usize,
}

impl Ahead {
    /// For so many rows and columns of `matrix`.
    pub fn of(matrix: Matrix<f32>, [rows, columns]: [usize; 2]) -> Self {
        let (length, runs, stride) = match matrix.strides {
            [stride, 1] => (columns, rows, stride as usize * size_of::<f32>()),
            [1, stride] => (rows, columns, stride as usize * size_of::<f32>()),
            _ => return Self::default(),
        };
        let next = matrix.first.addr();
        let run_lines = length.div_ceil(LINE) + usize::from(!(next | stride).is_multiple_of(LINE_BYTES));
        let run_bytes = run_lines * LINE_BYTES;
        Self { next, run_end: next + run_bytes, stride, gap: stride.wrapping_sub(run_bytes), lines: run_lines * runs }
    }

    /// Asks for the next `lines`, and leaves it to the caller to count them. The end of a run takes no branch, since
    /// that would often be mispredicted.
    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            prefetch::<false>(ptr::without_provenance(self.next));
            self.next = self.next.wrapping_add(LINE_BYTES);
            let ends_run = self.next == self.run_end;
            self.next = self.next.wrapping_add(select_unpredictable(ends_run, self.gap, 0));
            self.run_end = self.run_end.wrapping_add(select_unpredictable(ends_run, self.stride, 0));
        }
    }
}
