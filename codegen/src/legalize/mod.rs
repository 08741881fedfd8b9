//! Rewrites a kernel so that each op left has a direct lowering.
//!
//! Afterwards no integer is divided by 0 or -1, no shift count is out of range, a 16-bit float converts only to and
//! from `f32`, and `approx` and the conversions of 8-bit floats are only what a GPU has an instruction for. On a CPU,
//! atomics, `rsqrt`, float `min` and `max`, `bf16` conversions and nearly all transcendentals are gone too.

mod arithmetic;
mod float8;
mod math;
mod quotients;

use std::f64::consts::LOG2_E;

use primfuse_dialects::{
    Block, Builder, DType, Error, Function, KernelOp, Op, OpKind, Prim, Result, Scalar, ScalarOp, Target, Val, Value,
};

use self::float8::Clamp;

/// A rewritten value, with what is known about its lanes.
#[derive(Clone, Copy)]
struct Operand<'b> {
    val: Val<'b>,
    /// The number in every lane.
    constant: Option<Scalar>,
    /// The scalar in every lane.
    splat_of: Option<Val<'b>>,
    /// Present if it is another value, held between constants.
    clamp: Option<Clamp<'b>>,
    /// Present if it is the approximate `erf` of another value.
    erf_of: Option<Val<'b>>,
    /// Whether on a CPU a NaN among them has no bits beyond those of a `bf16`, so that rounding leaves it a NaN.
    has_short_nans: bool,
}

impl<'b> From<Val<'b>> for Operand<'b> {
    fn from(val: Val<'b>) -> Self {
        Self { val, constant: None, splat_of: None, clamp: None, erf_of: None, has_short_nans: false }
    }
}

struct Legalizer<'b> {
    builder: &'b Builder,
    kernel: &'b Function,
    on_gpu: bool,
    /// Whether the machine has instructions that convert 8-bit floats.
    converts_float8: bool,
    converts_bf16: bool,
    rewritten: Vec<Option<Operand<'b>>>,
}

/// Legalises `kernel`, checking each op on the way.
pub(crate) fn legalize(kernel: &Function, target: &Target) -> Result<Function> {
    let builder = Builder::new(kernel);
    let on_gpu = matches!(target, Target::Gpu(_));
    let converts_float8 = matches!(target, Target::Gpu(gpu) if gpu.sm >= 89);
    let converts_bf16 = matches!(target, Target::Gpu(gpu) if gpu.has_ampere_instructions());
    let rewritten = vec![None; kernel.types.len()];
    let mut legalizer = Legalizer { builder: &builder, kernel, on_gpu, converts_float8, converts_bf16, rewritten };
    let params: Vec<Val> =
        kernel.body.params.iter().map(|&param| builder.param("", kernel.ty(param).clone())).collect();
    legalizer.block(&kernel.body, &params)?;
    builder.finish(&[])
}

impl<'b> Legalizer<'b> {
    fn block(&mut self, block: &Block, params: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        self.define(&block.params, params.iter().map(|&param| param.into()));
        for op in &block.ops {
            let results = self.op(op).map_err(|error| error.at(&op.location))?;
            self.define(&op.results, results);
        }
        Ok(self.operands(&block.results)?.iter().map(|result| result.val).collect())
    }

    fn define(&mut self, values: &[Value], rewritten: impl IntoIterator<Item = Operand<'b>>) {
        values.iter().zip(rewritten).for_each(|(value, new)| self.rewritten[value.index()] = Some(new));
    }

