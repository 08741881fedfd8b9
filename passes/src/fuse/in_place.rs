//! Write-backs: straight into the input where no thread can still need the old value, and by a copy otherwise.

use std::ops::Range;

use primfuse_dialects::{Expr, Layout, OpKind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Graph, Home, UnitId, WriteBack};
use crate::group::{BufferId, Copier, Group, Kind, Node, Write};

pub(super) fn resolve_write_backs(graph: &mut Graph) {
    let write_backs = std::mem::take(&mut graph.write_backs);
    let mut by_input: FxHashMap<BufferId, Vec<&WriteBack>> = FxHashMap::default();
    write_backs.iter().for_each(|write_back| by_input.entry(write_back.target.buffer).or_default().push(write_back));
    let independent: FxHashSet<BufferId> =
        by_input.iter().filter(|(_, updates)| are_independent(graph, updates)).map(|(&input, _)| input).collect();
    let mut copies = Vec::new();
    let lent = lent_buffers(graph);
    for write_back in &write_backs {
        let input = write_back.target.buffer;
        if lent.contains(&input) {
            graph.buffers[input].readers = (0..graph.units.len()).collect();
        }
        let may_go_in_place = independent.contains(&input) && !lent.contains(&input);
        match may_go_in_place.then(|| first_writer_if_safe(graph, write_back)).flatten() {
            Some(writer) => redirect(graph, write_back, writer),
            None => copies.push(write_back),
        }
    }
    copies.into_iter().for_each(|write_back| add_copy(graph, write_back));
}

/// The elements of its input, from the first to past the last, that a write-back may change.
fn span(graph: &Graph, WriteBack { source, target, .. }: &WriteBack) -> Range<Expr> {
    target.offset.clone()..&target.offset + Layout::reach(&graph.buffers[*source].ty.shape, &target.strides) + 1
}

fn may_touch(index: &Expr, span: &Range<Expr>) -> bool {
    !(index - &span.start).is_negative() && !(index - &span.end).is_non_negative()
}

/// Whether the updates of one input lie apart, as the layers' parts of one cache do, so that their order is free.
fn are_independent(graph: &Graph, updates: &[&WriteBack]) -> bool {
    /// Each update is held against each reader.
    const MAX_PAIRS: usize = 1 << 18;
    let mut spans: Vec<Range<Expr>> = updates.iter().map(|update| span(graph, update)).collect();
    spans.sort_by_key(|span| graph.sizes.hint(&span.start));
    let precedes = |first: &Range<Expr>, next: &Range<Expr>| {
        (&next.start - &first.end).is_non_negative() && (&next.start - &first.start).is_non_negative()
    };
    let readers = graph.buffers[updates[0].target.buffer].readers.len();
    updates.len() == 1
        || updates.len() * readers <= MAX_PAIRS && spans.windows(2).all(|pair| precedes(&pair[0], &pair[1]))
}

/// The buffers of which an opaque op may have returned a view. Any later unit may read through that.
fn lent_buffers(graph: &Graph) -> FxHashSet<BufferId> {
    let mut lent = FxHashSet::default();
    for op in &graph.function.body.ops {
        let OpKind::Aten(call) = &op.kind else { continue };
        let Some(effects) = &call.effects else { continue };
        let bases = (0..op.results.len()).filter_map(|result| effects.viewed_by(result));
        lent.extend(bases.filter_map(|base| Some(graph.homes[op.operands[base].index()].as_ref()?.buffer)));
    }
    lent
}

/// The units that may read what a write-back overwrites.
fn old_readers(graph: &Graph, write_back: &WriteBack) -> Vec<UnitId> {
    let (input, span) = (write_back.target.buffer, span(graph, write_back));
    let touches = |node: &Node| matches!(&node.kind, Kind::Read { buffer, index, .. } if *buffer == input && may_touch(index, &span));
    let readers = graph.resolve_all(&graph.buffers[input].readers).into_iter();
    readers.filter(|&reader| graph.group(reader).is_none_or(|group| group.nodes.iter().any(touches))).collect()
}

