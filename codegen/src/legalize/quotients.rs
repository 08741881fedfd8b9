//! Exact division of a vector by one `f32`, on a GPU.
//!
//! The machine's own division refines a reciprocal and then branches, for each lane in turn. Here the lanes share one
//! reciprocal and one branch. Given the correctly rounded reciprocal, a single correction by the exact remainder makes
//! each quotient correctly rounded too (Brisebarre, Muller and Raina, "Accelerating Correctly Rounded Floating-Point
//! Division when the Divisor Is Known in Advance"), unless something on the way overflows or underflows.

use primfuse_dialects::{DType, KernelOp, Val};

/// Fewer lanes do not repay the reciprocal.
const MIN_LANES: usize = 4;
/// Divisors and dividends within these powers of two, up or down, keep every quotient normal and every remainder exact.
const DIVISOR_EXPONENT: i32 = 40;
const DIVIDEND_EXPONENT: i32 = 80;

/// `x / divisor`, where `divisor` has one lane and `x` has enough.
pub(super) fn by_shared_divisor<'b>(x: Val<'b>, divisor: Val<'b>) -> Option<Val<'b>> {
    if x.dtype() != DType::F32 || x.lanes() < MIN_LANES {
        return None;
    }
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
    use primfuse_dialects::{CpuTarget, Entry, GpuTarget, OpKind, Target};
    use primfuse_runtime::NativeCode;

    use super::*;

    /// A GPU's way of dividing, in code for this CPU.
    fn native_division() -> NativeCode {
        let text =
            "kernel @divide(%x: ptr<f32>, %y: ptr<f32>, %z: ptr<f32>) grid(blocks = 1, threads = 1, cluster = 1) {
              %block = kernel.block_id() : i64
              %zero = prims.constant(value = 0) : i64
              %lanes = prims.constant(value = 4) : i64
              %at = prims.mul(%block, %lanes) : i64
              %dividends = kernel.load(%x, %at, align = 4) : vector<4xf32>
              %divisor = kernel.load(%y, %zero, align = 4) : f32
              %divisors = kernel.pick(%divisor, lanes = [0, 0, 0, 0]) : vector<4xf32>
              %quotients = prims.div(%dividends, %divisors) : vector<4xf32>
              kernel.store(%z, %at, %quotients, align = 4)
            }";
        let kernel = primfuse_dialects::parse(text, "test").unwrap().functions.remove(0);
        let kernel = crate::legalize::legalize(&kernel, &Target::Gpu(GpuTarget::default())).unwrap();
        assert!(kernel.body.ops.iter().any(|op| op.kind == OpKind::Kernel(KernelOp::If)));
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
        let (code, with_mantissa) = (native_division(), |bits: u32| f32::from_bits(1f32.to_bits() + bits % MANTISSAS));
        let dividends: Vec<f32> = (0..MANTISSAS).map(with_mantissa).collect();
        let scattered = (1..48u32).map(|turn| turn.wrapping_mul(0x9e37_79b9));
        for bits in (0..8).chain(MANTISSAS - 8..MANTISSAS).chain(scattered) {
            check(&code, &dividends, with_mantissa(bits));
        }
    }

    #[test]
    fn every_exponent_is_divided_to_the_bit() {
        let code = native_division();
        let numbers =
            (0..512u32).flat_map(|top| [0, 1, 0x35_04f3, 0x7f_ffff].map(|low| f32::from_bits(top << 23 | low)));
        let numbers: Vec<f32> = numbers.collect();
        let alone: Vec<f32> = numbers.iter().flat_map(|&x| [1.0, 0.0, x, -0.0]).collect();
        numbers.iter().for_each(|&divisor| check(&code, &alone, divisor));
    }
}
