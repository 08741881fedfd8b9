//! Range analysis: what can be proved about an expression from its variables' extents and its symbols' minima.

use smallvec::SmallVec;

use super::{Atom, Binary, Expr, Product, Term};
use crate::limits;

const MAX_PRODUCT_DEPTH: usize = 8;
/// Products of two such numbers, and sums of those, stay far from overflowing.
const MAX_SCALED: u64 = 1 << 28;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Lower,
    Upper,
}

impl Expr {
    /// An expression free of indices that this one is never below.
    pub fn lower_bound(&self) -> Option<Self> {
        self.bound(Side::Lower)
    }

    /// An expression free of indices that this one is never above.
    #[cfg(test)]
    pub(super) fn upper_bound(&self) -> Option<Self> {
        self.bound(Side::Upper)
    }

    /// Whether this is provably at least zero.
    pub fn is_non_negative(&self) -> bool {
        match self.as_const() {
            Some(value) => value >= 0,
            None => self.lower_bound().and_then(|bound| bound.least_value()).is_some_and(|least| least >= 0),
        }
    }

    /// Whether this is provably below zero.
    pub fn is_negative(&self) -> bool {
        (self * -1 - 1).is_non_negative()
    }

    /// Whether this provably lies in `0..extent`.
    pub fn is_within(&self, extent: &Self) -> bool {
        self.is_non_negative() && (self - extent).is_negative()
    }

    /// The smaller of the two.
    pub fn minimum(&self, other: impl Into<Self>) -> Self {
        self.extreme(Binary::Min, other.into())
    }

    /// The larger of the two.
    pub fn maximum(&self, other: impl Into<Self>) -> Self {
        self.extreme(Binary::Max, other.into())
    }

    fn extreme(&self, op: Binary, other: Self) -> Self {
        let (smaller, larger) = if (&other - self).is_non_negative() {
            (self.clone(), other)
        } else if (self - &other).is_non_negative() {
            (other, self.clone())
        } else {
            return Atom::Binary(op, self.clone().max(other.clone()), self.clone().min(other)).into();
        };
        if op == Binary::Min { smaller } else { larger }
    }

    fn bound(&self, side: Side) -> Option<Self> {
        if !self.has_vars() {
            return Some(self.clone());
        }
        self.terms().iter().try_fold(Self::from(self.constant), |sum, term| Some(sum + term_bound(term, side)?))
    }

    /// A value that an expression over sizes is never below.
    fn least_value(&self) -> Option<i64> {
        self.least_if_growing().or_else(|| self.least_without_a_quotient())
    }

    /// The same where a quotient cancels against its dividend, since `k*div(x, k)` lies in `x - k + 1..=x`.
    fn least_without_a_quotient(&self) -> Option<i64> {
        let is_small = |expr: &Self| {
            let mut numbers = expr.terms().iter().map(|term| term.coefficient).chain([expr.constant]);
            numbers.all(|number| number.unsigned_abs() <= MAX_SCALED)
        };
        (self.terms().len() > 1 && is_small(self)).then_some(())?;
        let quotients = self.terms().iter().filter_map(|term| match &term.factors[..] {
            [Atom::Binary(Binary::Div, dividend, divisor)] if is_small(dividend) && is_small(divisor) => {
                Some((term, dividend, divisor.as_const()?))
            }
            _ => None,
        });
        let (term, dividend, divisor) = quotients.max_by_key(|&(.., divisor)| divisor)?;
        let multiple = if term.coefficient > 0 { dividend - (divisor - 1) } else { dividend.clone() };
        let scaled = (self - Self::from(term.clone())) * divisor + multiple * term.coefficient;
        Some(-scaled.least_value()?.checked_neg()?.checked_div_euclid(divisor)?)
    }

