//! Symbolic integers: dimensions, strides and the indices of loads.
//!
//! An [`Expr`] is a polynomial in normal form, so equal sums and products compare equal. Index variables carry
//! their own extents, which lets division and remainder simplify by range as they are built.

mod bounds;
mod divide;
mod print;
mod product;
mod scratch;
mod solve;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use bumpalo::collections::Vec as ScratchVec;
pub(crate) use product::CheckedProduct;
use product::Product;
use scratch::with_scratch;
use smallvec::SmallVec;
pub use solve::Linear;

use crate::interrupt;

/// A named integer that is known only at run time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol {
    /// Its name, unique in a function.
    pub name: Arc<str>,
    /// The least value it takes, or `None` if it may be negative.
    pub min: Option<i64>,
}

impl Symbol {
    /// A symbol that is at least `min`.
    pub fn new(name: &str, min: Option<i64>) -> Self {
        Self { name: name.into(), min }
    }
}

/// What gives a [`Var`] its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum VarKind {
    /// A position along an axis of the iteration space.
    Axis,
    /// A [`Counter`](crate::Counter) of a mapping.
    Counter,
    /// A value computed from data, as in a gather.
    Data,
    /// A position along an axis that only some of a group's nodes have, such as the width of attention's heads.
    Inner,
}

impl VarKind {
    /// What the variables of each kind start with in the text. Counters have names.
    pub(crate) const PREFIXES: [(char, Self); 3] = [('i', Self::Axis), ('v', Self::Data), ('k', Self::Inner)];
}

/// An index that lies in `0..extent`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Var {
    /// What gives it its value.
    pub kind: VarKind,
    /// Which axis or value it is.
    pub id: usize,
    /// One more than its largest value. Holds no variables.
    pub extent: Expr,
}

/// The extent may be a long formula, and seldom tells two variables apart.
impl Hash for Var {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.kind, self.id).hash(state);
    }
}

/// The operations that a polynomial cannot express. Divisors are positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Binary {
    /// Division, rounded down.
    Div,
    /// The remainder of `Div`: never negative.
    Mod,
    /// The smaller.
    Min,
    /// The larger.
    Max,
}

/// A factor of a [`Term`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A size.
    Symbol(Symbol),
    /// An index.
    Var(Var),
    /// What did not simplify.
    Binary(Binary, Expr, Expr),
}

/// A constant times a sorted product of atoms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// Empty only for the constant term of [`Expr::summands`].
    pub factors: SmallVec<[Atom; 1]>,
    /// Never zero.
    pub coefficient: i64,
}

/// An integer expression over sizes and indices. Arithmetic wraps, as `i64` tensors do.
#[derive(Clone, Default, Eq)]
pub struct Expr {
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

impl Atom {
    fn changed_by(&self, replace: &mut impl FnMut(&Atom) -> Option<Expr>) -> Option<Expr> {
        replace(self).or_else(|| match self {
            Self::Symbol(_) => None,
            Self::Var(var) => Some(Expr::var(var.kind, var.id, var.extent.changed_by(replace)?)),
            Self::Binary(op, left, right) => match [left, right].map(|operand| operand.changed_by(replace)) {
                [None, None] => None,
                [a, b] => Some(Expr::binary(*op, a.as_ref().unwrap_or(left), b.as_ref().unwrap_or(right))),
            },
        })
    }

    fn depth(&self) -> usize {
        if let Self::Binary(_, left, right) = self { 1 + left.depth().max(right.depth()) } else { 0 }
    }

    /// Whether any index occurs in it.
    pub fn has_vars(&self) -> bool {
        match self {
            Self::Symbol(_) => false,
            Self::Var(_) => true,
            Self::Binary(_, left, right) => left.has_vars() || right.has_vars(),
        }
    }
}

impl Term {
    fn take(&mut self) -> Self {
        Self { factors: std::mem::take(&mut self.factors), coefficient: self.coefficient }
    }
}

impl Expr {
    /// The constant 0.
    pub const ZERO: Self = Self { terms: None, constant: 0 };
    /// The constant 1.
    pub const ONE: Self = Self { terms: None, constant: 1 };

    /// An index in `0..extent`; the constant 0 if that is its only value.
    pub fn var(kind: VarKind, id: usize, extent: impl Into<Self>) -> Self {
        let extent = extent.into();
        if extent == 1 { Self::ZERO } else { Atom::Var(Var { kind, id, extent }).into() }
    }

