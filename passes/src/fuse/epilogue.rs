//! Moves a product into the pointwise groups that use it, where merging could not.
//!
//! Merging needs each element read at the point that wrote it. But a rotary embedding pairs element `d` with `d + 32`, a
//! gate pairs the halves of one product, and a cache is written by a scatter. Such a user computes the elements itself
//! instead, each as a sum of its own. That is done only if no sum is then computed twice, for which the user may have to
//! take both halves of an axis at each point.

use std::collections::BTreeSet;

use primfuse_dialects::Expr;

use super::graph::{Graph, UnitId};
use super::private::{private_readers, writer_of};
use crate::group::{BufferId, Copier, Group, Hint, Kind, Node, Write, fold_constants};

/// More sums than this in one kernel leave no registers for their weights.
const MAX_DOTS: usize = 4;

pub(super) fn move_products_to_users(graph: &mut Graph) {
    for product in 0..graph.units.len() {
        if let Some(users) = users_with_product(graph, product) {
            graph.dissolve(product, users);
        }
    }
}

fn users_with_product(graph: &Graph, unit: UnitId) -> Option<Vec<(UnitId, Group)>> {
    let (product, hint) = (graph.group(unit)?, |size: &Expr| graph.sizes.hint(size));
    let ([write], dots) = (&product.writes[..], product.as_product(&hint)?.dots.len()) else { return None };
    let (mut users, mut computed) = (Vec::new(), 0_i64);
    for reader in private_readers(graph, unit)? {
        let user = graph.group(reader).filter(|user| !user.is_reduction())?;
        user.writes.iter().all(|write| write.combine.is_none()).then_some(())?;
        let halved = (0..user.axes.len()).filter_map(|axis| with_both_halves(user, axis));
        let sums = |user: &Group| {
            distinct_reads(user, write.buffer).map(|reads| (hint(&user.rows()).saturating_mul(reads as i64), reads))
        };
        let ((sums, reads), user) = [user.clone()]
            .into_iter()
            .chain(halved)
            .filter_map(|user| Some((sums(&user)?, user)))
            .min_by_key(|(cost, _)| *cost)?;
        computed = computed.saturating_add(sums);
        (reads * dots <= MAX_DOTS).then_some(())?;
        let joined = with_sums(&user, product, write, &hint)?;
        let (before, after) = (product.as_product(&hint)?, joined.as_product(&hint)?);
        (joined.count(&after.few) == product.count(&before.few)).then_some(())?;
        users.push((reader, joined));
    }
    (computed <= hint(&product.rows())).then_some(users)
}

/// How many elements of `buffer` a point reads, if it always reads them.
fn distinct_reads(user: &Group, buffer: BufferId) -> Option<usize> {
    let mut indices = BTreeSet::new();
    for node in &user.nodes {
        if let Kind::Read { buffer: own, index, guard } = &node.kind
            && *own == buffer
        {
            guard.is_empty().then(|| indices.insert(index))?;
        }
    }
    Some(indices.len())
}

/// The group with each point doing the work of two, half of `axis` apart. Choices between the halves are gone.
fn with_both_halves(group: &Group, axis: usize) -> Option<Group> {
    let half = group.axes[axis].as_const().filter(|extent| extent % 2 == 0)? / 2;
    let mut axes = group.axes.clone();
    axes[axis] = half.into();
    let mut halved = Group::new(&axes, &[]);
    for offset in [0, half] {
        let mut positions = halved.positions();
        positions[axis] = &positions[axis] + offset;
        Copier::new(group, &positions).copy_writes(&mut halved, &mut fold_constants);
    }
    Some(halved.pruned())
}

/// The user as a reduction, in which each read of the product's result is that result's own formula.
fn with_sums(user: &Group, product: &Group, write: &Write, hint: Hint) -> Option<Group> {
    let mut joined = Group::new(&user.axes, product.reduced_axes());
    let own = joined.positions();
    let (row, along) = own.split_at(joined.parallel);
    let mut failed = false;
    Copier::new(user, row).copy_writes(&mut joined, &mut |joined: &mut Group, _, node: &Node| {
        let Kind::Read { index, .. } = Some(&node.kind).filter(|_| node.buffer() == Some(write.buffer))? else {
            return None;
        };
        let positions = writer_of(product, write, index, hint).map(|row| [&row, along].concat());
        failed |= positions.is_none();
        Some(Copier::new(product, &positions?).copy(joined, &[write.value], &mut |_, _, _| None)[0])
    });
    joined.writes.iter_mut().for_each(|write| write.per_row = true);
    (!failed).then(|| joined.normalized(hint))
}
