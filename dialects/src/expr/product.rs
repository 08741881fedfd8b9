//! Products of many factors, in time that follows their number.

use smallvec::SmallVec;

use super::{Expr, Term};
use crate::{Result, limits};

/// A product so far. Factors of one term are only collected, since multiplying by each would copy all the others.
pub(super) struct Product {
    /// Not sorted yet.
    monomial: Term,
    /// The product of the factors that have several terms.
    sums: Expr,
}

impl Product {
    pub fn of(coefficient: i64) -> Self {
        Self { monomial: Term { coefficient, factors: SmallVec::new() }, sums: Expr::ONE }
    }

    pub fn multiply(&mut self, factor: &Expr) {
        let Term { coefficient, factors } = &mut self.monomial;
        match factor.terms() {
            [] => *coefficient = coefficient.wrapping_mul(factor.constant),
            [term] if factor.constant == 0 => {
                *coefficient = coefficient.wrapping_mul(term.coefficient);
                factors.extend(term.factors.iter().cloned());
            }
            _ => self.sums = &self.sums * factor,
        }
        if *coefficient == 0 {
            *self = Self::of(0);
        }
    }

    /// The value, if it is a constant.
    pub fn as_const(&self) -> Option<i64> {
        (self.monomial.factors.is_empty() && self.sums == 1).then_some(self.monomial.coefficient)
    }

    pub fn finish(mut self) -> Expr {
        if self.monomial.factors.is_empty() {
            return self.sums * self.monomial.coefficient;
        }
        self.monomial.factors.sort();
        self.sums * self.monomial
    }
}

/// A product that refuses a factor with which it would multiply out beyond the [`limits`].
pub(crate) struct CheckedProduct {
    product: Product,
    /// The atoms of the product's monomial, and of its sums.
    atoms: (usize, usize),
}

impl CheckedProduct {
    pub fn new() -> Self {
        Self { product: Product::of(1), atoms: (0, 0) }
    }

    pub fn multiply(&mut self, factor: &Expr) -> Result<()> {
        let (terms, new_terms, new_atoms) = (self.product.sums.width(), factor.width(), factor.atoms());
        limits::check_terms(terms * new_terms)?;
        limits::check_atoms((self.atoms.0 * terms + self.atoms.1) * new_terms + new_atoms * terms)?;
        self.product.multiply(factor);
        if new_terms == 1 {
            self.atoms.0 += new_atoms;
        } else {
            self.atoms.1 = self.product.sums.atoms();
        }
        Ok(())
    }

    pub fn finish(self) -> Expr {
        self.product.finish()
    }
}
