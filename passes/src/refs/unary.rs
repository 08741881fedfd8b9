//! Elementwise functions of one tensor.

use std::f64::consts::PI;

use super::prelude::*;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Elementwise:
        acos | arccos(self) => prim(ScalarOp::Acos);
        acosh | arccosh(self) => prim(ScalarOp::Acosh);
        asin | arcsin(self) => prim(ScalarOp::Asin);
        asinh | arcsinh(self) => prim(ScalarOp::Asinh);
        atan | arctan(self) => prim(ScalarOp::Atan);
        atanh | arctanh(self) => prim(ScalarOp::Atanh);
        cos(self) => prim(ScalarOp::Cos);
        cosh(self) => prim(ScalarOp::Cosh);
        erf | special_erf(self) => prim(ScalarOp::Erf);
        erfc | special_erfc(self) => prim(ScalarOp::Erfc);
        exp(self) => prim(ScalarOp::Exp);
        exp2 | special_exp2(self) => prim(ScalarOp::Exp2);
        expm1 | special_expm1(self) => prim(ScalarOp::Expm1);
        lgamma | special_gammaln(self) => prim(ScalarOp::Lgamma);
        log(self) => prim(ScalarOp::Log);
        log10(self) => prim(ScalarOp::Log10);
        log1p | special_log1p(self) => prim(ScalarOp::Log1p);
        log2(self) => prim(ScalarOp::Log2);
        rsqrt(self) => prim(ScalarOp::Rsqrt);
        sin(self) => prim(ScalarOp::Sin);
        sinh(self) => prim(ScalarOp::Sinh);
        sqrt(self) => prim(ScalarOp::Sqrt);
        tan(self) => prim(ScalarOp::Tan);
        tanh(self) => prim(ScalarOp::Tanh);
        reciprocal(self) => floating(|x| 1.0 / x);
        sigmoid | special_expit(self) => floating(sigmoid);
        deg2rad(self) => floating(|x| x * (PI / 180.0));
        rad2deg(self) => floating(|x| x * (180.0 / PI));
        sinc | special_sinc(self) => floating(|x| ((x * PI).sin() / (x * PI)).replace_where(x.eq(0.0), 1.0));
        angle(self) => floating(|x| x.is_nan().select(x, x.lt(0.0).select(x.constant(PI), 0.0)));
        logit | special_logit(self, eps = None) => logit;

        neg | negative(self) => keeping_dtype(|x| -x);
        abs | absolute(self) => abs;
        sign | sgn(self) => keeping_dtype(sign);
        square(self) => square;
        frac(self) => keeping_dtype(|x| x - x.trunc());
        ceil(self) => rounding(Val::ceil);
        floor(self) => rounding(Val::floor);
        trunc | fix(self) => rounding(Val::trunc);
        round(self) => |x| round(x, 0);
        round | special_round(self; decimals = 0) => |x: Tensor<'b>, decimals| {
            x.context.leave_to_eager_if(!x.ty().dtype.is_float(), "eager rounds only floats to decimals")?;
            Result::Ok(round(x.read(), decimals))
        };
        nan_to_num(self, nan = None, posinf = None, neginf = None) => nan_to_num;
        bitwise_not(self) => |x: Val<'b>| !x;

        logical_not(self) => |x: Val<'b>| !x.to(DType::Bool);
        isnan(self) => predicate(Val::is_nan, false);
        isinf(self) => predicate(is_infinite, false);
        isposinf(self) => predicate(|x| x.eq(f64::INFINITY), false);
        isneginf(self) => predicate(|x| x.eq(f64::NEG_INFINITY), false);
        isfinite(self) => predicate(|x| x.abs().lt(f64::INFINITY), true);
        isreal(self) => predicate(|x| x.eq(x) | x.is_nan(), true);
        signbit(self) => signbit;
    }
}

/// Only a GPU's kernel takes `bool`.
fn abs(x: Val) -> Val {
    if x.dtype() == DType::Bool && x.device() != Device::Cpu { x } else { keeping_dtype(Val::abs)(x) }
}

/// A function that takes any dtype and gives a float.
pub(super) fn floating<'b>(function: impl Fn(Val<'b>) -> Val<'b>) -> impl Fn(Val<'b>) -> Val<'b> {
    move |x| keeping_dtype(&function)(x.to(float_type(x.dtype())))
}

/// A function that gives the dtype it takes.
pub(super) fn keeping_dtype<'b>(function: impl Fn(Val<'b>) -> Val<'b>) -> impl Fn(Val<'b>) -> Val<'b> {
    move |x| function(widened(x)).to(x.dtype())
}

pub(super) fn prim<'b>(op: ScalarOp) -> impl Fn(Val<'b>) -> Val<'b> {
    floating(move |x| x.builder.map(op, &[x]))
}

fn rounding<'b>(function: fn(Val<'b>) -> Val<'b>) -> impl Fn(Val<'b>) -> Val<'b> {
    keeping_dtype(move |x| if x.dtype().is_float() { function(x) } else { x })
}

/// A test of floats, which gives `otherwise` for all integers.
fn predicate<'b>(test: fn(Val<'b>) -> Val<'b>, otherwise: bool) -> impl Fn(Val<'b>) -> Val<'b> {
    move |x| if x.dtype().is_float() { test(widened(x)) } else { x.to(DType::Bool).constant(otherwise) }
}

pub(super) fn is_infinite(x: Val) -> Val {
    x.abs().eq(f64::INFINITY)
}

pub(super) fn sigmoid(x: Val) -> Val {
    1.0 / ((-x).exp() + 1.0)
}

/// -1, 0 or 1; 0 for NaN.
pub(super) fn sign(x: Val) -> Val {
    if x.dtype() == DType::Bool { x } else { x.gt(0).to(x.dtype()) - x.lt(0).to(x.dtype()) }
}

fn square(x: Val) -> Val {
    keeping_dtype(|x| x * x)(if x.dtype() == DType::Bool { x.to(DType::I64) } else { x })
}

fn signbit(x: Val) -> Val {
    let x = widened(x);
    if x.dtype().is_float() { x.constant(1.0).copysign(x).lt(0.0) } else { x.lt(0) }
}

fn round(x: Val, decimals: i64) -> Val {
    let scale = 10f64.powf(decimals.unsigned_abs() as f64);
    let wide = x.to(x.dtype().computed_as());
    let rounded = match decimals {
        _ if !x.dtype().is_float() => x,
        0 => wide.round(),
        1.. => (wide * scale).round() / scale,
        _ => (wide / scale).round() * scale,
    };
    rounded.to(x.dtype())
}

fn logit(x: Val, eps: Option<f64>) -> Val {
    floating(|x| {
        let x = match eps.filter(|eps| *eps >= 0.0) {
            Some(eps) => x.replace_where(x.gt(1.0 - eps), 1.0 - eps).replace_where(x.lt(eps), eps),
            None => x,
        };
        (x / (1.0 - x)).log()
    })(x)
}

fn nan_to_num(x: Val, nan: Option<f64>, above: Option<f64>, below: Option<f64>) -> Val {
    if !x.dtype().is_float() {
        return x;
    }
    let (wide, largest) = (widened(x), Scalar::largest_finite(x.dtype()));
    x.replace_where(wide.is_nan(), nan.unwrap_or(0.0))
        .replace_where(wide.eq(f64::INFINITY), above.unwrap_or(largest))
        .replace_where(wide.eq(f64::NEG_INFINITY), below.unwrap_or(-largest))
}
