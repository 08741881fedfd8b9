//! Which groups become one: those that can be [joined](super::join), if that is safe and worth it.

use std::collections::{BTreeMap, BTreeSet};

use primfuse_dialects::{Combine, Expr, Target};

use super::Refusal;
use super::doubts::OtherWay;
use super::folding::{MAX_FOLDED_PARTS, join_folded, only_stores};
use super::graph::{Graph, UnitId, Work};
use super::join::{Domain, join};
use super::rolls::rolled_back;
use crate::group::{Access, BufferId, Group, Hint, Kind, MINOR_ACCESS, Node, Write};
use crate::schedule::{has_tiles_of_sums, scans_again, serves_two_directions};

/// Larger groups cost more in compile time and registers than they save in traffic.
pub(super) const MAX_NODES: usize = 640;
/// Instructions an element. A node may stand for dozens, and LLVM's time and memory outgrow their number.
const MAX_INSTRUCTIONS: u32 = 1536;
/// Each buffer is an argument of the kernel, and each one that is read has loads in flight, which take registers.
const MAX_WRITES: usize = 256;
const MAX_BUFFERS: usize = 64;
/// A row that is too long to hold is read again in every pass.
const MAX_PASSES: usize = 4;
/// A row of up to so many elements stays in registers, or in the nearest cache, so it may take more.
const SHORT_ROW: i64 = 1024;
const MAX_PASSES_OF_SHORT_ROW: usize = 12;
/// A scan joins the reductions of rows that stay in a CPU's nearest cache, or in a GPU's registers.
const MAX_SCANNED_ROWS: [i64; 2] = [2048, 16384];
/// With this many reads of one large tensor, register tiles save more than joining a reduction does.
const MIN_WINDOW: usize = 8;
/// Half as many do in a group with this many nodes, most of which a tile shares or folds away.
const MIN_LARGE_NODES: usize = 64;
/// A kernel of several passes takes the sums of so many taps of a window.
const MAX_HELD_TAPS: usize = 9;
/// How many pairs of accesses to a common buffer, the largest first, may propose a common domain.
const MAX_DOMAINS: usize = 4;
/// How many of the latest readers of a buffer are tried as siblings.
const MAX_SIBLINGS: usize = 8;
/// Siblings further apart than this many opaque ops would keep a result alive too long.
const MAX_SIBLING_DISTANCE: usize = 4;

pub(super) type Reason = &'static str;

const STEP_BETWEEN: Reason = "another step has to run between them";

/// Merges the newest unit with its producers, and with groups that read what it reads, most bytes saved first.
pub(super) fn merge_with_neighbours(graph: &mut Graph, unit: UnitId) {
    let mut pending = candidates(graph, unit);
    let mut refused = Vec::new();
    while let Some(other) = pending.pop() {
        match try_merge(graph, other, unit) {
            Ok(merged) => {
                graph.absorb(other, unit);
                graph.set_group(unit, merged);
                // A unit that stood between two groups may now be a part of one.
                pending.extend(refused.drain(..).rev().map(|(other, _)| other));
            }
            Err(reason) => refused.push((other, reason)),
        }
    }
    for (other, reason) in refused {
        if graph.units[unit].predecessors.contains(&other) {
            let follows = |&step: &UnitId| {
                step != other
                    && (graph.units[step].predecessors.contains(&other) || graph.has_indirect_path(other, step))
            };
            let steps = graph.units[unit].predecessors.iter().copied().take(MAX_SIBLINGS);
            let between = steps.filter(|_| reason == STEP_BETWEEN).find(follows);
            let locate = |own: UnitId| graph.units[own].location.clone();
            let (producer, between) = (Some(locate(other)), between.map(locate));
            let refusal = Refusal { location: locate(unit), producer, between, reason: reason.into() };
            graph.refusals.push((other, refusal));
        }
    }
}

/// The groups worth trying, the best last.
fn candidates(graph: &Graph, unit: UnitId) -> Vec<UnitId> {
    let Some(group) = graph.group(unit) else { return Vec::new() };
    let accesses = group.accesses(&|size| graph.sizes.hint(size));
    let largest = accesses.iter().map(|access| access.bytes).max().unwrap_or(0);
    let mut savings: BTreeMap<UnitId, i64> = BTreeMap::new();
    for read in accesses.iter().filter(|access| !access.is_write) {
        let buffer = &graph.buffers[read.buffer];
        let is_near = |other: &UnitId| graph.units[unit].segment - graph.units[*other].segment <= MAX_SIBLING_DISTANCE;
        let readers = buffer.readers.iter().rev().take(MAX_SIBLINGS).map(|&reader| graph.resolve(reader));
        let siblings = readers.filter(is_near).filter(|_| read.bytes >= largest / MINOR_ACCESS);
        for other in graph.resolve_all(buffer.producers()).into_iter().chain(siblings) {
            if other != unit && graph.group(other).is_some() {
                let saved = savings.entry(other).or_default();
                *saved = saved.saturating_add(read.bytes);
            }
        }
    }
    let mut candidates: Vec<UnitId> = savings.keys().copied().collect();
    candidates.sort_by_key(|other| savings[other]);
    candidates
}

