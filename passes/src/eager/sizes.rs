//! Questions about symbolic sizes, asked without keeping the builder borrowed.

use primfuse_dialects::{Atom, Binary, Builder, Expr, Layout, Result, Symbol, Val};
use rustc_hash::FxHashMap;

use super::Tensor;

/// How often a size may name one symbol and still be symbolic: in all, and inside one division or clamp.
const MAX_MENTIONS: usize = 512;
const MAX_NESTED_MENTIONS: usize = 24;
const MAX_DEPTH: usize = 16;
/// Repeated divisions join into one, whose constants would come to wrap around.
const MAX_DIVISOR: i64 = 1 << 32;

/// See [`Sizes`](primfuse_dialects::Sizes): an answer that is not proved follows the hints, and is guarded.
pub(crate) trait SizeQueries {
    fn hint(&self, expr: &Expr) -> i64;
    fn equal(&self, left: &Expr, right: &Expr) -> bool;
    fn at_most(&self, left: &Expr, right: &Expr) -> bool;

    fn hints(&self, exprs: &[Expr]) -> Vec<i64> {
        exprs.iter().map(|expr| self.hint(expr)).collect()
    }

    /// The value of `expr`, which a guard then holds it to.
    fn pin(&self, expr: &Expr) -> i64 {
        let hint = self.hint(expr);
        self.equal(expr, &hint.into());
        hint
    }

    /// `expr`, pinned if its formula has grown too large.
    ///
    /// A size is spelt in terms of the inputs. In a chain such as `x = cat(x[::2], x[1::2])` its formula would double
    /// at every step, and with it the cost of each question about it.
    fn modest(&self, expr: &Expr) -> Expr {
        if is_modest(expr) { expr.clone() } else { self.pin(expr).into() }
    }

    fn modest_all(&self, exprs: &[Expr]) -> Vec<Expr> {
        exprs.iter().map(|expr| self.modest(expr)).collect()
    }
}

impl SizeQueries for Builder {
    fn hint(&self, expr: &Expr) -> i64 {
        self.sizes().hint(expr)
    }

    fn equal(&self, left: &Expr, right: &Expr) -> bool {
        self.sizes().equal(left, right)
    }

    fn at_most(&self, left: &Expr, right: &Expr) -> bool {
        self.sizes().at_most(left, right)
    }
}

impl Tensor<'_> {
    /// This tensor, or a view of it with [modest](SizeQueries::modest) extents.
    pub fn with_modest_extents(self) -> Result<Self> {
        let ty = self.ty();
        if ty.shape.iter().all(is_modest) { Ok(self) } else { self.reshape(&self.builder().modest_all(&ty.shape)) }
    }
}

/// A tensor in memory, with [modest](SizeQueries::modest) extents and strides.
pub(crate) fn with_modest_type(val: Val) -> Val {
    let (builder, ty) = (val.builder, val.tensor());
    let Some(Layout { strides, offset }) = &ty.layout else { return val };
    val.as_strided(
        &builder.modest_all(&ty.shape),
        Layout { strides: builder.modest_all(strides), offset: offset.clone() },
    )
}

fn is_modest(expr: &Expr) -> bool {
    let is_modest_factor = |atom: &Atom| match atom {
        Atom::Binary(Binary::Div, _, divisor) if divisor.constant() > MAX_DIVISOR => false,
        Atom::Binary(_, left, right) => mentions(&[left, right]) <= MAX_NESTED_MENTIONS,
        _ => true,
    };
    mentions(&[expr]) <= MAX_MENTIONS
        && expr.depth() <= MAX_DEPTH
        && expr.terms().iter().flat_map(|term| &term.factors).all(is_modest_factor)
}

/// How often `exprs` name the symbol that they name most.
fn mentions(exprs: &[&Expr]) -> usize {
    let mut counts = FxHashMap::<Symbol, usize>::default();
    for expr in exprs {
        expr.visit(&mut |atom| {
            if let Atom::Symbol(symbol) = atom {
                *counts.entry(symbol.clone()).or_default() += 1;
            }
        });
    }
    counts.into_values().max().unwrap_or(0)
}
