//! Special functions that are not prims: the gamma family, and relatives of the error function.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use super::arithmetic;
use super::prelude::*;
use super::series::{fitted, integral, polynomial};
use super::unary::floating;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Elementwise:
        digamma | special_digamma | special_psi(self) => floating(digamma);
        polygamma | special_polygamma(n, self) => polygamma;
        special_zeta(self, other) => arithmetic::floating(zeta);
        erfinv | special_erfinv(self) => floating(erfinv);
        special_ndtri(self) => floating(ndtri);
        special_ndtr(self) => floating(|x| (x * -FRAC_1_SQRT_2).erfc() * 0.5);
        special_log_ndtr(self) => floating(log_ndtr);
        special_erfcx(self) => floating(erfcx);
        special_entr(self) => floating(|x| (-x * x.log()).replace_where(x.eq(0.0), 0.0).replace_where(x.lt(0.0), f64::NEG_INFINITY));
        frexp(self) => frexp;
    }
    macro_rules! chebyshev_rows {
        ($($plain:ident $shifted:ident => $kind:ident;)*) => {$(
            rows! { table, aten, Elementwise:
                $plain(x, n) => arithmetic::floating(|x, n| chebyshev(Chebyshev::$kind, x, n));
                $shifted(x, n) => arithmetic::floating(|x, n| chebyshev(Chebyshev::$kind, x + x - 1.0, n));
            }
        )*};
    }
    chebyshev_rows! {
        special_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_t => T;
        special_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_u => U;
        special_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_v => V;
        special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_w => W;
    }
}

/// The Bernoulli numbers B2, B4, ...
const BERNOULLI: [f64; 8] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0, -3617.0 / 510.0];

/// How far an argument is moved up before an asymptotic series with [`BERNOULLI`] is exact in its dtype.
fn shift(x: Val) -> i64 {
    if x.dtype() == DType::F64 { 10 } else { 4 }
}

fn is_pole(x: Val) -> Val {
    x.le(0.0) & x.eq(x.floor())
}

fn digamma(x: Val) -> Val {
    let positive = x.lt(0.0).select(1.0 - x, x);
    let far = positive + shift(x);
    let coefficients: Vec<f64> = (1..).zip(BERNOULLI).map(|(k, number)| number / f64::from(2 * k)).collect();
    let inverse_square = 1.0 / (far * far);
    let asymptote = far.log() - 0.5 / far - inverse_square * polynomial(inverse_square, &coefficients);
    let value = (0..shift(x)).rev().fold(asymptote, |value, step| value - 1.0 / (positive + step));
    let reflected = value - PI / ((x - x.round()) * PI).tan();
    x.lt(0.0).select(reflected, value).replace_where(is_pole(x), f64::NAN).replace_where(x.eq(0.0), -1.0 / x)
}

/// The sum over `k` of `(q + k)^-s` for a positive `q`, by the Euler-Maclaurin formula. `power` raises to `-s`.
fn hurwitz<'b>(s: Val<'b>, q: Val<'b>, power: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    const DIRECT_TERMS: i64 = 12;
    let far = q + DIRECT_TERMS;
    let (mut tail, mut term) = (power(far) * (far / (s - 1.0) + 0.5), power(far) * s / (far * 2.0));
    for (k, number) in (1i64..).zip(BERNOULLI) {
        tail = term.fma(number, tail);
        term = term * (s + (2 * k - 1)) / far * (s + 2 * k) / (far * ((2 * k + 1) * (2 * k + 2)));
    }
    (0..DIRECT_TERMS).rev().fold(tail.replace_where(power(far).eq(0.0), 0.0), |sum, k| sum + power(q + k))
}

/// [`hurwitz`] for a `q` of either sign. The terms at negative places are a difference of two mirrored sums.
fn hurwitz_anywhere<'b>(s: Val<'b>, q: Val<'b>, power: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let first_positive = q.gt(0.0).select(q, q - q.floor());
    let mirrored = hurwitz(s, q.ceil() - q, &power) - hurwitz(s, 1.0 - q, &power);
    let negative_terms = q.lt(0.0).select(power(q.constant(-1.0)) * mirrored, 0.0);
    (hurwitz(s, first_positive, &power) + negative_terms).replace_where(is_pole(q), f64::INFINITY)
}