fn try_merge(graph: &Graph, other: UnitId, unit: UnitId) -> Result<Group, Reason> {
    // After earlier merges, either one may be the producer.
    let (first, second) = if graph.units[unit].successors.contains(&other) { (unit, other) } else { (other, unit) };
    let (producer, consumer) = graph.group(first).zip(graph.group(second)).ok_or("one of them is not a group")?;
    if would_be_held_up(graph, (first, producer), (second, consumer))
        || would_be_held_up(graph, (second, consumer), (first, producer))
    {
        return Err("a larger step needs it sooner");
    }
    join_groups(graph, (first, producer), (second, consumer))
}

/// Whether `early` makes a hoisted value from inputs alone, and in `late` would do so only after much other work. The
/// value's large users would then wait for that work, and could not share its pass. Beside a long reduction, a launch of
/// its own costs too little to run that risk.
fn would_be_held_up(graph: &Graph, (own, early): (UnitId, &Group), (other, late): (UnitId, &Group)) -> bool {
    let is_hoisted =
        |buffer: BufferId| graph.buffers[buffer].is_hoisted && early.writes.iter().any(|write| write.buffer == buffer);
    let is_large_user = || {
        let hoisted = late.nodes_that_read_from(is_hoisted);
        late.timings().iter().zip(hoisted).any(|(timing, is_hoisted)| timing.varies && is_hoisted)
    };
    !early.is_reduction()
        && graph.units[own].predecessors.is_empty()
        && early.writes.iter().any(|write| is_hoisted(write.buffer))
        && (late.is_reduction() || graph.units[other].predecessors.iter().any(|&before| before != own))
        && (!is_large_user() || late.is_reduction() && graph.is_worth_a_trial(other))
}

/// One group that does the work of two units, of which only the second may need the other's results.
pub(super) fn join_groups(
    graph: &Graph,
    (first, producer): (UnitId, &Group),
    (second, consumer): (UnitId, &Group),
) -> Result<Group, Reason> {
    let device = |unit: UnitId| if let Work::Group(_, device) = graph.units[unit].work { Some(device) } else { None };
    if device(first) != device(second) {
        return Err("they run on different devices");
    }
    if producer.is_nest() || consumer.is_nest() {
        return Err("nested products take only the work on their own scores and results along");
    }
    let hint = |size: &Expr| graph.sizes.hint(size);
    let on_gpu = device(first).is_some_and(|device| matches!(graph.targets.of(device), Target::Gpu(_)));
    // A GPU's points can add to memory as they go. A CPU would have to do all of them on one thread.
    let stays_alone = |unit: UnitId, other: &Group| {
        scattered_writes(graph, unit).any(|write| !(on_gpu && adds_to_a_constant(graph, write, other)))
    };
    if stays_alone(first, consumer) || stays_alone(second, producer) {
        return Err("a scatter must finish before its result is read");
    }
    if producer.nodes.len() + consumer.nodes.len() > MAX_NODES
        || producer.writes.len() + consumer.writes.len() > MAX_WRITES
    {
        return Err("the kernel would be too large");
    }
    let written: BTreeSet<BufferId> = plain_writes(producer).map(|write| graph.whole(write.buffer)).collect();
    let is_piecemeal = |buffer: usize| {
        producer.writes.iter().all(|write| write.buffer != buffer) || graph.buffers[buffer].writers.len() > 1
    };
    if consumer.read_buffers().any(|buffer| written.contains(&buffer) && is_piecemeal(buffer)) {
        return Err("its input is written in several parts");
    }
    if graph.has_indirect_path(first, second) || graph.has_indirect_path(second, first) {
        return Err(STEP_BETWEEN);
    }

    let points = |group: &Group| hint(&Expr::product(&group.axes));
    let larger = if points(producer) > points(consumer) { first } else { second };
    let overrules = |way| graph.overrules(way, larger);
    let attempt = |parts: [&Group; 2]| join_where_they_meet(parts, &written, on_gpu, &hint, &overrules);
    let rolled_back = |reason| {
        let merged = rolled_back(consumer, &written).and_then(|own| attempt([producer, &own]).ok());
        merged.filter(|_| !overrules(OtherWay::RollApart)).ok_or(reason)
    };
    let merged = attempt([producer, consumer]).or_else(rolled_back).or_else(|reason| {
        let is_needed = consumer.read_buffers().any(|buffer| written.contains(&buffer));
        // Tiles, columns and long rows that serve two directions are crowded enough with one part at a point.
        let has_room = |merged: &Group| {
            directions(merged, &hint) == 1
                || merged.is_reduction() && merged.has_short_rows(&hint) && !merged.is_columnwise(&hint)
        };
        let join = |parts: [&Group; 2]| attempt(parts).ok().filter(has_room);
        let pays = is_needed || share_much_of_their_traffic([producer, consumer], &hint);
        pays.then(|| join_folded([producer, consumer], &hint, &join)).flatten().ok_or(reason)
    })?;
    let has_tiles = |group: &Group| on_gpu && has_tiles_of_sums(group, &hint);
    if (has_tiles(producer) || has_tiles(consumer)) && !has_tiles(&merged) {
        return Err("its sums could no longer share their reads");
    }
    Ok(merged)
}

