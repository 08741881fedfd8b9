//! Integer arithmetic on positions as expressions, so that gathers by it simplify like any other view.

use primfuse_dialects::{Atom, DType, Expr, Function, Op, OpKind, Prim, Scalar, ScalarOp, VarKind};

use super::placement::Placement;

/// An index with more is not composed any further: simplifying it would cost more than it could save.
pub(super) const MAX_ATOMS: usize = 48;

pub(super) fn is_modest(expr: &Expr) -> bool {
    const MAX_COEFFICIENT: u64 = 1 << 30;
    expr.atoms() <= MAX_ATOMS && expr.summands().all(|term| term.coefficient.unsigned_abs() <= MAX_COEFFICIENT)
}

/// The result of `op` on 64-bit integers, if an expression can say it.
pub(super) fn arithmetic(op: ScalarOp, operands: &[Expr]) -> Option<Expr> {
    let divides = |a: &Expr, b: &Expr| a.is_non_negative() && !b.has_vars() && (b - 1).is_non_negative();
    let value = match (op, operands) {
        (ScalarOp::Neg, [a]) => a * -1,
        (ScalarOp::Abs, [a]) => a.maximum(a * -1),
        (ScalarOp::Add, [a, b]) => a + b,
        (ScalarOp::Sub, [a, b]) => a - b,
        (ScalarOp::Mul, [a, b]) if !a.has_vars() || !b.has_vars() => a * b,
        (ScalarOp::Div, [a, b]) if divides(a, b) => a.floor_div(b),
        (ScalarOp::Rem, [a, b]) if divides(a, b) => a.modulo(b),
        (ScalarOp::Min, [a, b]) => a.minimum(b),
        (ScalarOp::Max, [a, b]) => a.maximum(b),
        _ => return None,
    };
    Some(value).filter(is_modest)
}

/// For each recomputed value that has one, its element as a formula with an axis for each of its own dimensions.
///
/// A formula's range can be proved. That of the same arithmetic at some user's index often cannot, since the index may
/// be in range only under a guard.
pub(super) fn formulas(function: &Function, placements: &[Placement]) -> Vec<Option<Expr>> {
    let mut formulas = vec![None; placements.len()];
    for op in &function.body.ops {
        if let &[result] = &op.results[..]
            && placements[result.index()] == Placement::Recomputed
        {
            formulas[result.index()] = formula(function, op, &formulas).filter(is_modest);
        }
    }
    formulas
}

fn formula(function: &Function, op: &Op, earlier: &[Option<Expr>]) -> Option<Expr> {
    let ty = function.ty(op.results[0]).as_tensor().filter(|ty| ty.dtype == DType::I64)?;
    let operands: Vec<Expr> = op.operands.iter().map(|own| earlier[own.index()].clone()).collect::<Option<_>>()?;
    let along = |dim: usize| if ty.shape[dim] == 1 { Expr::ZERO } else { Expr::axis(dim, &ty.shape[dim]) };
    match &op.kind {
        &OpKind::Prim(Prim::Constant { value: Scalar::Int(value) }) => Some(value.into()),
        OpKind::Prim(Prim::Size { value }) => Some(value.clone()),
        &OpKind::Prim(Prim::Iota { dim }) => Some(along(dim)),
        OpKind::Prim(Prim::Broadcast { dims }) => {
            Some(at(&operands[0], &Vec::from_iter(dims.iter().copied().map(along))))
        }
        &OpKind::Scalar { op, .. } => arithmetic(op, &operands),
        _ => None,
    }
}

/// The element at `index` of the value with this `formula`.
pub(super) fn at(formula: &Expr, index: &[Expr]) -> Expr {
    formula.substitute(&mut |atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Axis => Some(index[var.id].clone()),
        _ => None,
    })
}
