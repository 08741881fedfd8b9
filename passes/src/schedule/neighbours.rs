//! Register tiles of neighbouring points, where those have reads or arithmetic in common.
//!
//! The group is copied once for each place in the tile, and equal nodes are one node. For `y[h] = x[h] + x[h+1] + x[h+2]`
//! with a tile of 4 along `h`, the copies read `x[4*t]` to `x[4*t + 5]`: six reads for four results instead of twelve.
//! Nothing here knows of windows. The same count finds a factor that the three components of a force share, and the
//! two phases of an upsampling, whose weights turn into constants.
//!
//! The tile grows one axis at a time, for as long as a point gets cheaper and memory is not what it waits for.
//! On a GPU, [`faster_tile`] may then replace it by one next to it.

use std::collections::BTreeSet;

use primfuse_dialects::{Expr, Target};

use super::cpu;
use super::facts::Facts;
use super::gpu::{faster_tile, is_clearly_faster, waits_for_memory, wins_a_trial};
use super::job::Job;
use crate::group::nest::moves_along;
use crate::group::{Access, BufferId, Copier, Group, Kind, Node, fold_constants};

/// The reads of one tensor that make a window.
const MIN_TAPS: usize = 3;
/// An axis this short goes into the tile whole, even the one that lanes would run along.
const MAX_WHOLE_AXIS: i64 = 4;
const MAX_POINTS: i64 = 16;
/// A CPU has few registers, and follows only a few streams through memory.
const MAX_CPU_POINTS: i64 = 4;
/// With so many reads at a point, arithmetic bounds it, and twice the points keep its units busier.
const MANY_READS: usize = 48;
/// Reads and sums take registers, on a CPU and on a GPU. A group that has many reads may have half as many again.
const MAX_READS: [usize; 2] = [64, 160];
const MAX_SUMS: usize = 12;
/// A tile with so few has the registers to grow fourfold.
const FEW_READS: usize = 32;
/// Larger kernels take LLVM too long.
pub(super) const MAX_NODES: usize = 1400;
/// In instructions: the access, its address and its guard.
const READ_COST: f64 = 4.0;
/// The same for a small tensor, such as a bias, whose address is simple and whose data is in the nearest cache.
const MINOR_READ_COST: f64 = 1.5;
/// What a node costs if it is the same in all lanes, or if it is about positions and will mostly fold away.
const UNIFORM_SHARE: f64 = 0.25;
/// Up to this many instructions for each byte, a kernel waits for memory.
pub(super) const INSTRUCTIONS_A_BYTE: f64 = 3.0;
/// A larger tile must bring the cost of a point below this share.
const WORTHWHILE: f64 = 0.87;
/// The points that keep a multiprocessor busy, and that repay a CPU for the longer compilation.
pub(super) const POINTS_TO_FILL: i64 = 8 << 10;

pub(super) fn with_shared_neighbours(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let is_one_pass =
        || group.writes.iter().all(|write| write.per_row) && group.timings().iter().all(|timing| timing.level <= 1);
    if job.accumulates_in_memory() || group.has_dots() {
        return scattered_records(job, facts);
    }
    let points = facts.hint(&Expr::product(&group.axes));
    let fewest = POINTS_TO_FILL * facts.multiprocessors();
    let on_cpu = if group.read_buffers().count() < MANY_READS { MAX_CPU_POINTS } else { 2 * MAX_CPU_POINTS };
    let most_points = (points / fewest).min(if facts.is_gpu() { MAX_POINTS } else { on_cpu });
    if let Some(sides) = narrow_columns(job, facts).filter(|sides| sides.iter().product::<i64>() <= most_points) {
        return Some(Job::new(tiled(group, &sides, facts)));
    } else if group.is_reduction() && !is_one_pass() {
        return None;
    }
    let interleaved = interleaved_side(job, facts).filter(|&side| side <= most_points);
    let usual = best_tile(job, interleaved, most_points, facts);
    if interleaved.is_some() && job.is_worth_a_trial(facts) && !group.is_reduction() {
        let plain = best_tile(job, None, most_points, facts);
        let [own, other] = [&plain, &usual].map(|tile| std::slice::from_ref(tile.as_ref().unwrap_or(job)));
        if wins_a_trial(own, other, facts) {
            return plain;
        }
    }
    usual
}

