//! `sin`, `cos` and `tan`: whole quarter turns are taken off, and choose between two formulas and a sign.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use primfuse_dialects::{ScalarOp, Val};

use super::{Format, calling_library_where, factorial, polynomial};

/// `(sin(r) - r) / r^3` as a function of `r^2`, for `|r|` a little beyond `pi / 4`.
const SIN: &[f64] = &[-0.16666651, 0.008331905, -0.00019480268];
/// `(cos(r) - 1) / r^2`, likewise.
const COS: &[f64] = &[-0.5, 0.041666638, -0.0013886946, 2.4391418e-05];
/// `(tan(r) - r) / r^3`, likewise.
const TAN: &[f64] = &[0.3333341, 0.13330773, 0.054259084, 0.020326193, 0.013140049, -0.0026283704, 0.0056248265];
const TAN_WIDE: &[f64] = &[
    0.33333333333332765,
    0.13333333333416286,
    0.05396825392588771,
    0.02186948962750398,
    0.008863218905248712,
    0.0035922914072204033,
    0.0014547438443989896,
    0.0005951241533180152,
    0.0002222045032189639,
    0.00013688715287647264,
    -2.6896772393308358e-05,
    8.992257581505148e-05,
    -4.513098937779211e-05,
    2.092459758839768e-05,
];
/// `pi / 2` as a sum of three `f32`s.
const QUARTER_TURN: [f64; 3] = [FRAC_PI_2, -4.371139e-08, -1.7151245e-15];
/// The same in `f64`.
const QUARTER_TURN_WIDE: [f64; 3] = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];
/// Beyond this, three terms leave too few bits of the remainder.
const LARGEST_REDUCED: f64 = (1 << 20) as f64;

/// `op` is one of the two. A vector with a huge angle in it takes a branch to the C library for that lane's result.
pub fn sin_or_cos(op: ScalarOp, x: Val) -> Val {
    let (format, a) = (Format::of(x), x.abs());
    let rounded = a.fma(FRAC_2_PI, format.rounder());
    let parts = quarter_turn(format);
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

    calling_library_where(a.gt(LARGEST_REDUCED), op, &[x], usual)
}

/// The roundings of `r` and of its tangent are carried along, since the reciprocal would double their effect.
pub fn tan(x: Val) -> Val {
    let (format, a) = (Format::of(x), x.abs());
    let rounded = a.fma(FRAC_2_PI, format.rounder());
    let (turns, [first, second, third]) = (rounded - format.rounder(), quarter_turn(format));
    let (exact, product) = (turns.fma(-first, a), turns * second);
    let high = exact - product;
    let low = turns.fma(-third, (exact - high - product) - turns.fma(second, -product));
    let r = high + low;
    let (lost, square) = (low - (r - high), r * r);
    let rest = (polynomial(square, format.choose(TAN, TAN_WIDE)) * square).fma(r, lost.fma(square, lost));
    let tangent = r + rest;

    let rough = -1.0 / tangent;
    let cotangent = rough.fma(rest - (tangent - r), rough.fma(tangent, 1.0)).fma(rough, rough);
    let unsigned = (rounded.bitcast(format.int) & 1).eq(0).select(tangent, cotangent);
    calling_library_where(a.gt(LARGEST_REDUCED), ScalarOp::Tan, &[x], unsigned * x.constant(1.0).copysign(x))
}

pub(super) fn quarter_turn(format: Format) -> [f64; 3] {
    format.choose(QUARTER_TURN, QUARTER_TURN_WIDE)
}

/// The Taylor coefficients of every other power from `first` on.
fn series(first: u32) -> Vec<f64> {
    (0..8).map(|term| if term % 2 == 0 { -1.0 } else { 1.0 } / factorial(first + 2 * term)).collect()
}
