//! Products on the CPU. The `gemm` crate computes each tile of the result, and the host's threads share out the tiles.

use std::ops::{Add, Range};
use std::slice;
use std::sync::atomic::{AtomicI64, Ordering};

use gemm_common::Parallelism;
use primfuse_dialects::DType;

use super::{Factor, Matmul};
use crate::Host;

/// Fewer multiplications than this are not worth waking a thread for.
const MIN_WORK_PER_THREAD: i64 = 1 << 18;

/// More tiles balance busy cores better; fewer pack the factors less often.
const TILES_PER_WORKER: i64 = 2;

/// Tiles are multiples of what the widest microkernel computes at once.
const ROW_STEP: i64 = 6;
const COLUMN_STEP: i64 = 64;

/// The terms of the left factor that are transposed at once.
const TURNED_DEPTH: usize = 1024;

/// Computes `matmul`, whose dtype is `f32` or `f64`.
///
/// # Safety
///
/// Its addresses must be aligned and valid for its shapes and strides, and nothing else may use the result meanwhile.
pub(crate) unsafe fn multiply(host: &mut impl Host, matmul: &Matmul) {
    let &Matmul { batch, rows, columns, depth, .. } = matmul;
    if matmul.result_bytes() == 0 {
        return;
    }
    if depth == 0 {
        // SAFETY: the caller vouches for the result.
        return unsafe { (matmul.result as *mut u8).write_bytes(0, matmul.result_bytes()) };
    }
    let worthwhile = (batch * rows * columns).saturating_mul(depth) / MIN_WORK_PER_THREAD;
    let workers = if worthwhile > 1 { worthwhile.min(host.threads() as i64).max(1) } else { 1 };
    let wanted = if workers == 1 { 1 } else { ceil_div(workers * TILES_PER_WORKER, batch) };
    let (height, width) = tile_shape(rows, columns, wanted);
    let (down, across) = (ceil_div(rows, height), ceil_div(columns, width));
    let (total, next) = (batch * down * across, AtomicI64::new(0));
    let claim = (total / (8 * workers)).max(1);
    let multiply_tile = if matmul.dtype == DType::F64 { multiply_tile::<f64> } else { multiply_tile::<f32> };
    let work = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(claim, Ordering::Relaxed));
        for tile in claims.take_while(|&first| first < total).flat_map(|first| first..total.min(first + claim)) {
            let (member, top, left) = (tile / (down * across), tile % down * height, tile / down % across * width);
            // SAFETY: the caller vouches for the memory. Tiles do not overlap, and each is claimed once.
            unsafe { multiply_tile(matmul, member, top..rows.min(top + height), left..columns.min(left + width)) }
        }
    };
    if workers == 1 { work() } else { host.parallel(workers.min(total) as usize, &work) }
}

/// The rows and columns of tiles, as square as can be, of which about `wanted` cover a matrix.
fn tile_shape(rows: i64, columns: i64, wanted: i64) -> (i64, i64) {
    let (mut down, mut across) = (1, 1);
    while down * across < wanted {
        if rows / down > columns / across { down *= 2 } else { across *= 2 }
    }
    (ceil_div(rows, down * ROW_STEP) * ROW_STEP, ceil_div(columns, across * COLUMN_STEP) * COLUMN_STEP)
}

fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