/// The tile that grows from a point, or from all of an `interleaved` last axis of that extent, unless none pays.
fn best_tile(job: &Job, interleaved: Option<i64>, most_points: i64, facts: &Facts) -> Option<Job> {
    let (group, enough) = (&job.group, INSTRUCTIONS_A_BYTE * job.bytes_moved(facts));
    let mut sides = vec![1; group.parallel];
    let mut best = match interleaved {
        Some(side) => {
            sides[group.parallel - 1] = side;
            Tile::measure(Job::new(tiled(group, &sides, facts)), sides, facts)
        }
        None => Tile::measure(Job::new(group.clone()), sides, facts),
    };
    let most_reads = MAX_READS[usize::from(facts.is_gpu())].max(best.job.group.read_buffers().count() * 3 / 2);
    let mut axes = sharing_axes(group);
    while best.cost > enough {
        let mut larger = Vec::new();
        axes.retain(|&axis| {
            // A dilated window shares nothing with the next one, but does with the one after. A longer side may also
            // fit an odd extent better.
            let is_ragged = !facts.always_divides(2 * best.sides[axis], &group.axes[axis]);
            let looks_further =
                best.sides[axis] == 1 || is_ragged && best.job.group.read_buffers().count() <= FEW_READS;
            let mut tiles = [2, 4]
                .into_iter()
                .map_while(|factor| best.grown(job, axis, factor, facts))
                .take_while(|sides| sides.iter().product::<i64>() <= most_points)
                .take(if whole_side(group, axis).is_none() && looks_further { 2 } else { 1 })
                .map(|sides| Tile::measure(Job::new(tiled(group, &sides, facts)), sides, facts))
                .peekable();
            let is_untried = tiles.peek().is_none();
            let paying =
                tiles.take_while(|tile| tile.fits(most_reads)).find(|tile| tile.cost <= WORTHWHILE * best.cost);
            is_untried || paying.map(|tile| larger.push(tile)).is_some()
        });
        let Some(tile) = larger.into_iter().rev().min_by(|left, right| left.cost.total_cmp(&right.cost)) else { break };
        best = tile;
    }
    let (sides, tile) = faster_tile(job, &best.job, &best.sides, most_points, facts).unwrap_or((best.sides, best.job));
    // A tile may spoil the accesses by more than it saves.
    let is_needless = || shares_only_small_reads(job, &tile, &sides, facts) && waits_for_memory(job, facts);
    (sides.iter().any(|&side| side > 1)
        && !is_needless()
        && !is_clearly_faster(std::slice::from_ref(job), &tile, facts))
    .then_some(tile)
}

/// A CPU's scatter of rows too short for a vector, with a row at each point. It then reads and checks each index once, and
/// waits for the rows of all its lanes together.
fn scattered_records(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let last = group.axes.len().checked_sub(1).filter(|&last| last > 0 && !group.is_reduction() && !facts.is_gpu())?;
    let side = whole_side(group, last).filter(|&side| side < MAX_WHOLE_AXIS)?;
    let are_rows = group.writes.iter().all(|write| moves_along(&write.index, last));
    let fits = group.nodes.len() * side as usize <= MAX_NODES;
    (are_rows && fits).then(|| Job::new(tiled(group, &[vec![1; last], vec![side]].concat(), facts)))
}

/// Whether each point of a tile still makes all its large accesses, and in the same vectors.
fn shares_only_small_reads(job: &Job, tile: &Job, sides: &[i64], facts: &Facts) -> bool {
    let (own, points) = (job.main_accesses(facts), sides.iter().product::<i64>() as usize);
    sides.last() == Some(&1)
        && own.iter().all(|access| access.strides.last() == Some(&1) && !access.needs_data())
        && tile.main_accesses(facts).len() == points * own.len()
}

