//! Interval arithmetic on sizes: bounds on an expression over a box of values.

use primfuse_dialects::{Atom, Binary, Expr, Symbol};

/// The integers from `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    pub const ALL: Self = Self { low: -i128::MAX, high: i128::MAX };

    pub fn point(value: impl Into<i128>) -> Self {
        let value = value.into();
        Self { low: value, high: value }
    }

    pub fn is_empty(self) -> bool {
        self.low > self.high
    }

    pub fn meet(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.min(other.high) }
    }

    /// Holds every value that `expr` takes while each of `symbols` stays in its range. It is exact at a point.
    pub fn of(expr: &Expr, symbols: &[Symbol], ranges: &[Self]) -> Self {
        let of_atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => symbols.iter().position(|own| own == symbol).map_or(Self::ALL, |at| ranges[at]),
            Atom::Binary(op, a, b) => Self::of(a, symbols, ranges).apply(*op, Self::of(b, symbols, ranges)),
            Atom::Var(_) => Self::ALL,
        };
        expr.terms().iter().fold(Self::point(expr.constant()), |sum, term| {
            let times = |product: Self, atom| product.over_corners(of_atom(atom), i128::saturating_mul);
            sum.over_corners(term.factors.iter().fold(Self::point(term.coefficient), times), i128::saturating_add)
        })
    }

    fn apply(self, op: Binary, other: Self) -> Self {
        match op {
            Binary::Min => self.over_corners(other, i128::min),
            Binary::Max => self.over_corners(other, i128::max),
            Binary::Div | Binary::Mod if other.low <= 0 => Self::ALL,
            Binary::Div => self.over_corners(other, i128::div_euclid),
            Binary::Mod
                if other.low == other.high && self.low.div_euclid(other.low) == self.high.div_euclid(other.low) =>
            {
                self.over_corners(other, i128::rem_euclid)
            }
            Binary::Mod => Self { low: 0, high: other.high - 1 },
        }
    }

    /// The range of a function that is monotonic in each argument.
    fn over_corners(self, other: Self, function: fn(i128, i128) -> i128) -> Self {
        let [a, b] = [other.low, other.high].map(|right| function(self.low, right));
        let [c, d] = [other.low, other.high].map(|right| function(self.high, right));
        Self { low: a.min(b).min(c).min(d), high: a.max(b).max(c).max(d) }
    }
}
