//! Elementary functions as straight-line arithmetic, which works on any number of lanes.
//!
//! Each `f32` polynomial is a minimax fit for the relative error of its function's result, with the coefficients
//! rounded one at a time from the lowest. `f64` uses Taylor series where they are short enough, and
//! otherwise such fits. `docs/codegen.md` lists the errors, and the tests
//! hold them.

mod algebraic;
mod arcs;
mod exponential;
mod gamma;
mod hyperbolic;
mod logarithm;
mod sigmoids;
mod trigonometric;

pub(super) use algebraic::{hypot, remainder};
pub(super) use arcs::{acos, asin, atan, atan2};
pub(super) use exponential::{exp, exp2, exp2_flushed, expm1, pow};
pub(super) use gamma::lgamma;
pub(super) use hyperbolic::{acosh, asinh, atanh, cosh, sinh};
pub(super) use logarithm::{BINARY, DECIMAL, NATURAL, approximate_log1p, log, log1p};
use primfuse_dialects::{DType, KernelOp, ScalarOp, Val};
pub(super) use sigmoids::{APPROXIMATE, PRECISE, erf, erf_in_f64, erfc, shifted_erf, tanh, tanh_in_f64};
pub(super) use trigonometric::{sin_or_cos, tan};

/// How a float dtype lays out its bits.
#[derive(Clone, Copy)]
struct Format {
    float: DType,
    /// The integer of the same size.
    int: DType,
    mantissa_bits: i64,
    bias: f64,
}

impl Format {
    fn of(x: Val) -> Self {
        match x.dtype() {
            DType::F64 => Self { float: DType::F64, int: DType::I64, mantissa_bits: 52, bias: 1023.0 },
            _ => Self { float: DType::F32, int: DType::I32, mantissa_bits: 23, bias: 127.0 },
        }
    }

    fn choose<T>(self, for_f32: T, for_f64: T) -> T {
        if self.float == DType::F32 { for_f32 } else { for_f64 }
    }

    /// Adding this to a number of modest size rounds it to an integer, and leaves that integer in the low bits.
    fn rounder(self) -> f64 {
        (3i64 << (self.mantissa_bits - 1)) as f64
    }

    /// The power of two whose biased exponent is in the low bits of `bits`.
    fn power_of_two(self, bits: Val) -> Val {
        (bits << self.mantissa_bits).bitcast(self.float)
    }
}

fn factorial(n: u32) -> f64 {
    (1..=n).map(f64::from).product()
}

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

/// `usual`, but for the `rare` lanes. A vector that has one takes a branch to the C library's `op`.
fn calling_library_where<'b>(rare: Val<'b>, op: ScalarOp, operands: &[Val<'b>], usual: Val<'b>) -> Val<'b> {
    let builder = usual.builder;
    let mended = builder.region(Vec::new(), |_| vec![rare.select(builder.map(op, operands), usual)]);
    let regions = vec![mended, builder.region(Vec::new(), |_| vec![usual])];
    builder.op_with(KernelOp::If, &[any(rare)], vec![usual.ty()], regions)[0]
}

fn any(mut flags: Val) -> Val {
    while flags.lanes() > 1 {
        let (lanes, half) = (flags.lanes(), flags.lanes().div_ceil(2));
        flags = flags.pick(0..half) | flags.pick(lanes - half..lanes);
    }
    flags
}
