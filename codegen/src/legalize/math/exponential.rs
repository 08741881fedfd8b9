//! Exponentials: a polynomial on a short interval, times a power of two that is built from its bits.

use std::f64::consts::{LN_2, LOG2_E};

use primfuse_dialects::{DType, Val};

use super::logarithm::log2_in_f64;
use super::{ROUNDER, clamp, polynomial, split};

/// `(e^r - 1 - r) / r^2` for `|r| <= ln(2) / 2`.
const EXP: &[f64] = &[0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696];
/// `(2^r - 1) / r` for `|r| <= 1/2`.
const EXP2: &[f64] = &[LN_2, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461];
/// The same in `f64`, to 5e-11.
const EXP2_WIDE: &[f64] = &[
    0.6931471807045323,
    0.2402265106656196,
    0.05550410365990743,
    0.009618038131958745,
    0.0013333935056122437,
    0.00015466756345046376,
    1.5196156420375652e-05,
];
/// The same for `0 <= r <= 1`, with a term less.
const EXP2_SHORT: &[f64] = &[0.6931513, 0.2401646, 0.055799514, 0.009017481, 0.0018669525];

const BIAS: f64 = 127.0;

/// The `f32` power of two whose biased exponent is in the low bits of `bits`.
fn power_of_two(bits: Val) -> Val {
    (bits << 23).bitcast(DType::F32)
}

/// For `x = n ln(2) + r`: an integer with `n + bias` in its low bits, and `r`.
fn reduce(x: Val, bias: f64) -> (Val, Val) {
    let (high, low) = split(LN_2);
    let rounded = x.fma(LOG2_E, ROUNDER + bias);
    let n = rounded - (ROUNDER + bias);
    (rounded.bitcast(DType::I32), n.fma(-low, n.fma(-high, x)))
}

/// `x * 2^n`, where `bits` holds `n + 2 * BIAS`. Two factors reach from the subnormals to infinity.
///
/// Where the result `vanishes` one factor is zero, since many CPUs underflow slowly and masks put `-inf` everywhere.
fn scale<'b>(x: Val<'b>, bits: Val<'b>, vanishes: Val<'b>) -> Val<'b> {
    let half = bits >> 1;
    x * power_of_two(half) * power_of_two(bits - half).replace_where(vanishes, 0.0)
}

pub fn exp(x: Val) -> Val {
    const LOWEST: f64 = -104.0;
    let (bits, r) = reduce(clamp(x, LOWEST, 89.0), 2.0 * BIAS);
    scale(polynomial(r, EXP).fma(r, 1.0).fma(r, 1.0), bits, x.lt(LOWEST))
}

pub fn exp2(x: Val) -> Val {
    const LOWEST: f64 = -150.0;
    let bounded = clamp(x, LOWEST, 128.0);
    let rounded = bounded + (ROUNDER + 2.0 * BIAS);
    let r = bounded - (rounded - (ROUNDER + 2.0 * BIAS));
    scale(polynomial(r, EXP2).fma(r, 1.0), rounded.bitcast(DType::I32), x.lt(LOWEST))
}

/// `exp2` with subnormal results flushed to zero, which takes a single factor.
pub fn exp2_flushed(x: Val) -> Val {
    let x = clamp(x, -BIAS, BIAS + 1.0);
    let (n, r) = (x.floor(), x - x.floor());
    polynomial(r, EXP2_SHORT).fma(r, 1.0) * power_of_two((n + (ROUNDER + BIAS)).bitcast(DType::I32))
}

pub fn expm1(x: Val) -> Val {
    // Half of `2^n (e^r - 1) + (2^n - 1)`, since `2^n` itself may overflow where the result does not.
    let (bits, r) = reduce(clamp(x, -18.0, 89.0), BIAS - 1.0);
    let half_scale = power_of_two(bits);
    let half = polynomial(r, EXP).fma(r * r, r).fma(half_scale, half_scale - 0.5);
    x.abs().lt(1e-8).select(x, half + half)
}

/// `2^(y log2|x|)` in `f64`, where the product keeps enough bits, and then C's special cases.
pub fn pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    const WIDE_ROUNDER: f64 = (3i64 << 51) as f64 + 1023.0;
    let exponent = clamp(y.to(DType::F64) * log2_in_f64(x.abs()), -200.0, 200.0);
    let rounded = exponent + WIDE_ROUNDER;
    let r = exponent - (rounded - WIDE_ROUNDER);
    let magnitude = polynomial(r, EXP2_WIDE).fma(r, 1.0) * (rounded.bitcast(DType::I64) << 52).bitcast(DType::F64);
    let magnitude = magnitude.to(DType::F32).replace_where(y.eq(0.0) | x.abs().eq(1.0), 1.0);

    let is_whole = |value: Val<'b>| value.trunc().eq(value);
    let signed = (is_whole(y) & !is_whole(y * 0.5)).select(magnitude.copysign(x), magnitude);
    signed.replace_where(x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !is_whole(y), f64::NAN)
}