/// Joins two groups over the first domain that a common buffer proposes and that serves.
fn join_where_they_meet(
    [producer, consumer]: [&Group; 2],
    written: &BTreeSet<BufferId>,
    on_gpu: bool,
    hint: Hint,
    overrules: &dyn Fn(OtherWay) -> bool,
) -> Result<Group, Reason> {
    if disturbs_order(producer, consumer, true, on_gpu, hint) || disturbs_order(consumer, producer, false, on_gpu, hint)
    {
        return Err("a scan or a sort takes only work on its own elements along, and reductions of short rows");
    }
    let (own, theirs) = (producer.accesses(hint), consumer.accesses(hint));
    let mut shared: Vec<(&Access, &Access)> =
        own.iter().flat_map(|a| theirs.iter().filter(|b| b.buffer == a.buffer).map(move |b| (a, b))).collect();
    shared.sort_by_key(|(a, b)| std::cmp::Reverse((a.bytes.min(b.bytes), a.is_write)));
    let mut reason = "their shapes do not correspond";
    for (a, b) in shared.into_iter().take(MAX_DOMAINS) {
        let Some(domain) = Domain::shared((producer, a), (consumer, b)) else { continue };
        let shares_lines =
            || !a.is_write && domain.has_neighbours([a, b], hint) && overrules(OtherWay::NeighboursTogether);
        match join(producer, consumer, &domain, written, shares_lines)
            .map(|merged| without_short_turns(merged, hint))
            .and_then(|merged| check_worth(merged, [producer, consumer], on_gpu, hint, overrules))
        {
            Ok(merged) => return Ok(merged),
            Err(refusal) => reason = refusal,
        }
    }
    Err(reason)
}

/// Whether `ordered` has a scan or a sort that `other` cannot run with. A join keeps the order of the elements of a producer,
/// and of a row that has one axis.
fn disturbs_order(ordered: &Group, other: &Group, is_producer: bool, on_gpu: bool, hint: Hint) -> bool {
    let longest = MAX_SCANNED_ROWS[usize::from(on_gpu && !ordered.is_columnwise(hint))];
    let is_one_axis = |group: &Group| group.reduced_axes().len() == 1;
    let keeps_order = is_producer && ordered.has_sort() || is_one_axis(ordered) && is_one_axis(other);
    let fits = match other.is_reduction() {
        true => keeps_order && hint(&ordered.row_length()) <= longest && !other.has_dots(),
        false => other.rows() != ordered.rows() || ordered.reductions().next().is_some(),
    };
    ordered.is_ordered() && !fits
}

/// A reduction with a short axis of its rows in each point, if some access runs along that and another along the rest.
pub(super) fn without_short_turns(group: Group, hint: Hint) -> Group {
    if group.reduced_axes().len() < 2 || !only_stores(&group) {
        return group;
    }
    let (accesses, last) = (group.main_accesses(hint), group.axes.len() - 1);
    let inner: BTreeSet<usize> = accesses.iter().filter_map(Access::inner_axis).collect();
    // In a long row that would keep a variance that comes later from sharing the pass, so only a repeated read is worth it.
    let is_repeated = || accesses.iter().any(|own| own.strides[last] == 0 && own.inner_axis() == Some(last - 1));
    let may_fold =
        |axis: usize| group.has_short_rows(hint) || axis == last && group.has_only_plain_sums() && is_repeated();
    let fold = |axis: usize| {
        let fits = |&side: &i64| side <= MAX_FOLDED_PARTS && group.nodes.len() * side as usize <= MAX_NODES;
        let side = group.axes[axis].as_const().filter(fits).filter(|_| may_fold(axis) && !group.is_ordered())?;
        Some(group.folded(axis, side, true)?.normalized(hint))
    };
    let within_rows = || inner.range(group.parallel..).copied();
    within_rows().nth(1).and_then(|_| within_rows().rev().find_map(fold)).unwrap_or(group)
}

