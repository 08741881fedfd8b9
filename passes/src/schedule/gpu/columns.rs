//! Reductions across memory. Lanes and neighbouring threads take neighbouring rows, and a team steps down them.

use primfuse_dialects::{Expr, GpuTarget};

use super::{
    BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_LANES, WARP, ceil_div, next_power_of_two, points_together,
    useful_lanes, weight, widest_lanes,
};
use crate::group::{Access, Group, Hint};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Sweep, Team, below};
use crate::schedule::split::{Chunks, Pieces};

/// The rows whose elements a block of the usual shape can hold in registers.
const MAX_HELD_LENGTH: i64 = LOADS_IN_FLIGHT * BLOCK / WARP;
/// Rows that several passes read stay in registers up to this length, in blocks that are narrow and tall.
const MAX_REREAD_LENGTH: i64 = 1024;
/// What a thread holds then, how wide such a block is at least, and its lanes and threads.
const HELD_BYTES: i64 = 128;
const HELD_LINE_BYTES: i64 = 64;
const MAX_HOLDING_LANES: i64 = 4;
const MAX_HOLDING_THREADS: i64 = 512;
/// The registers for the states of all a thread's lanes.
const MAX_STATE: i64 = 48;
/// The same with what stays the same down each column.
const MAX_HELD_VALUES: i64 = 96;
/// With so many instructions an element, more threads gain more than wider accesses do.
const LONG_FORMULA: i64 = 70;
/// With this many threads for each multiprocessor, each can do its rows alone.
const THREADS_TO_FILL: i64 = 8 << 10;
/// Rows of one lane need only so many. Wider blocks then leave fewer sectors for others to finish.
const SCALAR_THREADS_TO_FILL: i64 = 2000;
/// With fewer threads than this for each multiprocessor, a scan waits for its loads.
const SCANNING_THREADS: i64 = 512;
/// For each multiprocessor. Joining a block's threads costs several trips of its loop, so few do best.
const SPLIT_BLOCKS: i64 = 4;
/// The same from so many bytes for each multiprocessor on. These fill whole waves, however many of them its registers admit.
const LONG_SPLIT_BLOCKS: i64 = 12;
const LONG_SPLIT_BYTES: f64 = 1.4e6;
/// Or with so many instructions an element for each value that a chunk leaves.
const LONG_SPLIT_INSTRUCTIONS: i64 = 11;

pub(super) fn fits_a_block(job: &Job, facts: &Facts) -> bool {
    facts.at_most(&job.group.row_length(), MAX_HELD_LENGTH) || is_tall(job, facts)
}

/// Whether a block can hold the rows of a columnwise `group` in whole vectors, and their sums across rows too.
pub(crate) fn holds_columns(group: &Group, hint: Hint) -> bool {
    let group = group.normalized(hint).coalesced();
    let (Some(length), Some(inner)) = (group.row_length().as_const(), group.parallel.checked_sub(1)) else {
        return false;
    };
    let (accesses, line) = (accesses_of_elements(&group, hint), hint(&group.axes[inner]));
    let reads = accesses.iter().filter(|access| !access.is_write).count() as i64;
    accesses.iter().all(|access| access.strides[inner] == 1 && access.backwards == 0)
        && line >= WARP
        && line % MAX_HOLDING_LANES == 0
        && length * reads <= MAX_REREAD_LENGTH
}

/// The large accesses that move along the rows.
fn accesses_of_elements(group: &Group, hint: Hint) -> Vec<Access> {
    let mut accesses = group.main_accesses(hint);
    accesses.retain(|access| access.strides[group.parallel..].iter().any(|&stride| stride != 0));
    accesses
}

/// How many values a thread holds for each element of a row. With bins, the sums count as one at least.
fn held_values(job: &Job, facts: &Facts) -> i64 {
    (job.rereads(facts).len() as i64).max(job.bins().is_some().into())
}

