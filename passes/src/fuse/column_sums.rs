//! Sums down the columns of data that a row kernel already holds, as in a norm's weight gradients.
//!
//! The row kernel adds each row into one of a few *bins*, which are copies of the result, and what is left of the column
//! group only sums those. The data is then read once.
//!
//! The sums need not cross all the rows. The gradient of a scale that each sample has for all its tokens keeps the samples
//! apart, so a bin has a row for each.
//!
//! On a GPU the rows may also lie side by side, as the pixels of a norm over channels do. A vector of them adds to one bin.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use primfuse_dialects::{Combine, DType, Expr, Target, Targets, TensorType};

use super::folding::MAX_FOLDED_PARTS;
use super::graph::{Graph, Origin, UnitId, Work};
use super::merge::{directions, join_groups};
use super::private::row_major;
use crate::group::nest::moves_along;
use crate::group::{Access, Bins, BufferId, Copier, Group, Hint, Kind, Node, Write};
use crate::schedule::{holds_columns, may_relay, serves_two_directions};

/// A GPU block holds a row and its sums in registers.
pub(super) const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 64..=8192;
/// A GPU also takes rows of these lengths, if they are whole vectors.
const SHORT_ROW_LENGTHS: std::ops::Range<i64> = 16..64;
pub(super) const VECTOR_ELEMENTS: i64 = 8;
/// More sums would leave a thread no registers for its row.
const MAX_SUMS: usize = 5;
/// The threads of the row kernel that fit on a multiprocessor if it is light, and if not. Others would have to wait.
const RESIDENT_THREADS: [i64; 2] = [768, 512];
/// A light kernel has one sum, and moves up to so many bytes for each element.
const LIGHT_BYTES: i64 = 8;
/// With so many instructions an element, half as many rows again fill the last wave, unless they are longer than this.
const LONG_FORMULA: u32 = 64;
const MAX_CROWDED_LENGTH: i64 = 2048;
/// The elements of a row that each of those threads holds.
const THREAD_ELEMENTS: i64 = 16;
/// The same for each of several rows that lie side by side.
const SIDE_BY_SIDE_ELEMENTS: i64 = 8;
/// Enough for the threads of a large CPU to have one each.
const CPU_BINS: i64 = 32;
/// With fewer rows for each bin, or fewer bytes for each of its elements, the bins cost more traffic than they save.
const MIN_ROWS_A_BIN: i64 = 2;
const MIN_BYTES_A_SUM: i64 = 24;

