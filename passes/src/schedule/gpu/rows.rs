//! Reductions along memory. A team of threads shares a row: part of a warp, a block, or a cluster of blocks.
//!
//! Take 4,096 rows of 1,024 `bf16`. A [`Cut`] makes each row 128 vectors of 8 lanes. A thread may hold 32 elements,
//! which is 4 turns, so the team is 32 threads, and a block of 128 threads has 4 teams:
//!
//! ```text
//! row      = 4*block + thread/32
//! position = 8*(32*turn + thread%32) + lane      turn = 0, 1, 2, 3, unrolled
//! ```
//!
//! In each turn a warp moves 512 consecutive bytes. Longer rows get larger teams, then a loop whose reads are kept in
//! shared memory, and then a loop that reads them again.

use primfuse_dialects::{Expr, GpuTarget};

use super::choice::fastest;
use super::crossing::Crossing;
use super::cut::{Cut, lanes_for_records};
use super::{
    BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_SPAN_BYTES, SMALL_BLOCK, WARP, ceil_div, next_power_of_two,
    points_together, weight, widest_lanes,
};
use crate::group::{Access, BufferId, NodeId};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, HeldReads, Lanes, Mapping, Point, Span, Sweep, Team, below};

/// The elements that a thread holds between passes while several blocks still fit on a multiprocessor.
const HELD_ELEMENTS: i64 = 32;
/// A larger block of such threads would have a multiprocessor to itself, which then idles at each barrier.
const MAX_HOLDING_THREADS: i64 = 512;
/// In one pass with more, all that a thread loads at its start waits long in registers.
const MAX_UNROLLED_INSTRUCTIONS: i64 = 640;
/// A block's threads hold a few rows of this length, element by element.
const MAX_SPANNED_LENGTH: i64 = 1024;
/// The portable limit.
pub(super) const MAX_CLUSTER: i64 = 8;
/// A block's part of a row that a cluster holds: small enough for several blocks on a multiprocessor.
pub(super) const CLUSTER_SHARE_BYTES: i64 = 32 << 10;
/// Shared memory that a block needs beside its held reads: for joins, and what the driver reserves.
const OTHER_SHARED_BYTES: i64 = 8 << 10;
/// The most elements that a buffer may have for each point of a span.
const MAX_FIELDS: i64 = 4;
/// What the scans of long rows should give each multiprocessor.
const SCANNING_THREADS: i64 = 1024;

pub(super) fn fits_a_block(job: &Job, facts: &Facts) -> bool {
    fits_registers(job, facts) && !is_long_work(job)
}

/// Whether a lone row takes one multiprocessor longer than a second launch would, as the mean of a costly loss may.
fn is_long_work(job: &Job) -> bool {
    const MAX_INSTRUCTIONS: i64 = 1 << 19;
    let group = &job.group;
    group.rows() == 1
        && job.passes().iter().filter(|pass| !pass.roots().is_empty()).count() == 1
        && group.row_length().as_const().is_some_and(|length| {
            length > 2 * MAX_HOLDING_THREADS && length.saturating_mul(job.element_cost().1) > MAX_INSTRUCTIONS
        })
}

fn fits_registers(job: &Job, facts: &Facts) -> bool {
    facts.at_most(&job.group.row_length(), HELD_ELEMENTS * MAX_HOLDING_THREADS / weight(job))
}

