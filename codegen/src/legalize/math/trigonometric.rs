//! `sin` and `cos`: whole quarter turns are taken off, and choose between two polynomials and a sign.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use primfuse_dialects::{KernelOp, ScalarOp, Val};

use super::{Format, factorial, polynomial};

/// `(sin(r) - r) / r^3` as a function of `r^2`, for `|r|` a little beyond `pi / 4`.
const SIN: &[f64] = &[-0.16666651, 0.008331905, -0.00019480268];
/// `(cos(r) - 1) / r^2`, likewise.
const COS: &[f64] = &[-0.5, 0.041666638, -0.0013886946, 2.4391418e-05];
/// `pi / 2` as a sum of three `f32`s.
const QUARTER_TURN: [f64; 3] = [FRAC_PI_2, -4.371139e-08, -1.7151245e-15];
/// The same in `f64`.
const QUARTER_TURN_WIDE: [f64; 3] = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];
/// Beyond this, three terms leave too few bits of the remainder.
const LARGEST_REDUCED: f64 = (1 << 20) as f64;

/// `op` is one of the two. A vector with a huge angle in it takes a branch to the C library for that lane's result.
pub fn sin_or_cos(op: ScalarOp, x: Val) -> Val {
    let (builder, format, a) = (x.builder, Format::of(x), x.abs());
    let rounded = a.fma(FRAC_2_PI, format.rounder());
    let parts = format.choose(QUARTER_TURN, QUARTER_TURN_WIDE);
    let r = parts.iter().fold(a, |rest, &part| (rounded - format.rounder()).fma(-part, rest));
    let sin = (polynomial(r * r, format.choose(SIN, &series(3))) * (r * r)).fma(r, r);
    let cos = polynomial(r * r, format.choose(COS, &series(2))).fma(r * r, 1.0);

    let (turns, sign_bit) = (rounded.bitcast(format.int), 8 * format.int.size() as i64 - 1);
    let (turns, flips) = match op {
        ScalarOp::Sin => (turns, (turns << (sign_bit - 1)) ^ x.bitcast(format.int)),
        _ => (turns + 1, (turns + 1) << (sign_bit - 1)),
    };
    let unsigned = (turns & 1).eq(0).select(sin, cos);
    let usual = (unsigned.bitcast(format.int) ^ (flips & (-1 << sign_bit))).bitcast(format.float);

    let is_huge = a.gt(LARGEST_REDUCED);
    let mended = builder.region(Vec::new(), |_| vec![is_huge.select(builder.map(op, &[x]), usual)]);
    let regions = vec![mended, builder.region(Vec::new(), |_| vec![usual])];
    builder.op_with(KernelOp::If, &[any(is_huge)], vec![x.ty()], regions)[0]
}

/// The Taylor coefficients of every other power from `first` on.
fn series(first: u32) -> Vec<f64> {
    (0..8).map(|term| if term % 2 == 0 { -1.0 } else { 1.0 } / factorial(first + 2 * term)).collect()
}

fn any(mut flags: Val) -> Val {
    while flags.lanes() > 1 {
        let (lanes, half) = (flags.lanes(), flags.lanes().div_ceil(2));
        flags = flags.pick(0..half) | flags.pick(lanes - half..lanes);
    }
    flags
}