    /// The position along axis `id`.
    pub fn axis(id: usize, extent: impl Into<Self>) -> Self {
        Self::var(VarKind::Axis, id, extent)
    }

    /// Applies `op`, simplifying by the operands' ranges.
    pub fn binary(op: Binary, left: &Self, right: &Self) -> Self {
        match op {
            Binary::Div => left.floor_div(right),
            Binary::Mod => left.modulo(right),
            Binary::Min => left.minimum(right),
            Binary::Max => left.maximum(right),
        }
    }

    /// The product of all `factors`.
    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut product = Product::of(1);
        factors.into_iter().for_each(|factor| product.multiply(factor));
        product.finish()
    }

    /// The sum of pairwise products: an address from indices and strides.
    pub fn dot(indices: &[Self], strides: &[Self]) -> Self {
        indices.iter().zip(strides).map(|(index, stride)| index * stride).sum::<Self>().recombined()
    }

    /// The value, if it is a constant.
    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The atom, if the expression is nothing else.
    pub fn as_atom(&self) -> Option<&Atom> {
        match self.terms() {
            [Term { coefficient: 1, factors }] if self.constant == 0 && factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// The symbol, if the expression is nothing else.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        if let Atom::Symbol(symbol) = self.as_atom()? { Some(symbol) } else { None }
    }

    /// The terms that are not constant.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The constant term.
    pub fn constant(&self) -> i64 {
        self.constant
    }

    /// All the terms, the constant one last unless it is zero.
    pub fn summands(&self) -> impl Iterator<Item = Term> {
        let constant = (self.constant != 0).then(|| Term { coefficient: self.constant, factors: SmallVec::new() });
        self.terms().iter().cloned().chain(constant)
    }

    /// The number of terms, the constant one included, and at least 1.
    pub(crate) fn width(&self) -> usize {
        (self.terms().len() + usize::from(self.constant != 0)).max(1)
    }

    /// Whether any index occurs in it.
    pub fn has_vars(&self) -> bool {
        self.terms().iter().flat_map(|term| &term.factors).any(Atom::has_vars)
    }

    /// Calls `visit` on every atom, nested ones and those in extents included.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        for atom in self.terms().iter().flat_map(|term| &term.factors) {
            visit(atom);
            match atom {
                Atom::Symbol(_) => {}
                Atom::Var(var) => var.extent.visit(visit),
                Atom::Binary(_, left, right) => {
                    left.visit(visit);
                    right.visit(visit);
                }
            }
        }
    }

    /// The number of atoms, counted as [`Expr::visit`] meets them.
    pub fn atoms(&self) -> usize {
        let mut count = 0;
        self.visit(&mut |_| count += 1);
        count
    }

    /// How deep its divisions, remainders, minima and maxima nest.
    pub fn depth(&self) -> usize {
        self.terms().iter().flat_map(|term| &term.factors).map(Atom::depth).max().unwrap_or(0)
    }

    /// Whether `test` holds for some atom, at any depth.
    pub fn contains(&self, test: impl Fn(&Atom) -> bool) -> bool {
        let mut found = false;
        self.visit(&mut |atom| found |= test(atom));
        found
    }

    /// Replaces each atom for which `replace` answers, and simplifies what results.
    pub fn substitute(&self, replace: &mut impl FnMut(&Atom) -> Option<Self>) -> Self {
        self.changed_by(replace).unwrap_or_else(|| self.clone())
    }

    /// As [`substitute`](Self::substitute), but `None` if nothing is replaced. Only what changes is simplified again.
    fn changed_by(&self, replace: &mut impl FnMut(&Atom) -> Option<Self>) -> Option<Self> {
        let atoms = self.terms().iter().flat_map(|term| &term.factors);
        let changes: SmallVec<[Option<Self>; 8]> = atoms.map(|atom| atom.changed_by(replace)).collect();
        changes.iter().any(Option::is_some).then_some(())?;
        let mut changes = changes.into_iter();
        let summands = self.terms().iter().flat_map(|term| {
            let mut product = Product::of(term.coefficient);
            for (atom, change) in term.factors.iter().zip(&mut changes) {
                product.multiply(&change.unwrap_or_else(|| atom.clone().into()));
            }
            product.finish().summands().collect::<SmallVec<[Term; 2]>>()
        });
        Some(Self::from_terms(summands) + self.constant)
    }

    /// The value, given that of each symbol and variable. `None` if one is unknown or a divisor is not positive.
    pub fn evaluate(&self, leaf: &impl Fn(&Atom) -> Option<i64>) -> Option<i64> {
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let product = term.factors.iter().try_fold(term.coefficient, |product, atom| {
                let value = match atom {
                    Atom::Binary(op, left, right) => {
                        let (left, right) = (left.evaluate(leaf)?, right.evaluate(leaf)?);
                        match op {
                            Binary::Div => (right > 0).then(|| left.div_euclid(right))?,
                            Binary::Mod => (right > 0).then(|| left.rem_euclid(right))?,
                            Binary::Min => left.min(right),
                            Binary::Max => left.max(right),
                        }
                    }
                    _ => leaf(atom)?,
                };
                Some(product.wrapping_mul(value))
            })?;
            Some(sum.wrapping_add(product))
        })
    }

    /// The sum of `terms`, in any order.
    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        with_scratch(|arena| Self::normalize(ScratchVec::from_iter_in(terms, arena)))
    }

    fn normalize(mut sorted: ScratchVec<Term>) -> Self {
        interrupt::checkpoint();
        sorted.sort_by(|a, b| a.factors.cmp(&b.factors));
        sorted.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.wrapping_add(next.coefficient);
            }
            alike
        });
        let constant = sorted.first().filter(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient);
        sorted.retain(|term| term.coefficient != 0 && !term.factors.is_empty());
        Self { terms: (!sorted.is_empty()).then(|| (0..sorted.len()).map(|at| sorted[at].take()).collect()), constant }
    }

    fn plus(&self, other: &Self) -> Self {
        if self.terms.is_some() && other.terms.is_some() {
            return Self::from_terms(self.summands().chain(other.summands()));
        }
        Self { terms: self.terms.clone().or(other.terms.clone()), constant: self.constant.wrapping_add(other.constant) }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&other.times(&Self::from(-1)))
    }

    fn times(&self, other: &Self) -> Self {
        match (self.as_const(), other.as_const()) {
            (Some(left), Some(right)) => left.wrapping_mul(right).into(),
            (Some(1), _) => other.clone(),
            (_, Some(1)) => self.clone(),
            _ => Self::from_terms(self.summands().flat_map(|left| {
                other.summands().map(move |mut product| {
                    product.coefficient = product.coefficient.wrapping_mul(left.coefficient);
                    product.factors.extend(left.factors.iter().cloned());
                    product.factors.sort();
                    product
                })
            })),
        }
    }
}

