//! `sinh` and `cosh` from an exponential, and the inverse hyperbolic functions from `log1p`.

use std::f64::consts::LN_2;

use primfuse_dialects::Val;

use super::exponential::half_exp;
use super::{Format, factorial, log1p, polynomial};

/// Beyond this, `x^2 + 1` and `x^2 - 1` round to `x^2` in either dtype.
const LARGE: f64 = (1 << 28) as f64;

pub fn sinh(x: Val) -> Val {
    let (a, terms) = (x.abs(), Format::of(x).choose(4, 8));
    let series: Vec<f64> = (1..=terms).map(|term| 1.0 / factorial(2 * term + 1)).collect();
    let (near, half) = ((polynomial(a * a, &series) * (a * a)).fma(a, a), half_exp(a));
    a.lt(1.0).select(near, half - 0.25 / half).copysign(x)
}

pub fn cosh(x: Val) -> Val {
    let half = half_exp(x.abs());
    half + 0.25 / half
}

/// `ln(1 + excess)`; or `ln(2 x)` for a large `x`, whose square may have overflowed on the way to `excess`.
fn area<'b>(x: Val<'b>, excess: Val<'b>) -> Val<'b> {
    let is_large = x.gt(LARGE);
    log1p(is_large.select(x - 1.0, excess)) + is_large.select(x.constant(LN_2), 0.0)
}

pub fn asinh(x: Val) -> Val {
    let a = x.abs();
    area(a, (a / (a.fma(a, 1.0).sqrt() + 1.0)).fma(a, a)).copysign(x)
}

pub fn acosh(x: Val) -> Val {
    let t = x - 1.0;
    area(x, t + t.fma(t, t + t).sqrt()).replace_where(x.lt(1.0), f64::NAN)
}

pub fn atanh(x: Val) -> Val {
    let a = x.abs();
    let excess = (a + a) / (1.0 - a);
    // The same number, with the quotient's error scaled down by `a`.
    (log1p(a.lt(0.5).select(excess.fma(a, a + a), excess)) * 0.5).copysign(x)
}
