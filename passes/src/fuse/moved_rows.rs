//! Moves a reduction into a user that takes its rows in another order, where merging could not.
//!
//! Merging needs each value read at the point that wrote it. But a norm's result is often rolled, padded or shifted by a
//! token before it is stored. Such a user reduces the row that it reads itself:
//!
//! ```text
//! m[r] = max(x[r, :])
//! y[r, k] = x[(r + 3) % n, k] / m[(r + 3) % n]     =>     y[r, k] = x[(r + 3) % n, k] / max(x[(r + 3) % n, :])
//! ```
//!
//! If others need the reduction's results too, the user writes them, for which it must take each row exactly once.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use primfuse_dialects::{Atom, Binary, DType, Expr, ScalarOp, Target, VarKind};

use super::folding::only_stores;
use super::graph::{Graph, UnitId, Work};
use super::merge::{MAX_NODES, check_worth, without_short_turns};
use super::private::{private_readers, row_major, writer_of};
use crate::group::nest::moves_along;
use crate::group::{Access, Copier, Group, Hint, Kind, Node, NodeId, Write};

/// A token and the one before it. Each row is then reduced twice.
const MAX_ROWS_A_POINT: usize = 2;
/// The elements that stay on chip from one pass to the next. Longer rows would be read again in any case.
const MAX_HELD: i64 = 16384;
/// Shorter rows are written out, and join their users as pointwise work.
const MIN_LENGTH: i64 = 16;
/// Padding may add so much to the rows.
const MAX_GROWTH: f64 = 2.0;
/// What the joined group may cost at each point, beyond its parts.
const SPARE_INSTRUCTIONS: u32 = 8;

pub(super) fn move_rows_to_users(graph: &mut Graph) {
    for user in 0..graph.units.len() {
        if graph.group(user).is_none() {
            continue;
        }
        for rows in graph.units[user].predecessors.clone() {
            if let Some(joined) = joined(graph, rows, user) {
                graph.absorb(rows, user);
                graph.set_group(user, joined);
                graph.refusals.retain(|(producer, _)| *producer != rows);
            }
        }
    }
}

/// A row of the reduction as the user names it. Where the guard fails there may be no such row.
#[derive(PartialEq, Eq, Hash)]
struct Row {
    position: Vec<Expr>,
    guard: Vec<Expr>,
}

/// One of the user's reads of the reduction's results.
struct Need {
    read: NodeId,
    /// The number of its row, the reduction's node, and the position in the row if that is an element.
    row: usize,
    value: NodeId,
    along: Vec<Expr>,
}

