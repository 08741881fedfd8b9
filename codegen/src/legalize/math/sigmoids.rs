//! `tanh` and `erf`: an odd polynomial near zero, and one less an exponential beyond, so both saturate at exactly 1.
//! `erfc` is that exponential, with its relative error kept small.

use std::f64::consts::LOG2_E;

use primfuse_dialects::{DType, Val};

use super::exponential::times_gaussian;
use super::{Format, expm1, polynomial};

/// `(erf(x) - x) / x` as a function of `x^2`, up to 1.
const ERF_WIDE: &[f64] = &[
    0.12837916709551256,
    -0.3761263890318346,
    0.11283791670942665,
    -0.026866170642932573,
    0.005223977604943971,
    -0.0008548325882087585,
    0.00012055292355143889,
    -1.4924691555114704e-05,
    1.6446901616610011e-06,
    -1.6204711916461922e-07,
    1.3704615212023053e-08,
    -7.768464236321012e-10,
];
/// `(1 + 2x) e^(x^2) erfc(x) - 1` as a function of `(x - 4) / (x + 4)`, until an `f32` underflows. In `f64`, to 2e-8.
const ERFC: &[f64] = &[
    0.23299513536620814,
    -0.13962105945995912,
    0.015377358570441193,
    0.06809314208360459,
    -0.10099117718903214,
    0.09382331598697337,
    -0.06662717944749395,
    0.036413402666944567,
    -0.01593408936835194,
    0.006982968955323973,
    0.0008717084115260498,
];
/// The same until an `f64` underflows.
const ERFC_WIDE: &[f64] = &[
    0.2329951186255525,
    -0.13962111684056286,
    0.015379652102621169,
    0.0680970542547339,
    -0.10103906603635819,
    0.09373283499689654,
    -0.06633036581150552,
    0.03716751556106353,
    -0.016197734059211953,
    0.005031969766864488,
    -0.0007577733389374239,
    -0.00019925555720960432,
    0.00015062222107338653,
    -2.4403034875063452e-05,
    -1.1224693314964535e-05,
    5.717679799258e-06,
    3.011428195490334e-07,
    -8.350098945305775e-07,
    6.293502350995063e-08,
    1.1534043644735623e-07,
    -7.8151292243938e-09,
    -1.3705982288818311e-08,
    -1.8213630109447813e-09,
];

/// `log2(erfc(x)) / x` from 0 to 4, for an error of 2^-20 in `erfc`. It keeps falling after that.
const ERF_ABSOLUTE: &[f64] = &[-1.627889, -0.91850936, -0.14866562, 0.029590039, -0.0029441568];

/// The polynomials for one level of accuracy.
pub struct Fit {
    /// Where the polynomial ends, and `(tanh(x) - x) / x^3` as a function of `x^2`.
    tanh_near: (f64, &'static [f64]),
    /// Where the polynomial ends, and `(erf(x) - x) / x` as a function of `x^2`.
    erf_near: (f64, &'static [f64]),
    /// `log2(erfc(x)) / x` from there to 4. It keeps falling after that.
    erf_far: &'static [f64],
}

pub const PRECISE: Fit = Fit {
    tanh_near: (0.625, &[-0.33333284, 0.13331485, -0.053742997, 0.020649062, -0.005715443]),
    erf_near: (1.0, &[0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163]),
    erf_far: &[-1.6283617, -0.9160675, -0.1536914, 0.03463906, -0.005420816, 0.00050577614, -2.0141171e-05],
};

pub const APPROXIMATE: Fit = Fit {
    tanh_near: (0.5, &[-0.33328265, 0.13206719, -0.04478959]),
    erf_near: (0.5, &[0.12837902, -0.37610734, 0.11245623, -0.024389153]),
    erf_far: &[-1.6276938, -0.9193364, -0.14745526, 0.0288608, -0.002790665],
};

pub fn tanh<'b>(x: Val<'b>, fit: &Fit, exp2: fn(Val) -> Val, reciprocal: fn(Val) -> Val) -> Val<'b> {
    let ((end, near), a, square) = (fit.tanh_near, x.abs(), x * x);
    let far = reciprocal(exp2(a * (2.0 * LOG2_E)) + 1.0).fma(-2.0, 1.0);
    a.lt(end).select((polynomial(square, near) * square).fma(a, a), far).copysign(x)
}

pub fn tanh_in_f64(x: Val) -> Val {
    let grown = expm1(x.abs() * 2.0);
    (grown / (grown + 2.0)).replace_where(x.abs().gt(20.0), 1.0).copysign(x)
}

pub fn erf<'b>(x: Val<'b>, fit: &Fit, exp2: fn(Val) -> Val) -> Val<'b> {
    let ((end, near), a) = (fit.erf_near, x.abs());
    let far = 1.0 - exp2(polynomial(a, fit.erf_far) * a);
    a.lt(end).select(polynomial(x * x, near).fma(a, a), far).copysign(x)
}

/// `half * (1 + erf(x))`, approximately. The sum hides the relative error near zero, so one formula will do.
pub fn shifted_erf<'b>(x: Val<'b>, half: Val<'b>, exp2: fn(Val) -> Val) -> Val<'b> {
    (1.0 - exp2(polynomial(x.abs(), ERF_ABSOLUTE) * x.abs())).copysign(x).fma(half, half)
}

pub fn erf_in_f64(x: Val) -> Val {
    let a = x.abs();
    a.lt(1.0).select(polynomial(x * x, ERF_WIDE).fma(a, a), 1.0 - upper_tail(a, 6.0)).copysign(x)
}

pub fn erfc(x: Val) -> Val {
    let tail = upper_tail(x.abs(), Format::of(x).choose(10.2, 27.4));
    // The polynomial need not give exactly 1.
    x.lt(0.0).select(2.0 - tail, tail).replace_where(x.eq(0.0), 1.0)
}

/// `erfc` of a non-negative number, or of `end` if that is less. It is computed in `f64`.
fn upper_tail(given: Val, end: f64) -> Val {
    let x = given.replace_where(given.gt(end), end).to(DType::F64);
    let excess = polynomial((x - 4.0) / (x + 4.0), Format::of(given).choose(ERFC, ERFC_WIDE));
    times_gaussian((excess + 1.0) / x.fma(2.0, 1.0), x, given.dtype()).to(given.dtype())
}
