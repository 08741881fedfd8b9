//! Columns that several passes read, and that are too long for a block's registers, as a norm over an image's pixels has.
//!
//! A block, or a cluster of them, keeps a narrow strip of whole columns in shared memory, so memory is read once.

use primfuse_dialects::{Expr, GpuTarget};

use super::rows::{CLUSTER_SHARE_BYTES, MAX_CLUSTER};
use super::{BLOCK, LOADS_IN_FLIGHT, WARP, ceil_div, columns, points_together};
use crate::group::NodeId;
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, HeldReads, Lanes, Mapping, Point, Sweep, Team, below};

/// What a strip covers of each line. If its columns would not fit, it covers half.
const LINE_BYTES: i64 = 128;
/// Each lane has states of its own, so more would leave registers for too few blocks.
const LANES: i64 = 4;
/// Those of an element in all passes. Longer formulas do better in separate kernels, which wait at no barrier.
const MAX_INSTRUCTIONS: u32 = 48;
/// The most of a strip that a block keeps, so that three fit on a multiprocessor.
const MAX_SHARE_BYTES: i64 = 2 * CLUSTER_SHARE_BYTES;

pub(super) struct Strip {
    reads: Vec<NodeId>,
    team: Team,
}

impl Strip {
    pub fn find(job: &Job, facts: &Facts, gpu: &GpuTarget) -> Option<Self> {
        let (group, reads) = (&job.group, job.rereads(facts));
        let is_plain = !group.is_ordered() && job.bins().is_none() && job.remaining.is_none();
        (is_plain && !reads.is_empty() && !columns::fits_a_block(job, facts)).then_some(())?;
        let timings = group.timings();
        let of_elements = job.nodes_by_pass().into_iter().flatten().filter(|&id| timings[id].varies);
        let instructions: u32 = of_elements.map(|id| group.nodes[id].cost()).sum();
        let (lanes, threads_across) = columns::shape(job, facts);
        (lanes >= LANES && instructions <= MAX_INSTRUCTIONS).then_some(())?;

        let sizes = || reads.iter().map(|&read| group.nodes[read].dtype.size() as i64);
        let widest = (LINE_BYTES / (LANES * sizes().min()?)).min(threads_across * lanes / LANES).min(WARP);
        let line_bytes = |stride: i64| stride * LANES * sizes().sum::<i64>();
        let most_blocks = if gpu.sm >= 90 { MAX_CLUSTER } else { 1 };
        let room = most_blocks * MAX_SHARE_BYTES.min(gpu.shared_bytes() as i64 / 3);
        // With fewer blocks, chunks of the columns would keep more of the machine busy.
        let strips = facts.total(&group.rows()) / (widest * LANES);
        (2 * strips * most_blocks >= facts.multiprocessors()).then_some(())?;
        let fits = |&stride: &i64| facts.at_most(&group.row_length(), room / line_bytes(stride));
        let stride = [widest, (widest / 2).max(1)].into_iter().find(fits)?;
        let bytes = facts.bound(&group.row_length()) * line_bytes(stride);
        let cluster = ceil_div(bytes, CLUSTER_SHARE_BYTES).min(most_blocks) as usize;
        Some(Self { reads, team: Team { size: BLOCK / stride, stride, cluster } })
    }

    pub fn map(self, job: &Job, facts: &Facts) -> Mapping {
        let Self { reads, team } = self;
        let (group, cluster, length) = (&job.group, team.cluster as i64, job.group.row_length());
        let vectors = group.rows().floor_div(LANES);
        let blocks = vectors.ceil_div(team.stride) * cluster;
        let (block, thread) = (Counter::Block.up_to(&blocks), Counter::Thread.up_to(BLOCK));
        let vector = block.floor_div(cluster) * team.stride + thread.modulo(team.stride);
        let first = &vector * LANES + Counter::Lane.up_to(LANES);
        let row = Point::new(first.unflatten(group.parallel_axes()), Lanes::line(LANES), [below(&vector, &vectors)]);

        let (member, members) =
            (block.modulo(cluster) * team.size + thread.floor_div(team.stride), team.size * cluster);
        let at = |turn: Expr, masked: bool| {
            let position = &turn * members + &member;
            let held_at = (turn * BLOCK + &thread) * LANES + Counter::Lane.up_to(LANES);
            Point {
                held_at,
                ..Point::in_row(group, &row, &position, row.lanes, masked.then(|| below(&position, &length)))
            }
        };
        let unroll = points_together(job, LOADS_IN_FLIGHT);
        let (trips, rest) = (length.floor_div(members * unroll), length.modulo(members * unroll).ceil_div(members));
        let trip = Counter::Trip.up_to(length.ceil_div(members * unroll));
        let whole = (0..unroll).map(|turn| at(&trip * unroll + turn, false)).collect();
        let last = (0..rest.as_const().unwrap_or(unroll)).map(|turn| at(&trips * unroll + turn, true)).collect();
        let sweeps = vec![Sweep::repeated(trips.clone(), whole), Sweep::repeated(rest.minimum(1), last)];
        let capacity = ceil_div(facts.bound(&length), members) * BLOCK * LANES;
        let held_reads = Some(HeldReads { nodes: reads, capacity });
        Mapping { team, row: row.clone(), held_reads, ..Mapping::new(blocks, BLOCK, sweeps) }
    }
}
