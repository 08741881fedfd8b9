//! Results that take the place of an operand which nothing needs afterwards.
//!
//! This lowers the peak of memory, and a store to a line that has just been read is cheaper than one to a cold line.

use primfuse_dialects::{Expr, Layout, Prim, TensorType, Value};

use super::graph::{Graph, Origin, UnitId, Work};
use crate::copies::is_library_call;
use crate::group::{BufferId, Group, Kind, Write};

/// How the program uses one buffer, its parts included.
#[derive(Clone, Default)]
struct Usage {
    readers: Vec<UnitId>,
    writes: usize,
    /// Whether the caller, or an op that may keep it, can tell that it changes.
    is_observable: bool,
}

pub(super) fn overwrite_dead_operands(graph: &mut Graph, donated_inputs: &[usize]) {
    let mut usages = usages(graph, donated_inputs);
    for unit in 0..graph.units.len() {
        for position in 0..graph.group(unit).map_or(0, |group| group.writes.len()) {
            let Some(operand) = dead_operand(graph, &usages, unit, position) else { continue };
            let Work::Group(group, _) = &mut graph.units[unit].work else { continue };
            let result = std::mem::replace(&mut group.writes[position].buffer, operand);
            graph.buffers[result].origin = Origin::Part { whole: operand, offset: Expr::ZERO };
            usages[operand].is_observable = true;
        }
    }
}

fn usages(graph: &Graph, donated_inputs: &[usize]) -> Vec<Usage> {
    let mut usages = vec![Usage::default(); graph.buffers.len()];
    let body = &graph.function.body;
    let buffer_of = |value: &Value| Some(graph.whole(graph.homes[value.index()].as_ref()?.buffer));
    let kept = body.params.iter().enumerate().filter(|(position, _)| donated_inputs.binary_search(position).is_err());
    let updated = body.ops.iter().filter(|op| op.kind == Prim::WriteBack.into()).map(|op| &op.operands[0]);
    let mut observed: Vec<BufferId> =
        kept.map(|(_, param)| param).chain(updated).chain(&body.results).filter_map(buffer_of).collect();

    for (unit, own) in graph.units.iter().enumerate() {
        match &own.work {
            Work::Group(group, _) => {
                group.read_buffers().for_each(|buffer| usages[graph.whole(buffer)].readers.push(unit));
                group.writes.iter().for_each(|write| usages[graph.whole(write.buffer)].writes += 1);
            }
            Work::Opaque(op) if is_library_call(op) => {
                op.operands.iter().filter_map(buffer_of).for_each(|buffer| usages[buffer].readers.push(unit));
            }
            Work::Opaque(op) => observed.extend(op.operands.iter().chain(&op.results).filter_map(buffer_of)),
            Work::Capture(home, _) => observed.push(graph.whole(home.buffer)),
            Work::Join | Work::Merged(_) => {}
        }
    }
    observed.iter().for_each(|&buffer| usages[buffer].is_observable = true);
    usages
}

/// A buffer that the write at `position` of the group `unit` may go to instead of its own.
fn dead_operand(graph: &Graph, usages: &[Usage], unit: UnitId, position: usize) -> Option<BufferId> {
    let group = graph.group(unit)?;
    let write = &group.writes[position];
    let result = &graph.buffers[write.buffer];
    let is_plain = !write.per_row && write.combine.is_none() && write.bins.is_none();
    // What the program returns stays a tensor of its own, whose memory the caller may supply.
    let own = &usages[write.buffer];
    if !is_plain || !matches!(result.origin, Origin::Fresh) || own.writes != 1 || own.is_observable {
        return None;
    }
    group.read_buffers().find(|&operand| {
        let usage = &usages[operand];
        !usage.is_observable
            && have_equal_room(&graph.buffers[operand].ty, &result.ty)
            && reads_only_what_it_overwrites(group, operand, write)
            && usage.readers.iter().rev().all(|&reader| reader == unit || surely_precedes(graph, reader, unit))
    })
}

fn have_equal_room(left: &TensorType, right: &TensorType) -> bool {
    let is_dense = |ty: &TensorType| {
        let Some(layout) = &ty.layout else { return false };
        layout.offset == 0 && Layout::reach(&ty.shape, &layout.strides) + 1 == ty.numel()
    };
    (left.dtype, left.device) == (right.dtype, right.device)
        && left.numel() == right.numel()
        && is_dense(left)
        && is_dense(right)
}

fn reads_only_what_it_overwrites(group: &Group, operand: BufferId, write: &Write) -> bool {
    group.nodes.iter().all(|node| match &node.kind {
        Kind::Read { buffer, index, .. } if *buffer == operand => *index == write.index,
        _ => true,
    })
}

/// Whether `unit` waits for `earlier` already, as far as their neighbours show: opaque ops run in order. A new edge
/// could keep two groups from sharing a launch.
fn surely_precedes(graph: &Graph, earlier: UnitId, unit: UnitId) -> bool {
    let is_opaque = |unit: &UnitId| matches!(graph.units[*unit].work, Work::Opaque(_));
    let awaited = &graph.units[unit].predecessors;
    let next_opaque = std::iter::once(earlier).chain(graph.units[earlier].successors.iter().copied()).find(is_opaque);
    let last_opaque = awaited.iter().rev().copied().find(is_opaque);
    awaited.contains(&earlier) || next_opaque.zip(last_opaque).is_some_and(|(next, last)| next <= last)
}
