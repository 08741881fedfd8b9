//! Index expressions and conditions as instructions.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Binary, DType, Expr, Prim, Scalar, Term, Type, Val, VarKind};
use rustc_hash::FxBuildHasher;

use super::{Emitter, Frame};
use crate::schedule::facts::magnitudes;
use crate::schedule::footprint::uniform_condition;
use crate::schedule::mapping::{Counter, is_lane};

/// Leaves room for the difference of two such indices.
const MAX_NARROW_LANE: i64 = 1 << 29;

/// Each product of variables in `expr`, with the sum over sizes that it is multiplied by.
fn strides(expr: &Expr) -> IndexMap<Term, Expr, FxBuildHasher> {
    let mut strides: IndexMap<Term, Expr, _> = IndexMap::default();
    for term in expr.terms() {
        let (variables, sizes) = term.factors.iter().cloned().partition(Atom::has_vars);
        let stride = strides.entry(Term { coefficient: 1, factors: variables }).or_default();
        *stride = &*stride + Term { coefficient: term.coefficient, factors: sizes };
    }
    strides
}

impl<'b> Emitter<'_, 'b> {
    /// An expression over the counters, and over nothing that differs between lanes.
    pub(super) fn scalar_index(&self, expr: &Expr) -> Val<'b> {
        self.index(expr, &Frame { point: &self.mapping.row, values: Vec::new() })
    }

    /// An expression over the counters and the frame's data.
    pub(super) fn index(&self, expr: &Expr, frame: &Frame<'_, 'b>) -> Val<'b> {
        if self.is_gpu || !self.varies(expr, frame) {
            return self.index_as(self.index_dtype, expr, frame);
        }
        let (base, offsets) = self.split_by_lanes(expr, frame);
        self.index(&base, frame) + self.lane_index(&offsets, frame).to(self.index_dtype)
    }

    /// An expression over the job's axes, as a value of the program.
    pub(super) fn index_value(&self, expr: &Expr, frame: &Frame<'_, 'b>) -> Val<'b> {
        let value = self.index(&frame.point.locate(expr), frame);
        // LLVM then keeps it narrow. Before AVX-512, only such integers become floats a vector at a time.
        let is_narrow = !self.is_gpu && value.lanes() > 1 && self.is_modest(expr);
        if is_narrow { value.to(DType::I32) } else { value }.to(DType::I64)
    }

    /// The terms of `expr` that are the same in all the frame's lanes, and the others.
    pub(super) fn split_by_lanes(&self, expr: &Expr, frame: &Frame) -> (Expr, Expr) {
        let offsets = Expr::from_terms(expr.summands().filter(|term| self.varies(&term.clone().into(), frame)));
        (expr - &offsets, offsets)
    }

    /// As [`index`](Self::index), in as narrow a dtype as will do.
    pub(super) fn lane_index(&self, expr: &Expr, frame: &Frame<'_, 'b>) -> Val<'b> {
        self.index_as(self.lane_dtype(expr, frame), expr, frame)
    }

    /// A CPU's vectors hold half as many indices of 64 bits, and divide them one lane at a time.
    fn lane_dtype(&self, expr: &Expr, frame: &Frame) -> DType {
        let is_narrow = !self.is_gpu && self.varies(expr, frame) && self.is_modest(expr);
        if is_narrow { DType::I32 } else { self.index_dtype }
    }

    fn is_modest(&self, expr: &Expr) -> bool {
        let fits =
            |bound: Expr| bound.as_const().map_or_else(|| self.has_narrow_indices(), |own| own < MAX_NARROW_LANE);
        magnitudes(expr).into_iter().all(fits)
    }

    fn has_narrow_indices(&self) -> bool {
        *self
            .has_narrow_indices
            .get_or_init(|| self.facts.can_recompile && self.facts.has_indices_up_to(self.job, MAX_NARROW_LANE))
    }

    fn index_as(&self, dtype: DType, expr: &Expr, frame: &Frame<'_, 'b>) -> Val<'b> {
        let product = |term: &Term| {
            let product =
                term.factors.iter().map(|atom| self.atom(dtype, atom, frame)).reduce(|left, right| left * right);
            product.map(|product| if term.coefficient == 1 { product } else { product * term.coefficient })
        };
        let with_stride = |(variables, stride): (Term, Expr)| match stride.as_const() {
            Some(coefficient) => product(&Term { coefficient, ..variables }),
            None => {
                let stride = self.launch_sizes.get(self.builder, &stride, dtype);
                Some(product(&variables).map_or(stride, |product| product * stride))
            }
        };
        let mut terms: Vec<Val> = match self.is_gpu {
            true => strides(expr).into_iter().filter_map(with_stride).collect(),
            false => expr.terms().iter().filter_map(product).collect(),
        };
        // Scalars are summed before vectors join them, and the constant last, where it can become an address offset.
        terms.sort_by_key(|term| term.lanes());
        match terms.into_iter().reduce(|left, right| left + right) {
            Some(sum) if expr.constant() == 0 => sum,
            Some(sum) => sum + expr.constant(),
            None => self.builder.constant(expr.constant(), Type::scalar(dtype)),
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
            let side = |side: Expr| self.index_as(self.lane_dtype(&condition, frame), &side, frame);
            side(-Expr::from_terms(subtracted)).le(side(Expr::from_terms(added)))
        };
        open.map(test).reduce(|left, right| left & right)
    }

    /// Whether `expr` may have different values in the frame's lanes.
    pub(super) fn varies(&self, expr: &Expr, frame: &Frame) -> bool {
        expr.contains(is_lane) || self.varies_by_data(expr, frame)
    }

    /// Whether `expr` has different values in the frame's lanes through data, which no offset table can describe.
    pub(super) fn varies_by_data(&self, expr: &Expr, frame: &Frame) -> bool {
        expr.contains(
            |atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data && frame.value(var.id).lanes() > 1),
        )
    }

    fn atom(&self, dtype: DType, atom: &Atom, frame: &Frame<'_, 'b>) -> Val<'b> {
        match atom {
            Atom::Symbol(_) => self.builder.op(Prim::Size { value: atom.clone().into() }, &[], Type::scalar(dtype)),
            Atom::Var(var) if var.kind == VarKind::Data => frame.value(var.id).to(dtype),
            Atom::Var(_) if is_lane(atom) => {
                let lanes = frame.point.lanes;
                let number = self.builder.op(Prim::Iota { dim: 0 }, &[], Type::Vector(dtype, lanes.count()));
                match Counter::Lane.is(atom) {
                    true if lanes.outer == 1 => number,
                    true => number % lanes.inner,
                    false => number / lanes.inner,
                }
            }
            Atom::Var(var) => self.counters.borrow()[var.id].expect("a counter is used inside its own loop").to(dtype),
            Atom::Binary(op, left, right) => {
                let (a, b) = (self.index_as(dtype, left, frame), self.index_as(dtype, right, frame));
                let power_of_two = right.as_const().filter(|&divisor| divisor > 0 && divisor.count_ones() == 1);
                // Told that it has no sign, LLVM divides in fewer instructions, and knows the range of what follows.
                let unsigned = || a & Scalar::highest(dtype).as_i64();
                let is_unsigned = || right.as_const().is_some() && left.is_non_negative();
                let has_reciprocal = || {
                    let is_size = right.as_const().is_none() && !right.has_vars();
                    is_size
                        && if self.is_gpu { dtype == DType::I32 } else { left.has_vars() && self.has_narrow_indices() }
                };
                let by_reciprocal = || {
                    // The complement of a negative number is divided in its place, which rounds it down.
                    let a = a.to(DType::I32);
                    let sign = if left.is_non_negative() { a.constant(0) } else { a >> 31 };
                    (self.launch_sizes.divide(a ^ sign, right) ^ sign).to(dtype)
                };
                match (op, power_of_two) {
                    (Binary::Min, _) => a.min(b),
                    (Binary::Max, _) => a.max(b),
                    (Binary::Div, Some(divisor)) => a >> i64::from(divisor.ilog2()),
                    (Binary::Mod, Some(divisor)) => a & (divisor - 1),
                    (Binary::Div, _) if has_reciprocal() => by_reciprocal(),
                    (Binary::Mod, _) if has_reciprocal() => a - by_reciprocal() * b,
                    (Binary::Div, _) if is_unsigned() => unsigned() / b,
                    (Binary::Mod, _) if is_unsigned() => unsigned() % b,
                    (Binary::Div, _) if left.is_non_negative() => a / b,
                    (Binary::Mod, _) if left.is_non_negative() => a - a / b * b,
                    (Binary::Div, _) => (a / b).replace_where((a % b).lt(0), a / b - 1),
                    (Binary::Mod, _) => (a % b).replace_where((a % b).lt(0), a % b + b),
                }
            }
        }
    }
}
