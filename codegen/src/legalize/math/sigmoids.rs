//! `tanh` and `erf`: an odd polynomial near zero, and one less an exponential beyond, so both saturate at exactly 1.

use std::f64::consts::LOG2_E;

use primfuse_dialects::Val;

use super::{expm1, polynomial};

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