pub(super) fn fold_column_sums(graph: &mut Graph, targets: &Targets) {
    // The first sum to join decides the batches, and a later one can have fewer but not more.
    let mut columns = Vec::from_iter(0..graph.units.len());
    columns.sort_by_cached_key(|&unit| Reverse(graph.group(unit).map(|group| graph.sizes.hint(&group.rows()))));
    for column in columns {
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

/// How many rows the machine works on at one time. Each needs a place of its own to add to.
fn rows_at_once(target: &Target, row_length: i64, is_light: bool, is_columnwise: bool) -> i64 {
    let Target::Gpu(gpu) = target else { return CPU_BINS };
    let threads = gpu.multiprocessors as i64 * RESIDENT_THREADS[usize::from(!is_light)];
    let elements = if is_columnwise { SIDE_BY_SIDE_ELEMENTS } else { THREAD_ELEMENTS };
    (threads * elements / (row_length as u64).next_power_of_two() as i64).max(1)
}

/// Whether a GPU's rows of this `length` can add to bins, if they run along memory.
pub(super) fn suits_bins(length: i64) -> bool {
    ROW_LENGTHS.contains(&length) || SHORT_ROW_LENGTHS.contains(&length) && length % VECTOR_ELEMENTS == 0
}

/// Whether the `rows`, of this `length`, can add to bins at little cost.
fn may_hold(target: &Target, rows: &Group, length: i64, hint: Hint) -> bool {
    match target {
        Target::Gpu(_) if rows.is_columnwise(hint) => length >= SHORT_ROW_LENGTHS.start && holds_columns(rows, hint),
        Target::Gpu(_) => suits_bins(length),
        Target::Cpu(_) => {
            let fills_vectors = |line: &Expr| hint(line) >= VECTOR_ELEMENTS;
            ROW_LENGTHS.contains(&length) && rows.normalized(hint).coalesced().axes.last().is_some_and(fills_vectors)
        }
    }
}

/// What a row group and a column group become.
struct Folded {
    /// With the sums in its bins, whose buffers are the next that the graph makes.
    rows: Group,
    /// What is left of the column group.
    rest: Group,
    /// The shape of those buffers, and the dtype of each.
    shape: [Expr; 2],
    dtypes: Vec<DType>,
}

impl Folded {
    /// A lone bin is the whole sum, so it may lie where what is left would only copy it to.
    fn skip_copies(&mut self, graph: &Graph) {
        let source = |write: &Write| {
            let Kind::Read { buffer, index, .. } = &self.rest.nodes[write.value].kind else { return None };
            let is_plain = graph.whole(write.buffer) == write.buffer && write.combine.is_none();
            (is_plain && *buffer >= graph.buffers.len() && *index == write.index).then_some(*buffer)
        };
        let sources: Option<Vec<BufferId>> = self.rest.writes.iter().map(source).collect();
        let Some(sources) = sources.filter(|own| BTreeSet::from_iter(own).len() == own.len()) else { return };
        for (copy, source) in self.rest.writes.iter().zip(sources) {
            let bins = self.rows.writes.iter_mut().filter(|write| write.buffer == source);
            bins.for_each(|write| write.buffer = copy.buffer);
        }
        self.rest = Group::default();
    }
}

/// `rows` and `columns` are the groups of those units, of which one may be folded to the other's points.
fn joined(
    graph: &Graph,
    target: &Target,
    (row, rows): (UnitId, &Group),
    (column, columns): (UnitId, &Group),
) -> Option<Folded> {
    let (unfolded, hint) = (graph.group(column)?, |size: &Expr| graph.sizes.hint(size));
    let (first_buffer, dtypes) =
        (graph.buffers.len(), Vec::from_iter(columns.reductions().map(|sum| columns.nodes[sum].dtype)));
    let mut parts = [(row, rows), (column, &contributions(columns, first_buffer))];
    // The column group may have taken in a value that the rows need too, as an activation's gradient is.
    if graph.units[column].successors.contains(&row) {
        (!rows.is_ordered()).then_some(())?;
        parts.reverse();
    }
    let mut merged = join_groups(graph, parts[0], parts[1]).ok()?;
    let (new, earlier): (Vec<&Write>, Vec<&Write>) =
        merged.writes.iter().filter(|write| write.bins.is_some()).partition(|write| write.buffer >= first_buffer);
    let (length, column_number) = (merged.row_length().as_const()?, new.first()?.index.clone());
    let is_as_it_was = earlier.is_empty() || merged.row_length() == rows.row_length() && merged.rows() == rows.rows();
    // A thread keeps the sums of all the columns that its points take.
    let parts = (dtypes.len() / unfolded.reductions().count()).max(1) as i64;
    let fits = may_hold(target, &merged, length, &hint)
        && length * parts <= *ROW_LENGTHS.end()
        && (earlier.is_empty() || new.len() + earlier.len() <= MAX_SUMS);
    (fits && is_as_it_was && new.len() == dtypes.len()).then_some(())?;

    let (bins, place) = match earlier.first() {
        Some(write) => (Bins::new(&merged, write.bins? as i64, &write.index), write.index.clone()),
        None => {
            // Where each point of a row takes several columns, each of those has sums of its own.
            let (sums, moved) = (unfolded.reductions().count(), bytes_of_a_point(&merged, &hint));
            let is_light = sums == 1 && moved <= LIGHT_BYTES * parts;
            // With very many sums, a thread holds fewer elements.
            let crowding = if dtypes.len() > MAX_SUMS { dtypes.len() as i64 / 2 } else { 1 };
            let at_once = rows_at_once(target, length * parts.max(crowding), is_light, rows.is_columnwise(&hint));
            let is_long =
                merged.nodes.iter().map(Node::cost).sum::<u32>() >= LONG_FORMULA && length <= MAX_CROWDED_LENGTH;
            let at_once = if is_long && matches!(target, Target::Gpu(_)) { at_once * 3 / 2 } else { at_once };
            let bins = new_bins(&merged, &column_number, at_once, &hint);
            let (positions, axes) = (merged.positions(), axes_of_bin(&merged, &bins));
            let place =
                row_major(&Vec::from_iter(axes.iter().map(|&axis| positions[axis].clone())), &merged.extents(&axes));
            (bins, place)
        }
    };
    let fewest_rows = (MIN_BYTES_A_SUM / bytes_of_a_point(unfolded, &hint).max(4)).max(MIN_ROWS_A_BIN) * bins.count;
    let keeps_more = bins.summed_axes.iter().any(|&axis| moves_along(&column_number, axis));
    (hint(&bins.rows_of_batch(&merged)) >= fewest_rows && !keeps_more).then_some(())?;

    let rest = sum_of_bins(columns, &merged, &bins, [&place, &column_number], first_buffer)?.normalized(&hint);
    for write in merged.writes.iter_mut().filter(|write| write.buffer >= first_buffer) {
        (write.index, write.bins) = (place.clone(), Some(bins.count as usize));
    }
    (merged.is_columnwise(&hint) == rows.is_columnwise(&hint)).then_some(())?;
    Some(Folded { shape: [bins.count.into(), bins.size(&merged)], rows: merged, rest, dtypes })
}

fn bytes_of_a_point(group: &Group, hint: Hint) -> i64 {
    group.main_accesses(hint).iter().map(|access| access.dtype.size() as i64).sum()
}

/// Bins in which so many of the group's `rows` can add to the column with this number at one time.
fn new_bins(group: &Group, column_number: &Expr, rows: i64, hint: Hint) -> Bins {
    let bins = Bins::new(group, 1, column_number);
    Bins { count: (rows / hint(&bins.batches(group)).max(1)).max(1), ..bins }
}

/// The axes that the places in a bin run along.
fn axes_of_bin(group: &Group, bins: &Bins) -> Vec<usize> {
    bins.batch_axes.iter().copied().chain(group.parallel..group.axes.len()).collect()
}

fn fold(graph: &mut Graph, targets: &Targets, row: UnitId, column: UnitId) -> Option<()> {
    let (Work::Group(rows, device), columns) = (&graph.units[row].work, graph.group(column)?) else { return None };
    let (device, hint) = (*device, |size: &Expr| graph.sizes.hint(size));
    // A read that runs across the rows may be copied into their order. That pays if one of the two would copy it anyway.
    let target = targets.of(device);
    let is_copied =
        || directions(columns, &hint) > 1 || matches!(target, Target::Cpu(_)) || !serves_two_directions(rows, &hint);
    let is_relayed = |access: &Access| {
        may_relay(rows, access, rows.axes.len() - 1, target) && !rows.is_columnwise(&hint) && is_copied()
    };
    let runs_along_rows =
        |access: &Access| access.inner_axis().is_some_and(|axis| axis >= rows.parallel) || is_relayed(access);
    let needs_sums = |write: &Write| write.per_row && rows.read_buffers().any(|read| read == graph.whole(write.buffer));
    let times = |[own, other]: [&Group; 2]| Expr::product(&own.axes).exact_div(&Expr::product(&other.axes))?.as_const();
    let of_columns = times([columns, rows]);
    let parts = of_columns.or_else(|| times([rows, columns]).filter(|_| rows.has_only_plain_sums()))?;
    let is_side_by_side = || matches!(target, Target::Gpu(_)) && rows.is_columnwise(&hint) && !rows.is_ordered();
    let holds_rows =
        rows.is_reduction() && (rows.main_accesses(&hint).iter().all(runs_along_rows) || is_side_by_side());
    if !holds_rows || rows.has_sort() || parts > MAX_FOLDED_PARTS || columns.writes.iter().any(needs_sums) {
        return None;
    }
    let join = |rows: &Group, columns: &Group| joined(graph, target, (row, rows), (column, columns));
    let mut folded = match of_columns {
        Some(..=1) => join(rows, columns)?,
        Some(_) => columns.folds(parts, &hint).find_map(|folded| join(rows, &folded))?,
        None => rows.folds(parts, &hint).find_map(|folded| join(&folded, columns))?,
    };
    folded.skip_copies(graph);
    let Folded { rows: merged, rest, shape, dtypes } = folded;

    for dtype in dtypes {
        graph.add_buffer(TensorType::new(dtype, shape.clone(), device).contiguous(), Origin::Fresh);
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
        let writers = graph.resolve_all(&graph.buffers[whole].writers).into_iter();
        graph.buffers[whole].writers = writers.filter(|writer| ![column, row].contains(writer)).chain([row]).collect();
    }
    graph.set_group(row, merged);
    graph.set_group(column, rest);
    Some(())
}

/// The column group's work at each element, as a pointwise group that adds each summand to its column in a buffer of its own.
fn contributions(columns: &Group, first_buffer: usize) -> Group {
    let mut pointwise = Group { parallel: columns.axes.len(), ..columns.clone() };
    pointwise.writes.retain(|write| !write.per_row);
    let column_number = row_major(&columns.positions()[..columns.parallel], columns.parallel_axes());
    for (buffer, sum) in (first_buffer..).zip(columns.reductions()) {
        let write = Write::new(buffer, column_number.clone(), columns.nodes[sum].operands[0], false);
        pointwise.writes.push(Write { combine: Some(Combine::Sum), bins: Some(1), ..write });
    }
    pointwise.pruned()
}

/// The group that finishes the sums of `columns`. Each point of `rows` adds to a `place` in its bin, and belongs to the
/// column with that number.
fn sum_of_bins(
    columns: &Group,
    rows: &Group,
    bins: &Bins,
    [place, column_number]: [&Expr; 2],
    first_buffer: usize,
) -> Option<Group> {
    let (kept, summed): (Vec<usize>, Vec<usize>) =
        axes_of_bin(rows, bins).into_iter().partition(|&axis| moves_along(column_number, axis));
    (rows.count(&kept) == columns.rows()).then_some(())?;
    let reduced = [vec![bins.count.into()], rows.extents(&summed)].concat();
    let is_reduction = Expr::product(&reduced) != 1;
    let mut rest = Group::new(&rows.extents(&kept), if is_reduction { &reduced } else { &[] });
    let (mut own, mut point) = (rest.positions(), vec![Expr::ZERO; rows.axes.len()]);
    let bin = if is_reduction { own.remove(rest.parallel) } else { Expr::ZERO };
    kept.iter().chain(&summed).zip(own).for_each(|(&axis, at)| point[axis] = at);
    let [place, column_number] = [place, column_number].map(|expr| Copier::new(rows, &point).expr(expr));

    let mut positions = column_number.unflatten(columns.parallel_axes());
    positions.resize(columns.axes.len(), Expr::ZERO);
    let mut copier = Copier::new(columns, &positions);
    for (buffer, sum) in (first_buffer..).zip(columns.reductions()) {
        let node = &columns.nodes[sum];
        let partial = rest.read(buffer, &bin * bins.size(rows) + &place, node.dtype);
        copier.copies[sum] =
            Some(if is_reduction { rest.add(node.kind.clone(), &[partial], node.dtype) } else { partial });
    }
    for write in columns.writes.iter().filter(|write| write.per_row) {
        let write = copier.copy_write(&mut rest, write, &mut |_, _, _| None);
        rest.writes.push(Write { per_row: is_reduction, ..write });
    }
    Some(rest)
}
