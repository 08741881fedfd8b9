//! The integers of a call, as a flat table of operations.
//!
//! `4*n - div(n, 2)` becomes `[n, 4, mul(0, 1), 2, div(0, 3), sub(2, 4)]`: each operation refers to earlier ones by
//! position, and whatever several sizes have in common is there once.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Plan;
use crate::{Atom, Binary, Error, Expr, Result, Symbol, Term};

/// A position in [`Plan::sizes`].
pub type SizeId = usize;

/// How to get one integer. Its operands come before it in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    /// The same in every call.
    Constant(i64),
    /// The value of the symbol at this position.
    Symbol(usize),
    /// The sum.
    Add(SizeId, SizeId),
    /// The difference.
    Sub(SizeId, SizeId),
    /// The product.
    Mul(SizeId, SizeId),
    /// The quotient, rounded down.
    Div(SizeId, SizeId),
    /// The remainder of `Div`.
    Mod(SizeId, SizeId),
    /// The smaller.
    Min(SizeId, SizeId),
    /// The larger.
    Max(SizeId, SizeId),
}

impl Size {
    /// The sizes that it is computed from.
    pub fn operands(mut self) -> impl Iterator<Item = SizeId> {
        self.operands_mut().map(|[left, right]| [*left, *right]).into_iter().flatten()
    }

    /// Its operands, if it has any, for moving it to another table.
    pub fn operands_mut(&mut self) -> Option<[&mut SizeId; 2]> {
        match self {
            Self::Constant(_) | Self::Symbol(_) => None,
            Self::Add(a, b) | Self::Sub(a, b) | Self::Mul(a, b) | Self::Div(a, b) | Self::Mod(a, b) => Some([a, b]),
            Self::Min(a, b) | Self::Max(a, b) => Some([a, b]),
        }
    }
}

/// A table of sizes that is being built.
#[derive(Default)]
pub struct SizeTable {
    symbols: Vec<(Symbol, i64)>,
    symbol_positions: FxHashMap<Arc<str>, usize>,
    sizes: Vec<Size>,
    positions: FxHashMap<Size, SizeId>,
}

impl SizeTable {
    /// An empty table, for expressions over `symbols`.
    pub fn new(symbols: &[(Symbol, i64)]) -> Self {
        let symbol_positions = symbols.iter().map(|(symbol, _)| symbol.name.clone()).zip(0..).collect();
        Self { symbols: symbols.to_vec(), symbol_positions, ..Self::default() }
    }

    /// The table of `plan`, to add to.
    pub fn of(plan: &Plan) -> Self {
        let positions = plan.sizes.iter().copied().zip(0..).collect();
        Self { sizes: plan.sizes.clone(), positions, ..Self::new(&plan.symbols) }
    }

    /// The position of `size`, which is added if it is new.
    pub fn intern(&mut self, size: Size) -> SizeId {
        *self.positions.entry(size).or_insert_with(|| {
            self.sizes.push(size);
            self.sizes.len() - 1
        })
    }

    /// The position of the value of `expr`.
    pub fn id(&mut self, expr: &Expr) -> Result<SizeId> {
        // Subtracting spares a multiplication, and the guard `-k - 1` then overflows for no `k`.
        let is_subtracted = |term: &&Term| (-i64::MAX..0).contains(&term.coefficient);
        let mut sum = None;
        for term in expr.terms().iter().filter(|term| !is_subtracted(term)) {
            let product = self.product(&term.factors, term.coefficient)?;
            sum = Some(sum.map_or(product, |sum| self.intern(Size::Add(sum, product))));
        }
        let mut sum = match (sum, expr.constant()) {
            (None, constant) => self.intern(Size::Constant(constant)),
            (Some(sum), 0) => sum,
            (Some(sum), constant) => {
                let constant = self.intern(Size::Constant(constant));
                self.intern(Size::Add(sum, constant))
            }
        };
        for term in expr.terms().iter().filter(is_subtracted) {
            let product = self.product(&term.factors, -term.coefficient)?;
            sum = self.intern(Size::Sub(sum, product));
        }
        Ok(sum)
    }

