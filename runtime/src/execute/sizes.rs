//! The plan's sizes, compiled so that a call evaluates each at most once and looks nothing up.

use primfuse_dialects::plan::{SizeId, Step};
use primfuse_dialects::{Atom, Binary, Expr, Plan, Symbol};
use rustc_hash::FxHashMap;

use crate::{Error, Result};

/// An [`Expr`] whose symbols are positions.
struct Formula {
    constant: i64,
    terms: Vec<(i64, Vec<Factor>)>,
}

enum Factor {
    Symbol(usize),
    Binary(Binary, Formula, Formula),
}

impl Formula {
    fn new(expr: &Expr, position: &mut impl FnMut(&Symbol) -> Option<usize>) -> Option<Self> {
        let mut terms = Vec::new();
        for term in expr.terms() {
            let factors = term.factors.iter().map(|atom| match atom {
                Atom::Symbol(symbol) => position(symbol).map(Factor::Symbol),
                Atom::Binary(op, a, b) => Some(Factor::Binary(*op, Self::new(a, position)?, Self::new(b, position)?)),
                Atom::Var(_) => None,
            });
            terms.push((term.coefficient, factors.collect::<Option<_>>()?));
        }
        Some(Self { constant: expr.constant(), terms })
    }

    fn evaluate(&self, symbols: &[i64]) -> i64 {
        self.terms.iter().fold(self.constant, |sum, (coefficient, factors)| {
            let values = factors.iter().map(|factor| factor.evaluate(symbols));
            sum.wrapping_add(values.fold(*coefficient, i64::wrapping_mul))
        })
    }
}

impl Factor {
    fn evaluate(&self, symbols: &[i64]) -> i64 {
        match self {
            Self::Symbol(position) => symbols[*position],
            Self::Binary(op, left, right) => {
                let (left, right) = (left.evaluate(symbols), right.evaluate(symbols));
                // Sizes are evaluated before the guards that keep their divisors positive are checked.
                match op {
                    Binary::Div => left.checked_div_euclid(right).unwrap_or(0),
                    Binary::Mod => left.checked_rem_euclid(right).unwrap_or(0),
                    Binary::Min => left.min(right),
                    Binary::Max => left.max(right),
                }
            }
        }
    }
}

/// How to work out all of a plan's sizes.
pub(super) struct Formulas {
    hints: Vec<i64>,
    /// The value of each size that is constant.
    constants: Vec<i64>,
    /// For each symbol, the sizes whose other symbols are all bound before it.
    completed_by: Vec<Vec<(SizeId, Formula)>>,
}

impl Formulas {
    pub(super) fn new(plan: &Plan) -> Result<Self> {
        let order = binding_order(plan);
        let turns: FxHashMap<&Symbol, usize> =
            order.iter().enumerate().map(|(turn, &symbol)| (&plan.symbols[symbol].0, turn)).collect();
        let mut completed_by: Vec<_> = plan.symbols.iter().map(|_| Vec::new()).collect();
        for (id, size) in plan.sizes.iter().enumerate() {
            let mut last_turn = None;
            let formula = Formula::new(size, &mut |symbol| {
                let turn = *turns.get(symbol)?;
                last_turn = last_turn.max(Some(turn));
                Some(order[turn])
            });
            let formula = formula.ok_or_else(|| Error::invalid(format!("nothing determines the size {size}")))?;
            if let Some(turn) = last_turn {
                completed_by[order[turn]].push((id, formula));
            }
        }
        let hints = plan.symbols.iter().map(|&(_, hint)| hint).collect();
        Ok(Self { hints, constants: plan.sizes.iter().map(Expr::constant).collect(), completed_by })
    }

    /// The sizes of a call in which no symbol is bound yet.
    pub(super) fn start(&self) -> Sizes<'_> {
        Sizes { formulas: self, symbols: self.hints.clone(), values: self.constants.clone() }
    }
}

fn binding_order(plan: &Plan) -> Vec<usize> {
    let mut order: Vec<usize> = plan.binding.solutions.iter().map(|solution| solution.symbol).collect();
    for step in &plan.steps {
        match step {
            Step::Call(index) => order.extend(plan.calls[*index].binding.solutions.iter().map(|found| found.symbol)),
            Step::Capture { symbol, .. } => order.push(*symbol),
            _ => {}
        }
    }
    order
}

/// The sizes of one call.
pub(super) struct Sizes<'a> {
    formulas: &'a Formulas,
    /// Each symbol's value, or its hint until it is bound.
    pub symbols: Vec<i64>,
    values: Vec<i64>,
}

impl Sizes<'_> {
    pub(super) fn bind(&mut self, symbol: usize, value: i64) {
        self.symbols[symbol] = value;
        for (id, formula) in &self.formulas.completed_by[symbol] {
            self.values[*id] = formula.evaluate(&self.symbols);
        }
    }

    pub(super) fn of<'s>(&'s self, ids: &'s [SizeId]) -> impl Iterator<Item = i64> + 's {
        ids.iter().map(|&id| self.values[id])
    }
}

impl std::ops::Index<SizeId> for Sizes<'_> {
    type Output = i64;

    fn index(&self, id: SizeId) -> &i64 {
        &self.values[id]
    }
}