/// The writes that are not to bins, which become buffers only once the groups have joined.
fn plain_writes(group: &Group) -> impl Iterator<Item = &Write> {
    group.writes.iter().filter(|write| write.bins.is_none())
}

/// The writes by which a unit updates a buffer that an earlier one filled.
fn scattered_writes<'g>(graph: &'g Graph, unit: UnitId) -> impl Iterator<Item = &'g Write> {
    let overwrites = move |write: &&Write| {
        graph.buffers[write.buffer].writers.first().is_some_and(|&first| graph.resolve(first) != unit)
    };
    graph.group(unit).into_iter().flat_map(|group| &group.writes).filter(overwrites)
}

/// Whether `write` adds to a buffer that was filled with a constant, and that the `other` group leaves alone.
fn adds_to_a_constant(graph: &Graph, write: &Write, other: &Group) -> bool {
    let filler = graph.buffers[write.buffer].writers.first().and_then(|&first| graph.group(graph.resolve(first)));
    let mut touched = other.read_buffers().chain(plain_writes(other).map(|own| own.buffer));
    write.combine == Some(Combine::Sum)
        && filler.is_some_and(|fill| !fill.writes.is_empty() && fill.read_buffers().next().is_none())
        && touched.all(|buffer| graph.whole(buffer) != write.buffer)
}

/// How many axes some large access runs along.
pub(super) fn directions(group: &Group, hint: Hint) -> usize {
    group.main_accesses(hint).iter().filter_map(Access::inner_axis).collect::<BTreeSet<_>>().len()
}

/// Whether large accesses that move along several axes run along different ones. The indices of rows move along one.
fn transposes(group: &Group, hint: Hint) -> bool {
    let is_a_matrix = |access: &&Access| access.strides.iter().filter(|&&stride| stride != 0).count() > 1;
    group.main_accesses(hint).iter().filter(is_a_matrix).map(Access::inner_axis).collect::<BTreeSet<_>>().len() > 1
}

/// The large writes of a reduction that are made at every element of a row.
fn writes_of_elements(group: &Group, hint: Hint) -> impl Iterator<Item = Access> {
    let is_of_elements = |access: &Access| access.strides[group.parallel..].iter().any(|&stride| stride != 0);
    group.main_accesses(hint).into_iter().filter(move |access| access.is_write && is_of_elements(access))
}

/// Whether a reduction writes its elements in another direction than it walks them.
fn writes_across(group: &Group, hint: Hint) -> bool {
    let runs_across_rows = |write: Access| write.inner_axis().is_some_and(|axis| axis < group.parallel);
    writes_of_elements(group, hint).any(|write| runs_across_rows(write) != group.is_columnwise(hint))
}

/// How many axes a reduction writes its elements along.
fn write_directions(group: &Group, hint: Hint) -> usize {
    writes_of_elements(group, hint).filter_map(|write| write.inner_axis()).collect::<BTreeSet<_>>().len()
}

/// The most reads of one large tensor, but for the fields of a record, which no other point shares.
fn taps(group: &Group, hint: Hint) -> usize {
    let reads = Vec::from_iter(group.main_accesses(hint).into_iter().filter(|access| !access.is_write));
    let taps_like = |first: &Access| {
        let own = || reads.iter().filter(|other| other.buffer == first.buffer);
        let step = first.strides.iter().map(|stride| stride.abs()).filter(|&stride| stride > 0).min().unwrap_or(0);
        let is_field =
            |other: &Access| (&other.index - &first.index).as_const().is_some_and(|apart| apart.abs() < step);
        if own().all(|other| other.strides == first.strides && is_field(other)) { 1 } else { own().count() }
    };
    reads.iter().map(taps_like).max().unwrap_or(0)
}