/// The parallel axes worth trying: short ones, and those that some read does not follow or is one of several along.
fn sharing_axes(group: &Group) -> Vec<usize> {
    let moves = group.axes_of_nodes();
    let reads: Vec<(BufferId, u128)> =
        group.nodes.iter().zip(moves).filter_map(|(node, moves)| Some((node.buffer()?, moves))).collect();
    let has_window = reads.iter().any(|(buffer, _)| reads.iter().filter(|(other, _)| other == buffer).count() > 1);
    let may_share = |&axis: &usize| {
        has_window || whole_side(group, axis).is_some() || reads.iter().any(|(_, moves)| moves >> axis & 1 == 0)
    };
    (0..group.parallel).filter(may_share).collect()
}

/// The extent of a short last axis that lanes cannot just run across, since some large access jumps or is guarded there.
fn interleaved_side(job: &Job, facts: &Facts) -> Option<i64> {
    let (group, main) = (&job.group, job.main_accesses(facts));
    let has_lanes_across = !group.is_reduction() || job.is_columnwise(facts) && 2 * job.state_size() <= MAX_SUMS as i64;
    let last = group.parallel.checked_sub(1).filter(|&last| last > 0 && has_lanes_across)?;
    let side = whole_side(group, last).filter(|_| group.nodes.len() * MAX_WHOLE_AXIS as usize <= MAX_NODES)?;
    // Sums have registers only for pairs.
    (!group.is_reduction() || side == 2).then_some(())?;
    let is_dense = |access: &Access| access.strides[last - 1..=last] == [side, 1];
    let has_window = main.len() > 2 * main.iter().map(|access| access.buffer).collect::<BTreeSet<_>>().len();
    // A GPU joins the parts of a sector only if one instruction writes them.
    let is_sparse =
        |access: &Access| access.is_write && access.strides[last] == 1 && access.strides[last - 1] >= 4 * side;
    // A CPU loads a few whole records into a vector for less than it takes their fields apart.
    let has_whole_records = has_window && side == MAX_WHOLE_AXIS && main.iter().all(|access| access.strides[last] == 1);
    let suits_lanes =
        main.iter().all(is_dense) || if facts.is_gpu() { main.iter().any(is_sparse) } else { has_whole_records };
    // A CPU loads each tap of a window as a vector, at any address.
    (has_window && facts.is_gpu() || !suits_lanes).then_some(side)
}

/// The sides of a tile that has all the columns of a reduction, if those are too few for a vector. It runs along memory.
fn narrow_columns(job: &Job, facts: &Facts) -> Option<Vec<i64>> {
    let group = &job.group;
    let last = group.parallel.checked_sub(1).filter(|_| group.is_reduction() && !group.is_ordered())?;
    let side = whole_side(group, last).filter(|_| group.nodes.len() * MAX_WHOLE_AXIS as usize <= MAX_NODES)?;
    let is_narrow =
        job.is_columnwise(facts) && job.inner_axes(facts) == 1 && job.state_size() * side <= MAX_SUMS as i64;
    is_narrow.then(|| [vec![1; last], vec![side]].concat())
}

/// One of the `reads` of the tensor that has the most, if those make a window.
pub(super) fn widest_window(reads: &[Access]) -> Option<&Access> {
    let taps = |read: &&Access| reads.iter().filter(|other| other.buffer == read.buffer).count();
    reads.iter().max_by_key(taps).filter(|read| taps(read) >= MIN_TAPS)
}

