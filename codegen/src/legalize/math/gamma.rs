//! `lgamma`: a polynomial around its two positive roots, and Stirling's series beyond.

use std::f64::consts::TAU;

use primfuse_dialects::{DType, ScalarOp, Val};

use super::logarithm::{NATURAL, log};
use super::{calling_library_where, polynomial};

/// `lgamma(2 + u) / u` for `-1/2 <= u <= 2`, in `f64` and to 2e-9.
const LGAMMA: &[f64] = &[
    0.4227843356112847,
    0.32246702983740716,
    -0.06735234793182361,
    0.020580930604327065,
    -0.007384958374153852,
    0.0028889548747824023,
    -0.0011943569235457403,
    0.0005171414224908805,
    -0.00022795239763416593,
    9.171142424465447e-05,
    -2.8331987786832473e-05,
    5.512277341683905e-06,
    -4.875048659478715e-07,
];
const STIRLING: &[f64] = &[1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0];

/// For `f32`, by way of `f64`. A negative argument takes a branch to the C library.
pub fn lgamma(given: Val) -> Val {
    let x = given.abs().to(DType::F64);
    // `gamma(x)` is `gamma(2 + u)` over one or two factors.
    let (is_small, is_below) = (x.lt(0.5), x.lt(1.5));
    let u = is_small.select(x, x - is_below.select(x.constant(1.0), 2.0));
    let logarithm = log(is_small.select(x.fma(x, x), x), &NATURAL);
    let near = polynomial(u, LGAMMA).fma(u, -is_below.select(logarithm, 0.0));

    let reciprocal = 1.0 / x;
    let series = polynomial(reciprocal * reciprocal, STIRLING).fma(reciprocal, (TAU.ln() - 1.0) / 2.0);
    let far = (x - 0.5).fma(logarithm - 1.0, series);
    let usual = x.lt(4.0).select(near, far).to(DType::F32);
    calling_library_where(given.lt(0.0), ScalarOp::Lgamma, &[given], usual)
}