    /// Its least value, if it grows with each of its atoms.
    fn least_if_growing(&self) -> Option<i64> {
        // With each atom rewritten as its minimum plus something non-negative, the signs of the terms decide.
        let mut shifted = Self::from(self.constant);
        let only_adds = self.terms().iter().all(|term| term.coefficient > 0);
        for term in self.terms() {
            let minima = term.factors.iter().map(least_of_atom).collect::<Option<SmallVec<[i64; 4]>>>()?;
            if only_adds && minima.iter().all(|&least| least >= 0) {
                shifted = shifted + minima.into_iter().try_fold(term.coefficient, i64::checked_mul)?;
                continue;
            }
            if term.factors.len() > limits::RANK {
                return None;
            }
            let mut product = Self::from(term.coefficient);
            for (atom, least) in term.factors.iter().zip(minima) {
                product = product * (Self::from(atom.clone()) + least);
                if product.terms().len() > limits::TERMS {
                    return None;
                }
            }
            shifted = shifted + product;
        }
        shifted.terms().iter().all(|term| term.coefficient > 0).then_some(shifted.constant)
    }
}

fn least_of_atom(atom: &Atom) -> Option<i64> {
    match atom {
        Atom::Symbol(symbol) => symbol.min,
        Atom::Var(_) | Atom::Binary(Binary::Mod, ..) => Some(0),
        Atom::Binary(Binary::Div, dividend, divisor) => {
            let least = dividend.least_if_growing()?;
            divisor.as_const().map_or(Some(least.min(0)), |divisor| least.checked_div_euclid(divisor))
        }
        Atom::Binary(Binary::Min, left, right) => Some(left.least_if_growing()?.min(right.least_if_growing()?)),
        Atom::Binary(Binary::Max, left, right) => left.least_if_growing().max(right.least_if_growing()),
    }
}

fn term_bound(term: &Term, side: Side) -> Option<Expr> {
    let varying = term.factors.iter().filter(|atom| atom.has_vars()).count();
    if varying == 0 {
        return Some(term.clone().into());
    }
    // Both bounds of each factor are needed then, which doubles the work at every level.
    if varying > 1 && term.factors.iter().any(|atom| atom.depth() > MAX_PRODUCT_DEPTH) {
        return None;
    }
    let side = if (term.coefficient > 0) == (side == Side::Upper) { Side::Upper } else { Side::Lower };
    let mut product = Product::of(term.coefficient);
    for atom in &term.factors {
        // A product is monotonic in one factor only while the others are not negative.
        let may_be_signed = varying == 1 && atom.has_vars();
        if !may_be_signed && atom_bound(atom, Side::Lower)?.least_value()? < 0 {
            return None;
        }
        let bound = atom_bound(atom, side)?;
        let overflows = product
            .as_const()
            .zip(bound.as_const())
            .is_some_and(|(a, b)| a.checked_mul(b).is_none_or(|product| product.unsigned_abs() > 1 << 60));
        if overflows {
            return None;
        }
        product.multiply(&bound);
    }
    Some(product.finish())
}

fn atom_bound(atom: &Atom, side: Side) -> Option<Expr> {
    if !atom.has_vars() {
        return Some(atom.clone().into());
    }
    match (atom, side) {
        (Atom::Symbol(_), _) => None,
        (Atom::Var(_) | Atom::Binary(Binary::Mod, ..), Side::Lower) => Some(Expr::ZERO),
        (Atom::Var(var), Side::Upper) => Some(&var.extent - 1),
        (Atom::Binary(Binary::Mod, _, divisor), Side::Upper) => Some(divisor.bound(side)? - 1),
        (Atom::Binary(Binary::Div, dividend, divisor), _) => {
            if divisor.has_vars() {
                None
            } else {
                Some(dividend.bound(side)?.floor_div(divisor))
            }
        }
        (Atom::Binary(op, left, right), _) => {
            let either_bounds_it = (*op == Binary::Min) == (side == Side::Upper);
            match (left.bound(side), right.bound(side)) {
                (Some(a), Some(b)) => {
                    let bound = Expr::binary(*op, &a, &b);
                    // An undecided `min` hides the limit of a clamp from later proofs, so keep the limit itself.
                    let limit = [left, right].into_iter().find(|operand| !operand.has_vars());
                    let undecided = bound != a && bound != b;
                    Some(limit.filter(|_| either_bounds_it && undecided).cloned().unwrap_or(bound))
                }
                (a, b) => a.or(b).filter(|_| either_bounds_it),
            }
        }
    }
}
