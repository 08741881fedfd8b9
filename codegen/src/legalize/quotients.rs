//! Exact divisions and square roots of `f32` that are quicker than a GPU's own.
//!
//! The machine's own refine an estimate and then branch, for each lane in turn, so no lane's steps can hide the latency of
//! another's. Here all the lanes take those steps side by side, and share one branch.
//!
//! Lanes with one divisor share its reciprocal too. Given the correctly rounded reciprocal, a single correction by the exact
//! remainder makes each quotient correctly rounded too (Brisebarre, Muller and Raina, "Accelerating Correctly Rounded
//! Floating-Point Division when the Divisor Is Known in Advance"), unless something on the way overflows or underflows.
//!
//! The machine's branch is to a routine several times as long, which it also takes for an operand of zero. So one lane of
//! padding, or one that a `relu` has cut off, would hold up its whole warp.

use primfuse_dialects::{DType, KernelOp, Scalar, ScalarOp, Val};

use super::{Operand, hardware};

/// Fewer lanes do not repay the checks, unless the reciprocal is a constant.
const MIN_LANES: usize = 4;
/// Divisors and dividends within these powers of two, up or down, keep every quotient normal and every remainder exact.
const DIVISOR_EXPONENT: i32 = 40;
const DIVIDEND_EXPONENT: i32 = 80;
/// From this power of two on, the remainder of a square root is exact.
const RADICAND_EXPONENT: i32 = -100;

/// What replaces `x / divisor`, unless the machine's own division is as good.
pub(super) fn divide<'b>(x: Operand<'b>, divisor: Operand<'b>) -> Option<Val<'b>> {
    let is_modest = |own: Scalar| (2f64.powi(-DIVISOR_EXPONENT)..=2f64.powi(DIVISOR_EXPONENT)).contains(&own.as_f64());
    match divisor.splat_of {
        _ if x.val.dtype() != DType::F32 => None,
        _ if divisor.constant.is_some_and(is_modest) => by_shared_divisor(x.val, divisor.val.pick([0])),
        _ if x.val.lanes() < MIN_LANES => x.constant.is_none().then(|| sparing_zeros(x.val, divisor.val)),
        Some(shared) => by_shared_divisor(x.val, shared),
        None if x.constant.is_some_and(|own| own.as_f64() == 1.0) => {
            let (reciprocal, is_safe) = refined_reciprocal(divisor.val);
            if_all(is_safe, reciprocal, || x.val / divisor.val)
        }
        None => by_own_divisors(x.val, divisor.val),
    }
}

/// What replaces the square root of `x`, unless the machine's own is as good.
pub(super) fn square_root(x: Val) -> Option<Val> {
    (x.dtype() == DType::F32 && x.lanes() >= MIN_LANES).then_some(())?;
    // The sum differs from `x` only for a zero, whose estimate must be finite.
    let estimate = hardware(ScalarOp::Rsqrt, &[x + f64::from(f32::MIN_POSITIVE)]);
    let root = x * estimate;
    let is_safe = (x.ge(2f64.powi(RADICAND_EXPONENT)) | x.eq(0)) & x.le(f64::from(f32::MAX));
    if_all(is_safe, (-root).fma(root, x).fma(estimate * 0.5, root), || x.sqrt())
}

/// `1 / divisor`, and where that is correctly rounded and not too small. A zero, a subnormal or an infinity gives NaN.
fn refined_reciprocal(divisor: Val) -> (Val, Val) {
    let estimate = hardware(ScalarOp::Div, &[divisor.constant(1.0), divisor]);
    let reciprocal = (-divisor).fma(estimate, 1.0).fma(estimate, estimate);
    (reciprocal, reciprocal.abs().ge(2f64.powi(-DIVISOR_EXPONENT)))
}

