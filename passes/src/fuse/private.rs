//! What it takes for a group's readers to compute its results themselves.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Expr, Layout, VarKind};

use super::graph::{Graph, Origin, UnitId};
use crate::group::{Group, Hint, Write};

/// Each reader is tried, so a tensor that very many read is left alone.
const MAX_READERS: usize = 16;

/// The units that read the results of the group `unit`, if there are some and nothing else can see those results.
pub(super) fn private_readers(graph: &Graph, unit: UnitId) -> Option<BTreeSet<UnitId>> {
    let mut readers = BTreeSet::new();
    for write in &graph.group(unit).filter(|group| !group.is_nest())?.writes {
        let buffer = &graph.buffers[write.buffer];
        let is_private = matches!(buffer.origin, Origin::Fresh) && !buffer.escapes && buffer.writers.len() == 1;
        (is_private && write.combine.is_none() && buffer.readers.len() <= MAX_READERS).then_some(())?;
        let still_reads = |&reader: &UnitId| {
            graph.group(reader).is_none_or(|group| group.read_buffers().any(|own| own == write.buffer))
        };
        readers.extend(graph.resolve_all(&buffer.readers).into_iter().filter(still_reads));
    }
    let writes = &graph.group(unit)?.writes;
    let is_written_back =
        || graph.write_backs.iter().any(|back| writes.iter().any(|write| write.buffer == back.source));
    (!readers.is_empty() && !is_written_back()).then_some(readers)
}

/// The point of `group`, or the row if it writes once for each, whose `write` goes to `index`.
pub(super) fn writer_of(group: &Group, write: &Write, index: &Expr, hint: Hint) -> Option<Vec<Expr>> {
    let (accesses, own) = (group.accesses(hint), group.positions());
    let strides = &accesses.iter().find(|access| access.is_write && access.buffer == write.buffer)?.strides;
    let mut order: Vec<usize> = (0..if write.per_row { group.parallel } else { group.axes.len() }).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
    let extents = group.extents(&order);
    let is_dense = write.index == row_major(&order.iter().map(|&axis| own[axis].clone()).collect::<Vec<_>>(), &extents);
    let uses_data = index.contains(|atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Data));
    (is_dense && !uses_data).then_some(())?;
    let mut positions = vec![Expr::ZERO; order.len()];
    order.iter().zip(index.unflatten(&extents)).for_each(|(&axis, at)| positions[axis] = at);
    Some(positions)
}

pub(super) fn row_major(positions: &[Expr], extents: &[Expr]) -> Expr {
    Expr::dot(positions, &Layout::contiguous(extents).strides)
}