/// Whether the rows need a tall block to be read only once.
fn is_tall(job: &Job, facts: &Facts) -> bool {
    let (group, rereads) = (&job.group, held_values(job, facts));
    rereads > 0
        && !group.is_ordered()
        && group.parallel_axes().last().is_some_and(|inner| facts.hint(inner) >= WARP)
        && !facts.at_most(&group.row_length(), MAX_HELD_LENGTH)
        && facts.at_most(&group.row_length(), MAX_REREAD_LENGTH / rereads)
}

/// The chunks to cut rows into, if whole rows would leave multiprocessors idle.
pub(super) fn chunks(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<Chunks> {
    /// Below this, a second launch costs more than a narrow kernel does.
    const MIN_SPLIT_ELEMENTS: i64 = 1 << 20;
    let (rows, length) = (job.group.rows(), job.group.row_length());
    let (inner, turns) = (job.inner_axes(facts), turns(job, facts));
    let in_turns = |lanes: i64| (lanes, side_by_side(job, facts, turns, lanes));
    let (lanes, width) = if turns > 1 { in_turns(widest_lanes(&job.main_accesses(facts))) } else { shape(job, facts) };
    let enough = BLOCKS_TO_FILL * gpu.multiprocessors as i64;
    let shortest = shortest_chunk(width);
    // A few narrow blocks would each do all the reads of their columns.
    let longest = 32 * shortest_chunk((lanes * width).min(WARP)) / job.element_cost().0.max(1);
    let is_small = facts.at_most(&(&rows * &length), MIN_SPLIT_ELEMENTS) && facts.at_most(&length, longest);
    if is_small || !facts.at_most(&rows, enough / 2 * lanes * width) || facts.at_most(&length, 2 * shortest * turns) {
        return None;
    }
    let (count, length) = cut(job, &(rows * turns), &length.floor_div(turns), lanes, width, facts);
    (count > 1 || turns > 1).then_some(Chunks { turns, inner, ..Chunks::down(length) })
}

/// The pieces of a chunk.
pub(super) fn chunk_of_pieces(job: &Job, pieces: &Pieces, facts: &Facts) -> i64 {
    let (columns, lanes) = (job.group.rows() * pieces.length, widest_lanes(&job.main_accesses(facts)));
    cut(job, &columns, &pieces.count, lanes, WARP, facts).1
}

/// Points that do the work of several need as many times the registers, and make as long a chunk from fewer of them.
fn heaviness(job: &Job) -> i64 {
    weight(job).min(4)
}

fn shortest_chunk(width: i64) -> i64 {
    4 * LOADS_IN_FLIGHT * BLOCK / width
}

/// How many chunks of each column would fill the GPU, and their length, if `width` threads sit side by side.
fn cut(job: &Job, columns: &Expr, length: &Expr, lanes: i64, width: i64, facts: &Facts) -> (i64, i64) {
    let is_long = job.bytes_moved(facts) >= LONG_SPLIT_BYTES * facts.multiprocessors() as f64
        || job.element_cost().1 >= LONG_SPLIT_INSTRUCTIONS * job.state_size() && job.is_worth_a_trial(facts);
    let blocks = if is_long { LONG_SPLIT_BLOCKS } else { SPLIT_BLOCKS } * facts.multiprocessors();
    let shortest = shortest_chunk(width) / heaviness(job);
    let count = (blocks * lanes * width / facts.total(columns).max(1)).max(1);
    let wanted = ceil_div(facts.hint(length), count).max(shortest);
    // Equal chunks end together. Sizes that vary get powers of two, and so few kernels.
    match length.as_const() {
        Some(_) => (count, ceil_div(wanted, shortest / 4) * (shortest / 4)),
        None => (count, next_power_of_two(wanted)),
    }
}

/// How many lines of a matrix make whole vectors, if its lines follow each other and that many divide them.
fn turns(job: &Job, facts: &Facts) -> i64 {
    let (group, accesses) = (&job.group, job.main_accesses(facts));
    let line = Expr::product(&group.parallel_axes()[group.parallel - job.inner_axes(facts)..]);
    let (Some(line), Some(lines)) = (line.as_const(), group.reduced_axes().last()) else { return 1 };
    let is_dense = |access: &&Access| access.strides.last() == Some(&line);
    let dense: i64 = accesses.iter().filter(is_dense).map(|access| access.bytes).sum();
    let widest = widest_lanes(&accesses);
    let is_worth_it = 2 * dense > accesses.iter().map(|access| access.bytes).sum();
    if is_worth_it { lines.alignment(widest / Expr::from(line).alignment(widest)) } else { 1 }
}

/// The lanes, and the threads that sit side by side.
pub(super) fn shape(job: &Job, facts: &Facts) -> (i64, i64) {
    let group = &job.group;
    let across = Expr::product(&group.parallel_axes()[job.first_even_axis()..]);
    let room =
        (MAX_STATE / job.state_size().max(1)).min(MAX_HELD_VALUES / (job.state_size() + job.row_values()).max(1));
    let room = if job.element_cost().1 >= LONG_FORMULA { room.min(2) } else { room };
    let lanes = useful_lanes(
        &job.main_accesses(facts),
        facts,
        across.alignment(1 << room.clamp(1, MAX_LANES).ilog2()),
        |lanes| {
            let first = Counter::Thread.up_to(group.rows().floor_div(lanes)) * lanes + Counter::Lane.up_to(lanes);
            let row = Point::new(first.unflatten(group.parallel_axes()), Lanes::line(lanes), []);
            Point::in_row(group, &row, &Counter::Trip.up_to(group.row_length()), row.lanes, [])
        },
    );
    (lanes, side_by_side(job, facts, 1, lanes))
}

/// The threads that cover so many `lines` of the matrix, or a warp.
fn side_by_side(job: &Job, facts: &Facts, lines: i64, lanes: i64) -> i64 {
    let line = Expr::product(&job.group.parallel_axes()[job.group.parallel - job.inner_axes(facts)..]);
    next_power_of_two(facts.hint(&line) * lines / lanes).min(WARP)
}

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let group = &job.group;
    let (mut lanes, mut width) = shape(job, facts);
    let length = facts.hint(&group.row_length());
    let mut size = next_power_of_two(ceil_div(length, LOADS_IN_FLIGHT)).min(BLOCK / width);
    let mut held_steps = LOADS_IN_FLIGHT;
    let is_one_pass = held_values(job, facts) == 0;
    let mut block = BLOCK;
    let scalar_team = ceil_div(SCALAR_THREADS_TO_FILL * gpu.multiprocessors as i64, facts.total(&group.rows()).max(1));
    if group.is_ordered() {
        // Each row is one thread's work, so few rows get few lanes, and small blocks that spread over the GPU.
        let most = facts.total(&group.rows()) / (SCANNING_THREADS * gpu.multiprocessors as i64);
        (size, lanes, block) = (1, lanes.min(1 << most.max(2).ilog2()), 2 * WARP);
    } else if is_one_pass && facts.total(&group.rows()) >= lanes * THREADS_TO_FILL * gpu.multiprocessors as i64 {
        size = 1;
    } else if is_one_pass && lanes == 1 && length > MAX_HELD_LENGTH && scalar_team <= 2 {
        size = scalar_team;
    } else if is_tall(job, facts) {
        let (bound, rereads) = (facts.bound(&group.row_length()), job.rereads(facts));
        let bytes = rereads.iter().map(|&read| group.nodes[read].dtype.size() as i64).fold(2, i64::max).min(4);
        // Each lane's states are joined down the whole block, so few lanes with more steps do best.
        lanes = lanes.min(MAX_HOLDING_LANES);
        let (fewest, held) =
            (HELD_LINE_BYTES / MAX_HOLDING_LANES / bytes, HELD_BYTES / bytes / held_values(job, facts));
        let threads_for = |lanes: i64| next_power_of_two(ceil_div(bound, (held / lanes).max(1)));
        while lanes > 1 && threads_for(lanes) * fewest > MAX_HOLDING_THREADS {
            lanes /= 2;
        }
        size = threads_for(lanes).min(MAX_HOLDING_THREADS / fewest);
        // Memory is faster in whole cache lines, where a block has the threads for those.
        let narrowest = if 2 * fewest * size <= MAX_HOLDING_THREADS { 2 * fewest } else { fewest };
        (width, held_steps) = ((BLOCK / size).clamp(narrowest, WARP), ceil_div(bound, size));
    } else if length > MAX_HELD_LENGTH && facts.total(&group.rows()) < lanes * width * gpu.multiprocessors as i64 {
        // Too few rows to occupy the GPU: narrow blocks, and as many threads down each row as a block allows.
        // States of one lane share the barriers of their join.
        (lanes, width) = (lanes.min(if job.state_size() > 2 { 1 } else { 2 }), width.min(WARP / 4));
        size = next_power_of_two(ceil_div(length, LOADS_IN_FLIGHT)).min(4 * BLOCK / heaviness(job) / width);
    }
    let threads = (width * size).max(block);
    let team = Team { size, stride: width, cluster: 1 };

    let (vectors, side_by_side) = (group.rows().floor_div(lanes), threads / size);
    // With bins, each team has one, and takes every so-manyth vector.
    let bins = job.bins().map(|bins| bins.count);
    let blocks = bins.map_or(vectors.clone(), Expr::from).ceil_div(side_by_side);
    let (thread, first_team) = (Counter::Thread.up_to(threads), Counter::Block.up_to(&blocks) * side_by_side);
    let number = &first_team + thread.floor_div(width * size) * width + thread.modulo(width);
    let vector = &number + bins.map_or(Expr::ZERO, |bins| Counter::Row.up_to(vectors.ceil_div(bins)) * bins);
    let row_trips = bins.map(|bins| (&vectors - &first_team).ceil_div(bins));
    let mask = [Some(below(&vector, &vectors)), bins.map(|bins| below(&number, &bins.into()))];
    let first = &vector * lanes + Counter::Lane.up_to(lanes);
    let row = Point::new(first.unflatten(group.parallel_axes()), Lanes::line(lanes), mask.into_iter().flatten());
    let (member, end) = (thread.floor_div(width).modulo(size), job.length_of(&row));
    let at = |position, masked: bool| {
        Point::in_row(group, &row, &position, row.lanes, masked.then(|| below(&position, &end)))
    };

    // Narrow loads need more of them in flight.
    let unroll = (LOADS_IN_FLIGHT * MAX_LANES / lanes).min(next_power_of_two(length / size) / 2).max(LOADS_IN_FLIGHT);
    let (unroll, in_rest) = (points_together(job, unroll), points_together(job, LOADS_IN_FLIGHT));
    let stride = size * unroll;
    let sweeps = if !group.is_ordered() && facts.at_most(&group.row_length(), size * held_steps) {
        let steps = group.row_length().as_const().map_or(held_steps, |length| ceil_div(length, size));
        vec![Sweep::once((0..steps).map(|step| at(&member + step * size, true)).collect())]
    } else {
        let start = Counter::Trip.up_to(group.row_length().ceil_div(stride)) * stride + &member;
        let body = (0..unroll).map(|step| at(&start + step * size, false)).collect();
        let stride_of_rest = size * in_rest;
        let start = end.floor_div(stride) * stride + Counter::Trip.up_to(unroll / in_rest) * stride_of_rest + &member;
        let rest = (0..in_rest).map(|step| at(&start + step * size, true)).collect();
        vec![
            Sweep::repeated(end.floor_div(stride), body),
            Sweep::repeated(end.modulo(stride).ceil_div(stride_of_rest), rest),
        ]
    };
    let bin = if bins.is_some() { number } else { Expr::ZERO };
    Mapping { team, row, row_trips, bin, ..Mapping::new(blocks, threads, sweeps) }
}