fn by_own_divisors<'b>(x: Val<'b>, divisor: Val<'b>) -> Option<Val<'b>> {
    let (reciprocal, is_modest) = refined_reciprocal(divisor);
    let estimate = x * reciprocal;
    // The correction may lose the sign of a zero, and makes a NaN of an overflow.
    let corrected = (-divisor).fma(estimate, x).fma(reciprocal, estimate);
    let in_range = (x.abs().ge(2f64.powi(-DIVIDEND_EXPONENT)) | x.eq(0)) & corrected.abs().le(f64::from(f32::MAX));
    if_all(is_modest & in_range, corrected.copysign(estimate), || x / divisor)
}

/// `usual` if every lane `is_safe`.
fn if_all<'b>(is_safe: Val<'b>, usual: Val<'b>, otherwise: impl FnOnce() -> Val<'b>) -> Option<Val<'b>> {
    let builder = usual.builder;
    let all = (0..is_safe.lanes()).map(|lane| is_safe.pick([lane])).reduce(|all, lane| all & lane)?;
    let regions = vec![builder.region(Vec::new(), |_| vec![usual]), builder.region(Vec::new(), |_| vec![otherwise()])];
    builder.op_with(KernelOp::If, &[all], vec![usual.ty()], regions).pop()
}

/// A zero times any finite number of the divisor's sign is the quotient. So is it times an infinity or a NaN, where the
/// divisor is zero or NaN.
fn sparing_zeros<'b>(x: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    /// Over the smallest subnormal number, this is still finite.
    const STAND_IN: f64 = 1.0 / (1 << 30) as f64;
    let is_zero = x.eq(0);
    let quotient = x.replace_where(is_zero, STAND_IN) / divisor;
    is_zero.select(x * quotient, quotient)
}

/// `divisor` has one lane.
fn by_shared_divisor<'b>(x: Val<'b>, divisor: Val<'b>) -> Option<Val<'b>> {
    let (builder, reciprocal) = (x.builder, 1.0 / divisor);
    // A negative divisor would give a zero the wrong sign.
    let is_modest = divisor.ge(2f64.powi(-DIVISOR_EXPONENT)) & divisor.le(2f64.powi(DIVISOR_EXPONENT));
    let in_range = (x.abs().ge(2f64.powi(-DIVIDEND_EXPONENT)) | x.eq(0)) & x.abs().le(2f64.powi(DIVIDEND_EXPONENT));
    let is_safe = (0..x.lanes()).fold(is_modest, |all, lane| all & in_range.pick([lane]));
    let corrected = builder.region(Vec::new(), |_| {
        let estimate = x * reciprocal;
        vec![(-estimate.fma(divisor, -x)).fma(reciprocal, estimate)]
    });
    let divided = builder.region(Vec::new(), |_| vec![x / divisor]);
    builder.op_with(KernelOp::If, &[is_safe], vec![x.ty()], vec![corrected, divided]).pop()
}

#[cfg(test)]
mod tests {
    use primfuse_dialects::{CpuTarget, Entry, GpuTarget, OpKind, ScalarOp, Target};
    use primfuse_runtime::NativeCode;

    use super::*;

    const BY_ONE_DIVISOR: &str = "
        %dividends = kernel.load(%x, %at, align = 4) : vector<4xf32>
        %divisors = kernel.pick(%divisor, lanes = [0, 0, 0, 0]) : vector<4xf32>
        %quotients = prims.div(%dividends, %divisors) : vector<4xf32>";
    const BY_OWN_DIVISORS: &str = "
        %mask = prims.le(%zero, %at) : bool
        %dividends = kernel.load(%x, %at, %mask, align = 4) : vector<4xf32>
        %copies = kernel.pick(%divisor, lanes = [0, 0, 0, 0]) : vector<4xf32>
        %negated = prims.neg(%copies) : vector<4xf32>
        %divisors = prims.neg(%negated) : vector<4xf32>
        %quotients = prims.div(%dividends, %divisors) : vector<4xf32>";
    const IN_PAIRS: &str = "
        %mask = prims.le(%zero, %at) : bool
        %all = kernel.load(%x, %at, %mask, align = 4) : vector<4xf32>
        %two = kernel.pick(%divisor, lanes = [0, 0]) : vector<2xf32>
        %left = kernel.pick(%all, lanes = [0, 1]) : vector<2xf32>
        %right = kernel.pick(%all, lanes = [2, 3]) : vector<2xf32>
        %low = prims.div(%left, %two) : vector<2xf32>
        %high = prims.div(%right, %two) : vector<2xf32>
        %quotients = kernel.pick(%low, %high, lanes = [0, 1, 2, 3]) : vector<4xf32>";

