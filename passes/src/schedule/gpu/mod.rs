//! The GPU's schedulers. All aim at one thing: enough 16-byte accesses in flight to saturate memory.

mod boxes;
mod choice;
mod column_scans;
pub(super) mod columns;
pub(super) mod crossing;
mod cut;
mod estimate;
mod held_columns;
mod lines;
pub(super) mod outer;
mod pointwise;
mod rows;
mod streams;
mod strips;
pub(super) mod tandem;
pub(super) mod tiles;
mod transposes;
mod windows;

use primfuse_dialects::{GpuTarget, Target};

use self::held_columns::Strip;
pub(super) use self::outer::with_tiles_of_sums;
pub(super) use self::streams::with_streams;
pub(super) use self::windows::faster_tile;
use super::facts::Facts;
use super::footprint::{MAX_ACCESS_BYTES, loaded_registers, vectorized_share};
use super::job::Job;
use super::mapping::{Mapping, Point};
use super::split::{Chunks, Pieces, Scratch, split, split_scan};
use crate::group::Access;
pub(super) use crate::group::SECTOR_BYTES;

pub(super) const WARP: i64 = 32;
/// The usual threads of a block. Several such blocks share a multiprocessor at any register count that kernels reach.
const BLOCK: i64 = 256;
/// Four warps, one for each scheduler of a multiprocessor.
pub(super) const SMALL_BLOCK: i64 = 128;
/// One full access of a 16-bit dtype. More lanes cost registers once they are widened to 32 bits.
const MAX_LANES: i64 = 8;
/// Lanes pay once this share of the bytes moves in full vectors. The rest then goes element by element, as before.
const MIN_VECTORIZED_SHARE: f64 = 0.3;
/// The vectors that a thread loads before it uses the first.
const LOADS_IN_FLIGHT: i64 = 4;
/// Spans, and the shared memory that joins and the driver take, stay within the 48 KiB that a kernel gets without asking.
pub(super) const MAX_SPAN_BYTES: i64 = 40 << 10;
/// With this many blocks for each multiprocessor, the last wave no longer matters.
const BLOCKS_TO_FILL: i64 = 16;
const LAUNCH_CYCLES: f64 = 5000.0;

/// The job with its symbols known to be multiples of the vector width, where they are and that matters.
pub(super) fn aligned(job: Job, facts: &Facts) -> Job {
    // The measure of an access leaves out the inner position, and so says little about a nest's factors.
    let accesses = if job.group.is_nest() { job.group.accesses(&|_| 1) } else { job.main_accesses(facts) };
    job.with_aligned_symbols(facts, &accesses, filling_lanes(&accesses))
}

/// Whether a reduction's rows are too long for a block's registers, or too scattered for one block to read.
pub(super) fn outgrows_a_block(job: &Job, facts: &Facts) -> bool {
    if !job.group.is_reduction()
        || job.bins().is_some()
        || job.group.is_ordered()
        || outer::Axes::find(job, facts).is_some()
        || tiles::product_of(job, facts).is_some()
    {
        return false;
    }
    if Pieces::find(job, facts).is_some() {
        return true;
    }
    !if job.is_columnwise(facts) { columns::fits_a_block(job, facts) } else { rows::fits_a_block(job, facts) }
}

/// The jobs that do the work of `job` in chunks, where that pays.
pub(super) fn split_up(job: &Job, facts: &Facts, gpu: &GpuTarget, scratch: &mut Scratch) -> Option<Vec<Job>> {
    if let Some(product) = tiles::product_of(job, facts) {
        return Some(split(job, Chunks::along(tiles::chunk(job, &product, facts, gpu)?), facts, scratch));
    }
    if let Some(jobs) = strips::in_strips(job, facts, scratch) {
        return Some(jobs);
    }
    if job.group.is_reduction() && job.group.is_ordered() && job.bins().is_none() {
        let columnwise = job.is_columnwise(facts);
        let length = scan_chunk(job, facts, gpu, columnwise)?;
        return split_scan(job, if columnwise { Chunks::down(length) } else { Chunks::along(length) }, scratch);
    }
    if !outgrows_a_block(job, facts) {
        return None;
    }
    if let Some(pieces) = Pieces::find(job, facts) {
        return Some(pieces.split(job, columns::chunk_of_pieces(job, &pieces, facts), facts, scratch));
    }
    let columnwise = job.is_columnwise(facts);
    let is_held = match columnwise {
        true => Strip::find(job, facts, gpu).is_some(),
        false => rows::shared_memory_team(job, facts, gpu).is_some(),
    };
    if is_held {
        return None;
    }
    let line = if columnwise { None } else { rows::line_as_chunk(job, facts, gpu) };
    let chunks = match &line {
        _ if columnwise => columns::chunks(job, facts, gpu)?,
        Some(line) => Chunks::along(line),
        None => {
            Chunks { interleaved: rows::interleaved_axes(job, facts), ..Chunks::along(rows::chunk(job, facts, gpu)?) }
        }
    };
    let turns = chunks.turns;
    let jobs = split(job, chunks, facts, scratch);
    // A line may be too long for one block, and lines or chunks that take turns too many for one to join.
    let again = |own: Job| {
        let joins_turns = turns > 1 && own.group.parallel_axes() == job.group.parallel_axes();
        (line.is_some() || joins_turns)
            .then(|| split_up(&own, facts, gpu, scratch))
            .flatten()
            .unwrap_or_else(|| vec![own])
    };
    Some(jobs.into_iter().flat_map(again).collect())
}

