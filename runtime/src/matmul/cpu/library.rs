//! Tiles by the `gemm` crate, which has code for every CPU.

use gemm_common::Parallelism;

use super::Tile;

/// A [`Multiplier`](super::Multiplier).
pub(super) unsafe fn multiply<T: Float>(tiles: &mut dyn Iterator<Item = Tile<T>>) {
    for Tile { left: b, right: a, result, pitch, bias, sides: [rows, columns, depth], .. } in tiles {
        let (one, conjugates) = (T::from(1.0), false);
        // SAFETY: the caller vouches for the memory, and the function suits this CPU. Its matrices are column-major, so it
        // computes the transpose: right' times left'.
        #[rustfmt::skip]
        unsafe {
            if let Some(bias) = bias {
                (0..rows).for_each(|row| result.add(row * pitch).copy_from_nonoverlapping(bias, columns));
            }
            T::gemm()(
                columns, rows, depth, result, pitch as isize, 1, bias.is_some(), a.first, a.strides[0], a.strides[1],
                b.first, b.strides[0], b.strides[1], one, one, conjugates, conjugates, conjugates, Parallelism::None,
            )
        };
    }
}

#[rustfmt::skip]
type Gemm<T> = unsafe fn(
    usize, usize, usize, *mut T, isize, isize, bool, *const T, isize, isize,
    *const T, isize, isize, T, T, bool, bool, bool, Parallelism,
);

pub(super) trait Float: Copy + From<f32> {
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
