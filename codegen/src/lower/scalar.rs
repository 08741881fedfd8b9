//! The elementwise ops of a legalised kernel.

use primfuse_dialects::{DType, ScalarOp};

use super::Backend;
use super::writer::{Element, Reg, Ty, Writer};

/// Lowers `op`, whose last operand has the dtype `from` and whose result has the dtype `to`.
pub(super) fn lower(
    writer: &Writer,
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
    let compare = |comparison| writer.compare(comparison, x, operands[1]);
    let name = match op {
        Add => by_kind("arith.addf", "arith.addi", "arith.addi"),
        Sub => by_kind("arith.subf", "arith.subi", "arith.subi"),
        Mul => by_kind("arith.mulf", "arith.muli", "arith.muli"),
        Div => by_kind("arith.divf", "arith.divsi", "arith.divui"),
        Rem if from.is_int() => by_kind("", "arith.remsi", "arith.remui"),
        Neg if from.is_float() => "arith.negf",
        Neg => return writer.uniform("arith.subi", &[writer.constant(x.ty, 0), x]),
        Abs if from == DType::U8 => return x,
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
        Not => return writer.uniform("arith.xori", &[x, writer.constant(x.ty, u64::MAX)]),
        Shl => "arith.shli",
        Shr => by_kind("", "arith.shrsi", "arith.shrui"),
        Eq => return compare(by_kind("arith.cmpf oeq", "arith.cmpi eq", "arith.cmpi eq")),
        Ne => return compare(by_kind("arith.cmpf une", "arith.cmpi ne", "arith.cmpi ne")),
        Lt => return compare(by_kind("arith.cmpf olt", "arith.cmpi slt", "arith.cmpi ult")),
        Le => return compare(by_kind("arith.cmpf ole", "arith.cmpi sle", "arith.cmpi ule")),
        Select => return writer.select(x, operands[1], operands[2]),
        Convert => return convert(writer, x, from, to),
        Bitcast => return writer.bitcast(x, Ty::of(to, x.ty.lanes)),
        _ => return call_library(backend, op, operands),
    };
    writer.uniform(name, operands)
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

fn convert(writer: &Writer, x: Reg, from: DType, to: DType) -> Reg {
    let ty = Ty::of(to, x.ty.lanes);
    let half = Ty { element: Element::Float(16), lanes: ty.lanes };
    match (from, to) {
        (DType::F16, _) => writer.cast("arith.extf", writer.bitcast(x, half), ty),
        (_, DType::F16) => writer.bitcast(writer.cast("arith.truncf", x, half), ty),
        (_, DType::Bool) => {
            let differs = if from.is_float() { "arith.cmpf une" } else { "arith.cmpi ne" };
            writer.compare(differs, x, writer.constant(x.ty, 0))
        }
        (DType::F32, DType::F64) => writer.cast("arith.extf", x, ty),
        (DType::F64, DType::F32) => writer.cast("arith.truncf", x, ty),
        _ if from.is_float() => {
            // Narrow integers wrap from `i32`, as eager's do. Freezing makes a value out of range merely arbitrary.
            let wide = writer.cast("arith.fptosi", x, Ty::int(ty.bits().max(32), ty.lanes));
            writer.resize(writer.uniform("llvm.freeze", &[wide]), ty.bits(), true)
        }
        _ if to.is_float() => writer.cast(if is_signed(from) { "arith.sitofp" } else { "arith.uitofp" }, x, ty),
        _ => writer.resize(x, ty.bits(), is_signed(from)),
    }
}
