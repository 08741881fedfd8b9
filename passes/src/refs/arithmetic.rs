//! Elementwise ops of several operands: arithmetic, comparison, logic and selection.

use std::f64::consts::LN_2;

use super::prelude::*;
use super::promotion::broadcast_type;
use super::unary::is_infinite;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Selection:
        where(condition, self, other) => choose;
    }
    rows! { table, aten, Contiguous:
        masked_fill(self, mask, value) => masked_fill;
    }
    rows! { table, aten, Elementwise:
        add(self, other, alpha = 1) => add;
        sub | subtract(self, other, alpha = 1) => sub;
        rsub(self, other, alpha = 1) => |a, b, alpha| sub(b, a, alpha);
        mul | multiply(self, other) => mul;
        div | divide | true_divide(self, other; rounding_mode = None) => div;
        floor_divide(self, other) => |a, b| div(a, b, Some("floor".into()));
        remainder(self, other) => remainder;
        fmod(self, other) => fmod;
        pow(self, exponent) => pow;
        addcmul(self, tensor1, tensor2; value = 1) => addcmul;
        addcdiv(self, tensor1, tensor2; value = 1) => addcdiv;
        lerp(self, end, weight) => lerp;
        atan2 | arctan2(self, other) => floating_prim(ScalarOp::Atan2);
        hypot(self, other) => floating_prim(ScalarOp::Hypot);
        copysign(self, other) => floating_prim(ScalarOp::CopySign);
        ldexp(self, other) => ldexp;
        logaddexp(self, other) => floating(|a, b| log_add(a, b, |gap| gap.exp().log1p()));
        logaddexp2(self, other) => floating(|a, b| log_add(a, b, |gap| gap.exp2().log1p() / LN_2));
        xlogy | special_xlogy(self, other) => floating(|x, y| times_logarithm(x, y, y.log()));
        special_xlog1py(self, other) => floating(|x, y| times_logarithm(x, y, y.log1p()));
        nextafter(self, other) => nextafter;
        heaviside(self, values) => exact(|x, at_zero| x.eq(0).select(at_zero, x.gt(0).to(x.dtype())));

        maximum | clamp_min(self, other) => exact(Val::max);
        max(self, other) => |a: Val<'b>, b: Val<'b>| exact(Val::max)(a.into(), b.into());
        min(self, other) => |a: Val<'b>, b: Val<'b>| exact(Val::min)(a.into(), b.into());
        minimum | clamp_max(self, other) => exact(Val::min);
        fmax(self, other) => exact(|a, b| a.is_nan().select(b, b.is_nan().select(a, a.max(b))));
        fmin(self, other) => exact(|a, b| a.is_nan().select(b, b.is_nan().select(a, a.min(b))));
        clamp | clip(self, min = None, max = None) => clamp;

        eq(self, other) => comparison(Val::eq);
        ne | not_equal(self, other) => comparison(Val::ne);
        lt | less(self, other) => comparison(Val::lt);
        le | less_equal(self, other) => comparison(Val::le);
        gt | greater(self, other) => comparison(Val::gt);
        ge | greater_equal(self, other) => comparison(Val::ge);
        isclose(self, other, rtol = 1e-5, atol = 1e-8, equal_nan = false) => isclose;

        bitwise_and | __and__(self, other) => exact(|a, b| a & b);
        bitwise_or | __or__(self, other) => exact(|a, b| a | b);
        bitwise_xor | __xor__(self, other) => exact(|a, b| a ^ b);
        bitwise_left_shift | __lshift__(self, other) => exact(|a, b| a << b);
        bitwise_right_shift | __rshift__(self, other) => exact(|a, b| a >> b);
        logical_and(self, other) => logical(|a, b| a & b);
        logical_or(self, other) => logical(|a, b| a | b);
        logical_xor(self, other) => logical(|a, b| a ^ b);
    }
}

type Binary<'b> = fn(Val<'b>, Val<'b>) -> Val<'b>;

/// A function that takes any dtypes and gives a float.
pub(super) fn floating<'b>(
    function: impl Fn(Val<'b>, Val<'b>) -> Val<'b>,
) -> impl Fn(Operand<'b>, Operand<'b>) -> Val<'b> {
    move |a, b| {
        let dtype = float_type(result_type(&[a, b]));
        let [a, b] = promoted([a, b], dtype);
        function(a, b).to(dtype)
    }
}

pub(super) fn floating_prim<'b>(op: ScalarOp) -> impl Fn(Operand<'b>, Operand<'b>) -> Val<'b> {
    floating(move |a, b| a.builder.map(op, &[a, b]))
}

/// A function whose result needs no rounding.
pub(super) fn exact<'b>(function: Binary<'b>) -> impl Fn(Operand<'b>, Operand<'b>) -> Val<'b> {
    move |a, b| comparison(function)(a, b).to(result_type(&[a, b]))
}