/// Whether the reads of a window of one dimension each lead to a costly op.
fn has_costly_taps(group: &Group) -> bool {
    const COSTLY: u32 = 8;
    const MAX_SPAN: i64 = 32;
    let reads = group.nodes.iter().filter_map(|node| match &node.kind {
        Kind::Read { buffer, index, .. } => Some((buffer, index)),
        _ => None,
    });
    let is_near = |(buffer, index): (&BufferId, &Expr)| {
        let mut taps = reads.clone().filter(|(other, _)| *other == buffer);
        taps.all(|(_, other)| (other - index).as_const().is_some_and(|distance| distance.abs() <= MAX_SPAN))
    };
    let costly = group.nodes.iter().filter(|node| matches!(node.kind, Kind::Map { op, .. } if op.cost() >= COSTLY));
    let is_tap = |(buffer, _): (&BufferId, _)| reads.clone().filter(|(other, _)| *other == buffer).count() >= MIN_TAPS;
    costly.count() >= MIN_TAPS && reads.clone().any(is_tap) && reads.clone().all(is_near)
}

/// Whether taps lie side by side in lines of any length. Vectors would straddle those, so their lanes could not share the taps.
fn has_taps_on_odd_lines(job: &Job, facts: &Facts) -> bool {
    let reads = Vec::from_iter(job.main_accesses(facts).into_iter().filter(|access| !access.is_write));
    let is_wide = |first: &Access| {
        let is_near = |other: &&Access| {
            let apart = (&other.index - &first.index).as_const();
            other.buffer == first.buffer && apart.is_some_and(|apart| apart.abs() < MIN_TAPS as i64)
        };
        matches!(first.strides.last(), Some(1 | 2)) && reads.iter().filter(is_near).count() >= MIN_TAPS
    };
    job.group.axes.last().is_some_and(|line| line.as_const().is_none() && line.alignment(2) == 1)
        && widest_window(&reads).is_some_and(is_wide)
}

fn whole_side(group: &Group, axis: usize) -> Option<i64> {
    group.axes[axis].as_const().filter(|&extent| extent <= MAX_WHOLE_AXIS)
}

/// The shortest side that covers `length` in as few tiles as a side of `most` does.
pub(super) fn even_side(length: i64, most: i64) -> i64 {
    let tiles = (length as u64).div_ceil(most.max(1) as u64).max(1);
    (length as u64).div_ceil(tiles) as i64
}

/// What all the points of `job` cost.
pub(super) fn instructions(job: &Job, facts: &Facts) -> f64 {
    let (group, main) = (&job.group, job.main_accesses(facts));
    let along_rows = group.is_reduction() && !job.is_columnwise(facts);
    let lane_axis = if along_rows { group.axes.len() } else { group.parallel }.saturating_sub(1);
    let lane_axes = match facts.target {
        Target::Cpu(cpu) if !group.is_reduction() => cpu::axes_of_lanes(job, facts, cpu),
        _ => lane_axis..lane_axis + 1,
    };
    let along_lanes: u128 = lane_axes.map(|axis| 1 << axis).sum();
    let of_node = |(node, moves): (&Node, u128)| {
        let instructions = match node.kind {
            Kind::Read { buffer, .. } if main.iter().any(|access| access.buffer == buffer) => READ_COST,
            Kind::Read { .. } => MINOR_READ_COST,
            Kind::Holds(_) | Kind::Index(_) => UNIFORM_SHARE,
            Kind::Map { op, .. } => op.cost().into(),
            Kind::Constant(_) | Kind::Bits(_) => 0.0,
            Kind::Reduce { .. } => return 1.0,
            _ => 1.0,
        };
        match moves & along_lanes {
            _ if group.is_reduction() && moves >> group.parallel == 0 => 0.0,
            0 => instructions * UNIFORM_SHARE,
            _ => instructions,
        }
    };
    let of_point: f64 = group.nodes.iter().zip(group.axes_of_nodes()).map(of_node).sum();
    of_point * facts.hint(&Expr::product(&group.axes)) as f64
}

/// A job whose point is a tile of the original one's.
struct Tile {
    job: Job,
    /// Along each parallel axis of the original.
    sides: Vec<i64>,
    /// The instructions of all its points.
    cost: f64,
}

impl Tile {
    fn measure(job: Job, sides: Vec<i64>, facts: &Facts) -> Self {
        Self { cost: instructions(&job, facts), job, sides }
    }