/// A team that can keep what the passes share in its shared memory, and the reads that this is.
///
/// While one block waits at a barrier or for its loads, only other blocks keep the multiprocessor busy. So a row too
/// large for two blocks side by side is spread over a cluster.
pub(super) fn shared_memory_team(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<(Team, Vec<NodeId>)> {
    let reads = job.rereads(facts);
    let element: i64 = reads.iter().map(|&read| job.group.nodes[read].dtype.size() as i64).sum();
    let (blocks, largest) =
        (if gpu.sm >= 90 { MAX_CLUSTER } else { 1 }, gpu.shared_bytes() as i64 / 2 - OTHER_SHARED_BYTES);
    if reads.is_empty() || !facts.at_most(&job.group.row_length(), blocks * largest / element) {
        return None;
    }
    let bytes = facts.bound(&job.group.row_length()) * element;
    let cluster = if bytes <= largest { 1 } else { ceil_div(bytes, CLUSTER_SHARE_BYTES).min(blocks) };
    let size = if bytes / cluster > if cluster > 1 { 2 * CLUSTER_SHARE_BYTES } else { largest / 2 } {
        2 * BLOCK
    } else {
        BLOCK
    };
    Some((Team { size, stride: 1, cluster: cluster as usize }, reads))
}

/// The length of the chunks to cut rows into, if whole rows would leave multiprocessors idle.
pub(super) fn chunk(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<i64> {
    if fits_registers(job, facts) {
        return is_long_work(job).then_some(MAX_HOLDING_THREADS);
    }
    let short = BLOCK * HELD_ELEMENTS / weight(job);
    let long = 4 * short;
    let enough = BLOCKS_TO_FILL * gpu.multiprocessors as i64;
    // A row that is read twice may find itself in the cache the second time, if it is not split.
    let few_rows = facts.at_most(&job.group.rows(), if job.rereads(facts).is_empty() { enough } else { enough / 4 });
    let elements = facts.total(&Expr::product(&job.group.axes));
    let chunk = if elements >= enough * long / 2 { long } else { short };
    (few_rows && !facts.at_most(&job.group.row_length(), if weight(job) > 1 { short } else { long })).then_some(chunk)
}

/// How many of the last parallel axes take smaller steps through memory than a row does, as a batch norm's channels do.
pub(super) fn interleaved_axes(job: &Job, facts: &Facts) -> usize {
    let Some(access) = job.main_accesses(facts).into_iter().next() else {
        return 0;
    };
    let (across, along) = access.strides.split_at(job.group.parallel);
    across.iter().rev().take_while(|&stride| along.iter().any(|step| step > stride)).count()
}

/// The length of the lines that rows are made of, if vectors would straddle them and each is work enough for a team.
///
/// As a row of its own, a line peels its ends, and works out once what stays the same along it.
pub(super) fn line_as_chunk(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<Expr> {
    const SHORTEST: i64 = 128;
    let [_, .., line] = job.group.reduced_axes() else { return None };
    let (length, lanes) = (facts.hint(line), widest_lanes(&job.main_accesses(facts)));
    let lines = facts.total(&Expr::product(&job.group.axes)) / length.max(1);
    let suits = length >= SHORTEST && line.alignment(lanes) < lanes && weight(job) == 1 && !job.group.has_dots();
    (suits && lines >= BLOCKS_TO_FILL / 4 * gpu.multiprocessors as i64 && facts.at_least(line, SHORTEST))
        .then(|| line.clone())
}

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let (mut accesses, crossing) = (job.main_accesses(facts), Crossing::find(job, facts));
    accesses.retain(|access| crossing.as_ref().is_none_or(|crossing| !crossing.buffers.contains(&access.buffer)));
    let cut = Cut::choose(job, facts, &accesses);
    let is_narrow = cut.lanes < widest_lanes(&accesses).min(lanes_for_records(job, &accesses)) && !cut.ragged;
    let staged = if is_narrow && crossing.is_none() { spannable(job, facts, gpu) } else { Vec::new() };
    if !staged.is_empty() {
        // With few threads to a row, the elements of any other buffer are read one by one.
        let is_apart = |access: &&Access| {
            access.strides[job.group.parallel..].iter().any(|&stride| stride != 0)
                && staged.iter().all(|(buffer, _)| *buffer != access.buffer)
        };
        let direct = accesses.iter().find(is_apart).map(|_| map_with(job, facts, gpu, cut, Vec::new(), None));
        let spanned = map_with(job, facts, gpu, Cut::elements(), staged, None);
        return if direct.is_some() { fastest(job, facts, gpu, spanned, direct) } else { spanned };
    }
    // Vectors may leave the smaller operands, or those that are shifted, to scattered loads.
    let may_scatter = cut.lanes > 1 && (cut.ragged || !cut.suits_all(job, facts));
    let by_elements = may_scatter && fits_registers(job, facts) && !job.group.has_dots();
    // Records of three or five fields take several stores, each of which fills a part of every sector.
    let is_odd = |access: &Access| access.is_write && access.strides.last().is_some_and(|last| last.count_ones() > 1);
    let staged =
        if crossing.is_none() && accesses.iter().any(is_odd) { spannable(job, facts, gpu) } else { Vec::new() };
    let usual = map_with(job, facts, gpu, cut, Vec::new(), crossing.as_ref());
    if staged.is_empty() && !by_elements {
        return usual;
    }
    fastest(job, facts, gpu, usual, [map_with(job, facts, gpu, Cut::elements(), staged, crossing.as_ref())])
}

/// The buffers that are `staged`, each with the elements that it has for a point, move as spans.
fn map_with(
    job: &Job,
    facts: &Facts,
    gpu: &GpuTarget,
    cut: Cut,
    staged: Vec<(BufferId, i64)>,
    crossing: Option<&Crossing>,
) -> Mapping {
    let group = &job.group;
    let is_one_pass = job.nodes_by_pass().iter().filter(|nodes| !nodes.is_empty()).count() == 1;
    // Large teams wait for each other, which a scan with nothing to hold need not.
    let streams = group.is_ordered()
        && is_one_pass
        && job.bins().is_none()
        && !facts.at_most(&group.row_length(), HELD_ELEMENTS * SMALL_BLOCK);
    let in_registers = !streams && fits_registers(job, facts);
    let (team, held) = match in_registers {
        true => (register_team(job, facts, gpu, &cut, !staged.is_empty()), Vec::new()),
        false => shared_memory_team(job, facts, gpu)
            .filter(|_| crossing.is_none() && !group.is_ordered())
            .unwrap_or_else(|| (streaming_team(job, facts, gpu), Vec::new())),
    };
    // Heavy points take so many registers that a large block would have a multiprocessor to itself.
    let team = if weight(job) > 2 { Team { size: team.size.min(SMALL_BLOCK), ..team } } else { team };
    // The warps of a scan meet in every trip, and chunks may differ in their trips.
    let smallest_block = if group.is_ordered() && team.size > WARP { team.size } else { SMALL_BLOCK };
    let (team, threads) = crossing.map_or((team, team.size.max(smallest_block)), |crossing| crossing.block(team));
    let (team, threads) = match facts.block.filter(|_| crossing.is_none() && held.is_empty() && !group.is_ordered()) {
        Some(block) => (Team { size: team.size.min(block), ..team }, block),
        None => (team, threads),
    };
    let (teams, cluster) = (threads / team.size, team.cluster as i64);
    let bins = job.bins();
    let blocks = bins.as_ref().map_or(group.rows(), |bins| bins.batches(group) * bins.count).ceil_div(teams) * cluster;
    let (block, thread) = (Counter::Block.up_to(&blocks), Counter::Thread.up_to(threads));
    let first_row = block.floor_div(cluster) * teams;
    let number = &first_row + thread.floor_div(team.size);
    let (row, row_trips, bin) = match &bins {
        Some(bins) => {
            let (batches, rows) = (bins.batches(group), bins.rows_of_batch(group));
            let (batch, bin) = (number.modulo(&batches), number.floor_div(&batches));
            let within = &bin + Counter::Row.up_to(rows.ceil_div(bins.count)) * bins.count;
            let mask = [(teams > 1).then(|| below(&within, &rows)), Some(below(&bin, &bins.count.into()))];
            let row = Point::new(bins.row(group, &batch, &within), Lanes::line(1), mask.into_iter().flatten());
            (row, Some((rows - first_row.floor_div(&batches)).ceil_div(bins.count)), bin)
        }
        None => {
            let position =
                crossing.map_or_else(|| number.unflatten(group.parallel_axes()), |own| own.row(job, &number));
            (Point::new(position, Lanes::line(1), (teams > 1).then(|| below(&number, &group.rows()))), None, Expr::ZERO)
        }
    };

    let member = block.modulo(cluster) * team.size + thread.modulo(team.size);
    let walk = Walk { job, cut: &cut, row: &row, member: &member, width: team.size * cluster, thread, threads };
    let most_turns = || ceil_div(facts.bound(&group.row_length()) / cut.lanes, walk.width);
    // A cluster's small shares only pay if registers leave room for as many blocks as shared memory does.
    let unroll = if held.is_empty() || cluster == 1 {
        LOADS_IN_FLIGHT
    } else {
        (HELD_ELEMENTS / 2 / cut.lanes).min(LOADS_IN_FLIGHT)
    };
    // One pass has nothing to hold, so long formulas go in a loop.
    let is_lengthy = in_registers
        && is_one_pass
        && !group.is_ordered()
        && most_turns() >= 2 * LOADS_IN_FLIGHT
        && most_turns() * cut.lanes * job.element_cost().1 > MAX_UNROLLED_INSTRUCTIONS;
    let unroll = points_together(job, if is_lengthy { LOADS_IN_FLIGHT / 2 } else { unroll });
    // Narrow loads need more of them in flight.
    let unroll =
        if !in_registers && cut.lanes == 1 && weight(job) == 1 && !group.is_ordered() { 2 * unroll } else { unroll };
    let is_unrolled =
        in_registers && (!is_one_pass || unroll == LOADS_IN_FLIGHT || job.bins().is_some() || most_turns() <= unroll);
    let sweeps = if is_unrolled { vec![walk.unrolled(&Expr::ZERO, most_turns())] } else { walk.looped(unroll) };
    let sweeps = cut.with_edges(job, &row, &member, sweeps);
    let held_reads =
        (!held.is_empty()).then(|| HeldReads { nodes: held, capacity: most_turns() * threads * cut.lanes });
    let length = group.row_length().as_const().unwrap_or(0);
    let span = |(buffer, fields): (BufferId, i64)| Span {
        buffer,
        start: &first_row * (length * fields),
        capacity: teams * length * fields,
        remaining: (group.rows() - &first_row) * (length * fields),
    };
    let spans = staged.into_iter().map(span).collect();
    let mapping = Mapping { team, row_trips, bin, spans, held_reads, row, ..Mapping::new(blocks, threads, sweeps) };
    match crossing {
        Some(crossing) => crossing.detour(job, facts, mapping),
        None => mapping,
    }
}

/// A mapping by which each block does all the rows, at most `most_rows`, of its own `batch`. The job's parallel axes are
/// the batch and the rows.
pub(super) fn within_block(
    job: &Job,
    facts: &Facts,
    blocks: &Expr,
    threads: i64,
    batch: &Expr,
    most_rows: i64,
) -> Mapping {
    let (rows, cut) = (&job.group.axes[1], Cut::choose(job, facts, &job.main_accesses(facts)));
    let teams = next_power_of_two(most_rows).min(threads / WARP);
    let (team, thread) = (Team { size: threads / teams, ..Team::ALONE }, Counter::Thread.up_to(threads));
    let number = thread.floor_div(team.size) + Counter::Row.up_to(ceil_div(most_rows, teams)) * teams;
    let row = Point::new(vec![batch.clone(), number.clone()], Lanes::line(1), [below(&number, rows)]);
    let member = thread.modulo(team.size);
    let walk = Walk { job, cut: &cut, row: &row, member: &member, width: team.size, thread, threads };
    let turns = ceil_div(facts.bound(&job.group.row_length()) / cut.lanes, team.size);
    let is_held = turns * cut.lanes <= HELD_ELEMENTS;
    let sweeps = if is_held { vec![walk.unrolled(&Expr::ZERO, turns)] } else { walk.looped(LOADS_IN_FLIGHT / 2) };
    let sweeps = cut.with_edges(job, &row, &member, sweeps);
    let row_trips = (most_rows > teams).then(|| rows.ceil_div(teams));
    Mapping { team, row_trips, row, ..Mapping::new(blocks.clone(), threads, sweeps) }
}

/// A thread's way through its row. In each turn, the team takes `width` consecutive vectors.
struct Walk<'a> {
    job: &'a Job,
    cut: &'a Cut,
    row: &'a Point,
    member: &'a Expr,
    width: i64,
    thread: Expr,
    threads: i64,
}

impl Walk<'_> {
    fn turn(&self, turn: Expr, masked: bool) -> Point {
        let (vector, lanes) = (&turn * self.width + self.member, self.cut.lanes);
        let mask = masked.then(|| below(&vector, &self.cut.vectors(self.job, self.row)));
        let held_at = (turn * self.threads + &self.thread) * lanes + Counter::Lane.up_to(lanes);
        Point { held_at, ..self.cut.vector(self.job, self.row, &vector, mask) }
    }

    fn unrolled(&self, first: &Expr, turns: i64) -> Sweep {
        Sweep::once((0..turns).map(|turn| self.turn(first + turn, true)).collect())
    }

    fn looped(&self, unroll: i64) -> Vec<Sweep> {
        let (vectors, stride) = (self.cut.vectors(self.job, self.row), self.width * unroll);
        let first = Counter::Trip.up_to(self.job.group.row_length().ceil_div(stride * self.cut.lanes)) * unroll;
        let whole = Sweep::repeated(
            vectors.floor_div(stride),
            (0..unroll).map(|turn| self.turn(&first + turn, false)).collect(),
        );
        let (done, left) = (vectors.floor_div(stride) * unroll, vectors.modulo(stride).ceil_div(self.width));
        let rest = match left.as_const() {
            Some(turns) => Sweep { trips: Some(Expr::ONE), ..self.unrolled(&done, turns) },
            None => Sweep::repeated(left, vec![self.turn(done + Counter::Trip.up_to(unroll), true)]),
        };
        vec![whole, rest]
    }
}

