//! Exponentials: a polynomial on a short interval, times a power of two that is built from its bits.

use std::f64::consts::{LN_2, LOG2_E};

use primfuse_dialects::{DType, Val};

use super::logarithm::log2_in_f64;
use super::{Format, clamp, factorial, polynomial};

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

/// For `x = n ln(2) + r`: an integer with `n + bias` in its low bits, and `r`.
fn reduce(x: Val, bias: f64) -> (Val, Val) {
    let format = Format::of(x);
    let rest_of_ln_2 = format.choose(-1.9046542e-09, 2.3190468138462996e-17);
    let rounded = x.fma(LOG2_E, format.rounder() + bias);
    let n = rounded - (format.rounder() + bias);
    (rounded.bitcast(format.int), n.fma(-rest_of_ln_2, n.fma(-LN_2, x)))
}

/// `(e^r - 1 - r) / r^2` for a reduced `r`.
fn beyond_linear(r: Val) -> Val {
    let series: Vec<f64> = (2..=13).map(|power| 1.0 / factorial(power)).collect();
    polynomial(r, Format::of(r).choose(EXP, &series))
}

/// `x * 2^n`, where `bits` holds `n` and twice the bias. Two factors reach from the subnormals to infinity.
///
/// Where the result `vanishes` one factor is zero, since many CPUs underflow slowly and masks put `-inf` everywhere.
fn scale<'b>(x: Val<'b>, bits: Val<'b>, vanishes: Val<'b>) -> Val<'b> {
    let (format, half) = (Format::of(x), bits >> 1);
    x * format.power_of_two(half) * format.power_of_two(bits - half).replace_where(vanishes, 0.0)
}

pub fn exp(x: Val) -> Val {
    let format = Format::of(x);
    let (lowest, highest) = format.choose((-104.0, 89.0), (-746.0, 710.0));
    let (bits, r) = reduce(clamp(x, lowest, highest), 2.0 * format.bias);
    scale(beyond_linear(r).fma(r, 1.0).fma(r, 1.0), bits, x.lt(lowest))
}

/// `e^x / 2` for `x >= 0`, which is finite a little further than `e^x`.
pub(super) fn half_exp(x: Val) -> Val {
    let format = Format::of(x);
    let highest = format.choose(90.0, 711.0);
    let (bits, r) = reduce(x.replace_where(x.gt(highest), highest), 2.0 * format.bias - 1.0);
    scale(beyond_linear(r).fma(r, 1.0).fma(r, 1.0), bits, x.lt(0.0))
}

/// `factor * e^(-x^2)` in `f64`, for `|x| < 28`, to the precision of `dtype`. The square is not rounded.
pub(super) fn times_gaussian<'b>(factor: Val<'b>, x: Val<'b>, dtype: DType) -> Val<'b> {
    let (format, square) = (Format::of(x), x * x);
    let (bits, r) = reduce(-square, 2.0 * format.bias);
    let (r, beyond) = match dtype {
        DType::F64 => {
            let r = r - x.fma(x, -square);
            (r, beyond_linear(r))
        }
        _ => (r, polynomial(r, EXP)),
    };
    scale(beyond.fma(r * r, r).fma(factor, factor), bits, square.gt(746.0))
}

pub fn expm1(x: Val) -> Val {
    let format = Format::of(x);
    let (lowest, highest) = format.choose((-18.0, 89.0), (-38.0, 710.0));
    // Half of `2^n (e^r - 1) + (2^n - 1)`, since `2^n` itself may overflow where the result does not.
    let (bits, r) = reduce(clamp(x, lowest, highest), format.bias - 1.0);
    let half_scale = format.power_of_two(bits);
    let half = beyond_linear(r).fma(r * r, r).fma(half_scale, half_scale - 0.5);
    x.abs().lt(1e-17).select(x, half + half)
}

pub fn exp2(x: Val) -> Val {
    let format = Format::of(x);
    let lowest = -format.bias - format.mantissa_bits as f64;
    let bounded = clamp(x, lowest, format.bias + 1.0);
    let series: Vec<f64> = (1..=13).map(|power| LN_2.powi(power as i32) / factorial(power)).collect();
    let rounder = format.rounder() + 2.0 * format.bias;
    let r = bounded - (bounded + rounder - rounder);
    scale(
        polynomial(r, format.choose(EXP2, &series)).fma(r, 1.0),
        (bounded + rounder).bitcast(format.int),
        x.lt(lowest),
    )
}

/// `exp2` with subnormal results flushed to zero, which takes a single factor.
pub fn exp2_flushed(x: Val) -> Val {
    let format = Format::of(x);
    let x = clamp(x, -format.bias, format.bias + 1.0);
    let bits = (x.floor() + (format.rounder() + format.bias)).bitcast(format.int);
    polynomial(x - x.floor(), EXP2_SHORT).fma(x - x.floor(), 1.0) * format.power_of_two(bits)
}

/// For `f32`: `2^(y log2|x|)` in `f64`, where the product keeps enough bits, and then C's special cases.
pub fn pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let exponent = clamp(y.to(DType::F64) * log2_in_f64(x.abs()), -200.0, 200.0);
    let wide = Format::of(exponent);
    let rounder = wide.rounder() + wide.bias;
    let r = exponent - (exponent + rounder - rounder);
    let magnitude = polynomial(r, EXP2_WIDE).fma(r, 1.0) * wide.power_of_two((exponent + rounder).bitcast(wide.int));
    let magnitude = magnitude.to(DType::F32).replace_where(y.eq(0.0) | x.abs().eq(1.0), 1.0);

    let is_whole = |value: Val<'b>| value.trunc().eq(value);
    let signed = (is_whole(y) & !is_whole(y * 0.5)).select(magnitude.copysign(x), magnitude);
    signed.replace_where(x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !is_whole(y), f64::NAN)
}
