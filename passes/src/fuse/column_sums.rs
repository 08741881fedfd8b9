//! Sums down the columns of data that a row kernel already holds, as in a norm's weight gradients.
//!
//! The row kernel adds each row into one of a few *bins*, which are copies of the result, and what is left of the column
//! group only sums those. The data is then read once.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Combine, Expr, Layout, Target, Targets, TensorType, VarKind};

use super::graph::{Graph, Origin, UnitId, Work};
use super::merge::{MAX_FOLDED_PARTS, join_groups};
use crate::group::{Access, Copier, Group, Write};

/// A GPU block holds a row and its sums in registers.
pub(super) const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 64..=8192;
/// The threads of the row kernel that fit on a multiprocessor with one sum. Further sums take registers, and so threads.
const RESIDENT_THREADS: [i64; 2] = [768, 512];
/// The elements of a row that each of those threads holds.
const THREAD_ELEMENTS: i64 = 16;
/// Enough for the threads of a large CPU to have one each.
const CPU_BINS: i64 = 32;
/// With fewer rows for each bin, the bins cost more traffic than they save.
const MIN_ROWS_A_BIN: i64 = 6;

pub(super) fn fold_column_sums(graph: &mut Graph, targets: &Targets) {
    for column in 0..graph.units.len() {
        let Some(group) = graph.group(column).filter(|group| group.has_only_plain_sums()) else { continue };
        let reads = group.main_accesses(&|size| graph.sizes.hint(size));
        let users = reads
            .iter()
            .map(|access| &graph.buffers[access.buffer])
            .flat_map(|buffer| [&buffer.writers, &buffer.readers]);
        let neighbours: BTreeSet<UnitId> = users.flat_map(|units| graph.resolve_all(nearest(units, column))).collect();
        _ = neighbours.into_iter().filter(|&row| row != column).find_map(|row| fold(graph, targets, row, column));
    }
}

/// The entries around `unit` in a list that rises, or nearly so.
fn nearest(units: &[UnitId], unit: UnitId) -> &[UnitId] {
    const REACH: usize = 32;
    let middle = units.partition_point(|&other| other < unit);
    &units[middle.saturating_sub(REACH)..units.len().min(middle + REACH)]
}

/// A GPU gets a bin for each row that its threads hold at one time.
fn bins_for(target: &Target, row_length: i64, sums: usize) -> i64 {
    let Target::Gpu(gpu) = target else { return CPU_BINS };
    let threads = gpu.multiprocessors as i64 * RESIDENT_THREADS[usize::from(sums > 1)];
    (threads * THREAD_ELEMENTS / (row_length as u64).next_power_of_two() as i64).max(1)
}

/// The row group with the column group's sums in its bins, what is left of the column group, and the bins.
fn joined(graph: &Graph, target: &Target, row: UnitId, column: UnitId, columns: &Group) -> Option<(Group, Group, i64)> {
    let (rows, hint) = (graph.group(row)?, |size: &Expr| graph.sizes.hint(size));
    let length = columns.rows().as_const().filter(|length| ROW_LENGTHS.contains(length))?;
    let unfolded = graph.group(column)?;
    let elements = hint(&unfolded.rows()).max(hint(&rows.row_length()));
    let bins = bins_for(target, elements, unfolded.reductions().count());
    (hint(&rows.rows()) >= MIN_ROWS_A_BIN * bins).then_some(())?;
    let first_buffer = graph.buffers.len();
    let mut parts = [(row, rows), (column, &contributions(columns, first_buffer, bins))];
    // The column group may have taken in a value that the rows need too, as an activation's gradient is.
    if graph.units[column].successors.contains(&row) {
        (!rows.has_scan()).then_some(())?;
        parts.reverse();
    }
    let merged = join_groups(graph, parts[0], parts[1]).ok().filter(|merged| merged.row_length() == length)?;
    let is_parallel =
        |atom: &Atom| matches!(atom, Atom::Var(var) if var.kind == VarKind::Axis && var.id < merged.parallel);
    let crosses_rows = |write: &Write| write.bins.is_some() && write.index.contains(is_parallel);
    (!merged.writes.iter().any(crosses_rows)).then(|| (merged, sum_of_bins(columns, first_buffer, bins), bins))
}

fn fold(graph: &mut Graph, targets: &Targets, row: UnitId, column: UnitId) -> Option<()> {
    let (Work::Group(rows, device), columns) = (&graph.units[row].work, graph.group(column)?) else { return None };
    let (device, hint) = (*device, |size: &Expr| graph.sizes.hint(size));
    let runs_along_rows = |access: &Access| access.inner_axis().is_some_and(|axis| axis >= rows.parallel);
    let needs_sums = |write: &Write| write.per_row && rows.read_buffers().any(|read| read == graph.whole(write.buffer));
    let crosses = rows.is_reduction() && columns.row_length() == rows.rows();
    if !crosses || !rows.main_accesses(&hint).iter().all(runs_along_rows) || columns.writes.iter().any(needs_sums) {
        return None;
    }
    // Where each point of a row takes several columns, each of those has sums of its own.
    let parts = columns.rows().exact_div(&rows.row_length()).and_then(|parts| parts.as_const());
    let folds = parts.filter(|parts| (2..=MAX_FOLDED_PARTS).contains(parts)).map(|parts| columns.folds(parts, &hint));
    let folds = folds.into_iter().flatten().filter(|folded| folded.row_length() == rows.rows());
    let join = |columns: Group| joined(graph, targets.of(device), row, column, &columns);
    let (merged, rest, bins) = std::iter::once(columns.clone()).chain(folds).find_map(join)?;

    for sum in rest.reductions() {
        let ty = TensorType::new(rest.nodes[sum].dtype, [bins.into(), rest.rows()], device);
        graph.add_buffer(ty.contiguous(), Origin::Fresh);
    }
    for before in graph.units[column].predecessors.clone().into_iter().filter(|&before| before != row) {
        graph.add_edge(before, row);
    }
    if graph.units[column].successors.remove(&row) {
        let refusals = std::mem::take(&mut graph.refusals).into_iter();
        graph.refusals = refusals.filter(|(producer, _)| graph.resolve(*producer) != column).collect();
    }
    graph.units[row].predecessors.remove(&column);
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
fn contributions(columns: &Group, first_buffer: usize, bins: i64) -> Group {
    let mut pointwise = Group { parallel: columns.axes.len(), ..columns.clone() };
    pointwise.writes.retain(|write| !write.per_row);
    for (buffer, sum) in (first_buffer..).zip(columns.reductions()) {
        let write =
            Write::new(buffer, column_number(columns, &columns.positions()), columns.nodes[sum].operands[0], false);
        pointwise.writes.push(Write { combine: Some(Combine::Sum), bins: Some(bins as usize), ..write });
    }
    pointwise.pruned()
}

fn sum_of_bins(columns: &Group, first_buffer: usize, bins: i64) -> Group {
    let mut rest = Group::new(columns.parallel_axes(), &[bins.into()]);
    let mut positions = rest.positions();
    let index = &positions[rest.parallel] * rest.rows() + column_number(columns, &positions);
    positions.resize(columns.axes.len(), Expr::ZERO);
    let mut copier = Copier::new(columns, &positions);
    for (buffer, sum) in (first_buffer..).zip(columns.reductions()) {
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
