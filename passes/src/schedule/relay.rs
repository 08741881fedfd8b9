//! Reads that run across a reduction whose rows no block can hold. A kernel of its own copies each into the reduction's
//! order first: that moves it three times, where reading it in place would fetch a sector or a cache line for every element.

use super::facts::Facts;
use super::gpu::SECTOR_BYTES;
use super::hoist::Hoisted;
use super::job::Job;
use super::serves_two_directions;
use crate::group::{Access, NodeId};

/// For each multiprocessor of a GPU, and for a CPU. Smaller tensors stay in the cache, and do not repay a launch.
const MIN_GPU_BYTES: i64 = 32 << 10;
const MIN_CPU_BYTES: i64 = 256 << 10;
/// Along an axis this short, a CPU makes a vector of as few loads, and needs no copy.
const MAX_SHUFFLED_SIDE: i64 = 4;

/// The reads of `job` to copy.
pub(super) fn relays(job: &Job, facts: &Facts) -> Vec<Hoisted> {
    let (group, accesses) = (&job.group, job.main_accesses(facts));
    let takes_detour = || facts.is_gpu() && serves_two_directions(group, &|size| facts.hint(size));
    if !group.is_reduction() || group.has_dots() || job.remaining.is_some() || takes_detour() {
        return Vec::new();
    }
    let min_bytes = if facts.is_gpu() { MIN_GPU_BYTES * facts.multiprocessors() } else { MIN_CPU_BYTES };
    let lane_axis = if job.is_columnwise(facts) { group.parallel } else { group.axes.len() } - 1;
    let Some(leader) = accesses.iter().find(|access| access.strides[lane_axis] == 1) else { return Vec::new() };
    if !facts.is_gpu() && facts.hint(&group.axes[lane_axis]) <= MAX_SHUFFLED_SIDE {
        return Vec::new();
    }
    let moves = group.axes_of_nodes();
    let own_axes = |read: NodeId| {
        let mut axes = Vec::from_iter((0..group.axes.len()).filter(|axis| moves[read] >> axis & 1 == 1));
        axes.sort_by_key(|&axis| std::cmp::Reverse(leader.outwardness(axis)));
        axes
    };
    let crosses = |access: &&Access| {
        let step = access.strides[lane_axis] * access.dtype.size() as i64;
        !access.is_write && access.bytes >= min_bytes && access.strides.contains(&1) && step >= SECTOR_BYTES
    };
    let crossing: Vec<_> = accesses.iter().filter(crosses).map(|access| access.buffer).collect();
    let is_alone = |buffer| group.read_buffers().filter(|&own| own == buffer).count() == 1;
    let is_relayed = |&id: &NodeId| {
        let node = &group.nodes[id];
        node.inputs().is_empty() && node.buffer().is_some_and(|buffer| crossing.contains(&buffer) && is_alone(buffer))
    };
    (0..group.nodes.len()).filter(is_relayed).map(|read| Hoisted { axes: own_axes(read), nodes: vec![read] }).collect()
}
