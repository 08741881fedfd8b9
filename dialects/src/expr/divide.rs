//! Division and remainder, simplified so that chains of views leave as few of them as possible.

use smallvec::SmallVec;

use super::{Atom, Binary, Expr, Term};

impl Expr {
    /// Division by a positive `divisor`, rounded down.
    pub fn floor_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if divisor == 0 {
            // Only indices into an empty tensor come here, and they are never evaluated.
            return Self::ZERO;
        }
        let (quotient, rest) = self.split_multiples(&divisor);
        if let Some(whole) = rest.whole_quotient(&divisor) {
            return quotient + whole;
        }
        if let Some((factor, coarse, _)) = rest.split_fine_part(&divisor) {
            return quotient + coarse.floor_div(divisor.split_multiples(&factor).0);
        }
        if let Some(carried) = rest.quotient_by_nearest_multiples(&divisor) {
            return quotient + carried;
        }
        let varying = &rest - rest.constant;
        quotient
            + match varying.as_atom() {
                Some(Atom::Binary(Binary::Div, inner, first)) => {
                    (inner + first * rest.constant).floor_div(first * &divisor)
                }
                Some(Atom::Binary(Binary::Mod, inner, period))
                    if rest.constant == 0 && period.is_multiple_of(&divisor) =>
                {
                    inner.floor_div(&divisor).modulo(period.floor_div(&divisor))
                }
                _ => Atom::Binary(Binary::Div, rest, divisor).into(),
            }
    }

    /// Division by a positive `divisor`, rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// The remainder of [`Expr::floor_div`].
    pub fn modulo(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if divisor == 0 {
            return Self::ZERO;
        }
        let (_, rest) = self.split_multiples(&divisor);
        if let Some(whole) = rest.whole_quotient(&divisor) {
            return rest - divisor * whole;
        }
        if let Some((factor, coarse, fine)) = rest.split_fine_part(&divisor) {
            return coarse.modulo(divisor.split_multiples(&factor).0) * factor + fine;
        }
        if let Some(carried) = rest.quotient_by_nearest_multiples(&divisor) {
            return rest - divisor * carried;
        }
        match (&rest - rest.constant).as_atom() {
            // Two rolls make one. A plain remainder stays under a roll, since other indices share it.
            Some(Atom::Binary(Binary::Mod, inner, period))
                if period.is_multiple_of(&divisor) && (rest.constant == 0 || inner.constant != 0) =>
            {
                (inner + rest.constant).modulo(divisor)
            }
            _ => Atom::Binary(Binary::Mod, rest, divisor).into(),
        }
    }

    /// The quotient, if `divisor` provably divides this.
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        if *divisor == 0 {
            return None;
        }
        let (quotient, rest) = self.split_multiples(divisor);
        (rest == 0).then_some(quotient)
    }

    /// Whether `divisor` provably divides this.
    pub fn is_multiple_of(&self, divisor: &Self) -> bool {
        self.exact_div(divisor).is_some()
    }

    /// The largest power of two that provably divides this, up to `limit`.
    pub fn alignment(&self, limit: i64) -> i64 {
        let bits = self.terms().iter().fold(self.constant | limit, |bits, term| bits | term.coefficient);
        1 << bits.trailing_zeros()
    }

    /// The index along each dimension of `shape` of the element at this row-major position.
    pub fn unflatten(&self, shape: &[Self]) -> Vec<Self> {
        let mut indices = vec![Self::ZERO; shape.len()];
        let outermost = shape.iter().position(|extent| *extent != 1).unwrap_or(shape.len());
        let mut rest = self.clone();
        for dim in (outermost..shape.len()).rev() {
            indices[dim] = if dim == outermost { rest.clone() } else { rest.modulo(&shape[dim]) };
            rest = rest.floor_div(&shape[dim]);
        }
        indices
    }

    /// Joins `x / d * d + x % d` back into `x`, and `x / d % k * d + x % d` into `x % (d * k)`, wherever that is simpler.
    pub fn recombined(mut self) -> Self {
        let count = |expr: &Self, wanted: &[Binary]| expr.distinct_factors(wanted).len();
        let divisions = |expr: &Self| count(expr, &[Binary::Div, Binary::Mod]);
        let cost = |expr: &Self| (divisions(expr), count(expr, &[Binary::Mod]));
        while divisions(&self) > 1 {
            let atoms = self.distinct_factors(&[Binary::Mod]);
            let remainders = Vec::from_iter(atoms.into_iter().filter_map(|atom| Remainder::of(atom, &self)));
            let whole = remainders.iter().map(|own| own.as_difference(&self));
            let pairs = remainders.iter().flat_map(|low| remainders.iter().filter_map(|high| low.joined(high, &self)));
            let simpler = { whole }.find(|candidate| divisions(candidate) < divisions(&self));
            let Some(simpler) = simpler.or_else(|| { pairs }.find(|own| cost(own) < cost(&self))) else { break };
            self = simpler;
        }
        self
    }

    /// The factors of its terms that are results of these `ops`, each once.
    fn distinct_factors(&self, ops: &[Binary]) -> SmallVec<[&Atom; 8]> {
        let mut atoms = SmallVec::new();
        for atom in self.terms().iter().flat_map(|term| &term.factors) {
            if matches!(atom, Atom::Binary(op, ..) if ops.contains(op)) && !atoms.contains(&atom) {
                atoms.push(atom);
            }
        }
        atoms
    }

    /// `(quotient, rest)` with `self == quotient * divisor + rest`, moving whole terms only.
    fn split_multiples(&self, divisor: &Self) -> (Self, Self) {
        if let (Some(value), Some(divisor)) = (self.as_const(), divisor.as_const()) {
            return (value.wrapping_div_euclid(divisor).into(), value.wrapping_rem_euclid(divisor).into());
        }
        let Some(leading) = divisor.summands().max_by_key(|term| term.factors.len()) else {
            return (Self::ZERO, self.clone());
        };
        let (quotient, rest) =
            if divisor.width() == 1 { self.split_by_term(&leading) } else { self.split_by_sum(divisor, &leading) };
        // A dividend that may go negative costs a correction at run time, so a constant that prevents it stays.
        if let Some(divisor) = divisor.as_const().filter(|&divisor| divisor > 0) {
            if rest.terms().iter().any(|term| term.coefficient < 0) {
                let moved = self.constant - rest.constant;
                return (quotient - moved / divisor, rest + moved);
            }
            let whole = rest.constant.div_euclid(divisor);
            return (quotient + whole, rest - whole.wrapping_mul(divisor));
        }
        (quotient, rest)
    }

    fn split_by_term(&self, divisor: &Term) -> (Self, Self) {
        let (mut quotient, mut rest) = (Vec::new(), Vec::new());
        for term in self.summands() {
            match divide_term(&term, divisor) {
                Some(part) => quotient.push(part),
                None => rest.push(term),
            }
        }
        (Self::from_terms(quotient), Self::from_terms(rest))
    }

    fn split_by_sum(&self, divisor: &Self, leading: &Term) -> (Self, Self) {
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        for term in self.summands() {
            let Some(part) = divide_term(&term, leading) else { continue };
            let reduced = &rest - divisor * part.clone();
            if reduced.summands().count() < rest.summands().count() {
                (quotient, rest) = (quotient + part, reduced);
            }
        }
        (quotient, rest)
    }

    /// The quotient, if it is one constant over this expression's whole range.
    fn whole_quotient(&self, divisor: &Self) -> Option<i64> {
        if *self == 0 {
            return Some(0);
        }
        if self.as_const() == Some(-1) {
            return Some(-1);
        }
        let least = self.lower_bound()?.as_const().zip(divisor.as_const());
        let whole = least.and_then(|(least, divisor)| least.checked_div_euclid(divisor)).unwrap_or(0);
        let fits = |&whole: &i64| (self - divisor * whole).is_within(divisor);
        // What is rolled round the start of a symbolic extent lies just below zero.
        let below = divisor.as_const().is_none().then_some(-1);
        [whole].into_iter().chain(below).find(fits)
    }

    /// The quotient, if it follows from rounding each coefficient to a multiple of `divisor`. Rows of `n` that are read as
    /// rows of `n + 1`, as in the shift of relative positions, have `(n * row + column + start) / (n + 1) == row`.
    fn quotient_by_nearest_multiples(&self, divisor: &Self) -> Option<Self> {
        let divisor = divisor.as_const().filter(|&divisor| divisor > 2)?;
        let nearest = |term: &Term| {
            let coefficient = term.coefficient.checked_add(divisor / 2)?.div_euclid(divisor);
            (coefficient != 0).then(|| Term { factors: term.factors.clone(), coefficient })
        };
        let parts = Vec::from_iter(self.terms().iter().filter_map(nearest));
        let carried = (!parts.is_empty()).then(|| Self::from_terms(parts))?;
        Some(&carried + (self - &carried * divisor).whole_quotient(&divisor.into())?)
    }

    /// `(factor, coarse, fine)` with `self == factor * coarse + fine`, where `factor` divides `divisor` and `fine`
    /// stays below it, so that `fine` cannot change the quotient.
    fn split_fine_part(&self, divisor: &Self) -> Option<(Self, Self, Self)> {
        let whole = divisor.summands().reduce(|common, term| common_factor(&common, &term))?;
        let mut factors: Vec<Term> = self.terms().iter().map(|term| common_factor(term, &whole)).collect();
        factors.sort_by_key(|factor| std::cmp::Reverse((factor.factors.len(), factor.coefficient)));
        factors.into_iter().map(Self::from).filter(|factor| *factor != 1 && factor != divisor).find_map(|factor| {
            let (coarse, fine) = self.split_multiples(&factor);
            let whole = fine.whole_quotient(&factor)?;
            let fine = fine - &factor * whole;
            Some((factor, coarse + whole, fine))
        })
    }
}