fn zeta<'b>(s: Val<'b>, q: Val<'b>) -> Val<'b> {
    hurwitz_anywhere(s, q, |x| x.pow(-s)).replace_where(s.lt(1.0), f64::NAN).replace_where(s.eq(1.0), f64::INFINITY)
}

fn polygamma<'b>(order: i64, x: Val<'b>) -> Result<Val<'b>> {
    ensure!(order >= 0, "the order of polygamma cannot be negative");
    let factor = libm::tgamma(order as f64 + 1.0) * if order % 2 == 0 { -1.0 } else { 1.0 };
    Ok(floating(|x| match order {
        0 => digamma(x),
        _ => {
            let power = |x: Val<'b>| arithmetic::whole_power(1.0 / x, order as u64 + 1);
            let value = hurwitz_anywhere(x.constant(order as f64 + 1.0), x, power) * factor;
            // Eager's series for the higher orders has no limit at infinity.
            if order == 1 { value } else { value.replace_where(x.eq(f64::INFINITY), f64::NAN) }
        }
    })(x))
}

/// How far out `1 - rest` lies, as `-ln(1 - erf^2)`. It is about the square of the inverse error function.
fn depth(rest: Val) -> Val {
    -(rest * (2.0 - rest)).log()
}

fn erfinv(y: Val) -> Val {
    inverse_erf(y.abs(), depth(1.0 - y.abs())).copysign(y)
}

fn ndtri(p: Val) -> Val {
    // Unlike `1 - y`, a probability can be as small as any float.
    let (depth, deepest) = (depth(p.min(1.0 - p) * 2.0), if p.dtype() == DType::F64 { 745.0 } else { 104.0 });
    let ends = [tail_end(p), deepest].map(f64::ln);
    let beyond = fitted(depth.log(), ends, |log| root_at(log.exp()) / (log / 2.0).exp()) * depth.sqrt();
    let is_beyond = depth.gt(tail_end(p)) & depth.lt(f64::INFINITY);
    let (y, rest) = (p.fma(2.0, -1.0).abs(), p.min(1.0 - p) * 2.0);
    let x = is_beyond.select(beyond, inverse_erf(y, depth));
    // The gradient magnifies an error by the result's square, so a step of Newton's method removes that of the fit.
    let central = (y - x.erf()) * (x * x).exp();
    let tail = (scaled_erfc(x).log() - x.fma(x, rest.log())) * scaled_erfc(x);
    let refined = y.lt(0.5).select(central, tail).fma(1.0 / FRAC_2_SQRT_PI, x);
    rest.eq(0.0).select(x, refined).copysign(p - 0.5) * SQRT_2
}

/// The greatest depth of a float below 1.
fn tail_end(x: Val) -> f64 {
    if x.dtype() == DType::F64 { 36.1 } else { 16.0 }
}

/// The non-negative `x` whose `erf` is `y`, for a `depth` that is infinite or at most [`tail_end`].
fn inverse_erf<'b>(y: Val<'b>, depth: Val<'b>) -> Val<'b> {
    const TAIL_START: f64 = 4.0;
    let central = fitted(depth, [0.0, TAIL_START], |depth| root_at(depth) / erf_at(depth)) * y;
    let ends = [TAIL_START, tail_end(y)].map(f64::sqrt);
    let tail = fitted(depth.sqrt(), ends, |root| root_at(root * root));
    depth.lt(TAIL_START).select(central, tail).replace_where(depth.eq(f64::INFINITY), f64::INFINITY)
}

fn erf_at(depth: f64) -> f64 {
    (-(-depth).exp_m1()).sqrt()
}

/// The inverse error function at `depth`, by Newton's method on the logarithm of `erfc`, which is concave.
fn root_at(depth: f64) -> f64 {
    let wanted = -depth - erf_at(depth).ln_1p();
    let refine = |x: f64, _| {
        let scaled = exact_scaled_erfc(x);
        let log_erfc = if x < 0.5 { (-libm::erf(x)).ln_1p() } else { x.mul_add(-x, scaled.ln()) };
        x + (log_erfc - wanted) * scaled / FRAC_2_SQRT_PI
    };
    (0..6).fold(depth.sqrt(), refine)
}

