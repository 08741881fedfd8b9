//! Division, shifts and conversions, in terms of instructions that are defined on what they are given.

use primfuse_dialects::{DType, KernelOp, ScalarOp, Val};

use super::Operand;

/// Integer `div` or `rem`, with the divisors that trap replaced by 1.
pub(super) fn divide<'b>(op: ScalarOp, x: Val<'b>, divisor: Operand<'b>, on_gpu: bool) -> Val<'b> {
    let (builder, y) = (x.builder, divisor.val);
    if divisor.constant.is_some_and(|constant| !matches!(constant.as_i64(), 0 | -1)) {
        return builder.map(op, &[x, y]);
    }
    let negates = if x.dtype().is_unsigned() { y.eq(0).constant(false) } else { y.eq(-1) };
    let safe = y.replace_where(y.eq(0) | negates, 1);
    let result = if on_gpu { builder.map(op, &[x, safe]) } else { lane_by_lane(op, x, safe) };
    if op == ScalarOp::Rem { result } else { result.replace_where(negates, -x).replace_where(y.eq(0), 0) }
}

/// No CPU divides vectors of integers. Left to split one for AVX-512, LLVM 22 can take the wrong lanes of a shuffle.
fn lane_by_lane<'b>(op: ScalarOp, x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let lanes = Vec::from_iter(0..x.lanes());
    let results = Vec::from_iter(lanes.iter().map(|&lane| x.builder.map(op, &[x.pick([lane]), y.pick([lane])])));
    x.builder.op(KernelOp::Pick { lanes }, &results, x.ty())
}

/// `shl` or `shr`, with the count brought into range.
pub(super) fn shift<'b>(op: ScalarOp, x: Val<'b>, count: Operand<'b>) -> Val<'b> {
    let (builder, last_bit) = (x.builder, 8 * x.dtype().size() as i64 - 1);
    if count.constant.is_some_and(|constant| (0..=last_bit).contains(&constant.as_i64())) {
        return builder.map(op, &[x, count.val]);
    }
    let shifts_out = (count.val & !last_bit).ne(0);
    let shifted = builder.map(op, &[x, count.val.replace_where(shifts_out, last_bit)]);
    let keeps_sign = op == ScalarOp::Shr && !x.dtype().is_unsigned();
    if keeps_sign { shifted } else { shifted.replace_where(shifts_out, 0) }
}

/// `x` as `dtype`, by way of `f32` where either is a 16-bit float.
pub(super) fn convert(x: Val, dtype: DType, converts_bf16: bool) -> Val {
    match (x.dtype(), dtype) {
        (from, to) if from == to => x,
        (DType::BF16, DType::F32) if !converts_bf16 => (x.bitcast(DType::I16).to(DType::I32) << 16).bitcast(DType::F32),
        (DType::F32, DType::BF16) if !converts_bf16 => round_to_bf16(x, false),
        (DType::F32, _) | (_, DType::F32) => x.to(dtype),
        (from, to) if from.is_half() || to.is_half() => {
            convert(convert(x, DType::F32, converts_bf16), to, converts_bf16)
        }
        _ => x.to(dtype),
    }
}

/// `Min` or `Max` of floats. A comparison and a select are one instruction on x86, which gives its second operand for a NaN.
/// So a NaN goes into that operand first: LLVM would merge a select afterwards with the other, and lose the instruction.
pub(super) fn extreme<'b>(op: ScalarOp, x: Val<'b>, other: Operand<'b>) -> Val<'b> {
    let with = |y: Val<'b>| if op == ScalarOp::Min { x.lt(y) } else { x.gt(y) }.select(x, y);
    match other.constant {
        Some(_) => x.is_nan().select(x, with(other.val)),
        None => with(x.is_nan().select(x, other.val)),
    }
}

/// Rounds to nearest even in integers, because x86's instruction for this flushes subnormals. A NaN needs no care if it
/// has no bits to lose.
pub(super) fn round_to_bf16(x: Val, has_short_nans: bool) -> Val {
    const QUIET_NAN: i64 = 0x7fc0_0000;
    let bits = x.bitcast(DType::I32);
    let rounded = bits + 0x7fff + ((bits >> 16) & 1);
    let rounded = if has_short_nans { rounded } else { rounded.replace_where(x.is_nan(), QUIET_NAN) };
    (rounded >> 16).to(DType::I16).bitcast(DType::BF16)
}
