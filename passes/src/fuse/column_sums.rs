//! Sums down the columns of data that a row kernel already holds, as in a norm's weight gradients.
//!
//! The row kernel adds each row into one of a few copies of the result, and what is left of the column group only sums
//! those copies. The data is then read once.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Combine, Device, Expr, Layout, Reduction, TensorType, VarKind};

use super::graph::{Graph, Origin, StepId, Work};
use super::merge::join_groups;
use crate::group::{Access, Copier, Group, Kind, NodeId, Reducer, Write};

/// A GPU block holds a row and its sums in registers.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 64..=8192;
/// A GPU gets as many copies as its threads hold at one time. Each further sum takes registers, and so threads.
const GPU_MULTIPROCESSORS: i64 = 132;
const GPU_THREAD_ELEMENTS: i64 = 16;
const CPU_SLOTS: i64 = 32;
/// With fewer rows for each copy, the copies cost more traffic than they save.
const MIN_ROWS_A_SLOT: i64 = 6;

pub(super) fn fold_column_sums(graph: &mut Graph) {
    for column in 0..graph.steps.len() {
        let Some(group) = graph.group(column).filter(|group| has_only_plain_sums(group)) else { continue };
        let reads = group.main_accesses(&|size| graph.sizes.hint(size));
        let users = reads
            .iter()
            .map(|access| &graph.buffers[access.buffer])
            .flat_map(|buffer| [&buffer.writers, &buffer.readers]);
        let neighbours: BTreeSet<StepId> = users.flat_map(|steps| graph.resolve_all(nearest(steps, column))).collect();
        _ = neighbours.into_iter().filter(|&row| row != column).find_map(|row| fold(graph, row, column));
    }
}

/// The entries around `step` in a list that rises, or nearly so.
fn nearest(steps: &[StepId], step: StepId) -> &[StepId] {
    const REACH: usize = 32;
    let middle = steps.partition_point(|&other| other < step);
    &steps[middle.saturating_sub(REACH)..steps.len().min(middle + REACH)]
}

fn sums(group: &Group) -> impl Iterator<Item = NodeId> {
    (0..group.nodes.len()).filter(|&id| matches!(group.nodes[id].kind, Kind::Reduce { .. }))
}

/// Whether one pass of float sums is all the reducing that a group does, with no element waiting for them.
fn has_only_plain_sums(group: &Group) -> bool {
    let timings = group.timings();
    let plain_sum = Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), part: 0 };
    let is_plain =
        |id: NodeId| group.nodes[id].kind == plain_sum && group.nodes[id].dtype.is_float() && timings[id].level == 1;
    let is_early = |write: &Write| write.slots.is_none() && (write.per_row || timings[write.value].level == 0);
    sums(group).next().is_some() && sums(group).all(is_plain) && group.writes.iter().all(is_early)
}

fn fold(graph: &mut Graph, row: StepId, column: StepId) -> Option<()> {
    let (Work::Group(rows, device), columns) = (&graph.steps[row].work, graph.group(column)?) else { return None };
    let (device, hint) = (*device, |size: &Expr| graph.sizes.hint(size));
    let length = rows.row_length().as_const().filter(|length| ROW_LENGTHS.contains(length))?;
    let resident = GPU_MULTIPROCESSORS * if sums(columns).count() == 1 { 768 } else { 512 };
    let slots = if device == Device::Cpu {
        CPU_SLOTS
    } else {
        resident * GPU_THREAD_ELEMENTS / (length as u64).next_power_of_two() as i64
    };
    let runs_along_rows = |access: &Access| access.inner_axis().is_some_and(|axis| axis >= rows.parallel);
    let crosses = columns.rows() == length
        && columns.row_length() == rows.rows()
        && hint(&rows.rows()) >= MIN_ROWS_A_SLOT * slots;
    if !crosses
        || !rows.main_accesses(&hint).iter().all(runs_along_rows)
        || graph.steps[column].successors.contains(&row)
    {
        return None;
    }

    let first_buffer = graph.buffers.len();
    let merged = join_groups(graph, (row, rows), (column, &contributions(columns, first_buffer, slots))).ok()?;
    let is_parallel =
        |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id < merged.parallel);
    if merged.writes.iter().any(|write| write.slots.is_some() && write.index.contains(is_parallel)) {
        return None;
    }
    let rest = sum_of_slots(columns, first_buffer, slots);
    for dtype in sums(columns).map(|sum| columns.nodes[sum].dtype).collect::<Vec<_>>() {
        graph.add_buffer(TensorType::new(dtype, [slots.into(), length.into()], device).contiguous(), Origin::Fresh);
    }
    for before in graph.steps[column].predecessors.clone().into_iter().filter(|&before| before != row) {
        graph.add_edge(before, row);
    }
    graph.add_edge(row, column);
    for buffer in merged.read_buffers().collect::<BTreeSet<_>>() {
        graph.buffers[buffer].readers.push(row);
    }
    for write in &merged.writes {
        let whole = graph.whole(write.buffer);
        let writers = graph.resolve_all(&graph.buffers[whole].writers).into_iter().filter(|&writer| writer != column);
        graph.buffers[whole].writers = writers.chain([row]).collect();
    }
    graph.set_group(row, merged);
    graph.set_group(column, rest);
    Some(())
}

fn column_number(columns: &Group, positions: &[Expr]) -> Expr {
    Expr::dot(&positions[..columns.parallel], &Layout::contiguous(columns.parallel_axes()).strides)
}

/// The column group's work at each element, as a pointwise group that adds each summand into a buffer of its own.
fn contributions(columns: &Group, first_buffer: usize, slots: i64) -> Group {
    let mut pointwise = Group { parallel: columns.axes.len(), ..columns.clone() };
    pointwise.writes.retain(|write| !write.per_row);
    for (buffer, sum) in (first_buffer..).zip(sums(columns)) {
        let write =
            Write::new(buffer, column_number(columns, &columns.positions()), columns.nodes[sum].operands[0], false);
        pointwise.writes.push(Write { combine: Some(Combine::Sum), slots: Some(slots as usize), ..write });
    }
    pointwise.pruned()
}

fn sum_of_slots(columns: &Group, first_buffer: usize, slots: i64) -> Group {
    let mut rest = Group::new(columns.parallel_axes(), &[slots.into()]);
    let mut positions = rest.positions();
    let index = &positions[rest.parallel] * rest.rows() + column_number(columns, &positions);
    positions.resize(columns.axes.len(), Expr::ZERO);
    let mut copier = Copier::new(columns, &positions);
    for (buffer, sum) in (first_buffer..).zip(sums(columns)) {
        let node = &columns.nodes[sum];
        let partial = rest.read(buffer, index.clone(), node.dtype);
        copier.copies[sum] = Some(rest.add(node.kind.clone(), &[partial], node.dtype));
    }
    for write in columns.writes.iter().filter(|write| write.per_row) {
        let write = copier.copy_write(&mut rest, write, &mut |_, _, _| None);
        rest.writes.push(write);
    }
    rest
}
