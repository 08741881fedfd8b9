//! The elementwise ops of a legalised kernel.

use melior::dialect::arith::{CmpfPredicate as Float, CmpiPredicate as Int};
use primfuse_dialects::{DType, ScalarOp};

use super::Backend;
use super::builder::{MlirBuilder, Reg};
use super::types::{Element, Ty};

/// Lowers `op`, whose last operand has the dtype `from` and whose result has the dtype `to`.
pub(super) fn lower(
    mlir: &MlirBuilder,
    backend: &dyn Backend,
    op: ScalarOp,
    operands: &[Reg],
    [from, to]: [DType; 2],
) -> Reg {
    use ScalarOp::*;
    let x = operands[0];
    let by_kind = |float, signed, unsigned| match from {
        _ if from.is_float() => float,
        _ if is_signed(from) => signed,
        _ => unsigned,
    };
    let compare = |float, signed, unsigned| match from {
        _ if from.is_float() => mlir.compare_floats(float, x, operands[1]),
        _ => mlir.compare_integers(if is_signed(from) { signed } else { unsigned }, x, operands[1]),
    };
    let name = match op {
        Add => by_kind("arith.addf", "arith.addi", "arith.addi"),
        Sub => by_kind("arith.subf", "arith.subi", "arith.subi"),
        Mul => by_kind("arith.mulf", "arith.muli", "arith.muli"),
        Div => by_kind("arith.divf", "arith.divsi", "arith.divui"),
        Rem if from.is_int() => by_kind("", "arith.remsi", "arith.remui"),
        Neg if from.is_float() => "arith.negf",
        Neg => return mlir.uniform("arith.subi", &[mlir.constant(x.ty, 0), x]),
        Abs if from.is_unsigned() => return x,
        Abs => by_kind("math.absf", "math.absi", ""),
        Min => by_kind("arith.minimumf", "arith.minsi", "arith.minui"),
        Max => by_kind("arith.maximumf", "arith.maxsi", "arith.maxui"),
        Fma => "math.fma",
        CopySign => "math.copysign",
        Sqrt => "math.sqrt",
        Floor => "math.floor",
        Ceil => "math.ceil",
        Trunc => "math.trunc",
        Round => "math.roundeven",
        And => "arith.andi",
        Or => "arith.ori",
        Xor => "arith.xori",
        Not => return mlir.uniform("arith.xori", &[x, mlir.constant(x.ty, u64::MAX)]),
        Shl => "arith.shli",
        Shr => by_kind("", "arith.shrsi", "arith.shrui"),
        Eq => return compare(Float::Oeq, Int::Eq, Int::Eq),
        Ne => return compare(Float::Une, Int::Ne, Int::Ne),
        Lt => return compare(Float::Olt, Int::Slt, Int::Ult),
        Le => return compare(Float::Ole, Int::Sle, Int::Ule),
        Select => return mlir.select(x, operands[1], operands[2]),
        Convert => return convert(mlir, x, from, to),
        Bitcast => return mlir.bitcast(x, Ty::of(to, x.ty.lanes)),
        _ => return call_library(backend, op, operands),
    };
    mlir.uniform(name, operands)
}

fn is_signed(dtype: DType) -> bool {
    dtype.int_range().is_some_and(|(lowest, _)| lowest < 0)
}

/// Calls the function that C names as the op is named, lane by lane.
fn call_library(backend: &dyn Backend, op: ScalarOp, operands: &[Reg]) -> Reg {
    let name = if op == ScalarOp::Rem { "fmod" } else { op.name() };
    let suffix = if operands[0].ty.bits() == 32 { "f" } else { "" };
    backend.call_library(&format!("{name}{suffix}"), operands)
}

fn convert(mlir: &MlirBuilder, x: Reg, from: DType, to: DType) -> Reg {
    let ty = Ty::of(to, x.ty.lanes);
    let half = Ty { element: Element::Float(16), lanes: ty.lanes };
    match (from, to) {
        (DType::F16, _) => mlir.cast("arith.extf", mlir.bitcast(x, half), ty),
        (_, DType::F16) => mlir.bitcast(mlir.cast("arith.truncf", x, half), ty),
        (_, DType::Bool) if from.is_float() => mlir.compare_floats(Float::Une, x, mlir.constant(x.ty, 0)),
        (_, DType::Bool) => mlir.compare_integers(Int::Ne, x, mlir.constant(x.ty, 0)),
        (DType::F32, DType::F64) => mlir.cast("arith.extf", x, ty),
        (DType::F64, DType::F32) => mlir.cast("arith.truncf", x, ty),
        (_, DType::U32 | DType::U64) if from.is_float() => {
            let name = if to == DType::U64 { "arith.fptoui" } else { "arith.fptosi" };
            mlir.resize(mlir.uniform("llvm.freeze", &[mlir.cast(name, x, Ty::int(64, ty.lanes))]), ty.bits(), false)
        }
        _ if from.is_float() => {
            // Narrow integers wrap from `i32`, as eager's do. Freezing makes a value out of range merely arbitrary.
            let wide = mlir.cast("arith.fptosi", x, Ty::int(ty.bits().max(32), ty.lanes));
            mlir.resize(mlir.uniform("llvm.freeze", &[wide]), ty.bits(), true)
        }
        _ if to.is_float() => mlir.cast(if is_signed(from) { "arith.sitofp" } else { "arith.uitofp" }, x, ty),
        _ => mlir.resize(x, ty.bits(), is_signed(from)),
    }
}