fn has_few_rows(job: &Job, facts: &Facts, gpu: &GpuTarget) -> bool {
    facts.at_most(&(job.group.rows() * facts.copies()), 2 * gpu.multiprocessors as i64)
}

/// The points that a thread holds. A tile of several rows has an element of each at a point, and a record all its fields.
fn held_points(job: &Job) -> i64 {
    let writes = &job.group.writes;
    let results = writes.iter().map(|write| writes.iter().filter(|other| other.buffer == write.buffer).count());
    (HELD_ELEMENTS / next_power_of_two(results.max().unwrap_or(1) as i64)).max(1)
}

fn register_team(job: &Job, facts: &Facts, gpu: &GpuTarget, cut: &Cut, staged: bool) -> Team {
    let vectors = facts.bound(&job.group.row_length()) / cut.lanes;
    let held = held_points(job);
    let turns = if staged {
        held
    } else if job.bins().is_some() {
        // The sums across rows need registers too.
        (held / 2 / cut.lanes).max(1)
    } else if has_few_rows(job, facts, gpu) {
        // Latency then counts for more than the cost of joining more threads.
        1
    } else {
        // With nothing to store, a smaller team saves more in its joins than its scattered accesses cost.
        let only_reads = job.group.writes.iter().all(|write| write.per_row) && weight(job) == 1;
        let has_long_scalar_rows = cut.lanes == 1 && vectors > SMALL_BLOCK;
        (held / cut.lanes).clamp(
            1,
            if !only_reads {
                2
            } else if has_long_scalar_rows {
                8
            } else {
                4
            } * LOADS_IN_FLIGHT,
        )
    };
    let whole_sectors = if staged { 1 } else { next_power_of_two(vectors).min(LOADS_IN_FLIGHT) };
    // Atomics do best when a warp's are neighbours.
    let side_by_side = if job.accumulates_in_memory() { next_power_of_two(vectors).min(WARP / 2) } else { 1 };
    let smallest = if cut.ragged { 2 * cut.lanes } else { whole_sectors }.max(side_by_side);
    let size = next_power_of_two(ceil_div(vectors, turns));
    // Half the threads with a turn more are better than a team whose last turn is mostly idle. With bins the number of
    // teams is fixed, so that would leave the machine half empty.
    let may_halve = turns == LOADS_IN_FLIGHT && job.bins().is_none();
    let size = if may_halve && vectors <= size / 2 * (turns + 1) { size / 2 } else { size };
    Team { size: size.clamp(smallest, MAX_HOLDING_THREADS), ..Team::ALONE }
}

