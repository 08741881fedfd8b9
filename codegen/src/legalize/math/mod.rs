//! Elementary `f32` functions as straight-line arithmetic, which works on any number of lanes.
//!
//! Each polynomial is a minimax fit for the relative error of its function's result, with the coefficients rounded
//! one at a time from the lowest. `docs/codegen.md` lists the errors, and the tests hold them.

mod exponential;
mod logarithm;
mod sigmoids;
mod trigonometric;

pub(super) use exponential::{exp, exp2, exp2_flushed, expm1, pow};
pub(super) use logarithm::{log, log1p};
use primfuse_dialects::Val;
pub(super) use sigmoids::{APPROXIMATE, PRECISE, erf, tanh};
pub(super) use trigonometric::sin_or_cos;

/// Adding this to an `f32` below 2^22 rounds it to an integer, and leaves that integer in the low bits.
const ROUNDER: f64 = (3 << 22) as f64;

/// The polynomial with these coefficients, lowest first, at `x`.
fn polynomial<'b>(x: Val<'b>, coefficients: &[f64]) -> Val<'b> {
    let terms = coefficients.iter().rev().map(|&coefficient| x.constant(coefficient));
    terms.reduce(|higher, coefficient| higher.fma(x, coefficient)).unwrap_or_else(|| x.constant(0.0))
}

/// `x` within `low..=high`, or NaN. Each bound is one instruction on x86, where `min` and `max` take two.
fn clamp(x: Val, low: f64, high: f64) -> Val {
    let x = x.replace_where(x.lt(low), low);
    x.replace_where(x.gt(high), high)
}

/// The nearest `f32` to `constant`, and what that leaves out.
fn split(constant: f64) -> (f64, f64) {
    let high = f64::from(constant as f32);
    (high, constant - high)
}