    fn operands(&self, values: &[Value]) -> Result<Vec<Operand<'b>>> {
        let operands = values.iter().map(|value| self.rewritten[value.index()]).collect::<Option<_>>();
        operands.ok_or_else(|| Error::invalid("a value is used where it is not defined"))
    }

    fn region(&mut self, region: &Block) -> Result<Block> {
        let params = region.params.iter().map(|&param| self.kernel.ty(param).clone()).collect();
        let mut outcome = Ok(());
        let block = self.builder.region(params, |params| {
            self.block(region, params).unwrap_or_else(|error| {
                outcome = Err(error);
                Vec::new()
            })
        });
        outcome.map(|()| block)
    }

    fn op(&mut self, op: &Op) -> Result<Vec<Operand<'b>>> {
        let builder = self.builder;
        let operands = self.operands(&op.operands)?;
        let vals: Vec<Val> = operands.iter().map(|operand| operand.val).collect();
        let types: Vec<_> = op.results.iter().map(|&result| self.kernel.ty(result).clone()).collect();
        let regions = op.regions.iter().map(|region| self.region(region)).collect::<Result<_>>()?;
        builder.set_location(&op.location);
        let results = match (&op.kind, &vals[..], &types[..]) {
            (&OpKind::Scalar { op, approx }, _, [ty]) if operands.len() == op.arity() => {
                let dtype = ty.dtype().unwrap_or(DType::I64);
                let expansion = self.expand(op, approx, &operands, dtype);
                let val = expansion.unwrap_or_else(|| builder.op(op, &vals, ty.clone()));
                vec![Operand {
                    clamp: Clamp::of(op, &operands),
                    erf_of: (op == ScalarOp::Erf && approx && dtype == DType::F32).then(|| vals[0]),
                    has_short_nans: dtype == DType::F32 && keeps_nans_short(op, &operands),
                    ..val.into()
                }]
            }
            (&OpKind::Prim(Prim::Constant { value }), [], [ty]) => {
                let has_short_nans = !value.as_f64().is_nan();
                let val = builder.constant(value, ty.clone());
                vec![Operand { constant: Some(value), has_short_nans, ..val.into() }]
            }
            (OpKind::Kernel(KernelOp::Pick { .. }), &[source], [ty]) => {
                let splat_of = operands[0].splat_of.or((source.lanes() == 1).then_some(source));
                let val = builder.op(op.kind.clone(), &vals, ty.clone());
                vec![Operand { val, splat_of, clamp: None, erf_of: None, ..operands[0] }]
            }
            (OpKind::Kernel(KernelOp::Atomic { combine }), [pointer, index, x, mask @ ..], []) if !self.on_gpu => {
                let (place, align) = ([*pointer, *index], x.dtype().size());
                let old = builder.op(KernelOp::Load { align }, &[&place, mask].concat(), x.ty());
                let joined = self.expand(combine.op(), false, &[old.into(), (*x).into()], x.dtype());
                let joined = joined.unwrap_or_else(|| builder.map(combine.op(), &[old, *x]));
                builder.effect(KernelOp::Store { align }, &[&place, &[joined][..], mask].concat());
                Vec::new()
            }
            (kind, ..) => builder.op_with(kind.clone(), &vals, types, regions).into_iter().map(Operand::from).collect(),
        };
        builder.take_error().map(|()| results)
    }

    /// What replaces an elementwise op that gives `dtype`; `None` if it stays, without its `approx` mark.
    fn expand(&self, op: ScalarOp, approx: bool, operands: &[Operand<'b>], dtype: DType) -> Option<Val<'b>> {
        use ScalarOp::*;
        let (x, last) = (operands[0].val, operands[operands.len() - 1]);
        let approx = approx && dtype == DType::F32;
        let Shortcuts { exp2, reciprocal } = self.shortcuts();
        Some(match op {
            Convert => self.convert(last, dtype),
            Div | Rem if dtype.is_int() => arithmetic::divide(op, x, last, self.on_gpu),
            Shl | Shr => arithmetic::shift(op, x, last),
            Div if approx => x * self.cheap_reciprocal(last)?,
            Div if self.on_gpu => quotients::divide(operands[0], last)?,
            Sqrt | Rsqrt if approx && self.on_gpu => hardware(op, &[x]),
            Sqrt if self.on_gpu => quotients::square_root(x)?,
            Log1p if approx && self.on_gpu => math::approximate_log1p(x, |x| hardware(Log2, &[x])),
            Exp2 if approx => exp2(x),
            Exp if approx => exp2(x * LOG2_E),
            Tanh if approx => math::tanh(x, &math::APPROXIMATE, exp2, reciprocal),
            Erf if approx => math::erf(x, &math::APPROXIMATE, exp2),
            Fma if last.constant.is_some() && last.constant == operands[1].constant => {
                math::shifted_erf(operands[0].erf_of?, last.val, exp2)
            }
            _ if self.on_gpu => return None,
            Min | Max if dtype.is_float() => arithmetic::extreme(op, x, last),
            Rsqrt => 1.0 / x.sqrt(),
            _ if !dtype.is_float() || dtype.is_storage() => return None,
            Exp => math::exp(x),
            Exp2 => math::exp2(x),
            Expm1 => math::expm1(x),
            Log => math::log(x, &math::NATURAL),
            Log2 => math::log(x, &math::BINARY),
            Log10 => math::log(x, &math::DECIMAL),
            Log1p => math::log1p(x),
            Sin | Cos => math::sin_or_cos(op, x),
            Tan => math::tan(x),
            Asin => math::asin(x),
            Acos => math::acos(x),
            Atan => math::atan(x),
            Sinh => math::sinh(x),
            Cosh => math::cosh(x),
            Asinh => math::asinh(x),
            Acosh => math::acosh(x),
            Atanh => math::atanh(x),
            Erfc => math::erfc(x),
            Atan2 => math::atan2(x, last.val),
            Hypot => math::hypot(x, last.val),
            Rem => math::remainder(x, last.val),
            Erf if dtype == DType::F64 => math::erf_in_f64(x),
            Tanh if dtype == DType::F64 => math::tanh_in_f64(x),
            _ if dtype == DType::F64 => return None,
            Lgamma => math::lgamma(x),
            Pow => math::pow(x, last.val),
            Tanh => math::tanh(x, &math::PRECISE, exp2, reciprocal),
            Erf => math::erf(x, &math::PRECISE, exp2),
            _ => return None,
        })
    }

    fn convert(&self, x: Operand<'b>, dtype: DType) -> Val<'b> {
        match (x.val.dtype(), dtype) {
            (from, to) if from == to => x.val,
            (from, to) if from.is_float8() => self.convert(float8::widen(x.val, self.converts_float8).into(), to),
            (DType::F32, to) if to.is_float8() => float8::narrow(x, to, self.converts_float8),
            (_, to) if to.is_float8() => self.convert(self.convert(x, DType::F32).into(), to),
            (DType::F32, DType::BF16) if !self.on_gpu => arithmetic::round_to_bf16(x.val, x.has_short_nans),
            _ => arithmetic::convert(x.val, dtype, self.converts_bf16),
        }
    }

    fn shortcuts(&self) -> Shortcuts {
        if self.on_gpu {
            Shortcuts {
                exp2: |x| hardware(ScalarOp::Exp2, &[x]),
                reciprocal: |x| hardware(ScalarOp::Div, &[x.constant(1.0), x]),
            }
        } else {
            Shortcuts { exp2: math::exp2_flushed, reciprocal: |x| 1.0 / x }
        }
    }

    /// An approximate `1 / divisor`, where multiplying by it beats dividing.
    fn cheap_reciprocal(&self, divisor: Operand<'b>) -> Option<Val<'b>> {
        if let Some(constant) = divisor.constant {
            let reciprocal = 1.0 / constant.as_f64();
            return (reciprocal as f32).is_normal().then(|| divisor.val.constant(reciprocal));
        }
        divisor.splat_of.or(self.on_gpu.then_some(divisor.val)).map(self.shortcuts().reciprocal)
    }
}

/// Whether `op` gives only NaNs that fit a `bf16`, on a CPU. Arithmetic there gives an operand's NaN, or one with no payload.
/// A GPU's sets every bit.
fn keeps_nans_short(op: ScalarOp, operands: &[Operand]) -> bool {
    use ScalarOp::*;
    let are_short = |operands: &[Operand]| operands.iter().all(|operand| operand.has_short_nans);
    match op {
        Convert => operands[0].val.dtype() == DType::BF16,
        Add | Sub | Mul | Div | Fma | Neg | Abs | Min | Max | Sqrt | Rsqrt => are_short(operands),
        Select => are_short(&operands[1..]),
        _ => false,
    }
}

/// A target's quickest way to each of these, within an ulp or two and with subnormals flushed.
struct Shortcuts {
    exp2: fn(Val) -> Val,
    reciprocal: fn(Val) -> Val,
}

/// A GPU's approximate instruction. For `div` it is the reciprocal, so the numerator must be 1.
fn hardware<'b>(op: ScalarOp, operands: &[Val<'b>]) -> Val<'b> {
    operands[0].builder.op(OpKind::Scalar { op, approx: true }, operands, operands[0].ty())
}