fn exact_scaled_erfc(x: f64) -> f64 {
    match x {
        ..2.0 => (x * x).exp() * libm::erfc(x),
        _ => integral(6.5, |t| (-t * t).exp() / (x * x + t * t)) * 2.0 * x / PI,
    }
}

/// `exp(x * x) * erfc(x)` for `x >= 0`.
fn scaled_erfc(x: Val) -> Val {
    const KNEE: f64 = 4.0;
    // Over `1 / (x + KNEE)`, the function times `x + 1/2` is smooth all the way to infinity.
    let smooth = |u: f64| exact_scaled_erfc(1.0 / u - KNEE) * (1.0 / u - KNEE + 0.5);
    fitted(1.0 / (x + KNEE), [0.0, 1.0 / KNEE], smooth) / (x + 0.5)
}

fn erfcx(x: Val) -> Val {
    let (square, positive) = (x * x, scaled_erfc(x.abs()));
    let rounding = x.fma(x, -square).replace_where(square.exp().eq(f64::INFINITY), 0.0);
    x.lt(0.0).select(square.exp() * rounding.fma(2.0, 2.0) - positive, positive)
}

fn log_ndtr(x: Val) -> Val {
    let t = x * FRAC_1_SQRT_2;
    x.lt(-1.0).select((scaled_erfc(-t) * 0.5).log() - t * t, (t.erfc() * -0.5).log1p())
}

/// The mantissa in `[0.5, 1)` and the exponent, read from the bits.
fn frexp(x: Val) -> [Val; 2] {
    const LIFT: i64 = 64;
    let wide = widened(x);
    let (integer, fraction_bits, bias) =
        if x.dtype() == DType::F64 { (DType::I64, 52, 1022) } else { (DType::I32, 23, 126) };
    // Scaling small numbers up makes subnormal ones normal.
    let is_small = wide.abs().lt(1.0);
    let bits = is_small.select(wide * 2f64.powi(LIFT as i32), wide).bitcast(integer);
    let exponent = ((bits >> fraction_bits) & (2 * bias + 3)) - bias;
    let mantissa = (bits - (exponent << fraction_bits)).bitcast(wide.dtype());
    let is_ordinary = wide.ne(0.0) & wide.abs().lt(f64::INFINITY);
    let exponent = is_ordinary.select(is_small.select(exponent - LIFT, exponent), 0);
    [is_ordinary.select(mantissa, wide).to(x.dtype()), exponent.to(DType::I32)]
}

#[derive(Clone, Copy)]
enum Chebyshev {
    T,
    U,
    V,
    W,
}

/// From the trigonometric forms, in `f64` because the degree multiplies the error of the angle.
fn chebyshev<'b>(kind: Chebyshev, given: Val<'b>, degree: Val<'b>) -> Val<'b> {
    let (x, n) = (given.to(DType::F64), degree.to(DType::F64).trunc());
    let (apply, inside) = (|op, x| given.builder.map(op, &[x]), x.abs().le(1.0));
    let angle = inside.select(apply(ScalarOp::Acos, x.abs()), apply(ScalarOp::Acosh, x.abs()));
    let cosine = |times: Val<'b>| inside.select((times * angle).cos(), apply(ScalarOp::Cosh, times * angle));
    let sine = |times: Val<'b>| inside.select((times * angle).sin(), apply(ScalarOp::Sinh, times * angle));
    let sines = |step: f64| angle.eq(0.0).select((n + step) / step, sine(n + step) / sine(n.constant(step)));
    let cosines = || cosine(n + 0.5) / cosine(n.constant(0.5));
    // Mirroring `x` changes the sign of odd degrees, and exchanges V with W.
    let magnitude = match kind {
        Chebyshev::T => cosine(n),
        Chebyshev::U => sines(1.0),
        Chebyshev::V => x.lt(0.0).select(sines(0.5), cosines()),
        Chebyshev::W => x.lt(0.0).select(cosines(), sines(0.5)),
    };
    let value = magnitude.replace_where(x.lt(0.0) & (n % 2.0).ne(0.0), -magnitude);
    value.replace_where(n.eq(0.0), 1.0).replace_where(n.lt(0.0), 0.0).to(given.dtype())
}
