//! Index expressions and conditions as instructions.

use primfuse_dialects::{Atom, Binary, Expr, Prim, Type, Val, VarKind};

use super::{Emitter, Frame};
use crate::schedule::footprint::uniform_condition;
use crate::schedule::mapping::{Counter, is_lane};

impl<'b> Emitter<'_, 'b> {
    /// An expression over the counters, and over nothing that differs between lanes.
    pub(super) fn scalar_index(&self, expr: &Expr) -> Val<'b> {
        self.index(expr, &Frame { point: &self.mapping.row, values: Vec::new() })
    }

    /// An expression over the counters and the frame's data.
    pub(super) fn index(&self, expr: &Expr, frame: &Frame<'_, 'b>) -> Val<'b> {
        let term = |term: &primfuse_dialects::Term| {
            let product = term.factors.iter().map(|atom| self.atom(atom, frame)).reduce(|left, right| left * right);
            product.map(|product| if term.coefficient == 1 { product } else { product * term.coefficient })
        };
        // Scalars are summed before vectors join them, and the constant last, where it can become an address offset.
        let mut terms: Vec<Val> = expr.terms().iter().filter_map(term).collect();
        terms.sort_by_key(|term| term.lanes());
        match terms.into_iter().reduce(|left, right| left + right) {
            Some(sum) if expr.constant() == 0 => sum,
            Some(sum) => sum + expr.constant(),
            None => self.builder.constant(expr.constant(), Type::scalar(self.index_dtype)),
        }
    }

    /// Whether none of `conditions` is negative; `None` if that is certain.
    pub(super) fn holds(&self, conditions: &[Expr], frame: &Frame<'_, 'b>) -> Option<Val<'b>> {
        let open = conditions
            .iter()
            .map(|condition| uniform_condition(condition, frame.point.lanes))
            .filter(|e| !e.is_non_negative());
        let test = |condition: Expr| {
            let (subtracted, added): (Vec<_>, Vec<_>) = condition.summands().partition(|term| term.coefficient < 0);
            self.index(&-Expr::from_terms(subtracted), frame).le(self.index(&Expr::from_terms(added), frame))
        };
        open.map(test).reduce(|left, right| left & right)
    }

    /// Whether `expr` has different values in the frame's lanes through data, which no offset table can describe.
    pub(super) fn varies_by_data(&self, expr: &Expr, frame: &Frame) -> bool {
        expr.contains(
            |atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data && frame.value(var.id).lanes() > 1),
        )
    }

    fn atom(&self, atom: &Atom, frame: &Frame<'_, 'b>) -> Val<'b> {
        match atom {
            Atom::Symbol(_) => {
                self.builder.op(Prim::Size { value: atom.clone().into() }, &[], Type::scalar(self.index_dtype))
            }
            Atom::Var(var) if var.kind == VarKind::Data => frame.value(var.id).to(self.index_dtype),
            Atom::Var(_) if is_lane(atom) => {
                let lanes = frame.point.lanes;
                let number = self.builder.op(Prim::Iota { dim: 0 }, &[], Type::Vector(self.index_dtype, lanes.count()));
                match Counter::Lane.is(atom) {
                    true if lanes.outer == 1 => number,
                    true => number % lanes.inner,
                    false => number / lanes.inner,
                }
            }
            Atom::Var(var) => self.counters.borrow()[var.id].expect("a counter is used inside its own loop"),
            Atom::Binary(op, left, right) => {
                let (a, b) = (self.index(left, frame), self.index(right, frame));
                let power_of_two = right.as_const().filter(|&divisor| divisor > 0 && divisor.count_ones() == 1);
                match (op, power_of_two) {
                    (Binary::Min, _) => a.min(b),
                    (Binary::Max, _) => a.max(b),
                    (Binary::Div, Some(divisor)) => a >> i64::from(divisor.ilog2()),
                    (Binary::Mod, Some(divisor)) => a & (divisor - 1),
                    (Binary::Div, _) if left.is_non_negative() => a / b,
                    (Binary::Mod, _) if left.is_non_negative() => a - a / b * b,
                    (Binary::Div, _) => (a / b).replace_where((a % b).lt(0), a / b - 1),
                    (Binary::Mod, _) => (a % b).replace_where((a % b).lt(0), a % b + b),
                }
            }
        }
    }
}