/// Whether the large tensors that both groups access make a good part of their traffic.
fn share_much_of_their_traffic(groups: [&Group; 2], hint: Hint) -> bool {
    const MIN_BYTES: f64 = (1 << 16) as f64;
    const MIN_SHARE: f64 = 0.2;
    let [own, theirs] = groups.map(|group| {
        let accesses = group.main_accesses(hint);
        // The fields of a record add up, and the taps of a window do not.
        let fields = |access: &Access| {
            let count = accesses.iter().filter(|other| other.buffer == access.buffer).count() as i64;
            count.min(access.inner_axis().map_or(1, |axis| access.strides[axis]))
        };
        BTreeMap::from_iter(accesses.iter().map(|access| (access.buffer, access.bytes as f64 * fields(access) as f64)))
    });
    let shared: f64 = own.iter().filter_map(|(buffer, bytes)| Some(bytes.min(*theirs.get(buffer)?))).sum();
    shared >= MIN_BYTES.max(MIN_SHARE * own.values().chain(theirs.values()).sum::<f64>())
}

/// Whether some large access of the `parts` is one that they share, or no longer need.
fn saves_traffic(merged: &Group, parts: [&Group; 2], hint: Hint) -> bool {
    let bytes = |group: &Group| group.main_accesses(hint).iter().map(|access| access.bytes as f64).sum::<f64>();
    bytes(merged) < parts.into_iter().map(bytes).sum::<f64>()
}

pub(super) fn check_worth(
    merged: Group,
    [producer, consumer]: [&Group; 2],
    on_gpu: bool,
    hint: Hint,
    overrules: &dyn Fn(OtherWay) -> bool,
) -> Result<Group, Reason> {
    let buffers: BTreeSet<BufferId> = merged.read_buffers().collect();
    let cost = |node: &Node| if let Kind::Map { op, .. } = node.kind { op.cost() } else { 0 };
    let max_passes = if hint(&merged.row_length()) <= SHORT_ROW { MAX_PASSES_OF_SHORT_ROW } else { MAX_PASSES };
    if buffers.len() > MAX_BUFFERS
        || merged.nodes.iter().map(cost).sum::<u32>() > MAX_INSTRUCTIONS
        || merged.timings().iter().any(|timing| timing.level > max_passes)
    {
        return Err("the kernel would be too large");
    }
    // A CPU has too few rows in flight to hide the latency of several scans.
    if !on_gpu && merged.is_ordered() && scans_again(&merged) {
        return Err("the scan would run again in another pass");
    }
    let has_window = |group: &Group| {
        taps(group, hint) >= if group.nodes.len() >= MIN_LARGE_NODES { MIN_WINDOW / 2 } else { MIN_WINDOW }
    };
    if merged.is_reduction()
        && [producer, consumer].into_iter().any(|part| !part.is_reduction() && has_window(part))
        && !overrules(OtherWay::WindowInReduction)
    {
        return Err("in a reduction, the points of a window could not share their reads");
    }
    let needs_tiles = |part: &Group| only_stores(part) && (has_window(part) || transposes(&merged, hint));
    if !merged.is_reduction() && !only_stores(&merged) && [producer, consumer].into_iter().any(needs_tiles) {
        return Err("a scatter has no tiles for a window or a transpose");
    }
    if merged.reductions().count() > MAX_HELD_TAPS
        && !merged.has_only_plain_sums()
        && taps(&merged, hint) > MAX_HELD_TAPS
    {
        return Err("a row's passes could not hold all the taps of a window");
    }
    let needed = directions(&merged, hint);
    // As the sums of a square matrix's rows and of its columns would, which meet only in a vector.
    let adds_a_direction =
        [producer, consumer].iter().all(|part| part.is_reduction() && directions(part, hint) < needed);
    if adds_a_direction && !saves_traffic(&merged, [producer, consumer], hint) {
        return Err("they walk memory in different orders");
    }
    // A pointwise kernel can serve two directions in memory by a tile, and a reduction only if its rows are short.
    let has_tiles = || serves_two_directions(&merged, hint) || has_tiles_of_sums(&merged, hint);
    let served = if !merged.is_reduction() || needed == 2 && on_gpu && has_tiles() { 2 } else { 1 };
    let is_reduction_too = |group: &&Group| group.is_reduction() == merged.is_reduction();
    let parts = || [producer, consumer].into_iter().filter(is_reduction_too);
    // A read across a reduction can be copied first, but a write would fill a little of every sector.
    let is_worse = || {
        parts().all(|part| directions(part, hint) < needed)
            || writes_across(&merged, hint) && !parts().any(|part| writes_across(part, hint))
            || parts().all(|part| write_directions(part, hint).max(1) < write_directions(&merged, hint))
    };
    if needed > served && is_worse() && !overrules(OtherWay::OrdersTogether) {
        return Err("they walk memory in different orders");
    }
    Ok(merged)
}