/// The length of the chunks to cut a scan's rows into, if a team for each row would be too few.
fn scan_chunk(job: &Job, facts: &Facts, gpu: &GpuTarget, columnwise: bool) -> Option<i64> {
    /// For columns and for rows: the chunk, and the rows without which a multiprocessor waits.
    const CHUNKS: [(i64, i64); 2] = [(128, 4), (4096, 1)];
    /// A split scan reads its data twice, in three launches, which fewer chunks do not repay.
    const MIN_CHUNKS: i64 = 4;
    let (chunk, rows_to_fill) = CHUNKS[usize::from(!columnwise)];
    let few_rows = facts.at_most(&job.group.rows(), rows_to_fill * gpu.multiprocessors as i64);
    (few_rows && !facts.at_most(&job.group.row_length(), MIN_CHUNKS * chunk)).then_some(chunk)
}

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    if !job.group.is_reduction() {
        lines::part_by_part(job, facts).unwrap_or_else(|| pointwise::map(job, facts, gpu))
    } else if let Some(product) = tiles::product_of(job, facts) {
        tiles::map(job, &product, facts, gpu)
    } else if let Some(axes) = outer::Axes::find(job, facts) {
        outer::map(job, &axes, facts)
    } else if job.is_columnwise(facts) {
        let held = || Some(Strip::find(job, facts, gpu)?.map(job, facts));
        column_scans::by_teams(job, facts, gpu).or_else(held).unwrap_or_else(|| columns::map(job, facts, gpu))
    } else {
        rows::map(job, facts, gpu)
    }
}

/// Whether work on so many `elements` takes long enough to repay building it in a second form, and estimating both.
pub(crate) fn is_worth_a_trial(elements: i64, target: &Target) -> bool {
    /// For each multiprocessor.
    const MIN_ELEMENTS: i64 = 1 << 15;
    matches!(target, Target::Gpu(gpu) if elements >= MIN_ELEMENTS * gpu.multiprocessors as i64)
}

/// The time of a launch for each of the `jobs`. The estimate knows nothing of products, sorts or atomics.
pub(super) fn launch_cycles(jobs: &[Job], facts: &Facts) -> Option<f64> {
    let Target::Gpu(gpu) = facts.target else { return None };
    let of_job = |job: &Job| {
        let is_special = job.group.has_dots() || job.group.has_sort() || job.group.is_nest();
        let is_known = !is_special && (!job.accumulates_in_memory() || job.bins().is_some());
        is_known.then(|| LAUNCH_CYCLES + estimate::cycles(job, facts, gpu, &map(job, facts, gpu)))
    };
    jobs.iter().map(of_job).sum()
}

/// Whether a trial of the `jobs` shows them to be faster than the `usual` ones.
pub(super) fn wins_a_trial(jobs: &[Job], usual: &[Job], facts: &Facts) -> bool {
    const CLEARLY: f64 = 0.92;
    launch_cycles(jobs, facts).zip(launch_cycles(usual, facts)).is_some_and(|(own, usual)| own < CLEARLY * usual)
}

/// Whether the `jobs`, one after another, are known to be faster than an `other` form of the same work.
pub(super) fn is_clearly_faster(jobs: &[Job], other: &Job, facts: &Facts) -> bool {
    /// Estimates of different jobs agree less than those of one job's mappings.
    const CLEARLY: f64 = 0.9;
    let cycles = |job: &Job| Some(pointwise_cycles(job, facts, estimated_on(job, facts)?));
    let launches = LAUNCH_CYCLES * (jobs.len() as f64 - 1.0);
    let own = jobs.iter().map(cycles).sum::<Option<f64>>();
    own.is_some_and(|own| cycles(other).is_some_and(|other| own + launches < CLEARLY * other))
}

