//! Joining two groups into one, where they touch the same elements at the same points.
//!
//! A producer over `[6]` writes `t[i]`. A consumer over `[2]` rows of `[3]` sums `t[3*r + k]`.
//!
//! 1. Each walks `t` from its largest stride to its smallest: the producer as `[6]`, the consumer as `[2, 3]`.
//! 2. [`refine`] cuts both lists into common factors, `[2, 3]`. In that [`Domain`], the producer's `i` is `3*r + k`.
//! 3. [`join`] copies both groups there. The read of `t[3*r + k]` now has the index of the write, so it becomes the
//!    written value. A read of `t[(3*r + k + 1) % 6]` would need another thread's element, and the merge would be refused.
//! 4. If nothing else reads `t`, a later pass drops the write.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Expr, Layout, VarKind};

use super::merge::Reason;
use crate::group::{Access, BufferId, Copier, Group, Hint, Kind, Node};

/// The elements of a record whose fields share a line of memory, or two.
const MAX_RECORD: i64 = 32;

/// Axes that refine those of two groups.
pub(super) struct Domain {
    empty: Group,
    /// For the producer and the consumer: each of its axes over the new ones.
    positions: [Vec<Expr>; 2],
    /// For each: whether it is pointwise over the rows of the other.
    per_row: [bool; 2],
}

impl Domain {
    /// Pairs up axes in the order in which each group's access walks their common buffer.
    pub fn shared(producer: (&Group, &Access), consumer: (&Group, &Access)) -> Option<Self> {
        let sides = [producer, consumer];
        let host = usize::from(!producer.0.is_reduction() && consumer.0.is_reduction());
        let (host_group, guest_group) = (sides[host].0, sides[1 - host].0);
        let over_rows =
            host_group.is_reduction() && !guest_group.is_reduction() && guest_group.rows() == host_group.rows();
        let walk = |(group, access): (&Group, &Access), axes: usize| {
            let mut order: Vec<usize> = (0..axes.min(group.axes.len())).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(access.strides[axis]));
            order
        };
        let host_order = walk(sides[host], if over_rows { host_group.parallel } else { usize::MAX });
        let mut pieces = refine((host_group, &host_order), (guest_group, &walk(sides[1 - host], usize::MAX)))?;
        let is_reduced = |piece: &Piece| piece.host >= host_group.parallel;
        let agrees =
            |piece: &Piece| piece.guest.is_none_or(|guest| (guest >= guest_group.parallel) == is_reduced(piece));
        if guest_group.is_reduction() && !pieces.iter().all(agrees) {
            return None;
        }
        let unpaired = host_order.len()..host_group.axes.len();
        pieces.extend(unpaired.map(|axis| Piece { extent: host_group.axes[axis].clone(), host: axis, guest: None }));

        let mut by_host: Vec<usize> = (0..pieces.len()).collect();
        by_host.sort_by_key(|&piece| pieces[piece].host);
        let axes: Vec<Expr> = by_host.iter().map(|&piece| pieces[piece].extent.clone()).collect();
        let (parallel, reduced) = axes.split_at(pieces.iter().filter(|piece| !is_reduced(piece)).count());
        let mut along = vec![Expr::ZERO; pieces.len()];
        by_host.iter().enumerate().for_each(|(axis, &piece)| along[piece] = Expr::axis(axis, &axes[axis]));
        // Where one runs backwards, as after a flip, the guest turns round.
        let is_turned = |piece: &Piece| {
            let falls = |side: usize, axis: usize| sides[side].1.backwards >> axis & 1;
            !guest_group.is_ordered()
                && piece.guest.is_some_and(|guest| falls(1 - host, guest) != falls(host, piece.host))
        };
        let positions = |side: usize| {
            let at = |piece: &Piece, at: &Expr| {
                if side != host && is_turned(piece) { &piece.extent - 1 - at } else { at.clone() }
            };
            let position = |axis: usize| {
                let own = |piece: &(&Piece, &Expr)| {
                    if side == host { piece.0.host == axis } else { piece.0.guest == Some(axis) }
                };
                let (extents, indices): (Vec<Expr>, Vec<Expr>) = pieces
                    .iter()
                    .zip(&along)
                    .filter(own)
                    .map(|(piece, own)| (piece.extent.clone(), at(piece, own)))
                    .unzip();
                Expr::dot(&indices, &Layout::contiguous(&extents).strides)
            };
            (0..sides[side].0.axes.len()).map(position).collect()
        };
        let per_row = [0, 1].map(|side| over_rows && side != host);
        Some(Self { empty: Group::new(parallel, reduced), positions: [0, 1].map(positions), per_row })
    }

    /// Whether a point away from the edges finds both of these reads nearly in one place, as it does beside a small roll.
    pub fn has_neighbours(&self, reads: [&Access; 2], hint: Hint) -> bool {
        let in_middle = |expr: &Expr, axes: &dyn Fn(usize) -> Option<i64>| {
            expr.evaluate(&|atom| match atom {
                Atom::Var(var) => (var.kind == VarKind::Axis).then(|| axes(var.id))?,
                _ => Some(hint(&atom.clone().into())),
            })
        };
        let middle = |axis: usize| Some(hint(&self.empty.axes[axis]) * 3 / 7);
        let address =
            |side: usize| in_middle(&reads[side].index, &|axis| in_middle(&self.positions[side][axis], &middle));
        address(0).zip(address(1)).is_some_and(|(own, other)| own.abs_diff(other) <= MAX_RECORD as u64)
    }
}

