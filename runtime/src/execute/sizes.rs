//! Evaluating a plan's table of sizes.
//!
//! There is one rule for overflow. A size that does not fit in 64 bits, and each that is computed from it, reads as
//! negative, so it fails any guard. If the guards hold all the same, [`Sizes::overflow`] ends the call.

use primfuse_dialects::plan::{Size, SizeId};
use rustc_hash::FxHashSet;

/// A table of sizes, sorted by when each can be known. A call evaluates each once, and those that are constant never.
pub(super) struct Evaluator {
    /// The sizes of a call in which no symbol is bound yet.
    start: Sizes<'static>,
    /// For each symbol, the sizes whose other symbols are all bound before it, in the table's order.
    completed_by: Vec<Vec<(SizeId, Size)>>,
}

impl Evaluator {
    /// For a valid `table`, whose symbols calls bind in `order`. Fails with a symbol that it needs and `order` lacks.
    pub(super) fn new(table: &[Size], hints: Vec<i64>, order: &[usize]) -> Result<Self, usize> {
        let mut turns = vec![None; hints.len()];
        order.iter().enumerate().for_each(|(turn, &symbol)| turns[symbol] = Some(turn));
        let mut completed_by = vec![Vec::new(); hints.len()];
        let mut start = Sizes::unevaluated(table, hints);
        let mut last_turns = Vec::with_capacity(table.len());
        for (id, &size) in table.iter().enumerate() {
            let last_turn = match size {
                Size::Symbol(symbol) => Some(turns[symbol].ok_or(symbol)?),
                _ => size.operands().filter_map(|operand| last_turns[operand]).max(),
            };
            match last_turn {
                Some(turn) => completed_by[order[turn]].push((id, size)),
                None => start.compute(id, size),
            }
            last_turns.push(last_turn);
        }
        Ok(Self { start, completed_by })
    }

    #[inline]
    pub(super) fn start(&self) -> Sizes<'_> {
        Sizes { completed_by: &self.completed_by, ..self.start.clone() }
    }
}

/// The sizes of one call.
#[derive(Clone)]
pub(crate) struct Sizes<'a> {
    /// Each symbol's value, or its hint until it is bound.
    pub symbols: Vec<i64>,
    values: Vec<i64>,
    /// Apart from the values, since a symbol may be any integer.
    overflowed: FxHashSet<SizeId>,
    /// That of the [`Evaluator`]. Empty if there is no symbol left to bind.
    completed_by: &'a [Vec<(SizeId, Size)>],
}

impl Sizes<'_> {
    fn unevaluated(table: &[Size], symbols: Vec<i64>) -> Self {
        Self { symbols, values: vec![0; table.len()], overflowed: FxHashSet::default(), completed_by: &[] }
    }

    /// All of a valid `table`, for a caller who knows every symbol at once.
    pub(crate) fn evaluate(table: &[Size], symbols: &[i64]) -> Self {
        let mut sizes = Self::unevaluated(table, symbols.into());
        table.iter().enumerate().for_each(|(id, &size)| sizes.compute(id, size));
        sizes
    }

    /// Gives `symbol` its value, and evaluates the sizes that waited only for that.
    pub(super) fn bind(&mut self, symbol: usize, value: i64) {
        self.symbols[symbol] = value;
        self.completed_by[symbol].iter().for_each(|&(id, size)| self.compute(id, size));
    }

    pub(crate) fn of<'s>(&'s self, ids: &'s [SizeId]) -> impl Iterator<Item = i64> + 's {
        ids.iter().map(|&id| self.values[id])
    }

    pub(crate) fn first_negative(&self, ids: &[SizeId]) -> Option<SizeId> {
        ids.iter().copied().find(|&id| self.values[id] < 0)
    }

    /// The first size that has overflowed. No step may run while there is one.
    #[inline]
    pub(crate) fn overflow(&self) -> Option<SizeId> {
        if self.overflowed.is_empty() { None } else { self.overflowed.iter().copied().min() }
    }

    #[inline(always)]
    fn compute(&mut self, id: SizeId, size: Size) {
        let values = &self.values;
        let value = match size {
            _ if !self.overflowed.is_empty() && self.needs_overflowed(size) => None,
            Size::Constant(value) => Some(value),
            Size::Symbol(position) => Some(self.symbols[position]),
            Size::Add(a, b) => values[a].checked_add(values[b]),
            Size::Sub(a, b) => values[a].checked_sub(values[b]),
            Size::Mul(a, b) => values[a].checked_mul(values[b]),
            // Sizes are evaluated before the guards that keep their divisors positive are checked.
            Size::Div(_, b) | Size::Mod(_, b) if values[b] == 0 => Some(0),
            Size::Div(a, b) => values[a].checked_div_euclid(values[b]),
            Size::Mod(a, b) => values[a].checked_rem_euclid(values[b]),
            Size::Min(a, b) => Some(values[a].min(values[b])),
            Size::Max(a, b) => Some(values[a].max(values[b])),
        };
        self.values[id] = value.unwrap_or_else(|| self.note_overflow(id));
    }

    #[cold]
    fn needs_overflowed(&self, size: Size) -> bool {
        size.operands().any(|operand| self.overflowed.contains(&operand))
    }

    /// Returns what the size reads as.
    #[cold]
    fn note_overflow(&mut self, id: SizeId) -> i64 {
        self.overflowed.insert(id);
        -1
    }
}

impl std::ops::Index<SizeId> for Sizes<'_> {
    type Output = i64;

    fn index(&self, id: SizeId) -> &i64 {
        &self.values[id]
    }
}
