//! Questions about symbolic sizes, asked without keeping the builder borrowed.

use primfuse_dialects::{Builder, Expr};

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