impl PartialEq for Expr {
    fn eq(&self, other: &Self) -> bool {
        self.constant == other.constant && (std::ptr::eq(self.terms(), other.terms()) || self.terms() == other.terms())
    }
}

impl Hash for Expr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.terms(), self.constant).hash(state);
    }
}

/// Copies share their terms, and are then compared at once.
impl Ord for Expr {
    fn cmp(&self, other: &Self) -> Ordering {
        let (own, theirs) = (self.terms(), other.terms());
        if std::ptr::eq(own, theirs) { Ordering::Equal } else { own.cmp(theirs) }
            .then(self.constant.cmp(&other.constant))
    }
}

impl PartialOrd for Expr {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<i64> for Expr {
    fn from(constant: i64) -> Self {
        Self { terms: None, constant }
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

impl From<Term> for Expr {
    fn from(term: Term) -> Self {
        Self::from_terms([term])
    }
}

impl From<Atom> for Expr {
    fn from(atom: Atom) -> Self {
        Self { terms: Some([Term { coefficient: 1, factors: [atom].into() }].into()), constant: 0 }
    }
}

impl From<Symbol> for Expr {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

impl PartialEq<i64> for Expr {
    fn eq(&self, other: &i64) -> bool {
        self.as_const() == Some(*other)
    }
}

impl std::iter::Sum for Expr {
    fn sum<I: Iterator<Item = Self>>(summands: I) -> Self {
        Self::from_terms(summands.flat_map(|summand| summand.summands().collect::<SmallVec<[Term; 2]>>()))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $implementation:ident),*) => {$(
        impl<T: Into<Expr>> $operator<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.$implementation(&other.into())
            }
        }

        impl<T: Into<Expr>> $operator<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.$implementation(&other.into())
            }
        }
    )*};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for Expr {
    type Output = Self;
    fn neg(self) -> Self {
        self * -1
    }
}

#[cfg(test)]
mod tests;
