//! Groups with no reduction: a flat walk in memory order, unless two accesses run across each other.

use std::collections::BTreeSet;

use primfuse_dialects::{Combine, DType, Expr, GpuTarget, ScalarOp};

use super::choice::{fastest, fastest_transposition};
use super::{BLOCK, BLOCKS_TO_FILL, LOADS_IN_FLIGHT, MAX_LANES, MAX_SPAN_BYTES};
use super::{boxes, ceil_div, is_too_heavy, transposes, useful_lanes, widest_lanes};
use crate::group::{Access, BufferId, Node, NodeId, Write};
use crate::schedule::facts::Facts;
use crate::schedule::footprint::{MAX_ACCESS_BYTES, loaded_registers};
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Mapping, Point, Span, Sweep, below, is_lane};

/// The nodes of all the points that a thread takes together.
const MAX_UNROLLED_NODES: i64 = 256;
/// The elements of all those points.
const MAX_UNROLLED_ELEMENTS: i64 = 32;
/// The threads past the end compute positions up to this far beyond it, which narrow indices have room for.
const MAX_OVERRUN: i64 = 1 << 23;
/// With more large accesses, fewer lanes may leave room for more threads.
const MAX_PLAIN_ACCESSES: usize = 12;
/// The spans of longer records would leave room for few usual blocks on a multiprocessor.
const MAX_FIELDS_OF_A_BLOCK: i64 = 16;
/// A flat walk returns to each sector of a transposed access after a whole plane. The cache keeps so many meanwhile.
const MAX_CACHED_SECTORS: i64 = 1 << 17;
/// With fewer points, no mapping takes longer than its launch.
const FEWEST_TO_COMPARE: i64 = 1 << 12;

