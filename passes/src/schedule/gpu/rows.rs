//! Reductions along memory. A team of threads shares a row: part of a warp, a block, or a cluster of blocks.

use primfuse_dialects::{Expr, GpuTarget, Layout};

use super::{BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_LANES, WARP, ceil_div, next_power_of_two};
use super::{row_alignment, row_length, useful_lanes, widest_lanes};
use crate::group::Access;
use crate::schedule::facts::Facts;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Span, Sweep, Team, below};
use crate::schedule::task::Task;

/// The elements that a thread holds between passes while several blocks still fit on a multiprocessor.
const HELD_ELEMENTS: i64 = 32;
const MAX_HOLDING_THREADS: i64 = 512;
/// The portable limit.
const MAX_CLUSTER: i64 = 8;
/// Shorter rows that are not aligned go through shared memory; longer ones peel their ends.
const MIN_PEELED_LENGTH: i64 = 256;
const MAX_SPAN_BYTES: i64 = 40 << 10;
const SMALL_BLOCK: i64 = 128;

pub(super) fn fits_a_block(task: &Task, facts: &Facts) -> bool {
    facts.at_most(&task.group.row_length(), HELD_ELEMENTS * MAX_HOLDING_THREADS)
}

pub(super) fn fits_a_cluster(task: &Task, facts: &Facts, gpu: &GpuTarget) -> bool {
    gpu.sm >= 90 && facts.at_most(&task.group.row_length(), HELD_ELEMENTS * MAX_HOLDING_THREADS * MAX_CLUSTER)
}

/// The length of the chunks to cut rows into, if whole rows would leave multiprocessors idle.
pub(super) fn chunk(task: &Task, facts: &Facts, gpu: &GpuTarget) -> Option<i64> {
    let (short, long) = (BLOCK * HELD_ELEMENTS, 4 * BLOCK * HELD_ELEMENTS);
    let enough = BLOCKS_TO_FILL * gpu.multiprocessors as i64;
    // A row that is read twice may find itself in the cache the second time, if it is not split.
    let few_rows = facts.at_most(&task.group.rows(), if task.rereads(facts) { enough / 4 } else { enough });
    let elements = facts.total(&Expr::product(&task.group.axes));
    (few_rows && !facts.at_most(&task.group.row_length(), long)).then_some(if elements >= enough * long / 2 {
        long
    } else {
        short
    })
}

/// How a row is cut into vectors.
struct Cut {
    lanes: i64,
    /// The access whose addresses the vectors align with, if rows do not start aligned.
    peeled: Option<Access>,
    /// Whether elements may be left before or after the vectors.
    ragged: bool,
}

impl Cut {
    fn choose(task: &Task, facts: &Facts, accesses: &[Access]) -> Self {
        let group = &task.group;
        let row = Point::new(Counter::Block.below(group.rows()).unflatten(group.parallel_axes()), Lanes::line(1), []);
        let lanes_for = |peeled: Option<Access>, limit: i64| {
            let lanes = useful_lanes(accesses, facts, limit, |lanes| {
                let cut = Self { lanes, peeled: peeled.clone(), ragged: false };
                cut.vector(task, &row, &Counter::Thread.below(group.row_length().ceil_div(lanes) + 1), None)
            });
            Self { lanes, ragged: lanes > row_alignment(task, lanes) || peeled.is_some(), peeled }
        };

        let is_long = facts.hint(&group.row_length()) >= MIN_PEELED_LENGTH;
        let aligned = lanes_for(None, if is_long { MAX_LANES } else { row_alignment(task, MAX_LANES) });
        let is_contiguous = |access: &&Access| group.reduced_axes().len() == 1 && access.strides[group.parallel] == 1;
        // A scan needs its elements in order, and a slot needs every row cut alike.
        let may_peel = is_long && !group.has_scan() && task.slots().is_none();
        let Some(leader) =
            accesses.iter().find(is_contiguous).filter(|_| may_peel && aligned.lanes < widest_lanes(accesses))
        else {
            return aligned;
        };
        let depends_on_data = leader.index.contains(
            |atom| matches!(atom, primfuse_dialects::Atom::Var(var) if var.kind == primfuse_dialects::VarKind::Data),
        );
        Some(leader)
            .filter(|_| !depends_on_data)
            .map(|leader| lanes_for(Some(leader.clone()), MAX_LANES))
            .filter(|peeled| peeled.lanes > aligned.lanes)
            .unwrap_or(aligned)
    }