pub(super) fn comparison<'b>(test: Binary<'b>) -> impl Fn(Operand<'b>, Operand<'b>) -> Val<'b> {
    move |a, b| {
        let [a, b] = compared([a, b], result_type(&[a, b]));
        test(a, b)
    }
}

fn logical<'b>(function: Binary<'b>) -> impl Fn(Operand<'b>, Operand<'b>) -> Val<'b> {
    move |a, b| {
        let [a, b] = compared([a, b], DType::Bool);
        function(a, b)
    }
}

/// The operands of a sum. Eager's CPU kernel rounds a number to the tensor's 16 bits, and its CUDA kernel does not.
fn summands<'b>(a: Operand<'b>, b: Operand<'b>, dtype: DType) -> [Val<'b>; 2] {
    let on_cpu = [a, b].iter().filter_map(|operand| operand.tensor()).all(|val| val.device() == Device::Cpu);
    if on_cpu { compared([a, b], dtype) } else { promoted([a, b], dtype) }
}

/// `a * b + c`, rounded once if they are floats.
fn multiply_add<'b>(a: Val<'b>, b: Val<'b>, c: Val<'b>) -> Val<'b> {
    match a.dtype() {
        DType::Bool => (a & b) | c,
        dtype if dtype.is_float() => a.fma(b, c),
        _ => a * b + c,
    }
}

pub(super) fn add<'b>(a: Operand<'b>, b: Operand<'b>, alpha: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[a, b]);
    let [a, b] = summands(a, b, dtype);
    if alpha.is(1.0) && dtype != DType::Bool { a + b } else { multiply_add(b, alpha.beside(b), a) }.to(dtype)
}

pub(super) fn sub<'b>(a: Operand<'b>, b: Operand<'b>, alpha: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[a, b]);
    let [a, b] = summands(a, b, dtype);
    if alpha.is(1.0) { a - b } else { multiply_add(b, -alpha.beside(b), a) }.to(dtype)
}

pub(super) fn mul<'b>(a: Operand<'b>, b: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[a, b]);
    let [a, b] = promoted([a, b], dtype);
    if dtype == DType::Bool { a & b } else { a * b }.to(dtype)
}

pub(super) fn div<'b>(dividend: Operand<'b>, divisor: Operand<'b>, rounding: Option<String>) -> Result<Val<'b>> {
    let dtype = result_type(&[dividend, divisor]);
    let dtype = if rounding.is_none() { float_type(dtype) } else { dtype };
    let [a, b] = promoted([dividend, divisor], dtype);
    // On a GPU, eager multiplies by the reciprocal of a host scalar.
    let by_reciprocal = a.device() != Device::Cpu && divisor.is_host_scalar();
    a.builder.set_approximate(dtype.is_half() && rounding.is_none() && !by_reciprocal);
    let quotient = || match divisor.number() {
        Some(number) if by_reciprocal => a * (1.0 / number.cast(a.dtype()).as_f64()),
        None if by_reciprocal => a * (1.0 / b),
        _ => a / b,
    };
    let result = match (rounding.as_deref(), dtype.is_float()) {
        (None, _) => quotient(),
        _ if dtype.is_complex() => return Err(Error::unsupported("eager does not round a complex quotient")),
        (Some("trunc"), true) if divisor.is_host_scalar() => quotient().trunc(),
        (Some("trunc"), true) => widened(quotient().to(dtype)).trunc(),
        (Some("trunc"), false) => a / nonzero(b, divisor),
        (Some("floor"), true) => floor_quotient(a, b),
        (Some("floor"), false) => a / nonzero(b, divisor) - has_other_sign(a % b, b).to(dtype),
        (Some(other), _) => return Err(Error::invalid(format!("there is no rounding mode \"{other}\""))),
    };
    Ok(result.to(dtype))
}

/// The divisor `b`, with a fault if it is an integer zero on the CPU. A GPU does not report one.
fn nonzero<'b>(b: Val<'b>, given: Operand) -> Val<'b> {
    let is_safe = given.number().is_some_and(|number| number.cast(b.dtype()).as_bool());
    if is_safe || b.dtype().is_float() || b.device() != Device::Cpu { b } else { b.check(b.ne(0), Fault::ZeroDivision) }
}

/// Whether a truncated division's `remainder` lies on the other side of zero from the `divisor`.
fn has_other_sign<'b>(remainder: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    remainder.ne(0) & (remainder.lt(0) ^ divisor.lt(0))
}

/// Python's `a // b` on floats, which agrees with its `a % b` even where `a / b` rounds up to an integer.
fn floor_quotient<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let remainder = a % b;
    let near = (a - remainder) / b - has_other_sign(remainder, b).to(a.dtype());
    let floor = near.floor() + (near - near.floor()).gt(0.5).to(a.dtype());
    b.eq(0.0).select(a / b, floor.replace_where(near.eq(0.0), a.constant(0.0).copysign(a / b)))
}