/// A factor of one axis of each group.
struct Piece {
    extent: Expr,
    host: usize,
    guest: Option<usize>,
}

/// Cuts two lists of axes with one product into common factors, outermost first.
fn refine(host: (&Group, &[usize]), guest: (&Group, &[usize])) -> Option<Vec<Piece>> {
    let stack = |(group, order): (&Group, &[usize])| {
        order.iter().map(|&axis| (axis, group.axes[axis].clone())).collect::<Vec<_>>()
    };
    let (mut hosts, mut guests) = (stack(host), stack(guest));
    let mut pieces = Vec::new();
    while let Some((host, host_extent)) = hosts.pop() {
        let (guest, guest_extent) = guests.pop()?;
        let extent = if host_extent == guest_extent {
            host_extent
        } else if let Some(rest) = host_extent.exact_div(&guest_extent) {
            hosts.push((host, rest));
            guest_extent
        } else {
            guests.push((guest, guest_extent.exact_div(&host_extent)?));
            host_extent
        };
        pieces.push(Piece { extent, host, guest: Some(guest) });
    }
    pieces.reverse();
    guests.is_empty().then_some(pieces)
}

/// Both groups over `domain`, with the consumer taking the producer's values instead of reading them back. If they have no
/// element in common, `shares_lines` decides.
pub(super) fn join(
    producer: &Group,
    consumer: &Group,
    domain: &Domain,
    written: &BTreeSet<BufferId>,
    shares_lines: impl FnOnce() -> bool,
) -> Result<Group, Reason> {
    let mut merged = producer.remapped(domain.empty.clone(), &domain.positions[0]);
    let (produced, producer_nodes) = (merged.writes.len(), merged.nodes.len());
    let (mut mismatched, mut shares) = (false, false);
    Copier::new(consumer, &domain.positions[1]).copy_writes(&mut merged, &mut |merged: &mut Group, _, node: &Node| {
        let Kind::Read { buffer, index, .. } = &node.kind else { return None };
        let source = merged.writes[..produced].iter().find(|write| write.buffer == *buffer && write.index == *index);
        mismatched |= source.is_none() && written.contains(buffer);
        shares = shares
            || source.is_some()
            || merged.nodes.get_index_of(node).is_some_and(|id| id < producer_nodes)
            || merged.nodes.iter().take(producer_nodes).any(|other| is_of_the_record(other, *buffer, index));
        source.map(|write| write.value)
    });
    for (position, write) in merged.writes.iter_mut().enumerate() {
        write.per_row |= domain.per_row[usize::from(position >= produced)];
    }
    if mismatched || !(shares || shares_lines()) {
        Err("it needs elements that other threads produce")
    } else {
        Ok(merged)
    }
}

/// Whether `node` reads another field of the short record that `index` is in, and so the same line of memory.
fn is_of_the_record(node: &Node, buffer: BufferId, index: &Expr) -> bool {
    let Kind::Read { buffer: own_buffer, index: own, .. } = &node.kind else { return false };
    let length = index.terms().iter().map(|term| term.coefficient.saturating_abs()).min().unwrap_or(0);
    *own_buffer == buffer
        && length <= MAX_RECORD
        && (own - index).as_const().is_some_and(|distance| distance.saturating_abs() < length)
}