    /// The elements before the first vector.
    fn head(&self, row: &Point) -> Expr {
        self.peeled.as_ref().map_or(Expr::ZERO, |access| {
            let start = row.locate(&access.index);
            start.ceil_div(self.lanes) * self.lanes - start
        })
    }

    fn vectors(&self, task: &Task, row: &Point) -> Expr {
        let vectors = (row_length(task, row) - self.head(row)).floor_div(self.lanes);
        if self.peeled.is_some() { vectors.maximum(0) } else { vectors }
    }

    fn vector(&self, task: &Task, row: &Point, vector: &Expr, mask: Option<Expr>) -> Point {
        let position = self.head(row) + vector * self.lanes + Counter::Lane.below(self.lanes);
        Point::in_row(&task.group, row, &position, Lanes::line(self.lanes), mask)
    }

    /// One element for each member of the team: the first `lanes` members take the head, and the next the tail.
    fn edges(&self, task: &Task, row: &Point, member: &Expr) -> Point {
        let (head, length) = (self.head(row), row_length(task, row));
        let tail = &head + self.vectors(task, row) * self.lanes;
        if self.peeled.is_none() {
            let position = tail + member;
            return Point::in_row(&task.group, row, &position, Lanes::line(1), [below(&position, &length)]);
        }
        let in_tail = member.floor_div(self.lanes).minimum(1);
        let position = member + &in_tail * (tail - self.lanes);
        let mask =
            [below(&position, &length), below(&member.minimum(self.lanes), &(head + in_tail * (self.lanes + 1)))];
        Point::in_row(&task.group, row, &position, Lanes::line(1), mask)
    }
}

pub(super) fn map(task: &Task, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let (group, accesses) = (&task.group, task.main_accesses(facts));
    let mut cut = Cut::choose(task, facts, &accesses);
    let staged =
        if cut.lanes < widest_lanes(&accesses) && !cut.ragged { spannable(task, facts, &accesses) } else { Vec::new() };
    if !staged.is_empty() {
        cut.lanes = 1;
    }
    let holds_row =
        !group.has_scan() && (fits_a_block(task, facts) || task.rereads(facts) && fits_a_cluster(task, facts, gpu));
    let most_vectors = holds_row.then(|| facts.bound(&group.row_length()) / cut.lanes);
    let team = choose_team(task, facts, gpu, &cut, most_vectors, !staged.is_empty());

    let threads = team.size.max(SMALL_BLOCK);
    let (teams, width) = (threads / team.size, team.size * team.cluster as i64);
    let blocks = task.slots().map_or(group.rows(), Expr::from).ceil_div(teams) * team.cluster as i64;
    let (block, thread) = (Counter::Block.below(&blocks), Counter::Thread.below(threads));
    let first_row = block.floor_div(team.cluster as i64) * teams;
    let slot = &first_row + thread.floor_div(team.size);
    let row_trips = task.slots().map(|slots| (group.rows() - &first_row).ceil_div(slots));
    let row_number =
        &slot + task.slots().map_or(Expr::ZERO, |slots| Counter::Row.below(group.rows().ceil_div(slots)) * slots);
    let surplus = task.slots().map(|slots| below(&slot, &slots.into()));
    let row = Point::new(
        row_number.unflatten(group.parallel_axes()),
        Lanes::line(1),
        (teams > 1).then(|| below(&row_number, &group.rows())).into_iter().chain(surplus),
    );
    let member = block.modulo(team.cluster as i64) * team.size + thread.modulo(team.size);

    let vectors = cut.vectors(task, &row);
    let masked = |vector: Expr| cut.vector(task, &row, &vector, Some(below(&vector, &vectors)));
    let mut sweeps = match most_vectors {
        Some(most) => {
            vec![Sweep::once((0..ceil_div(most, width)).map(|step| masked(&member + step * width)).collect())]
        }
        None => {
            let stride = width * LOADS_IN_FLIGHT;
            let (full, limit) = (vectors.floor_div(stride), group.row_length().ceil_div(stride * cut.lanes));
            let start = Counter::Step.below(limit) * stride + &member;
            let body =
                (0..LOADS_IN_FLIGHT).map(|step| cut.vector(task, &row, &(&start + step * width), None)).collect();
            let rest = masked(&full * stride + Counter::Step.below(LOADS_IN_FLIGHT) * width + &member);
            vec![Sweep::repeated(full, body), Sweep::repeated(vectors.modulo(stride).ceil_div(width), vec![rest])]
        }
    };
    if cut.ragged {
        sweeps.push(Sweep::once(vec![cut.edges(task, &row, &member)]));
    }
    let length = group.row_length().as_const().unwrap_or(0);
    let span = |buffer| Span {
        buffer,
        start: &first_row * length,
        capacity: teams * length,
        remaining: (group.rows() - &first_row) * length,
    };
    Mapping {
        team,
        row_trips,
        slot,
        spans: staged.into_iter().map(span).collect(),
        row,
        ..Mapping::new(blocks, threads, sweeps)
    }
}