pub(super) fn fmod<'b>(dividend: Operand<'b>, divisor: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[dividend, divisor]);
    let [a, b] = compared([dividend, divisor], dtype);
    (a % nonzero(b, divisor)).to(dtype)
}

pub(super) fn remainder<'b>(dividend: Operand<'b>, divisor: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[dividend, divisor]);
    let [a, b] = compared([dividend, divisor], dtype);
    let truncated = a % nonzero(b, divisor);
    truncated.replace_where(has_other_sign(truncated, b), truncated + b).to(dtype)
}

pub(super) fn pow<'b>(base: Operand<'b>, exponent: Operand<'b>) -> Result<Val<'b>> {
    let dtype = result_type(&[base, exponent]);
    let [x, y] = promoted([base, exponent], dtype);
    let power = match exponent.number() {
        _ if dtype == DType::Bool => x | !y,
        Some(number) if dtype.is_float() => float_power(x, number.as_f64()),
        Some(number) => {
            ensure!(number.as_i64() >= 0, "an integer cannot be raised to a negative power");
            whole_power(x, number.as_i64() as u64)
        }
        None if dtype.is_float() => x.pow(y),
        // Only 1 and -1 have a reciprocal that is not truncated to zero.
        None => wrapping_power(x, y).replace_where(y.lt(0) & x.abs().ne(1), 0),
    };
    Ok(power.to(dtype))
}

/// An integer to a power, by squaring for the exponent's low bits and by the binomial theorem for the others.
///
/// After `k` squarings an even base has wrapped to 0. An odd one is `1 + e`, where `2^(k + 2)` divides `e`, so `k` is
/// chosen to make `e^4` wrap to 0.
fn wrapping_power<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    /// Three times this wraps to 1.
    const THIRD: i64 = 0xaaaa_aaaa_aaaa_aaab_u64 as i64;
    let squarings = if x.dtype().size() == 8 { 14 } else { 6 };
    let (low, square) = (0..squarings).fold((x.constant(1), x), |(power, square), bit| {
        (power * (y & (1i64 << bit)).ne(0).select(square, 1), square * square)
    });
    let (n, e) = (y >> squarings, square - 1);
    let high = n * e * ((n - 1) * (e >> 1) * ((n - 2) * e * THIRD + 1) + 1) + 1;
    low * high.replace_where(square.eq(0) & n.ne(0), 0)
}

/// `x` to a constant power, by repeated squaring.
pub(super) fn whole_power(x: Val, exponent: u64) -> Val {
    let bits = (0..u64::BITS - exponent.leading_zeros()).zip(squares(x));
    let factors = bits.filter(|(bit, _)| exponent >> bit & 1 == 1).map(|(_, square)| square);
    factors.reduce(|product, factor| product * factor).unwrap_or(x.constant(1))
}

fn squares(x: Val) -> impl Iterator<Item = Val> {
    std::iter::successors(Some(x), |&square| Some(square * square))
}

/// `x` to a constant power, with the shortcuts that eager takes.
pub(super) fn float_power(x: Val, exponent: f64) -> Val {
    match exponent {
        0.0 => x.constant(1.0),
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        0.5 => x.sqrt(),
        -0.5 => x.rsqrt(),
        -1.0 => 1.0 / x,
        -2.0 => 1.0 / (x * x),
        _ => power_by_products(x, exponent).unwrap_or_else(|| x.pow(exponent)),
    }
}

/// The small powers for which eager has no shortcut, but a few products and roots stay within four ulps. Each step moves
/// towards the result, so none leaves the range before the result does.
fn power_by_products(x: Val, exponent: f64) -> Option<Val> {
    let (whole, fraction) = (exponent.abs() as u64, exponent.abs().fract());
    if fraction == 0.0 && (-7.0..=8.0).contains(&exponent) {
        if exponent > 0.0 {
            return Some(whole_power(x, whole));
        }
        let even = whole_power(1.0 / whole_power(x, whole / 2), 2);
        return Some(if whole % 2 == 0 { even } else { even / x });
    }
    (whole <= 2 && [0.25, 0.5, 0.75].contains(&fraction)).then_some(())?;
    // Of the negative numbers, only these two have such a power, and it has no sign.
    let x = x.replace_where(x.eq(f64::NEG_INFINITY), f64::INFINITY) + 0.0;
    let root = || match fraction {
        0.25 => x.sqrt().sqrt(),
        0.5 => x.sqrt(),
        _ => x.sqrt() * x.sqrt().sqrt(),
    };
    Some(match exponent > 0.0 {
        true => (0..whole).fold(root(), |power, _| power * x),
        false => (0..whole).fold(if fraction == 0.5 { x.rsqrt() } else { 1.0 / root() }, |power, _| power / x),
    })
}

