//! Products on the CPU. The `gemm` crate computes each tile of the result, and the host's threads share out the tiles.

use std::ops::Range;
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
unsafe fn multiply_tile(matmul: &Matmul, member: i64, rows: Range<i64>, columns: Range<i64>) {
    let Matmul { left, right, .. } = matmul;
    let at = |address: u64, elements: i64| address + elements as u64 * matmul.dtype.size() as u64;
    let corner = |factor: &Factor, row: i64, column: i64| {
        at(factor.address, member * factor.batch_stride + row * factor.row_stride + column * factor.column_stride)
    };
    let result = at(matmul.result, (member * matmul.rows + rows.start) * matmul.columns + columns.start);
    // The library's matrices are column-major, so it computes the transpose: right' times left'.
    macro_rules! call {
        ($gemm:expr) => {
            $gemm(
                (columns.end - columns.start) as usize,
                (rows.end - rows.start) as usize,
                matmul.depth as usize,
                result as *mut _,
                matmul.columns as isize,
                1,
                false, // The result is not read.
                corner(right, 0, columns.start) as *const _,
                right.row_stride as isize,
                right.column_stride as isize,
                corner(left, rows.start, 0) as *const _,
                left.row_stride as isize,
                left.column_stride as isize,
                0.0,
                1.0,
                false, // Nothing is conjugated.
                false,
                false,
                Parallelism::None,
            )
        };
    }
    // SAFETY: the tile lies inside the matrices, for which the caller vouches, and the function suits this CPU.
    unsafe {
        match matmul.dtype {
            DType::F64 => call!(gemm_f64::gemm::f64::get_gemm_fn()),
            _ => call!(gemm_f32::gemm::f32::get_gemm_fn()),
        }
    }
}