/// Whether `job` is known to take little longer than its bytes do.
pub(super) fn waits_for_memory(job: &Job, facts: &Facts) -> bool {
    /// Kernels that are estimated at this multiple of memory's time run within a few hundredths of it.
    const NEARLY: f64 = 1.2;
    estimated_on(job, facts)
        .is_some_and(|gpu| pointwise_cycles(job, facts, gpu) < NEARLY * estimate::memory_cycles(job, facts, gpu))
}

/// The machine, if the time of `job` can be estimated. Only that of a GPU's pointwise jobs can.
fn estimated_on<'f>(job: &Job, facts: &'f Facts) -> Option<&'f GpuTarget> {
    /// Larger forms are slow to estimate, and are windows that gain far more than their accesses lose.
    const MAX_NODES: usize = 400;
    let Target::Gpu(gpu) = facts.target else { return None };
    (!job.group.is_reduction() && job.group.nodes.len() <= MAX_NODES).then_some(gpu)
}

fn pointwise_cycles(job: &Job, facts: &Facts, gpu: &GpuTarget) -> f64 {
    estimate::cycles(job, facts, gpu, &pointwise::map(job, facts, gpu))
}

/// Lanes enough for a full access of the narrowest dtype, at no more than two accesses of the widest.
fn filling_lanes(accesses: &[Access]) -> i64 {
    let sizes = || accesses.iter().map(|access| access.dtype.size() as i64);
    (MAX_ACCESS_BYTES / sizes().min().unwrap_or(4))
        .min(2 * MAX_ACCESS_BYTES / sizes().max().unwrap_or(4))
        .min(MAX_LANES)
}

/// The same at no more than one store, since each of two would fill half of every sector.
fn widest_lanes(accesses: &[Access]) -> i64 {
    let written = accesses.iter().filter(|access| access.is_write).map(|access| access.dtype.size() as i64);
    filling_lanes(accesses).min(MAX_ACCESS_BYTES / written.max().unwrap_or(1).min(4))
}

/// The most lanes, up to `limit`, with which a good part of the traffic moves in vectors.
fn useful_lanes(accesses: &[Access], facts: &Facts, limit: i64, sample: impl Fn(i64) -> Point) -> i64 {
    let widest = widest_lanes(accesses).min(limit);
    let mut candidates = (1..=widest.ilog2()).rev().map(|bits| 1 << bits);
    candidates.find(|&lanes| vectorized_share(accesses, &sample(lanes), facts) >= MIN_VECTORIZED_SHARE).unwrap_or(1)
}

/// Whether a thread that took `point` would need so many registers that too few would fit on a multiprocessor.
fn is_too_heavy(job: &Job, facts: &Facts, point: &Point) -> bool {
    const MAX_LOADED_REGISTERS: i64 = 96;
    const MAX_NODES: usize = 2048;
    job.group.nodes.len() * point.lanes.count() > MAX_NODES
        || loaded_registers(&job.group.accesses(&|size| facts.hint(size)), point) > MAX_LOADED_REGISTERS
}

/// How many points a loop takes at once: `wanted`, unless their loads or their code would crowd the registers.
fn points_together(job: &Job, wanted: i64) -> i64 {
    const MAX_LOADS: i64 = 4 * LOADS_IN_FLIGHT;
    const MAX_INSTRUCTIONS: i64 = 256;
    let (reads, instructions) = job.element_cost();
    let scale = (wanted / LOADS_IN_FLIGHT).max(1);
    let fitting = (scale * MAX_LOADS / reads.max(1)).min((scale / 2).max(1) * MAX_INSTRUCTIONS / instructions.max(1));
    wanted.min(1 << fitting.max(1).ilog2())
}

/// How many usual elements one of a reduction stands for. Only the points of a tile count as more than one.
fn weight(job: &Job) -> i64 {
    const USUAL_READS: i64 = 8;
    const MAX_WEIGHT: i64 = 8;
    if job.group.has_only_plain_sums() {
        1 << (job.element_cost().0 / USUAL_READS).clamp(1, MAX_WEIGHT).ilog2()
    } else {
        1
    }
}

pub(super) fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    (dividend + divisor - 1) / divisor
}

pub(super) fn next_power_of_two(value: i64) -> i64 {
    (value.max(1) as u64).next_power_of_two() as i64
}

/// A power of two, up to `limit`, that divides the length of every row.
fn row_alignment(job: &Job, limit: i64) -> i64 {
    job.remaining.iter().fold(job.group.row_length().alignment(limit), |common, remaining| remaining.alignment(common))
}
