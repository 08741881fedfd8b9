//! The ops on values and memory that every part of the lowering uses.
//!
//! melior's helpers for arithmetic have MLIR infer each result's type, which is known here, and panic if it cannot.

use melior::dialect::arith::{self, CmpfPredicate, CmpiPredicate};
use melior::dialect::llvm;
use melior::ir::attribute::DenseI32ArrayAttribute;

use super::builder::{MlirBuilder, PendingOp, Reg};
use super::types::Ty;

impl<'c> MlirBuilder<'c> {
    /// An op whose operands and result share one type.
    pub fn uniform(&self, name: &str, operands: &[Reg]) -> Reg {
        self.op(name, operands).result(operands[0].ty)
    }

    /// `x` as `ty`, by the op `name` unless it has that type already.
    pub fn cast(&self, name: &str, x: Reg, ty: Ty) -> Reg {
        if x.ty == ty { x } else { self.op(name, &[x]).result(ty) }
    }

    pub fn bitcast(&self, x: Reg, ty: Ty) -> Reg {
        self.cast("llvm.bitcast", x, ty)
    }

    /// The integer `x`, truncated or extended to `bits`.
    pub fn resize(&self, x: Reg, bits: usize, signed: bool) -> Reg {
        let extend = if signed { "arith.extsi" } else { "arith.extui" };
        self.cast(if bits < x.ty.bits() { "arith.trunci" } else { extend }, x, Ty::int(bits, x.ty.lanes))
    }

    /// A constant with these bits in every lane.
    pub fn constant(&self, ty: Ty, bits: u64) -> Reg {
        self.op("arith.constant", &[]).with("value", self.literal(ty, bits)).result(ty)
    }

    /// An integer constant that has `value(lane)` in each lane.
    pub fn sequence(&self, ty: Ty, value: impl Fn(usize) -> usize) -> Reg {
        self.op("arith.constant", &[]).with("value", self.integers(ty, value)).result(ty)
    }

    pub fn compare_integers(&self, predicate: CmpiPredicate, a: Reg, b: Reg) -> Reg {
        self.compare("arith.cmpi", predicate as usize, a, b)
    }

    pub fn compare_floats(&self, predicate: CmpfPredicate, a: Reg, b: Reg) -> Reg {
        self.compare("arith.cmpf", predicate as usize, a, b)
    }

    fn compare(&self, name: &str, predicate: usize, a: Reg, b: Reg) -> Reg {
        self.op(name, &[a, b]).with("predicate", self.integer(Ty::I64, predicate)).result(Ty::int(1, a.ty.lanes))
    }

    pub fn select(&self, condition: Reg, chosen: Reg, otherwise: Reg) -> Reg {
        let op = arith::select(self.value(condition), self.value(chosen), self.value(otherwise), self.location());
        self.result(op, chosen.ty)
    }

    /// The address of the element of `base` at `index`, or of one for each lane of `index`.
    pub fn address(&self, base: Reg, index: Reg, element: Ty) -> Reg {
        let (ty, element) = (base.ty.with_lanes(index.ty.lanes), self.ty(element.with_lanes(1)));
        let (base, index) = (self.value(base), self.value(index));
        self.result(
            llvm::get_element_ptr_dynamic(self.context, base, &[index], element, self.ty(ty), self.location()),
            ty,
        )
    }

    /// The address `bytes` after `base`. Callers bound the distance.
    pub fn offset(&self, base: Reg, bytes: usize) -> Reg {
        if bytes == 0 {
            return base;
        }
        let (bytes, byte) = (DenseI32ArrayAttribute::new(self.context, &[bytes as i32]), self.ty(Ty::I8));
        let op = llvm::get_element_ptr(self.context, self.value(base), bytes, byte, self.ty(base.ty), self.location());
        self.result(op, base.ty)
    }

    pub fn load(&self, address: Reg, ty: Ty, align: usize) -> Reg {
        self.aligned("llvm.load", &[address], align).result(ty)
    }

    pub fn store(&self, address: Reg, x: Reg, align: usize) {
        self.aligned("llvm.store", &[x, address], align).effect();
    }

    /// Starts an op on memory whose address is a multiple of `align`.
    pub fn aligned<'b>(&'b self, name: &'b str, operands: &[Reg], align: usize) -> PendingOp<'b, 'c> {
        self.op(name, operands).with("alignment", self.integer(Ty::I64, align))
    }
}