fn joined(graph: &Graph, rows_unit: UnitId, user_unit: UnitId) -> Option<Group> {
    let (Work::Group(source, device), Work::Group(user, user_device)) =
        (&graph.units[rows_unit].work, &graph.units[user_unit].work)
    else {
        return None;
    };
    let hint = |size: &Expr| graph.sizes.hint(size);
    let is_plain = |unit: UnitId, group: &Group| {
        let fills =
            |write: &Write| graph.resolve_all(&graph.buffers[write.buffer].writers).iter().all(|&own| own == unit);
        group.writes.iter().all(fills) && !(group.is_nest() || group.is_ordered() || group.has_dots())
    };
    let length = hint(&source.row_length());
    let suits = device == user_device && (MIN_LENGTH..=MAX_HELD).contains(&length) && !source.is_columnwise(&hint);
    (suits && is_plain(rows_unit, source) && is_plain(user_unit, user)).then_some(())?;
    // Sums down all the columns do not mind the order of the rows.
    let is_movable =
        |write: &Write| graph.whole(write.buffer) == write.buffer && (write.combine.is_none() || write.bins.is_some());
    let may_move = source.writes.iter().all(is_movable) && source.bins().is_none_or(|bins| bins.batch_axes.is_empty());
    (may_move && only_stores(user) && !graph.has_indirect_path(rows_unit, user_unit)).then_some(())?;

    let source = &source.clone().coalesced();
    let (rows, _) = needs_of(source, user, &hint)?;
    let user = &as_rows(user, &rows, source)?;
    let (rows, needs) = needs_of(source, user, &hint)?;
    let is_private = private_readers(graph, rows_unit).is_some_and(|readers| readers.len() == 1);
    // A check must see every row, and none that does not exist.
    let may_fault = source.nodes.iter().any(|node| matches!(node.kind, Kind::Check(_)));
    (!may_fault || rows.iter().all(|row| row.guard.is_empty())).then_some(())?;
    let keeps_writes = !is_private || may_fault;
    let takes_each_once = |row: &Row| {
        let number = row_major(&row.position, source.parallel_axes()).recombined();
        row.guard.is_empty() && user.rows() == source.rows() && numbers_each_row(&number, user)
    };
    let writing_row = if keeps_writes { Some(rows.iter().position(takes_each_once)?) } else { None };
    let pays = hint(&user.rows()) as f64 <= MAX_GROWTH * hint(&source.rows()) as f64
        && length * rows.len() as i64 <= MAX_HELD
        && source.nodes.len() * rows.len() + user.nodes.len() <= MAX_NODES;
    pays.then_some(())?;

    let joined = with_reductions(user, source, &rows, &needs, writing_row, &hint).normalized(&hint);
    // An element that the user takes at another place of the row is computed a second time.
    let cost = |group: &Group| group.nodes.iter().map(Node::cost).sum::<u32>();
    (cost(&joined) <= cost(source) * rows.len() as u32 + cost(user) + SPARE_INSTRUCTIONS).then_some(())?;
    let on_gpu = matches!(graph.targets.of(*device), Target::Gpu(_));
    let user = graph.group(user_unit)?;
    check_worth(without_short_turns(joined, &hint), [source, user], on_gpu, &hint, &|_| false)
        .ok()
        .filter(|joined| !joined.is_columnwise(&hint))
}

/// The distinct rows of `source` that a point of `user` needs, and all its reads of them.
fn needs_of(source: &Group, user: &Group, hint: Hint) -> Option<(IndexSet<Row>, Vec<Need>)> {
    let (mut rows, mut needs) = (IndexSet::new(), Vec::new());
    for (read, node) in user.nodes.iter().enumerate() {
        let Kind::Read { buffer, index, guard } = &node.kind else { continue };
        let mut writes = source.writes.iter().filter(|write| write.buffer == *buffer);
        let Some(write) = writes.next() else { continue };
        (writes.next().is_none() && write.bins.is_none() && node.inputs().is_empty()).then_some(())?;
        let mut position = writer_of(source, write, index, hint)?;
        let along = position.split_off(source.parallel);
        let row = rows.insert_full(Row { position, guard: guard.clone() }).0;
        needs.push(Need { read, row, value: write.value, along });
    }
    (1..=MAX_ROWS_A_POINT).contains(&rows.len()).then_some((rows, needs))
}

/// `user` with the axes along which its `rows` stay the same as reduced ones, if those are as long as the `source`'s.
fn as_rows(user: &Group, rows: &IndexSet<Row>, source: &Group) -> Option<Group> {
    let moves =
        |axis: usize| rows.iter().flat_map(|row| row.position.iter().chain(&row.guard)).any(|at| moves_along(at, axis));
    let (across, along): (Vec<usize>, Vec<usize>) = (0..user.axes.len()).partition(|&axis| moves(axis));
    (user.count(&along) == source.row_length()).then_some(())?;
    if user.is_reduction() {
        return across.into_iter().eq(0..user.parallel).then(|| user.clone());
    }
    let domain = Group::new(&user.extents(&across), &user.extents(&along));
    let mut positions = vec![Expr::ZERO; user.axes.len()];
    across.iter().chain(&along).zip(domain.positions()).for_each(|(&axis, at)| positions[axis] = at);
    Some(user.remapped(domain, &positions))
}

/// Whether `number` is different for each row of `group`: its digits are the parallel axes, perhaps reversed or rotated.
fn numbers_each_row(number: &Expr, group: &Group) -> bool {
    let mut axes = BTreeSet::new();
    range_of_digits(number, &mut axes).is_some() && axes.into_iter().eq(0..group.parallel)
}

