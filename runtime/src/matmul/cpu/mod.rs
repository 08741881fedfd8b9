//! Products on the CPU. The host's threads share out tiles of the result.

#[cfg(target_arch = "x86_64")]
mod blocked;
mod dealer;
mod library;

use primfuse_dialects::DType;

use self::dealer::{Dealer, Part};
use super::{Factor, Matmul};
use crate::Host;

/// Fewer multiplications than this are not worth waking a thread for.
const MIN_WORK_PER_THREAD: i64 = 1 << 18;

/// Computes all the tiles that it is given, for which the caller vouches.
type Multiplier<T> = unsafe fn(&mut dyn Iterator<Item = Tile<T>>);

/// Computes `matmul`, whose dtype is `f32` or `f64`.
///
/// # Safety
///
/// Its addresses must be aligned and valid for its shapes and strides, and nothing else may use the result meanwhile.
pub(crate) unsafe fn multiply(host: &mut impl Host, matmul: &Matmul) {
    #[cfg(target_arch = "x86_64")]
    let of_f32 = blocked::multiplier().unwrap_or(library::multiply);
    #[cfg(not(target_arch = "x86_64"))]
    let of_f32 = library::multiply;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match matmul.dtype {
            _ if matmul.result_bytes() == 0 => {}
            _ if matmul.depth == 0 => (matmul.result as *mut u8).write_bytes(0, matmul.result_bytes()),
            DType::F64 => in_tiles::<f64>(host, matmul, library::multiply),
            _ => in_tiles::<f32>(host, matmul, of_f32),
        }
    }
}

/// [`multiply`], where no size is zero.
unsafe fn in_tiles<T>(host: &mut impl Host, matmul: &Matmul, multiplier: Multiplier<T>) {
    let &Matmul { batch, rows, columns, depth, .. } = matmul;
    let worthwhile = (batch * rows * columns).saturating_mul(depth) / MIN_WORK_PER_THREAD;
    let workers = if worthwhile > 1 { worthwhile.min(host.threads() as i64).max(1) } else { 1 };
    let dealer = Dealer::new(batch, [rows, columns], matmul.right.row_stride != 1, workers);
    let tile = |Part { member, rows: own_rows, columns: own_columns }| {
        let (top, left) = (own_rows.start, own_columns.start);
        let [own_left, own_right] = [&matmul.left, &matmul.right].map(|factor| Matrix::of(factor, member));
        Tile {
            left: own_left.at(top as usize, 0),
            right: own_right.at(0, left as usize),
            result: (matmul.result as *mut T).wrapping_add(((member * rows + top) * columns + left) as usize),
            pitch: columns as usize,
            columns_a_thread: dealer.columns_a_thread(),
            bias: matmul.bias.map(|bias| (bias as *const T).wrapping_add(left as usize)),
            sides: [own_rows.end - top, own_columns.end - left, depth].map(|side| side as usize),
        }
    };
    // SAFETY: the caller vouches for the memory. Parts do not overlap, and each is dealt once.
    let work = || unsafe { multiplier(&mut dealer.parts().map(tile)) };
    if dealer.workers() == 1 { work() } else { host.parallel(dealer.workers(), &work) }
}

/// A part of one product, with the rows and columns of the factors that it needs.
#[derive(Clone, Copy)]
struct Tile<T> {
    left: Matrix<T>,
    right: Matrix<T>,
    result: *mut T,
    /// Between the rows of the result.
    pitch: usize,
    /// About how many its thread computes of these rows, in this tile and later ones.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only the blocked tiles ask"))]
    columns_a_thread: usize,
    /// One element for each column.
    bias: Option<*const T>,
    /// Its rows, columns and terms. None is zero.
    sides: [usize; 3],
}

#[derive(Clone, Copy)]
struct Matrix<T> {
    first: *const T,
    /// Between rows, and between columns.
    strides: [isize; 2],
}

impl<T> Matrix<T> {
    fn of(factor: &Factor, member: i64) -> Self {
        let first = (factor.address as *const T).wrapping_offset((member * factor.batch_stride) as isize);
        Self { first, strides: [factor.row_stride as isize, factor.column_stride as isize] }
    }

    /// The part that starts there.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Self {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        Self { first: self.first.wrapping_offset(offset), ..self }
    }
}
