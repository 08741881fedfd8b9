//! A warp's matrix product, over the lanes in which its threads hold the matrices.

use std::array::from_fn;

use primfuse_dialects::{DType, Scalar};

use super::WARP;
use super::cluster::Register;

const MAX_DEPTH: usize = 16;
/// The bits of an `f32` that TF32 lacks.
const BEYOND_TF32: u64 = (1 << 13) - 1;

/// Each thread's lanes of `a * b + c`, for the warp that starts at thread `warp` and factors of this `dtype`.
///
/// Tensor cores leave the order and the rounding of the sum open. Here it is taken in `f64`, and rounded once.
pub(super) fn result([a, b, c]: [&Register; 3], dtype: DType, warp: usize) -> [[f32; 4]; WARP] {
    let (per_word, ignored) = if dtype == DType::F32 { (1, BEYOND_TF32) } else { (2, 0) };
    // Four consecutive threads hold a row of `a` or a column of `b`, with one word each of either half of the depth.
    let line = |factor: &Register, holders: usize, words: [usize; 2]| -> [f64; MAX_DEPTH] {
        from_fn(|depth| {
            let Some(word) = words.get(depth / per_word / 4) else { return 0.0 };
            let bits = factor.lane(warp + 4 * holders + depth / per_word % 4, word * per_word + depth % per_word);
            Scalar::from_bits(bits & !ignored, dtype).as_f64()
        })
    };
    let rows: [_; 16] = from_fn(|row| line(a, row % 8, [row / 8, row / 8 + 2]));
    let columns: [_; 8] = from_fn(|column| line(b, column, [0, 1]));
    from_fn(|thread| {
        from_fn(|lane| {
            let (row, column) = (&rows[thread / 4 + lane / 2 * 8], &columns[thread % 4 * 2 + lane % 2]);
            let sum: f64 = row.iter().zip(column).map(|(left, right)| left * right).sum();
            (sum + Scalar::from_bits(c.lane(warp + thread, lane), DType::F32).as_f64()) as f32
        })
    })
}