fn streaming_team(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Team {
    let size = if job.group.is_ordered() {
        // Each trip waits for the one before, so only more threads put more loads in flight.
        let filling =
            next_power_of_two(SCANNING_THREADS * gpu.multiprocessors as i64 / facts.total(&job.group.rows()).max(1));
        if filling <= WARP { WARP } else { filling.clamp(SMALL_BLOCK, 4 * BLOCK) }
    } else if has_few_rows(job, facts, gpu) || !job.rereads(facts).is_empty() {
        // Large blocks also keep few rows in flight, so that a second pass finds its row in the cache.
        4 * BLOCK
    } else {
        BLOCK
    };
    Team { size, ..Team::ALONE }
}

/// The buffers that hold whole short rows back to back, so that a block's rows are one span of each.
fn spannable(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Vec<(BufferId, i64)> {
    let group = &job.group;
    let Some(length) = group.row_length().as_const().filter(|&length| length <= MAX_SPANNED_LENGTH) else {
        return Vec::new();
    };
    if job.remaining.is_some() || job.bins().is_some() || group.is_ordered() && length > 2 * WARP {
        return Vec::new();
    }
    let rows_a_block = (SMALL_BLOCK / next_power_of_two(ceil_div(length, held_points(job)))).max(1);
    // Spans are copied one after another, which only many blocks hide.
    if facts.launch_total(&group.rows()) < rows_a_block * gpu.multiprocessors as i64 / 4 {
        return Vec::new();
    }
    job.dense_records(facts, MAX_SPAN_BYTES / (rows_a_block * length).max(1), 1..=MAX_FIELDS)
}
