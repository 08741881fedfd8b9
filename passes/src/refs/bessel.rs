//! Bessel functions of orders 0 and 1.
//!
//! Near zero each is a smooth function of `x * x`, plus a logarithmic term for the second kinds. Far out it is its
//! asymptote times a smooth function of `1 / x`. The smooth parts are [`fitted`] to slow, exact host functions.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, PI};

use super::prelude::*;
use super::series::{fitted, integral};
use super::unary::floating;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Elementwise:
        i0 | special_i0 | special_modified_bessel_i0(self) => floating(|x| scaled_i(0, x) * x.abs().exp());
        special_i1 | special_modified_bessel_i1(self) => floating(|x| scaled_i(1, x) * x.abs().exp());
        special_i0e(self) => floating(|x| scaled_i(0, x));
        special_i1e(self) => floating(|x| scaled_i(1, x));
        special_modified_bessel_k0(self) => floating(|x| scaled_k(0, x) * (-x).exp());
        special_modified_bessel_k1(self) => floating(|x| scaled_k(1, x) * (-x).exp());
        special_scaled_modified_bessel_k0(x) => floating(|x| scaled_k(0, x));
        special_scaled_modified_bessel_k1(x) => floating(|x| scaled_k(1, x));
        special_bessel_j0(self) => floating(|x| j(0, x));
        special_bessel_j1(self) => floating(|x| j(1, x));
        special_bessel_y0(self) => floating(|x| y(0, x));
        special_bessel_y1(self) => floating(|x| y(1, x));
        special_spherical_bessel_j0(x) => floating(|x| {
            (x.sin() / x).replace_where(x.eq(0.0), 1.0).replace_where(x.abs().eq(f64::INFINITY), 0.0)
        });
    }
}

/// `x` to the power `order`, which is 0 or 1.
fn raised(x: Val, order: i32) -> Val {
    if order == 0 { x.constant(1.0) } else { x }
}

/// `exp(-x) * I(x)`, on the host.
fn exact_i(order: i32, x: f64) -> f64 {
    let integrand = |t: f64| (-2.0 * x * (t / 2.0).sin().powi(2)).exp() * (x * t.sin().powi(2)).powi(order);
    integral(PI.min(14.0 / x.sqrt()), integrand) / PI
}

/// `exp(x) * K(x)`, on the host.
fn exact_k(order: i32, x: f64) -> f64 {
    integral((1.0 + 45.0 / x).acosh(), |t| (-2.0 * x * (t / 2.0).sinh().powi(2)).exp() * t.cosh().powi(order))
}

fn scaled_i(order: i32, x: Val) -> Val {
    const FAR: f64 = 8.0;
    let size = x.abs();
    // The factor evens out the magnitude over the interval. Eager's result has no negative zero here.
    let near = fitted(size, [0.0, FAR], |x| exact_i(order, x) * ((1.0 + x) / x).powi(order))
        * raised((x + 0.0) / (size + 1.0), order);
    let far = fitted(1.0 / size, [0.0, 1.0 / FAR], |u| exact_i(order, 1.0 / u) / u.sqrt()) / size.sqrt();
    size.le(FAR).select(near, if order == 0 { far } else { far.copysign(x) })
}

fn scaled_k(order: i32, x: Val) -> Val {
    const FAR: f64 = 2.0;
    let sign = f64::from(2 * order - 1);
    let i = |x: f64| exact_i(order, x) * x.exp();
    let regular = |x: f64| (exact_k(order, x) * (-x).exp() - sign * (x / 2.0).ln() * i(x)) * x.powi(order);
    let of_square = |function: &dyn Fn(f64) -> f64| fitted(x * x, [0.0, FAR * FAR], |square| function(square.sqrt()));
    let singular = of_square(&|x| sign * i(x) / x.powi(order)) * raised(x, order) * (x * 0.5).log();
    let near = (of_square(&regular) / raised(x, order) + singular) * x.exp();
    let far = fitted(1.0 / x, [0.0, 1.0 / FAR], |u| exact_k(order, 1.0 / u) / u.sqrt()) / x.sqrt();
    x.le(FAR).select(near, far).replace_where(x.eq(0.0), f64::INFINITY)
}

/// Where J and Y change from their series to their waves.
const WAVE_START: f64 = 5.0;

/// J and Y for a large `x`, as a sine and a cosine with slowly changing amplitudes.
fn waves(order: i32, x: Val) -> [Val; 2] {
    let amplitudes = |u: f64| {
        let x = 1.0 / u;
        let (j, y, (sine, cosine)) = (libm::jn(order, x), libm::yn(order, x), x.sin_cos());
        [j * cosine + y * sine, j * sine - y * cosine].map(|amplitude| amplitude * (FRAC_PI_2 * x).sqrt())
    };
    let [a, b] = [0, 1].map(|at| fitted(1.0 / x, [0.0, 1.0 / WAVE_START], |u| amplitudes(u)[at]));
    [a * x.cos() + b * x.sin(), a * x.sin() - b * x.cos()].map(|wave| wave * (FRAC_2_PI / x).sqrt())
}

fn near_zero<'b>(x: Val<'b>, even: impl Fn(f64) -> f64) -> Val<'b> {
    fitted(x * x, [0.0, WAVE_START * WAVE_START], |square| even(square.sqrt()))
}

fn j_series(order: i32, x: Val) -> Val {
    near_zero(x, |x| libm::jn(order, x) / x.powi(order)) * raised(x, order)
}

fn j(order: i32, x: Val) -> Val {
    x.abs()
        .le(WAVE_START)
        .select(j_series(order, x), waves(order, x.abs())[0] * raised(x.constant(1.0).copysign(x), order))
}

fn y(order: i32, x: Val) -> Val {
    let regular = near_zero(x, |x| (libm::yn(order, x) - FRAC_2_PI * x.ln() * libm::jn(order, x)) * x.powi(order));
    let near = regular / raised(x, order) + j_series(order, x) * x.log() * FRAC_2_PI;
    x.le(WAVE_START).select(near, waves(order, x)[1]).replace_where(x.eq(0.0), f64::NEG_INFINITY)
}
