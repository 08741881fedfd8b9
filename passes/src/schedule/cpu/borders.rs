//! Lines that have parts, as those of a padded window, a `cat` or a roll do.
//!
//! A guard, a clamp or a remainder that differs between lanes turns a load into a masked one or a gather. Within a part
//! it cannot apply, and at a constant position it is known for each lane. So each part gets a loop of its own, each vector
//! across a border gets code of its own, and none remains.

use std::collections::BTreeSet;
use std::ops::Range;

use primfuse_dialects::{Atom, Binary, Expr, VarKind};

use crate::group::Group;
use crate::schedule::mapping::{Counter, Point, Sweep, below};

/// Each loop and each such vector is another copy of the kernel's code. Up to three are always allowed.
const MAX_COPIES: usize = 9;
const FEW_COPIES: usize = 3;
const MAX_NODES: usize = 600;

/// Sweeps over `length` elements of the group's axes from `first_axis` on, along which the borders lie.
/// The last vector moves back to end with them, if it `may_overlap`.
pub(super) fn apart(
    group: &Group,
    first_axis: usize,
    length: i64,
    lanes: i64,
    may_overlap: bool,
    at: impl Fn(&Expr, Option<Expr>) -> Point,
) -> Option<Vec<Sweep>> {
    let step = Expr::product(&group.axes[first_axis + 1..]).as_const().filter(|&step| step > 0)?;
    let mut borders = BTreeSet::new();
    find_borders(&Vec::from_iter(conditions(group)), first_axis, 0..length / step, &mut borders)?;
    (!borders.is_empty()).then_some(())?;
    // Counted in vectors, a part ends at both sides of one that a border cuts.
    let ends = borders.iter().map(|border| border * step).chain([0, length]);
    let ends = ends.flat_map(|border| [border / lanes, (border + lanes - 1) / lanes]);
    let ends = Vec::from_iter(ends.collect::<BTreeSet<i64>>());
    (ends.len() - 1 <= (MAX_NODES / group.nodes.len()).clamp(FEW_COPIES, MAX_COPIES)).then_some(())?;

    let part = |ends: &[i64]| {
        let (first, count) = (ends[0] * lanes, ends[1] - ends[0]);
        if count > 1 {
            let position = Counter::Trip.up_to(count) * lanes + first + Counter::Lane.up_to(lanes);
            return Sweep::repeated(count.into(), vec![at(&position, None)]);
        }
        let position = Counter::Lane.up_to(lanes) + if may_overlap { first.min(length - lanes).max(0) } else { first };
        Sweep::once(vec![at(&position, Some(below(&position, &length.into())))])
    };
    Some(ends.windows(2).map(part).collect())
}

/// The indices and guards of the group's reads and choices, and whether each is a guard.
fn conditions(group: &Group) -> impl Iterator<Item = (&Expr, bool)> {
    group.nodes.iter().flat_map(|node| node.exprs().enumerate().map(|(position, expr)| (expr, node.is_guard(position))))
}

/// Adds the positions in `range` of `axis` at which a guard or a choice in an index changes. `None` if there are many.
fn find_borders(exprs: &[(&Expr, bool)], axis: usize, range: Range<i64>, borders: &mut BTreeSet<i64>) -> Option<()> {
    let is_axis = |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id == axis);
    let (length, mut found) = (range.end - range.start, BTreeSet::new());
    let position = Expr::axis(axis, length) + range.start;
    let mut note_change = |difference: &Expr| {
        let [term] = difference.terms() else { return };
        if matches!(&term.factors[..], [atom] if is_axis(atom)) {
            let (slope, start) = (term.coefficient, difference.constant());
            let first = if slope > 0 { (slope - 1 - start).div_euclid(slope) } else { start.div_euclid(-slope) + 1 };
            found.extend(Some(range.start + first).filter(|_| (1..length).contains(&first)));
        }
    };
    for &(expr, is_guard) in exprs {
        let own = expr.substitute(&mut |atom| is_axis(atom).then(|| position.clone()));
        if is_guard {
            note_change(&own);
        }
        own.visit(&mut |atom| match atom {
            Atom::Binary(Binary::Min | Binary::Max, left, right) => note_change(&(left - right)),
            // Only a remainder that wraps once or twice has borders.
            Atom::Binary(Binary::Mod, left, right) if right.as_const().is_some_and(|period| 3 * period > length) => {
                note_change(&(left - right));
            }
            _ => {}
        });
    }
    let Some(&border) = found.iter().nth(found.len() / 2) else { return Some(()) };
    borders.insert(border);
    (borders.len() <= 4 * MAX_COPIES).then_some(())?;
    find_borders(exprs, axis, range.start..border, borders)?;
    find_borders(exprs, axis, border..range.end, borders)
}