fn divide_term(term: &Term, divisor: &Term) -> Option<Term> {
    if term.coefficient.checked_rem(divisor.coefficient)? != 0 {
        return None;
    }
    let (shared, factors) = split_factors(term, divisor);
    (shared.len() == divisor.factors.len())
        .then(|| Term { coefficient: term.coefficient / divisor.coefficient, factors })
}

fn common_factor(term: &Term, other: &Term) -> Term {
    let (mut a, mut b) = (term.coefficient.unsigned_abs(), other.coefficient.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    Term { coefficient: a as i64, factors: split_factors(term, other).0 }
}

/// The factors of `term` that `other` has too, and the rest. Both terms are sorted, so one walk finds them.
fn split_factors(term: &Term, other: &Term) -> (SmallVec<[Atom; 1]>, SmallVec<[Atom; 1]>) {
    let mut unmatched = other.factors.iter().peekable();
    term.factors.iter().cloned().partition(|factor| {
        while unmatched.next_if(|own| *own < factor).is_some() {}
        unmatched.next_if_eq(&factor).is_some()
    })
}

/// The terms of a sum that are `scale * (dividend % divisor)`.
struct Remainder<'a> {
    terms: Expr,
    scale: Expr,
    dividend: &'a Expr,
    divisor: &'a Expr,
}

impl<'a> Remainder<'a> {
    fn of(atom: &'a Atom, sum: &Expr) -> Option<Self> {
        let Atom::Binary(Binary::Mod, dividend, divisor) = atom else { return None };
        let (scale, rest) = sum.split_by_term(&Term { coefficient: 1, factors: [atom.clone()].into() });
        Some(Self { terms: sum - rest, scale, dividend, divisor })
    }

    /// `sum`, with these terms of it written by means of the quotient.
    fn as_difference(&self, sum: &Expr) -> Expr {
        let quotient = self.dividend.floor_div(self.divisor);
        sum - &self.terms + (self.dividend - quotient * self.divisor) * &self.scale
    }

    /// `sum` with one remainder for this and `high`, if that is the next digit of the same number.
    fn joined(&self, high: &Self, sum: &Expr) -> Option<Expr> {
        (self.divisor * &self.scale == high.scale).then_some(())?;
        let digit = self.dividend.floor_div(self.divisor).modulo(high.divisor);
        (digit * &high.scale == high.terms).then(|| {
            let both = self.dividend.modulo(self.divisor * high.divisor);
            sum - &self.terms - &high.terms + both * &self.scale
        })
    }
}