    /// A GPU's way of doing this `division`, which has an op of that `kind`, in code for this CPU.
    fn native_division(division: &str, kind: OpKind) -> NativeCode {
        let text = format!(
            "kernel @divide(%x: ptr<f32>, %y: ptr<f32>, %z: ptr<f32>) grid(blocks = 1, threads = 1, cluster = 1) {{
              %block = kernel.block_id() : i64
              %zero = prims.constant(value = 0) : i64
              %lanes = prims.constant(value = 4) : i64
              %at = prims.mul(%block, %lanes) : i64
              %divisor = kernel.load(%y, %zero, align = 4) : f32
              {division}
              kernel.store(%z, %at, %quotients, align = 4)
            }}"
        );
        let kernel = primfuse_dialects::parse(&text, "test").unwrap().functions.remove(0);
        let kernel = crate::legalize::legalize(&kernel, &Target::Gpu(GpuTarget::default())).unwrap();
        assert!(kernel.body.ops.iter().any(|op| op.kind == kind));
        let entry = Entry { name: "divide".into(), bodies: vec![kernel], table: None };
        NativeCode::load(&crate::compile(&entry, &Target::Cpu(CpuTarget::host())).unwrap(), "divide").unwrap()
    }

    fn check(code: &NativeCode, dividends: &[f32], divisor: f32) {
        let mut quotients = vec![0f32; dividends.len()];
        let words = [dividends.as_ptr() as u64, &raw const divisor as u64, quotients.as_mut_ptr() as u64];
        // SAFETY: each block takes four of the dividends and quotients.
        unsafe { code.run(&words, 0, dividends.len() as i64 / 4) };
        for (x, got) in dividends.iter().zip(quotients) {
            let wanted = x / divisor;
            assert!(
                got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan(),
                "{x:e} / {divisor:e}: {got:e}"
            );
        }
    }

    #[test]
    fn every_mantissa_is_divided_to_the_bit() {
        const MANTISSAS: u32 = 1 << 23;
        let code = native_division(BY_ONE_DIVISOR, KernelOp::If.into());
        let with_mantissa = |bits: u32| f32::from_bits(1f32.to_bits() + bits % MANTISSAS);
        let dividends: Vec<f32> = (0..MANTISSAS).map(with_mantissa).collect();
        let scattered = (1..48u32).map(|turn| turn.wrapping_mul(0x9e37_79b9));
        for bits in (0..8).chain(MANTISSAS - 8..MANTISSAS).chain(scattered) {
            check(&code, &dividends, with_mantissa(bits));
        }
    }

    #[test]
    fn every_exponent_is_divided_to_the_bit() {
        let numbers =
            (0..512u32).flat_map(|top| [0, 1, 0x35_04f3, 0x7f_ffff].map(|low| f32::from_bits(top << 23 | low)));
        let numbers: Vec<f32> = numbers.collect();
        let alone: Vec<f32> = numbers.iter().flat_map(|&x| [1.0, 0.0, x, -0.0]).collect();
        let branching = [BY_ONE_DIVISOR, BY_OWN_DIVISORS].map(|division| (division, KernelOp::If.into()));
        for (division, kind) in branching.into_iter().chain([(IN_PAIRS, ScalarOp::Select.into())]) {
            let code = native_division(division, kind);
            numbers.iter().for_each(|&divisor| check(&code, &alone, divisor));
        }
    }
}