/// Computes part of one product of the batch, under the conditions of [`multiply`].
unsafe fn multiply_tile<T: Float>(matmul: &Matmul, member: i64, rows: Range<i64>, columns: Range<i64>) {
    let corner = |factor: &Factor, row: i64, column: i64| {
        let offset = member * factor.batch_stride + row * factor.row_stride + column * factor.column_stride;
        let strides = [factor.row_stride as isize, factor.column_stride as isize];
        Matrix { first: (factor.address as *const T).wrapping_offset(offset as isize), strides }
    };
    let (left, right) = (corner(&matmul.left, rows.start, 0), corner(&matmul.right, 0, columns.start));
    let [height, width, depth] = [rows.end - rows.start, columns.end - columns.start, matmul.depth].map(|n| n as usize);
    let first = (member * matmul.rows + rows.start) * matmul.columns + columns.start;
    let line = |row: usize| (matmul.result as *mut T).wrapping_add(first as usize + row * matmul.columns as usize);
    // SAFETY: the tile lies inside the tensors, for which the caller vouches.
    unsafe {
        let bias = matmul.bias.map(|bias| slice::from_raw_parts((bias as *const T).add(columns.start as usize), width));
        // The library's vectors run along the rows of the right factor, and it is slow to gather them from columns, as
        // a linear layer's weights have them. The transposed product reads that factor where it lies.
        if right.strides[0] == 1 && right.strides[1] != 1 && height <= 2 * width.min(depth) {
            let mut room = Vec::<T>::with_capacity(height * (width + TURNED_DEPTH.min(depth)));
            let (sums, turned) = (room.as_mut_ptr(), room.as_mut_ptr().add(height * width));
            let [sums_read, turned_read] = [sums, turned].map(|first| Matrix { first, strides: [height as isize, 1] });
            for start in (0..depth).step_by(TURNED_DEPTH) {
                let terms = TURNED_DEPTH.min(depth - start);
                left.transposed().below(start).copy([terms, height], turned, height, |_, element| element);
                product(sums, height, start > 0, right.below(start).transposed(), turned_read, [width, height, terms]);
            }
            let finish = |column: usize, sum| bias.map_or(sum, |bias| sum + bias[column]);
            return sums_read.transposed().copy([height, width], line(0), matmul.columns as usize, finish);
        }
        bias.iter()
            .for_each(|bias| (0..height).for_each(|row| line(row).copy_from_nonoverlapping(bias.as_ptr(), width)));
        product(line(0), matmul.columns as usize, bias.is_some(), left, right, [height, width, depth]);
    }
}

#[derive(Clone, Copy)]
struct Matrix<T> {
    first: *const T,
    /// Between rows, and between columns.
    strides: [isize; 2],
}

impl<T: Copy> Matrix<T> {
    /// Without its first rows.
    fn below(self, rows: usize) -> Self {
        Self { first: self.first.wrapping_offset(rows as isize * self.strides[0]), ..self }
    }

    /// Writes each element, as `finish` makes it from its column and its value, to rows that start `row_stride` apart.
    /// Both sides must be valid for these rows and columns.
    unsafe fn copy(self, [rows, columns]: [usize; 2], to: *mut T, row_stride: usize, finish: impl Fn(usize, T) -> T) {
        // Few enough lines of the source that the cache holds them all, even if they are a power of two apart.
        const STRIP: usize = 8;
        for start in (0..columns).step_by(STRIP) {
            for row in 0..rows {
                for column in start..columns.min(start + STRIP) {
                    let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
                    // SAFETY: the caller vouches for both sides.
                    unsafe {
                        to.add(row * row_stride + column).write(finish(column, self.first.offset(offset).read()))
                    };
                }
            }
        }
    }

    fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }
}

/// Writes `left * right` to rows that start `row_stride` apart, or `adds` it to them. All three must be valid for these
/// rows, columns and depth.
unsafe fn product<T: Float>(
    result: *mut T,
    row_stride: usize,
    adds: bool,
    left: Matrix<T>,
    right: Matrix<T>,
    [rows, columns, depth]: [usize; 3],
) {
    let (a, b, one, conjugates) = (right, left, T::from(1.0), false);
    // SAFETY: the caller vouches for the memory, and the function suits this CPU. Its matrices are column-major, so it
    // computes the transpose: right' times left'.
    #[rustfmt::skip]
    unsafe {
        T::gemm()(
            columns, rows, depth, result, row_stride as isize, 1, adds, a.first, a.strides[0], a.strides[1],
            b.first, b.strides[0], b.strides[1], one, one, conjugates, conjugates, conjugates, Parallelism::None,
        )
    };
}

#[rustfmt::skip]
type Gemm<T> = unsafe fn(
    usize, usize, usize, *mut T, isize, isize, bool, *const T, isize, isize,
    *const T, isize, isize, T, T, bool, bool, bool, Parallelism,
);

trait Float: Copy + From<f32> + Add<Output = Self> {
    fn gemm() -> Gemm<Self>;
}

impl Float for f32 {
    fn gemm() -> Gemm<Self> {
        gemm_f32::gemm::f32::get_gemm_fn()
    }
}

impl Float for f64 {
    fn gemm() -> Gemm<Self> {
        gemm_f64::gemm::f64::get_gemm_fn()
    }
}
