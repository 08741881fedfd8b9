//! A GPU's instructions for floats of 8 bits, which convert two at a time.

use melior::dialect::arith::CmpfPredicate;
use primfuse_dialects::Float8;

use super::builder::{MlirBuilder, Reg};
use super::gpu_memory::inline_ptx;
use super::types::Ty;

/// `f32` lanes in `format`. Unless it `saturates`, what overflows moves on from the largest number's code to the next.
pub(super) fn narrow(mlir: &MlirBuilder, x: Reg, format: Float8, saturates: bool) -> Reg {
    let (lanes, x) = (x.ty.lanes, in_pairs(mlir, x));
    let ptx = format!("cvt.rn.satfinite.{}.f32 $0, $1, $2;", pair_type(format));
    let pair = |pair: &[Reg]| inline_ptx(mlir, &ptx, "=h,f,f", &[pair[1], pair[0]]).result(Ty::int(16, 1));
    // Whole registers, which a store then takes as they are.
    let word_bits = if x.ty.lanes.is_multiple_of(4) { 32 } else { 16 };
    let mut words = mlir.pack(mlir.join(&Vec::from_iter(mlir.split(x).chunks(2).map(pair))), word_bits);
    if !saturates {
        let limit = mlir.constant(x.ty, format.limit().to_bits().into());
        let overflows = mlir.compare_floats(CmpfPredicate::Ogt, mlir.uniform("math.absf", &[x]), limit);
        words = mlir.uniform("arith.addi", &[words, mlir.pack(mlir.resize(overflows, 8, false), word_bits)]);
    }
    mlir.unpack(words, Ty::int(8, lanes))
}

/// Lanes of `format` as `f16`, which holds them exactly.
pub(super) fn widen(mlir: &MlirBuilder, x: Reg, format: Float8) -> Reg {
    let ptx = format!("cvt.rn.f16x2.{} $0, $1;", pair_type(format));
    let padded = in_pairs(mlir, x);
    // By way of the registers that a load has filled, so that no byte is cut out and put back.
    let pairs = match padded.ty.lanes.is_multiple_of(4) {
        true => mlir.unpack(mlir.pack(padded, 32), Ty::int(16, padded.ty.lanes / 2)),
        false => mlir.pack(padded, 16),
    };
    let words = mlir.each_lane(&[pairs], |pair| inline_ptx(mlir, &ptx, "=r,h", pair).result(Ty::I32));
    mlir.unpack(words, Ty::int(16, x.ty.lanes))
}

/// `x` with its last lane repeated, if that makes their number even.
fn in_pairs(mlir: &MlirBuilder, x: Reg) -> Reg {
    let lanes = x.ty.lanes;
    if lanes.is_multiple_of(2) { x } else { mlir.pick(&[x], (0..lanes).chain([lanes - 1])) }
}

fn pair_type(format: Float8) -> String {
    format!("e{}m{}x2", 7 - format.mantissa_bits, format.mantissa_bits)
}