pub(super) fn map(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Mapping {
    let may_compare = facts.total(&job.group.rows()) >= FEWEST_TO_COMPARE && !job.accumulates_in_memory();
    let accesses = job.main_accesses(facts);
    let spanned = || std::iter::once_with(|| through_spans(job, facts, &accesses)).flatten();
    if let Some(across) = job.transposed_axis(facts).filter(|_| !job.accumulates_in_memory()) {
        let in_registers = transposes::map(job, facts, across);
        if !may_compare {
            return in_registers;
        }
        let others = transposes::with_longer_sides(job, facts, across).chain(boxes::mappings(job, facts, gpu, across));
        let stays_cached = facts.hint(&Expr::product(&job.group.axes[across + 1..])) <= MAX_CACHED_SECTORS;
        return fastest_transposition(job, facts, gpu, in_registers, others.chain(spanned().filter(|_| stays_cached)));
    }
    let usual = Walk::usual(job, facts, gpu);
    if !may_compare {
        return usual.mapping(job);
    }
    let boxes = Vec::from_iter(boxes::of_records(job, facts, gpu));
    if boxes.is_empty() && usual.is_plain(job, facts, &accesses) {
        return usual.mapping(job);
    }
    let walks = Walk::all(job, facts, &accesses).into_iter().filter(|walk| *walk != usual);
    let choose = if boxes.is_empty() { fastest } else { fastest_transposition };
    choose(job, facts, gpu, usual.mapping(job), walks.map(|walk| walk.mapping(job)).chain(spanned()).chain(boxes))
}

/// Flat walks whose blocks move records of several elements as spans. Otherwise each store of a warp would touch all the
/// lines of its records, and fill none.
fn through_spans(job: &Job, facts: &Facts, accesses: &[Access]) -> Vec<Mapping> {
    let (total, mut mappings) = (job.group.rows(), Vec::new());
    let records_within = |bytes| job.dense_records(facts, bytes, 2..=i64::MAX);
    // Long records get a smaller block.
    let threads =
        if records_within(2 * MAX_SPAN_BYTES / BLOCK).iter().any(|&(_, fields)| fields > MAX_FIELDS_OF_A_BLOCK) {
            BLOCK / 2
        } else {
            BLOCK
        };
    if records_within(MAX_SPAN_BYTES / threads).is_empty() {
        return mappings;
    }
    let is_written = |buffer| job.group.writes.iter().any(|write| write.buffer == buffer);
    let all_lanes = (0..=total.alignment(widest_lanes(accesses)).ilog2()).map(|bits| 1 << bits);
    for lanes in all_lanes.take_while(|&lanes| lanes == 1 || !is_too_heavy(job, facts, &sample(job, lanes))) {
        for steps in BTreeSet::from([1, (LOADS_IN_FLIGHT / lanes).clamp(1, most_steps(job))]) {
            let points = threads * steps * lanes;
            let records = records_within(MAX_SPAN_BYTES / points);
            let written = Vec::from_iter(records.iter().copied().filter(|&(buffer, _)| is_written(buffer)));
            for records in BTreeSet::from([written, records]).into_iter().filter(|records| !records.is_empty()) {
                let mapping = Walk { lanes, steps, period: threads.into() }.in_blocks_of(threads, job);
                let first = Counter::Block.up_to(&mapping.blocks) * points;
                let span = |(buffer, length): (BufferId, i64)| Span {
                    buffer,
                    start: &first * length,
                    capacity: points * length,
                    remaining: (&total - &first) * length,
                };
                mappings.push(Mapping { spans: records.into_iter().map(span).collect(), ..mapping });
            }
        }
    }
    mappings
}

/// Consecutive threads take consecutive vectors, and each takes `steps` of them that are a `period` of vectors apart.
///
/// If the period is a whole number of planes of the domain, a thread is at the same place of each. Its steps then share
/// the divisions that find that place, the guards, and the reads of what is broadcast along the outer axes.
#[derive(PartialEq)]
struct Walk {
    lanes: i64,
    steps: i64,
    period: Expr,
}

impl Walk {
    fn usual(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Self {
        let (total, accesses) = (job.group.rows(), job.main_accesses(facts));
        let limit = match job.accumulates_in_memory() {
            true => lanes_of_atomics(job, gpu),
            false => total.as_const().unwrap_or(MAX_LANES).clamp(1, MAX_LANES),
        };
        let mut lanes = useful_lanes(&accesses, facts, limit, |lanes| sample(job, lanes));
        // Less than a word for each thread would waste most of every access.
        let fewest = (4 / accesses.iter().map(|access| access.dtype.size() as i64).min().unwrap_or(4)).max(1);
        while lanes > fewest && is_too_heavy(job, facts, &sample(job, lanes)) {
            lanes /= 2;
        }

        // The reads of a window mostly find the same data, so they count by the results that they serve.
        let results =
            accesses.iter().filter(|access| access.is_write && access.buffer == job.group.writes[0].buffer).count();
        let reads: Vec<_> = accesses.iter().filter(|access| !access.is_write).collect();
        let is_new = |(position, read): &(usize, &&Access)| {
            reads[..*position].iter().filter(|earlier| earlier.buffer == read.buffer).count() < results.max(2)
        };
        let read_bytes: i64 = reads.iter().enumerate().filter(is_new).map(|(_, read)| read.dtype.size() as i64).sum();
        let wanted = (2 * MAX_ACCESS_BYTES / (read_bytes.max(1) * lanes)).clamp(1, LOADS_IN_FLIGHT);
        let fills_the_gpu = total.as_const().is_none_or(|total| {
            total * facts.copies() >= BLOCK * lanes * wanted * BLOCKS_TO_FILL * gpu.multiprocessors as i64
        });
        Self { lanes, steps: if fills_the_gpu { wanted.min(most_steps(job)) } else { 1 }, period: BLOCK.into() }
    }

    /// Whether its vectors are few and full, and lie within lines that every access follows. Nothing does better then.
    fn is_plain(&self, job: &Job, facts: &Facts, accesses: &[Access]) -> bool {
        let (axes, all) = (&job.group.axes, job.group.accesses(&|size| facts.hint(size)));
        let follows = |access: &Access| {
            let is_aligned = || sample(job, self.lanes).locate(&access.index).constant() % self.lanes == 0;
            let is_in_step = |&stride: &i64| stride == 0 || stride == 1 && is_aligned();
            !access.needs_data() && access.strides.last().is_none_or(is_in_step)
        };
        self.lanes == widest_lanes(accesses)
            && accesses.len() <= MAX_PLAIN_ACCESSES
            && (axes.len() < 2 || axes[axes.len() - 1].alignment(self.lanes) == self.lanes)
            && all.iter().all(follows)
    }

    fn all(job: &Job, facts: &Facts, accesses: &[Access]) -> Vec<Self> {
        let (axes, mut walks) = (&job.group.axes, Vec::new());
        let planes = (1..axes.len()).map(|first| Expr::product(&axes[first..]));
        for lanes in (0..=widest_lanes(accesses).ilog2()).map(|bits| 1 << bits) {
            if lanes > 1 && is_too_heavy(job, facts, &sample(job, lanes)) && !lanes_share_loads(job, facts, lanes) {
                break;
            }
            walks.push(Self { lanes, steps: 1, period: BLOCK.into() });
            let most = most_steps(job).min(MAX_UNROLLED_ELEMENTS / lanes).min(2 * LOADS_IN_FLIGHT);
            let largest = MAX_OVERRUN / MAX_UNROLLED_ELEMENTS;
            let periods = planes.clone().filter(|plane| facts.hint(plane) >= lanes).map(|plane| {
                let period = plane.floor_div(plane.alignment(lanes));
                &period * ceil_div(BLOCK, facts.hint(&period))
            });
            // Only a yes needs a guard.
            let periods = periods.filter(|period| facts.hint(period) <= largest && facts.at_most(period, largest));
            for period in periods.take(2).chain([BLOCK.into()]) {
                let steps = [most / 2, most].into_iter().filter(|&steps| steps > 1);
                walks.extend(steps.map(|steps| Self { lanes, steps, period: period.clone() }));
            }
        }
        walks
    }

    fn mapping(&self, job: &Job) -> Mapping {
        self.in_blocks_of(BLOCK, job)
    }

    fn in_blocks_of(&self, threads: i64, job: &Job) -> Mapping {
        let (&Self { lanes, steps, ref period }, total) = (self, job.group.rows());
        let (vectors, blocks) =
            (total.floor_div(lanes), (total.ceil_div(period * steps * lanes) * period).ceil_div(threads));
        // Each use of the counter carries its extent, which with such a period is long and proves nothing.
        let most_blocks = if period.as_const().is_some() { blocks.clone() } else { i64::from(i32::MAX).into() };
        let (block, thread) = (Counter::Block.up_to(most_blocks), Counter::Thread.up_to(threads));
        let number = &block * threads + &thread;
        let step = |step: i64| {
            let vector = (number.floor_div(period) * steps + step) * period + number.modulo(period);
            vector_at(job, &vector, lanes, Some(below(&vector, &vectors)))
        };
        let mut sweeps = vec![Sweep::once((0..steps).map(step).collect())];
        if total.alignment(lanes) < lanes {
            let element = &vectors * lanes + &thread;
            sweeps.push(Sweep::when(-block, vec![vector_at(job, &element, 1, Some(below(&element, &total)))]));
        }
        Mapping::new(blocks, threads, sweeps)
    }
}

/// From sm_90 on, one atomic adds four aligned `f32`. Others take one element, and do best when a warp's are neighbours.
fn lanes_of_atomics(job: &Job, gpu: &GpuTarget) -> i64 {
    const LANES: i64 = 4;
    let (point, moves_with) = (sample(job, LANES), job.group.axes_of_nodes());
    let varies =
        |&node: &NodeId| job.group.axes.len().checked_sub(1).is_none_or(|last| moves_with[node] >> last & 1 == 1);
    let is_one_vector = |write: &Write| {
        let first = point.locate(&write.index) - Counter::Lane.up_to(LANES);
        (write.combine, job.group.nodes[write.value].dtype) == (Some(Combine::Sum), DType::F32)
            && !first.contains(is_lane)
            && first.alignment(LANES) == LANES
            && !write.inputs().iter().filter(|&&input| input != write.value).any(varies)
    };
    if gpu.sm >= 90 && job.group.writes.iter().filter(|write| write.combine.is_some()).all(is_one_vector) {
        LANES
    } else {
        1
    }
}

/// Whether so many `lanes` load little more than one does, as those of a wide window do.
fn lanes_share_loads(job: &Job, facts: &Facts, lanes: i64) -> bool {
    const MAX_NODES: i64 = 3072;
    const MAX_LOADED_REGISTERS: i64 = 192;
    let accesses = job.group.accesses(&|size| facts.hint(size));
    let registers = |lanes| loaded_registers(&accesses, &sample(job, lanes));
    job.group.nodes.len() as i64 * lanes <= MAX_NODES
        && registers(lanes) <= MAX_LOADED_REGISTERS.min(registers(1) * 3 / 2)
}

fn most_steps(job: &Job) -> i64 {
    /// The code that reduces a huge angle seldom runs, but takes registers and room in the instruction cache.
    const NODES_OF_AN_ANGLE: i64 = 64;
    let takes_an_angle = |node: &Node| [ScalarOp::Sin, ScalarOp::Cos, ScalarOp::Tan].iter().any(|&op| node.is_map(op));
    let nodes = job.group.nodes.iter().map(|node| if takes_an_angle(node) { NODES_OF_AN_ANGLE } else { 1 });
    (MAX_UNROLLED_NODES / nodes.sum::<i64>().max(1)).max(1)
}

fn vector_at(job: &Job, vector: &Expr, lanes: i64, mask: Option<Expr>) -> Point {
    Point::new((vector * lanes + Counter::Lane.up_to(lanes)).unflatten(&job.group.axes), Lanes::line(lanes), mask)
}

fn sample(job: &Job, lanes: i64) -> Point {
    vector_at(job, &Counter::Thread.up_to(job.group.rows().ceil_div(lanes) + 1), lanes, None)
}