    fn fits(&self, most_reads: usize) -> bool {
        let group = &self.job.group;
        let sums = group.nodes.iter().filter(|node| matches!(node.kind, Kind::Reduce { .. })).count();
        group.nodes.len() <= MAX_NODES && group.read_buffers().count() <= most_reads && sums <= MAX_SUMS
    }

    /// The sides of a tile that is `factor` times as long along `axis` of the `original`.
    fn grown(&self, original: &Job, axis: usize, factor: i64, facts: &Facts) -> Option<Vec<i64>> {
        let (group, mut sides) = (&original.group, self.sides.clone());
        let extent = &group.axes[axis];
        sides[axis] = whole_side(group, axis).unwrap_or(factor * sides[axis]);
        if whole_side(group, axis).is_some() {
            return (sides != self.sides).then_some(sides);
        }
        // Neighbouring lanes share their loads as it is, though not what a window of one dimension computes from those.
        let has_lanes_across = if group.is_reduction() {
            self.job.is_columnwise(facts)
        } else {
            !(facts.is_gpu() && (has_costly_taps(group) || has_taps_on_odd_lines(original, facts)))
        };
        let is_last = (axis + 1..group.parallel).all(|later| whole_side(group, later).is_some());
        let is_transposed = !group.is_reduction() && self.job.transposed_axis(facts).is_some();
        if let Some(length) = extent.as_const() {
            sides[axis] = even_side(length, sides[axis]);
        }
        let (length, side) = (facts.hint(extent), sides[axis]);
        let may_tile = !(has_lanes_across && is_last || is_transposed) && side > self.sides[axis];
        let has_room =
            || if original.updates_in_place() { facts.divides(side, extent) } else { facts.at_least(extent, side) };
        (may_tile && length >= side && has_room()).then_some(sides)
    }
}

/// The group with each point doing the work of a tile with these `sides`.
pub(super) fn tiled(group: &Group, sides: &[i64], facts: &Facts) -> Group {
    tiled_with(group, sides, !group.is_reduction(), facts)
}

/// The same. If tiles `may_overlap`, a point gives the same results at any place in one.
pub(super) fn tiled_with(group: &Group, sides: &[i64], may_overlap: bool, facts: &Facts) -> Group {
    let counts: Vec<Expr> = group.axes.iter().zip(sides).map(|(extent, &side)| extent.ceil_div(side)).collect();
    let kept: Vec<Expr> = counts.iter().filter(|count| **count != 1).cloned().collect();
    let mut tiled = Group::new(&kept, group.reduced_axes());
    let mut own = tiled.positions().into_iter();
    let tile: Vec<Expr> =
        counts.iter().map(|count| if *count == 1 { Expr::ZERO } else { own.next().unwrap_or_default() }).collect();
    let along: Vec<Expr> = own.collect();
    let shape: Vec<Expr> = sides.iter().map(|&side| side.into()).collect();
    let point = |place: i64| {
        let position = |(axis, offset): (usize, Expr)| {
            let (first, extent, side) = (&tile[axis] * sides[axis], &group.axes[axis], sides[axis]);
            match may_overlap {
                _ if facts.always_divides(side, extent) => first + offset,
                // The order of a sum may depend on its row's place in the tile, so no two tiles share a row.
                false => (first + offset).minimum(extent - 1),
                // The last tile moves back to end with the axis, and writes some equal values again.
                true => first.minimum(extent - side) + offset,
            }
        };
        let row = Expr::from(place).unflatten(&shape).into_iter().enumerate().map(position);
        Vec::from_iter(row.chain(along.iter().cloned()))
    };
    let points = Vec::from_iter((0..sides.iter().product()).map(point));
    let mut copiers = Vec::from_iter(points.iter().map(|point| Copier::new(group, point)));
    // The points take turns, so that a long chain of ops in one does not wait for its own latency.
    for id in 0..group.nodes.len() {
        copiers.iter_mut().for_each(|copier| copier.copy_node(&mut tiled, id, &mut fold_constants));
    }
    copiers.iter_mut().for_each(|copier| copier.copy_writes(&mut tiled, &mut fold_constants));
    tiled.pruned()
}