/// How many consecutive values `number` takes, each once. It has no axis twice, nor one of the `axes`, to which it adds its own.
fn range_of_digits(number: &Expr, axes: &mut BTreeSet<usize>) -> Option<Expr> {
    let mut digits: IndexSet<&Atom> = number.terms().iter().flat_map(|term| &term.factors).collect();
    digits.retain(|digit| Expr::from((*digit).clone()).has_vars());
    let (mut rest, mut range) = (number.clone(), Expr::ONE);
    while !digits.is_empty() {
        let without = |digit: &Atom| {
            let share = Expr::from(digit.clone()) * &range;
            let has_digit = |left: &Expr| left.terms().iter().any(|term| term.factors.contains(digit));
            [&rest - &share, &rest + &share].into_iter().find(|left| !has_digit(left))
        };
        let (digit, left) = digits.iter().find_map(|&digit| Some((digit, without(digit)?)))?;
        let extent = match digit {
            Atom::Var(var) if var.kind == VarKind::Axis && axes.insert(var.id) => var.extent.clone(),
            Atom::Binary(Binary::Mod, inner, period) => range_of_digits(inner, axes).filter(|own| own == period)?,
            _ => return None,
        };
        digits.shift_remove(digit);
        (rest, range) = (left, range * extent);
    }
    Some(range)
}

/// `user`, with each of its `needs` worked out from the `source`'s own formulas. The source's writes are those of one row.
fn with_reductions(
    user: &Group,
    source: &Group,
    rows: &IndexSet<Row>,
    needs: &[Need],
    writing_row: Option<usize>,
    hint: Hint,
) -> Group {
    let mut joined = Group::new(user.parallel_axes(), user.reduced_axes());
    let (own, along, timings) = (joined.positions(), walk(user, source, hint), source.timings());
    let mut copier = Copier::new(user, &own);
    for (number, row) in rows.iter().enumerate() {
        let guarded = &mut |joined: &mut Group, id: NodeId, node: &Node| {
            let Kind::Read { buffer, index, guard } = node.kind.clone() else { return None };
            let moves = |expr: &Expr| (0..source.parallel).any(|axis| moves_along(expr, axis));
            let is_safe = !source.nodes[id].exprs().any(moves) && node.inputs().is_empty();
            (!is_safe).then(|| {
                joined.add(Kind::Read { buffer, index, guard: [&row.guard[..], &guard].concat() }, &[], node.dtype)
            })
        };
        let point = [&row.position[..], &along].concat();
        let mut reducing = Copier::new(source, &point);
        reducing.copy(&mut joined, &Vec::from_iter(source.reductions()), guarded);
        if writing_row == Some(number) {
            reducing.copy_writes(&mut joined, guarded);
        }
        for need in needs.iter().filter(|need| need.row == number) {
            let point = [&row.position[..], if need.along.is_empty() { &along } else { &need.along }].concat();
            let mut element = Copier::new(source, &point);
            (0..timings.len())
                .filter(|&id| !timings[id].varies)
                .for_each(|id| element.copies[id] = reducing.copies[id]);
            let mut value = element.copy(&mut joined, &[need.value], guarded)[0];
            if !row.guard.is_empty() {
                let exists = joined.add(Kind::Holds(row.guard.clone()), &[], DType::Bool);
                let zero = joined.constant(0, user.nodes[need.read].dtype);
                value = joined.map(ScalarOp::Select, &[exists, value, zero]);
            }
            copier.copies[need.read] = Some(value);
        }
    }
    copier.copy_writes(&mut joined, &mut |_, _, _| None);
    joined
}

/// The `source`'s position in its row at each point of `user`. Where both read a tensor, they then take it in the same order.
fn walk(user: &Group, source: &Group, hint: Hint) -> Vec<Expr> {
    let is_shared = |access: &&Access| source.read_buffers().any(|buffer| buffer == access.buffer);
    let (accesses, positions) = (user.main_accesses(hint), user.positions());
    let mut order = Vec::from_iter(user.parallel..user.axes.len());
    if let Some(shared) = accesses.iter().find(is_shared) {
        order.sort_by_key(|&axis| std::cmp::Reverse(shared.strides[axis]));
    }
    let digits = Vec::from_iter(order.iter().map(|&axis| positions[axis].clone()));
    row_major(&digits, &user.extents(&order)).unflatten(source.reduced_axes())
}
