//! Operands that the blocks ask the cache for on behalf of later ones.
//!
//! A block with many registers or a long formula has few others beside it, and no loads in flight while it computes. If the
//! blocks go through a tensor in order, each can start a later one's share on its way with a single instruction.

use primfuse_dialects::{Atom, Expr, GpuTarget, KernelOp, VarKind};

use super::estimate::Estimator;
use crate::group::{Access, BufferId, Group, Kind};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Mapping, Stream};

/// For each multiprocessor: how far ahead the requests are, in all streams together. Further ones are evicted before their use.
const BYTES_AHEAD: f64 = 36e3;
/// A stream is at least so many times as long as that, and its blocks stray from their shares by at most this part of it.
const MIN_LENGTH: f64 = 2.0;
const MAX_STRAY: f64 = 0.45;
/// The part by which a share may change with a size.
const MAX_DRIFT: f64 = 0.002;
/// Waiting for loads must take this share of the time of memory, and of the way to the second-level cache. Kernels that
/// those bound instead would lose up to a quarter.
const OF_MEMORY: f64 = 0.85;
const OF_SECTORS: f64 = 0.75;
/// The order is checked where the blocks are cut into so many parts.
const SAMPLES: i64 = 7;
const CHUNK_BYTES: i64 = KernelOp::CHUNK_BYTES as i64;

/// The `mapping` of `job`, with streams if its warps mostly wait for their loads.
pub(in crate::schedule) fn with_streams(job: &Job, facts: &Facts, gpu: &GpuTarget, mapping: Mapping) -> Mapping {
    // Blocks that loop all run at the same time, and so in no order.
    let is_brief = mapping.row_trips.is_none() && mapping.sweeps.iter().all(|sweep| sweep.trips.is_none());
    let is_plain = mapping.tiles.is_none() && job.remaining.is_none() && !job.accumulates_in_memory();
    if gpu.sm < 90 || !is_brief || !is_plain {
        return mapping;
    }
    let ahead = BYTES_AHEAD * gpu.multiprocessors as f64;
    let mut reads = job.main_accesses(facts);
    reads.retain(|own| !own.is_write && !own.needs_data() && facts.alignment(own.buffer) >= Some(CHUNK_BYTES));
    reads.sort_by_key(|read| read.buffer);
    let of_buffers = reads.chunk_by(|left, right| left.buffer == right.buffer);
    let operands = Vec::from_iter(of_buffers.filter_map(|own| Operand::in_order(job, facts, &mapping, own, ahead)));
    if operands.is_empty() || !waits_for_loads(job, facts, gpu, &mapping) {
        return mapping;
    }
    let blocks_ahead = ahead as i64 / operands.iter().map(|operand| operand.share_bytes).sum::<i64>();
    let share = Counter::Block.up_to(&mapping.blocks) + blocks_ahead;
    let stream = |Operand { buffer, end, length, .. }| Stream { buffer, share: share.clone(), length, end };
    Mapping { streams: operands.into_iter().map(stream).collect(), ..mapping }
}

fn waits_for_loads(job: &Job, facts: &Facts, gpu: &GpuTarget, mapping: &Mapping) -> bool {
    let [memory, _, _, sectors, waiting] = Estimator::new(job, facts, gpu).estimate(mapping).limits;
    waiting >= (OF_MEMORY * memory).max(OF_SECTORS * sectors)
}

/// A buffer of which each block reads about the next equal share.
struct Operand {
    buffer: BufferId,
    /// How many elements it is known to have.
    end: Expr,
    /// The elements of a share, and their bytes.
    length: i64,
    share_bytes: i64,
}

impl Operand {
    /// That of the `reads`, for requests so many bytes `ahead`.
    fn in_order(job: &Job, facts: &Facts, mapping: &Mapping, reads: &[Access], ahead: f64) -> Option<Self> {
        let (first, last) = (reads.first()?, reads.last()?);
        let (buffer, size) = (first.buffer, first.dtype.size() as i64);
        (first.bytes.saturating_mul(reads.len() as i64) as f64 >= MIN_LENGTH * ahead).then_some(())?;
        let reached = job.group.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Read { buffer: own, index, guard } if *own == buffer => last_address(&job.group, index, guard),
            _ => None,
        });
        let end = reached.max_by_key(|address| facts.hint(address))? + 1;
        let (elements, each) = (facts.hint(&end), steady_ratio(&end, &mapping.blocks, facts)?);
        let share_bytes = (each * size as f64 / CHUNK_BYTES as f64).round() as i64 * CHUNK_BYTES;
        let is_near = |read: &Access| strays(&read.index, elements, mapping, facts) * size as f64 <= MAX_STRAY * ahead;
        let is_long = elements as f64 * size as f64 >= MIN_LENGTH * ahead;
        (KernelOp::is_range(share_bytes as usize) && is_long && is_near(first) && is_near(last)).then(|| Self {
            buffer,
            end,
            length: share_bytes / size,
            share_bytes,
        })
    }
}

/// A high address that a read provably touches, unless the domain is empty: that at the corner towards which it rises.
fn last_address(group: &Group, index: &Expr, guard: &[Expr]) -> Option<Expr> {
    let falls = |atom: &Atom| index.terms().iter().any(|term| term.coefficient < 0 && term.factors.contains(atom));
    let at_corner = |expr: &Expr| {
        expr.substitute(&mut |atom| match atom {
            Atom::Var(var) if var.kind == VarKind::Axis => {
                Some(if falls(atom) { Expr::ZERO } else { &group.axes[var.id] - 1 })
            }
            _ => None,
        })
    };
    guard.iter().all(|own| at_corner(own).is_non_negative()).then(|| at_corner(index)).filter(|last| !last.has_vars())
}

/// The `elements` for each of the `blocks`, if no size changes that much, as a batch does not.
fn steady_ratio(elements: &Expr, blocks: &Expr, facts: &Facts) -> Option<f64> {
    let ratio =
        |change: &dyn Fn(&Expr) -> Expr| facts.hint(&change(elements)) as f64 / facts.hint(&change(blocks)) as f64;
    let usual = ratio(&Expr::clone);
    let is_steady = |symbol: Expr| {
        let grown =
            |expr: &Expr| expr.substitute(&mut |atom| (Some(atom) == symbol.as_atom()).then(|| &symbol * 3 + 8));
        (ratio(&grown) / usual - 1.0).abs() <= MAX_DRIFT
    };
    (usual.is_finite() && facts.symbols().all(is_steady)).then_some(usual)
}

/// How far from its block's share of so many `elements` a point finds `index`, at worst.
fn strays(index: &Expr, elements: i64, mapping: &Mapping, facts: &Facts) -> f64 {
    let points = Vec::from_iter(mapping.sweeps.iter().flat_map(|sweep| &sweep.points));
    let addresses = [points.first(), points.last()].into_iter().flatten().map(|point| point.locate(index));
    let distance = |address: &Expr, sample: i64| {
        let found = address.evaluate(&|atom: &Atom| match Counter::of(atom) {
            Some(Counter::Block) => Some(facts.hint(&mapping.blocks) * sample / SAMPLES),
            Some(Counter::Thread) => Some((mapping.threads as i64 - 1) * (sample % 2)),
            Some(_) => Some(0),
            None => Some(facts.hint(&atom.clone().into())),
        });
        found.map_or(f64::MAX, |found| found.abs_diff(elements / SAMPLES * sample) as f64)
    };
    addresses.flat_map(|own| (1..SAMPLES).map(move |sample| distance(&own, sample))).fold(0.0, f64::max)
}