    /// The expression that has the position `id`.
    pub fn expr(&self, id: SizeId) -> Expr {
        expr(&self.sizes, &self.symbols, id)
    }

    /// The position of the symbol that `atom` is.
    pub fn symbol(&self, atom: &Atom) -> Option<usize> {
        let Atom::Symbol(symbol) = atom else { return None };
        self.symbol_positions.get(&symbol.name).copied()
    }

    /// The finished table.
    pub fn into_sizes(self) -> Vec<Size> {
        self.sizes
    }

    fn product(&mut self, factors: &[Atom], coefficient: i64) -> Result<SizeId> {
        let mut product = (coefficient != 1).then(|| self.intern(Size::Constant(coefficient)));
        for atom in factors {
            let factor = self.atom(atom)?;
            product = Some(product.map_or(factor, |product| self.intern(Size::Mul(product, factor))));
        }
        Ok(product.unwrap_or_else(|| self.intern(Size::Constant(1))))
    }

    fn atom(&mut self, atom: &Atom) -> Result<SizeId> {
        let size = if let Atom::Binary(op, left, right) = atom {
            let size = match op {
                Binary::Div => Size::Div,
                Binary::Mod => Size::Mod,
                Binary::Min => Size::Min,
                Binary::Max => Size::Max,
            };
            size(self.id(left)?, self.id(right)?)
        } else {
            let unknown = || Error::unsupported(format!("the size `{atom}` does not follow from the inputs' shapes"));
            Size::Symbol(self.symbol(atom).ok_or_else(unknown)?)
        };
        Ok(self.intern(size))
    }
}

/// The inverse of [`SizeTable::id`].
pub(super) fn expr(sizes: &[Size], symbols: &[(Symbol, i64)], id: SizeId) -> Expr {
    let of = |id| expr(sizes, symbols, id);
    // These did not simplify when they were first built.
    let atom = |op, left, right| Atom::Binary(op, of(left), of(right)).into();
    match sizes[id] {
        Size::Constant(value) => value.into(),
        Size::Symbol(position) => symbols[position].0.clone().into(),
        // A sum or a product may be a chain of thousands, so each is gathered in a loop and built at once.
        Size::Add(..) | Size::Sub(..) => {
            let (mut first, mut summands) = (id, Vec::new());
            while let size @ (Size::Add(left, right) | Size::Sub(left, right)) = sizes[first] {
                summands.push(if let Size::Add(..) = size { of(right) } else { -of(right) });
                first = left;
            }
            summands.into_iter().chain([of(first)]).sum()
        }
        Size::Mul(..) => {
            let (mut first, mut factors) = (id, Vec::new());
            while let Size::Mul(left, right) = sizes[first] {
                factors.push(of(right));
                first = left;
            }
            Expr::product(factors.iter().chain([&of(first)]))
        }
        Size::Div(left, right) => atom(Binary::Div, left, right),
        Size::Mod(left, right) => atom(Binary::Mod, left, right),
        Size::Min(left, right) => atom(Binary::Min, left, right),
        Size::Max(left, right) => atom(Binary::Max, left, right),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_comes_back_as_it_went_in() {
        let symbols = [(Symbol::new("n", Some(0)), 4), (Symbol::new("k", None), 1)];
        let [n, k] = symbols.clone().map(|(symbol, _)| Expr::from(symbol));
        let mut table = SizeTable::new(&symbols);
        let nested = (&n * 3 - &k).floor_div(7).maximum(n.modulo(4)) * &n - k.minimum(5) + 2;
        let long = Expr::product(vec![&n; 50_000]);
        for expr in [Expr::ZERO, long, -k.clone() - 1, &k * i64::MIN, &n * &n * &k - &n * 2, nested] {
            let id = table.id(&expr).unwrap();
            assert_eq!((table.expr(id), table.id(&expr).unwrap()), (expr, id));
        }
    }
}
