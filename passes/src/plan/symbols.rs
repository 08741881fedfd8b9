//! When and how each symbol becomes known during a call, and the table of sizes over them.

use primfuse_dialects::plan::{Binding, Size, SizeId, SizeTable, SlotId, Solution, Source};
use primfuse_dialects::{Atom, Error, Expr, Result, Sizes, Symbol, Type};
use rustc_hash::FxHashMap;

pub(super) struct Solver<'m> {
    table: SizeTable,
    /// The position of each symbol that is not known yet.
    unknown: FxHashMap<&'m Symbol, usize>,
    /// The guards that are waiting for a symbol.
    guards: Vec<&'m Expr>,
}

impl<'m> Solver<'m> {
    pub(super) fn new(sizes: &'m Sizes) -> Self {
        let unknown = sizes.symbols.iter().enumerate().map(|(position, (symbol, _))| (symbol, position)).collect();
        Self { table: SizeTable::new(&sizes.symbols), unknown, guards: sizes.guards.iter().collect() }
    }

    /// The position of `expr` in the table. Its symbols must be known by now.
    pub(super) fn id(&mut self, expr: &Expr) -> Result<SizeId> {
        match self.first_unknown(expr) {
            None => self.table.id(expr),
            Some(symbol) => Err(Error::unsupported(format!(
                "no input determines the symbol `{}`: give it a dimension of its own, or a `size` parameter",
                symbol.name
            ))),
        }
    }

    pub(super) fn ids(&mut self, exprs: &[Expr]) -> Result<Vec<SizeId>> {
        exprs.iter().map(|expr| self.id(expr)).collect()
    }

    pub(super) fn expr(&self, id: SizeId) -> Expr {
        self.table.expr(id)
    }

    pub(super) fn into_sizes(self) -> Vec<Size> {
        self.table.into_sizes()
    }

    /// Solves for every symbol that objects of these types determine. They lie in the slots from `first_slot` on.
    pub(super) fn bind<'t>(&mut self, types: impl Iterator<Item = &'t Type>, first_slot: SlotId) -> Result<Binding> {
        let mut equations = Vec::new();
        for (slot, ty) in (first_slot..).zip(types) {
            let open = readings(ty).into_iter().filter(|(_, expr)| self.first_unknown(expr).is_some());
            equations.extend(open.map(|(source, expr)| (slot, source, expr)));
        }
        // The stride of a dimension of extent 1 is arbitrary, so strides and offsets are the last resort.
        let is_exact = |source: Source| matches!(source, Source::Extent(_) | Source::Value);
        equations.sort_by_key(|&(_, source, expr)| (!is_exact(source), expr.as_symbol().is_none()));
        let mut solutions = Vec::new();
        loop {
            let solved = solutions.len();
            for &(slot, source, expr) in &equations {
                let Some(linear) = expr.linear_in_unknown(|symbol| !self.unknown.contains_key(symbol)) else {
                    continue;
                };
                let (scale, rest) = (self.id(&linear.scale)?, self.id(&linear.rest)?);
                let symbol = self.unknown.remove(&linear.symbol);
                solutions.extend(symbol.map(|symbol| Solution { symbol, slot, source, scale, rest }));
            }
            if solutions.len() == solved {
                break;
            }
        }
        let is_first = first_slot == 0;
        let guards = if is_first || !solutions.is_empty() { self.take_ready_guards()? } else { Vec::new() };
        Ok(Binding { solutions, guards })
    }

    /// Makes the symbol of a capture's type known, and returns its position and the guards that waited for it.
    pub(super) fn capture(&mut self, ty: &Type) -> Result<(usize, Vec<SizeId>)> {
        let symbol = if let Type::Size(size) = ty { size.as_symbol() } else { None };
        let position = symbol.and_then(|symbol| self.unknown.remove(symbol));
        let position = position.ok_or_else(|| Error::invalid("`kernel.capture` needs a symbol of its own"))?;
        Ok((position, self.take_ready_guards()?))
    }

    fn take_ready_guards(&mut self) -> Result<Vec<SizeId>> {
        let (ready, waiting): (Vec<_>, _) = self.guards.iter().partition(|guard| self.first_unknown(guard).is_none());
        self.guards = waiting;
        ready.into_iter().map(|guard| self.id(guard)).collect()
    }

    fn first_unknown(&self, expr: &Expr) -> Option<&'m Symbol> {
        let mut found = None;
        expr.visit(&mut |atom| {
            if let (None, Atom::Symbol(symbol)) = (found, atom) {
                found = self.unknown.get_key_value(symbol).map(|(&symbol, _)| symbol);
            }
        });
        found
    }
}

/// Each integer that can be read from an object of this type, with what it equals.
fn readings(ty: &Type) -> Vec<(Source, &Expr)> {
    match ty {
        Type::Size(size) => vec![(Source::Value, size)],
        Type::Tensor(tensor) => {
            let mut readings: Vec<_> = (0..).map(Source::Extent).zip(&tensor.shape).collect();
            if let Some(layout) = &tensor.layout {
                readings.extend((0..).map(Source::Stride).zip(&layout.strides));
                readings.push((Source::Offset, &layout.offset));
            }
            readings
        }
        _ => Vec::new(),
    }
}
