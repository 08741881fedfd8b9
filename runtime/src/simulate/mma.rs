//! A warp's matrix product, over the lanes in which its threads hold the matrices.

use primfuse_dialects::{DType, Scalar};

use super::WARP;
use super::cluster::Register;

const DEPTH: usize = 16;

/// The bits of one `lane` of a `thread`'s part of `a * b + c`, whose factors have this `dtype`.
///
/// Tensor cores leave the order and the rounding of the sum open. Here it is taken in `f64`, and rounded once.
pub(super) fn result([a, b, c]: [&Register; 3], dtype: DType, thread: usize, lane: usize) -> u64 {
    let (warp, row_half, column) = (thread - thread % WARP, lane / 2, thread % 4 * 2 + lane % 2);
    let number = |bits: u64, dtype: DType| Scalar::from_bits(bits, dtype).as_f64();
    let product = |depth: usize| {
        // Four consecutive threads hold a row of `a`, or a column of `b`.
        let (holder, depth_half, parity) = (depth % 8 / 2, depth / 8, depth % 2);
        let left = a.lane(thread - thread % 4 + holder, 4 * depth_half + 2 * row_half + parity);
        let right = b.lane(warp + 4 * column + holder, 2 * depth_half + parity);
        number(left, dtype) * number(right, dtype)
    };
    let sum = (0..DEPTH).map(product).sum::<f64>() + number(c.lane(thread, lane), DType::F32);
    (sum as f32).to_bits().into()
}
