//! The manifest's table of sizes, in which each distinct computation appears once.

use primfuse_dialects::{Atom, Binary, Error, Expr, Result};
use rustc_hash::FxHashMap;

use crate::saved::manifest::{Size, SizeId};

#[derive(Default)]
pub(super) struct SizeTable {
    pub sizes: Vec<Size>,
    /// The name of each dimension.
    dimensions: Vec<String>,
    positions: FxHashMap<Size, SizeId>,
}

impl SizeTable {
    pub(super) fn new(dimensions: Vec<String>) -> Self {
        Self { dimensions, ..Self::default() }
    }

    pub(super) fn id(&mut self, expr: &Expr) -> Result<SizeId> {
        let mut sum = None;
        for term in expr.summands() {
            let mut factors = term.factors.iter().map(|atom| self.atom(atom)).collect::<Result<Vec<_>>>()?;
            if term.coefficient != 1 || factors.is_empty() {
                factors.push(self.intern(Size::Constant(term.coefficient)));
            }
            let product = factors.into_iter().reduce(|a, b| self.intern(Size::Mul(a, b)));
            sum = sum.into_iter().chain(product).reduce(|a, b| self.intern(Size::Add(a, b)));
        }
        Ok(sum.unwrap_or_else(|| self.intern(Size::Constant(0))))
    }

    pub(super) fn ids<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<SizeId>> {
        exprs.into_iter().map(|expr| self.id(expr)).collect()
    }

    /// The position of the dimension that `atom` is.
    pub(super) fn dimension(&self, atom: &Atom) -> Option<usize> {
        let Atom::Symbol(symbol) = atom else { return None };
        self.dimensions.iter().position(|name| **name == *symbol.name)
    }

    fn atom(&mut self, atom: &Atom) -> Result<SizeId> {
        let size = match atom {
            Atom::Binary(op, left, right) => {
                let size = match op {
                    Binary::Div => Size::Div,
                    Binary::Mod => Size::Mod,
                    Binary::Min => Size::Min,
                    Binary::Max => Size::Max,
                };
                size(self.id(left)?, self.id(right)?)
            }
            _ => {
                let unknown =
                    || Error::unsupported(format!("the size `{atom}` does not follow from the inputs' shapes"));
                Size::Dimension(self.dimension(atom).ok_or_else(unknown)?)
            }
        };
        Ok(self.intern(size))
    }

    fn intern(&mut self, size: Size) -> SizeId {
        *self.positions.entry(size).or_insert_with(|| {
            self.sizes.push(size);
            self.sizes.len() - 1
        })
    }
}
