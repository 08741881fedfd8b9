//! Moves constant offsets from a group's indices into its pointers, so that groups which differ in them share code.
//!
//! Only whole multiples of the storage's alignment move. The rest stays in the index, so a scheduler knows as much
//! about alignment as before, and a thousand slices make at most as many kernels as a vector has lanes.

use primfuse_dialects::{Expr, Layout, TensorType};
use rustc_hash::FxHashMap;

use super::graph::Graph;
use crate::group::{BufferId, Copier, Group, Kind, Node};
use crate::schedule::STORAGE_ALIGNMENT;

/// For each buffer whose pointer has moved, by how many elements.
pub(super) type Starts = FxHashMap<BufferId, i64>;

/// The group with each buffer's indices counted from near the first that it uses. `None` if nothing moves.
pub(super) fn rebased(graph: &Graph, group: &Group) -> Option<(Group, Starts)> {
    let reads = group.nodes.iter().filter_map(|node| match &node.kind {
        Kind::Read { buffer, index, .. } => Some((*buffer, index)),
        _ => None,
    });
    let mut starts = Starts::default();
    for (buffer, index) in reads.chain(group.writes.iter().map(|write| (write.buffer, &write.index))) {
        let lanes = STORAGE_ALIGNMENT / graph.buffers[buffer].ty.dtype.size() as i64;
        let start = constant_floor(index).unwrap_or(0) / lanes * lanes;
        starts.entry(buffer).and_modify(|least| *least = start.min(*least)).or_insert(start);
    }
    starts.retain(|&buffer, start| *start > 0 && elements_from(&graph.buffers[buffer].ty, *start).is_some());
    if starts.is_empty() {
        return None;
    }
    let mut moved = Group::new(group.parallel_axes(), group.reduced_axes());
    Copier::new(group, &group.positions()).copy_writes(&mut moved, &mut |moved: &mut Group, _, node: &Node| {
        let Kind::Read { buffer, index, guard } = &node.kind else { return None };
        let kind = Kind::Read { buffer: *buffer, index: index - *starts.get(buffer)?, guard: guard.clone() };
        Some(moved.add(kind, &[], node.dtype))
    });
    for write in &mut moved.writes {
        write.index = &write.index - starts.get(&write.buffer).copied().unwrap_or(0);
    }
    Some((moved, starts))
}

/// A positive constant that `index` is provably never below.
fn constant_floor(index: &Expr) -> Option<i64> {
    let least = (index.constant() > 0).then(|| index.lower_bound())??;
    (least.constant() > 0 && (&least - least.constant()).is_non_negative()).then(|| least.constant())
}

/// How many elements a buffer spans from `start` on, if that is provably at least one.
pub(super) fn elements_from(ty: &TensorType, start: i64) -> Option<Expr> {
    let rest = Layout::reach(&ty.shape, &ty.layout.as_ref()?.strides) + 1 - start;
    let is_inside = ty.shape.iter().chain([&rest]).all(|size| (size - 1).is_non_negative());
    is_inside.then_some(rest)
}