fn choose_team(
    task: &Task,
    facts: &Facts,
    gpu: &GpuTarget,
    cut: &Cut,
    most_vectors: Option<i64>,
    staged: bool,
) -> Team {
    let multiprocessors = gpu.multiprocessors as i64;
    let Some(vectors) = most_vectors else {
        let size = match task.group.has_scan() {
            true => next_power_of_two(facts.hint(&task.group.row_length()) / cut.lanes / 2).clamp(cut.lanes, WARP),
            false if facts.at_most(&task.group.rows(), 2 * multiprocessors) => 4 * BLOCK,
            false => BLOCK,
        };
        return Team { size, ..Team::ALONE };
    };
    let full_load = if staged { HELD_ELEMENTS } else { (HELD_ELEMENTS / cut.lanes).min(2 * LOADS_IN_FLIGHT) };
    // With few rows, latency counts for more than the cost of joining more threads.
    let load = if !staged && facts.at_most(&task.group.rows(), 2 * multiprocessors) { 1 } else { full_load };
    // The sums across rows need registers too.
    let load = if task.slots().is_some() { HELD_ELEMENTS / 2 / cut.lanes } else { load };
    let sector = if staged { 1 } else { next_power_of_two(vectors).min(LOADS_IN_FLIGHT) };
    let smallest = if cut.ragged { 2 * cut.lanes } else { sector };
    let size = next_power_of_two(ceil_div(vectors, load)).clamp(smallest, MAX_HOLDING_THREADS);
    if fits_a_block(task, facts) {
        return Team { size, ..Team::ALONE };
    }
    let blocks_of = |size: i64| ceil_div(vectors * cut.lanes, size * HELD_ELEMENTS);
    let size = if blocks_of(BLOCK) <= MAX_CLUSTER { BLOCK } else { MAX_HOLDING_THREADS };
    Team { size, stride: 1, cluster: blocks_of(size) as usize }
}

/// The buffers that hold whole short rows back to back, so that a block's rows are one span of each.
fn spannable(task: &Task, facts: &Facts, accesses: &[Access]) -> Vec<usize> {
    let group = &task.group;
    let Some(length) = group.row_length().as_const().filter(|&length| length < MIN_PEELED_LENGTH) else {
        return Vec::new();
    };
    if group.has_scan() || task.remaining.is_some() || task.slots().is_some() {
        return Vec::new();
    }
    let dense = Expr::dot(&group.positions(), &Layout::contiguous(&group.axes).strides);
    let all = group.accesses(&|size| facts.hint(size));
    let is_guarded = |buffer| {
        group.nodes.iter().any(|node| matches!(&node.kind, crate::group::Kind::Read { buffer: own, guard, .. } if *own == buffer && !guard.is_empty()))
    };
    let is_dense =
        |buffer| all.iter().all(|other| other.buffer != buffer || other.index == dense) && !is_guarded(buffer);
    let rows_a_block = SMALL_BLOCK / next_power_of_two(ceil_div(length, HELD_ELEMENTS));
    let (mut buffers, mut room) = (Vec::new(), MAX_SPAN_BYTES);
    for access in accesses.iter().filter(|access| is_dense(access.buffer)) {
        let bytes = rows_a_block * length * access.dtype.size() as i64;
        if !buffers.contains(&access.buffer) && bytes <= room {
            buffers.push(access.buffer);
            room -= bytes;
        }
    }
    buffers
}