fn addcmul<'b>(x: Operand<'b>, a: Operand<'b>, b: Operand<'b>, scale: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[x, a, b]);
    let [x, a, b] = promoted([x, a, b], dtype);
    let sum = match x.device() {
        _ if scale.is(1.0) => multiply_add(a, b, x),
        Device::Cpu => multiply_add(a * scale, b, x),
        Device::Cuda(_) => multiply_add(a * b, scale.beside(x), x),
    };
    sum.to(dtype)
}

fn addcdiv<'b>(x: Operand<'b>, a: Operand<'b>, b: Operand<'b>, scale: Operand<'b>) -> Val<'b> {
    let dtype = float_type(result_type(&[x, a, b]));
    let [x, a, b] = promoted([x, a, b], dtype);
    if x.device() == Device::Cpu { x + a * scale / b } else { (a / b).fma(scale, x) }.to(dtype)
}

/// Interpolates from the nearer end, so that both ends are met exactly.
fn lerp<'b>(start: Operand<'b>, end: Operand<'b>, weight: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[start, end, weight]);
    let [a, b, w] = promoted([start, end, weight], dtype);
    let near_start = w.abs().lt(0.5);
    let result = match weight.number().map(Scalar::as_f64) {
        Some(weight) if weight.abs() < 0.5 => w.fma(b - a, a),
        Some(_) => (w - 1.0).fma(b - a, b),
        None => near_start.select(w, w - 1.0).fma(b - a, near_start.select(a, b)),
    };
    result.to(dtype)
}

fn ldexp<'b>(x: Operand<'b>, exponent: Operand<'b>) -> Val<'b> {
    floating(|x, exponent| x * exponent.exp2())(x, exponent)
}

/// The larger operand, plus `correction` of minus the distance between them.
pub(super) fn log_add<'b>(a: Val<'b>, b: Val<'b>, correction: fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    (is_infinite(a) & a.eq(b)).select(a, a.max(b) + correction(-(a - b).abs()))
}

fn times_logarithm<'b>(x: Val<'b>, y: Val<'b>, logarithm: Val<'b>) -> Val<'b> {
    (x * logarithm).replace_where(x.eq(0.0) & y.eq(y), 0.0)
}

pub(super) fn nextafter<'b>(from: Operand<'b>, towards: Operand<'b>) -> Val<'b> {
    let dtype = result_type(&[from, towards]);
    let [a, b] = compared([from, towards], dtype);
    let bits = a.to(dtype).bitcast(dtype.bits());
    let moved = (a.lt(b) ^ a.lt(0.0)).select(bits + 1, bits - 1).bitcast(dtype);
    let smallest = a.constant(Scalar::from_bits(1, dtype)).copysign(b).to(dtype);
    let next = moved.replace_where(a.eq(0.0), smallest).replace_where(a.eq(b), b.to(dtype));
    next.replace_where(a.is_nan() | b.is_nan(), f64::NAN)
}

fn clamp<'b>(x: Operand<'b>, low: Option<Operand<'b>>, high: Option<Operand<'b>>) -> Result<Val<'b>> {
    ensure!(low.is_some() || high.is_some(), "at least one of `min` and `max` is needed");
    let operands = [x, low.unwrap_or(x), high.unwrap_or(x)];
    let dtype = result_type(&operands);
    let [x, floor, ceiling] = compared(operands, dtype);
    let raised = if low.is_some() { x.max(floor) } else { x };
    Ok(if high.is_some() { raised.min(ceiling) } else { raised }.to(dtype))
}

pub(super) fn choose<'b>(condition: Val<'b>, chosen: Operand<'b>, otherwise: Operand<'b>) -> Val<'b> {
    let ty = broadcast_type(&[condition.into(), chosen, otherwise], result_type(&[chosen, otherwise]));
    condition.to(DType::Bool).select(chosen.filling(&ty), otherwise.filling(&ty))
}

fn masked_fill<'b>(x: Val<'b>, mask: Val<'b>, value: Operand<'b>) -> Val<'b> {
    x.replace_where(mask, value)
}

fn isclose<'b>(a: Operand<'b>, b: Operand<'b>, relative: f64, absolute: f64, equal_nan: bool) -> Val<'b> {
    let dtype = float_type(result_type(&[a, b]));
    let round = |x: Val<'b>| x.to(dtype).to(x.dtype());
    let [x, y] = compared([a, b], dtype);
    let (error, allowed) = (round(x - y).abs(), round(round(y * relative).abs() + absolute));
    let close = comparison(Val::eq)(a, b) | (error.lt(f64::INFINITY) & error.le(allowed));
    if equal_nan { close | (x.is_nan() & y.is_nan()) } else { close }
}
