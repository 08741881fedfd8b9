//! Where a line has borders, as those of a padded window, a `cat` or a roll do: the places at which a guard, a clamp or a
//! remainder changes sides.

use std::collections::BTreeMap;
use std::ops::Range;

use primfuse_dialects::{Atom, Binary, Expr, VarKind};

use crate::group::Group;
use crate::schedule::facts::Facts;

/// No line with more would be worth code for each part.
const MAX_BORDERS: usize = 36;

/// The borders of the line along the group's axes from `first_axis` on, in elements, in the order that they have at the
/// expected sizes. Only speed may depend on them. `None` if there are none, or many.
pub(super) fn of_line(group: &Group, first_axis: usize, facts: &Facts) -> Option<Vec<Expr>> {
    let step = Expr::product(group.axes.get(first_axis + 1..)?).as_const().filter(|&step| step > 0)?;
    let mut search =
        Search { conditions: conditions(group, first_axis), axis: first_axis, facts, found: BTreeMap::new() };
    search.within(Expr::ZERO..group.axes[first_axis].clone())?;
    (!search.found.is_empty()).then(|| search.found.into_values().map(|border| border * step).collect())
}

/// The indices and guards of the group's reads and choices that can change sides along `axis`, and whether each is a guard.
pub(super) fn conditions(group: &Group, axis: usize) -> Vec<(&Expr, bool)> {
    let moves = |expr: &Expr| expr.contains(|atom| is_axis(atom, axis));
    let chooses = |atom: &Atom| matches!(atom, Atom::Binary(_, left, right) if moves(left) || moves(right));
    let all = group.nodes.iter().flat_map(|node| node.exprs().enumerate().map(|(at, expr)| (expr, node.is_guard(at))));
    all.filter(|&(expr, is_guard)| if is_guard { moves(expr) } else { expr.contains(chooses) }).collect()
}

fn is_axis(atom: &Atom, axis: usize) -> bool {
    matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id == axis)
}

struct Search<'a> {
    conditions: Vec<(&'a Expr, bool)>,
    axis: usize,
    facts: &'a Facts<'a>,
    /// By their expected values.
    found: BTreeMap<i64, Expr>,
}

impl Search<'_> {
    /// Each side of a border is searched again, since a choice that is settled there may show another inside it.
    fn within(&mut self, range: Range<Expr>) -> Option<()> {
        let changes = self.changes(&range);
        let Some(border) = changes.values().nth(changes.len() / 2) else { return Some(()) };
        self.found.insert(self.facts.hint(border), border.clone());
        (self.found.len() <= MAX_BORDERS).then_some(())?;
        self.within(range.start..border.clone())?;
        self.within(border.clone()..range.end)
    }

    fn changes(&self, range: &Range<Expr>) -> BTreeMap<i64, Expr> {
        let (length, mut changes) = (&range.end - &range.start, BTreeMap::new());
        let (offset, expected) = (Expr::axis(self.axis, &length), self.facts.hint(&length));
        let mut note = |difference: Expr| {
            let Some(first) = self.change_of_sign(&difference, &offset) else { return };
            let at = self.facts.hint(&first);
            if (1..expected).contains(&at) {
                changes.entry(at).or_insert(&range.start + first);
            }
        };
        for &(expr, is_guard) in &self.conditions {
            let own = expr.substitute(&mut |atom| is_axis(atom, self.axis).then(|| &offset + &range.start));
            own.visit(&mut |atom| match atom {
                Atom::Binary(Binary::Min | Binary::Max, left, right) => note(left - right),
                // Only a remainder that wraps once or twice has borders.
                Atom::Binary(Binary::Mod, left, period)
                    if !period.has_vars() && 3 * self.facts.hint(period) > expected =>
                {
                    note(left.clone());
                    note(left - period);
                }
                _ => {}
            });
            if is_guard {
                note(own);
            }
        }
        changes
    }

    /// The first `offset` at which `difference` has the other sign, if it moves evenly with that and with nothing else.
    fn change_of_sign(&self, difference: &Expr, offset: &Expr) -> Option<Expr> {
        let is_offset = |factors: &[Atom]| matches!(factors, [atom] if is_axis(atom, self.axis));
        let slope = difference.terms().iter().find(|term| is_offset(&term.factors))?.coefficient;
        let start = Some(difference - offset * slope).filter(|start| !start.has_vars())?;
        Some(if slope > 0 { (start * -1).ceil_div(slope) } else { start.floor_div(-slope) + 1 })
    }
}
