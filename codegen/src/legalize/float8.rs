//! Conversions between `f32` and the floats of 8 bits: by a GPU's instructions from sm_89 on, and else in integers.

use primfuse_dialects::{DType, Float8, OpKind, ScalarOp, Val};

use super::Operand;

const MANTISSA_BITS: i64 = 23;
const BIAS: i64 = 127;
const INFINITY: i64 = 0xff << MANTISSA_BITS;
/// The bits of 2^-127, which is subnormal. They are also half a step of the exponent.
const HALF_BINADE: i64 = 1 << (MANTISSA_BITS - 1);

/// A value that is `source` held between `low` and `high`, or NaN if that is.
#[derive(Clone, Copy)]
pub(super) struct Clamp<'b> {
    source: Val<'b>,
    low: f64,
    high: f64,
}

impl<'b> Clamp<'b> {
    /// What `op` gives, if it is a `min` or `max` of floats with a constant.
    pub fn of(op: ScalarOp, operands: &[Operand<'b>]) -> Option<Self> {
        let &[a, b] = operands else { return None };
        let (x, bound) = b.constant.map(|bound| (a, bound)).or(a.constant.map(|bound| (b, bound)))?;
        let whole = Self { source: x.val, low: f64::NEG_INFINITY, high: f64::INFINITY };
        let (before, bound) = (x.clamp.unwrap_or(whole), bound.as_f64());
        match op {
            _ if !x.val.dtype().is_float() || !(before.low..=before.high).contains(&bound) => None,
            ScalarOp::Max => Some(Self { low: bound, ..before }),
            ScalarOp::Min => Some(Self { high: bound, ..before }),
            _ => None,
        }
    }
}

/// An `f32` as the 8-bit float `dtype`.
///
/// The instruction saturates, so it needs a correction where `x` may overflow. A conversion that is marked `approx` is
/// the bare instruction, and that also does the work of a clamp to the format's range.
pub(super) fn narrow(x: Operand, dtype: DType, has_instruction: bool) -> Val {
    let Some(format) = dtype.float8() else { return nearest_exponent(x.val).to(DType::I8).bitcast(dtype) };
    let largest = format.largest();
    match x.clamp {
        _ if !has_instruction => nearest_code(x.val, format).to(DType::I8).bitcast(dtype),
        Some(Clamp { source, low, high }) if [-low, high] == [largest; 2] => saturated(source, dtype),
        Some(Clamp { low, high, .. }) if high.max(-low) <= largest => saturated(x.val, dtype),
        _ => x.val.to(dtype),
    }
}

/// An 8-bit float as a wider one.
pub(super) fn widen(x: Val, has_instruction: bool) -> Val {
    let code = || x.bitcast(DType::U8).to(DType::I32);
    match x.dtype().float8() {
        Some(_) if has_instruction => x.to(DType::F16),
        Some(format) => value_of_code(code(), format),
        None => power_of_two(code()),
    }
}

fn saturated(x: Val, dtype: DType) -> Val {
    x.builder.op(OpKind::Scalar { op: ScalarOp::Convert, approx: true }, &[x], x.ty().mapped(dtype))
}

/// How far a normal number's code lies below the bits of its `f32`: by a shift, after a difference of exponents.
fn rebiasing(format: Float8) -> (i64, i64) {
    (MANTISSA_BITS - i64::from(format.mantissa_bits), (BIAS + i64::from(format.min_exponent) - 1) << MANTISSA_BITS)
}

fn nearest_code(x: Val, format: Float8) -> Val {
    let ((shift, exponents), magnitude) = (rebiasing(format), x.abs());
    let bits = magnitude.bitcast(DType::I32);
    let normal = (bits + ((1 << (shift - 1)) - 1 - exponents) + ((bits >> shift) & 1)) >> shift;
    // An addition rounds at the last place of this number, which is worth one subnormal step.
    let anchor = format.spacing(format.min_exponent + MANTISSA_BITS as i32);
    let subnormal = (magnitude + anchor).bitcast(DType::I32) - i64::from((anchor as f32).to_bits());
    let code = magnitude.lt(2f64.powi(format.min_exponent)).select(subnormal, normal.min(i64::from(format.overflow)));
    let code = if format.has_infinity() { code.replace_where(x.is_nan(), i64::from(Float8::NAN)) } else { code };
    code | ((x.bitcast(DType::I32) >> 24) & i64::from(Float8::SIGN))
}

fn value_of_code(code: Val, format: Float8) -> Val {
    let ((shift, exponents), overflow) = (rebiasing(format), i64::from(format.overflow));
    let unsigned = code & i64::from(!Float8::SIGN);
    let normal = ((unsigned << shift) + exponents).bitcast(DType::F32);
    let subnormal = unsigned.to(DType::F32) * format.spacing(format.min_exponent);
    let finite = unsigned.lt(1i64 << format.mantissa_bits).select(subnormal, normal);
    let magnitude = finite.replace_where(unsigned.ge(overflow), f64::NAN);
    let magnitude = match format.has_infinity() {
        true => magnitude.replace_where(unsigned.eq(overflow), f64::INFINITY),
        false => magnitude,
    };
    magnitude.copysign((code << 24).bitcast(DType::F32))
}

fn nearest_exponent(x: Val) -> Val {
    let bits = x.abs().bitcast(DType::I32).min(INFINITY);
    ((bits + HALF_BINADE) >> MANTISSA_BITS).replace_where(bits.eq(HALF_BINADE), 0)
}

fn power_of_two(code: Val) -> Val {
    let bits = (code << MANTISSA_BITS).max(HALF_BINADE);
    bits.bitcast(DType::F32).replace_where(bits.eq(INFINITY), f64::NAN)
}