fn first_writer_if_safe(graph: &Graph, write_back @ WriteBack { source, target, .. }: &WriteBack) -> Option<UnitId> {
    let writer = graph.resolve(*graph.buffers[*source].writers.first()?);
    let group = graph.group(writer)?;
    let write = group.writes.iter().find(|write| write.buffer == *source)?;
    let waits =
        |reader: UnitId| graph.units[writer].successors.contains(&reader) || graph.has_indirect_path(writer, reader);
    if old_readers(graph, write_back).into_iter().any(|reader| reader != writer && waits(reader)) {
        return None;
    }
    // Each thread may read only the element that it overwrites. A row's one writer must also be its only reader.
    let shared_roots = group.writes.iter().filter(|write| !write.per_row).flat_map(Write::inputs);
    let reductions = group.nodes.iter().filter(|node| matches!(node.kind, Kind::Reduce { .. })).flat_map(Node::inputs);
    let read_by_whole_row = group.needed_by(shared_roots.chain(reductions), |_| false);
    let span = span(graph, write_back);
    let is_safe = |(id, node): (usize, &Node)| match &node.kind {
        Kind::Read { buffer, index, .. } if *buffer == target.buffer && may_touch(index, &span) => {
            *index == &write.index + &target.offset && !(write.per_row && read_by_whole_row[id])
        }
        _ => true,
    };
    group.nodes.iter().enumerate().all(is_safe).then_some(writer)
}

/// Makes every use of the write-back's own buffer a use of the input.
fn redirect(graph: &mut Graph, write_back @ WriteBack { source, target, .. }: &WriteBack, writer: UnitId) {
    for reader in old_readers(graph, write_back).into_iter().filter(|&reader| reader != writer) {
        graph.add_edge(reader, writer);
    }
    let buffer = &graph.buffers[*source];
    for unit in graph.resolve_all(&[&buffer.writers[..], &buffer.readers].concat()) {
        if let super::graph::Work::Capture(home, _) = &mut graph.units[unit].work {
            *home = Home { buffer: target.buffer, offset: &home.offset + &target.offset, ..home.clone() };
        }
        let Some(group) = graph.group(unit) else { continue };
        let mut moved = Group::new(group.parallel_axes(), group.reduced_axes());
        Copier::new(group, &group.positions()).copy_writes(&mut moved, &mut |moved: &mut Group, _, node: &Node| {
            match &node.kind {
                Kind::Read { buffer, index, guard } if buffer == source => {
                    let kind =
                        Kind::Read { buffer: target.buffer, index: index + &target.offset, guard: guard.clone() };
                    Some(moved.add(kind, &[], node.dtype))
                }
                _ => None,
            }
        });
        for write in moved.writes.iter_mut().filter(|write| write.buffer == *source) {
            (write.buffer, write.index) = (target.buffer, &write.index + &target.offset);
        }
        // What remains of copying a scatter's base is nothing.
        let nodes = &moved.nodes;
        moved.writes.retain(|write| {
            let unchanged = Kind::Read { buffer: write.buffer, index: write.index.clone(), guard: Vec::new() };
            write.combine.is_some() || nodes[write.value].kind != unchanged
        });
        graph.set_group(unit, moved.pruned());
    }
}

fn add_copy(graph: &mut Graph, WriteBack { source, target, location }: &WriteBack) {
    let ty = graph.buffers[*source].ty.clone();
    if ty.numel() == 0 {
        return;
    }
    let mut group = Group::new(&ty.shape, &[]);
    let index = Expr::dot(&group.positions(), &target.strides);
    let value = group.read(*source, index.clone(), ty.dtype);
    group.writes.push(Write::new(target.buffer, index + &target.offset, value, false));
    let copy = graph.add_group(group.normalized(&|size| graph.sizes.hint(size)), ty.device, location);
    // Any later copy to this input follows this one, and so the readers too.
    for reader in std::mem::take(&mut graph.buffers[target.buffer].readers) {
        graph.add_edge(graph.resolve(reader), copy);
    }
}
