//! Logarithms: the exponent from the bits, plus a polynomial in the mantissa.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, LOG10_2, LOG10_E};

use primfuse_dialects::{DType, Scalar, Val};

use super::{Format, polynomial};

/// `(ln(1 + f) - f) / f^2` for `sqrt(1/2) <= 1 + f <= sqrt(2)`.
const LOG: &[f64] =
    &[-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317];
/// The same for `|f| <= 1/4`, to 2^-22.
const LOG_NEAR_ONE: &[f64] = &[-0.50000364, 0.3333363, -0.24953602, 0.19960135, -0.18124098, 0.15566464];
/// `log2(1 + f) / s` as a function of `s^2`, where `s = f / (2 + f)`, to 5e-12.
const LOG2_WIDE: &[f64] =
    &[2.88539008179008, 0.9617966733500911, 0.5770835832647287, 0.41167282720444265, 0.34072800183941215];

/// A number as the nearest `f64` and what that leaves.
type Factor = (f64, f64);

/// The logarithms of `e` and of 2, to one base.
pub struct Base {
    of_e: Factor,
    of_two: Factor,
}

pub const NATURAL: Base = Base { of_e: (1.0, 0.0), of_two: (LN_2, 2.3190468138462996e-17) };
pub const BINARY: Base = Base { of_e: (LOG2_E, 2.0355273740931033e-17), of_two: (1.0, 0.0) };
pub const DECIMAL: Base = Base { of_e: (LOG10_E, 1.098319650216765e-17), of_two: (LOG10_2, -2.8037281277851704e-18) };

/// `n` and `f` such that a positive, finite `x` is `2^n (1 + f)`, with `1 + f` between `sqrt(1/2)` and `sqrt(2)`.
fn reduce(x: Val) -> (Val, Val) {
    let Format { float, mantissa_bits, bias, .. } = Format::of(x);
    let is_subnormal = x.lt((1.0 - bias).exp2());
    let (n, f) = reduce_normal(x.replace_where(is_subnormal, x * (1i64 << mantissa_bits) as f64));
    (n.replace_where(is_subnormal, n - mantissa_bits).to(DType::I32).to(float), f)
}

/// The same for an `x` that is not subnormal, with `n` as an integer.
fn reduce_normal(x: Val) -> (Val, Val) {
    let Format { float, int, mantissa_bits, .. } = Format::of(x);
    let bits = x.bitcast(int);
    let n = (bits - Scalar::Float(FRAC_1_SQRT_2).to_bits(float) as i64) >> mantissa_bits;
    (n, (bits - (n << mantissa_bits)).bitcast(float) - 1.0)
}

/// `ln(1 + f) - f` for a reduced `f`.
fn beyond_linear(f: Val) -> Val {
    if f.dtype() == DType::F32 {
        return polynomial(f, LOG) * (f * f);
    }
    // `ln(1 + f)` is `2 atanh(s)`, whose first term is `f - s f`.
    let (s, series) = (f / (f + 2.0), Vec::from_iter((1..=10).map(|term| 2.0 / f64::from(2 * term + 1))));
    s * polynomial(s * s, &series).fma(s * s, -f)
}

/// `result` for a positive, finite `x`, and what any logarithm gives for the rest.
fn with_special_cases<'b>(x: Val<'b>, result: Val<'b>) -> Val<'b> {
    x.lt(f64::INFINITY).select(result, x).replace_where(x.eq(0.0), f64::NEG_INFINITY).replace_where(x.lt(0.0), f64::NAN)
}

/// `factor * x + addend`, with the bits of `factor` that do not fit its dtype added first.
fn add_product<'b>((factor, beyond): Factor, x: Val<'b>, addend: Val<'b>) -> Val<'b> {
    let low = factor - Scalar::Float(factor).cast(x.dtype()).as_f64() + beyond;
    x.fma(factor, if low == 0.0 { addend } else { x.fma(low, addend) })
}

pub fn log<'b>(x: Val<'b>, base: &Base) -> Val<'b> {
    let (n, f) = reduce(x);
    let of_mantissa = add_product(base.of_e, f, beyond_linear(f) * base.of_e.0);
    with_special_cases(x, add_product(base.of_two, n, of_mantissa))
}

pub fn log1p(x: Val) -> Val {
    let sum = x + 1.0;
    let (n, f) = reduce_normal(sum);
    let n = n.to(DType::I32).to(x.dtype());
    let lost_in_sum = (x - (sum - 1.0)) / sum;
    let result = add_product(NATURAL.of_two, n, f + (beyond_linear(f) + lost_in_sum));
    x.eq(0.0).select(x, with_special_cases(sum, result))
}

/// From a `log2` whose error is small only in absolute terms, as a GPU's is.
pub fn approximate_log1p<'b>(x: Val<'b>, log2: fn(Val) -> Val) -> Val<'b> {
    x.abs().lt(0.25).select(polynomial(x, LOG_NEAR_ONE).fma(x, 1.0) * x, log2(x + 1.0) * LN_2)
}

/// `log2` of an `f32`, as an `f64`.
pub(super) fn log2_in_f64(x: Val) -> Val {
    let (n, f) = reduce(x);
    let f = f.to(DType::F64);
    let s = f / (f + 2.0);
    polynomial(s * s, LOG2_WIDE).fma(s, with_special_cases(x, n).to(DType::F64))
}
