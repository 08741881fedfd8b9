//! Accesses that run across a reduction whose rows no block can hold. Each goes through a copy in the reduction's own order:
//! that moves it three times, where in place it would move a sector or a cache line for every element.

use primfuse_dialects::{Expr, Layout, Target};

use super::facts::Facts;
use super::gpu::SECTOR_BYTES;
use super::hoist::Hoisted;
use super::job::Job;
use super::serves_two_directions;
use super::split::Scratch;
use crate::group::{Access, Group, NodeId, Write};

/// For each multiprocessor of a GPU, and for a CPU. Smaller tensors stay in the cache, and do not repay a launch.
const MIN_GPU_BYTES: i64 = 32 << 10;
const MIN_CPU_BYTES: i64 = 256 << 10;
/// Along an axis this short, a CPU makes a vector of as few loads, and needs no copy.
const MAX_SHUFFLED_SIDE: i64 = 4;

/// Whether some access of `job` would go through a copy.
pub(super) fn is_relayed(job: &Job, facts: &Facts) -> bool {
    own_order(job, facts).is_some_and(|(lane_axis, _)| {
        job.main_accesses(facts).iter().any(|access| crosses(access, lane_axis, facts.target))
    })
}

/// The reads of `job` to copy.
pub(super) fn relays(job: &Job, facts: &Facts) -> Vec<Hoisted> {
    let Some((lane_axis, order)) = own_order(job, facts) else { return Vec::new() };
    let (group, accesses, moves) = (&job.group, job.main_accesses(facts), job.group.axes_of_nodes());
    let crossing = accesses.iter().filter(|access| may_relay(group, access, lane_axis, facts.target));
    let crossing = Vec::from_iter(crossing.map(|access| access.buffer));
    let is_relayed = |&id: &NodeId| group.nodes[id].buffer().is_some_and(|buffer| crossing.contains(&buffer));
    let own_axes = |read: NodeId| order.iter().copied().filter(|axis| moves[read] >> axis & 1 == 1).collect();
    (0..group.nodes.len()).filter(is_relayed).map(|read| Hoisted { axes: own_axes(read), nodes: vec![read] }).collect()
}

/// Sends the writes of `job` that run across it to scratch memory, and returns the jobs that copy them on from there.
pub(super) fn relay_writes(job: &mut Job, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
    let Some((lane_axis, order)) = own_order(job, facts) else { return Vec::new() };
    let (group, mut copies) = (&mut job.group, Vec::new());
    let own_index = Expr::dot(&group.positions(), &Layout::in_order(&group.axes, &order).strides);
    for access in group.main_accesses(&|size| facts.hint(size)) {
        let mut own = (0..group.writes.len()).filter(|&at| group.writes[at].buffer == access.buffer);
        let (Some(at), None) = (own.next(), own.next()) else { continue };
        let write = group.writes[at].clone();
        let is_plain = !write.per_row && write.combine.is_none() && !access.needs_data();
        // A team that walks along its row fills all the lines of that row, in whatever order.
        let is_within_row = lane_axis >= group.parallel && access.inner_axis() >= Some(group.parallel);
        if access.is_write && is_plain && !is_within_row && crosses(&access, lane_axis, facts.target) {
            let (buffer, mut copy) =
                (scratch.add(access.dtype, Expr::product(&group.axes)), Group::new(&group.axes, &[]));
            let value = copy.read(buffer, own_index.clone(), access.dtype);
            copy.writes.push(Write { value, ..write.clone() });
            copies.push(Job::new(copy.normalized(&|size| facts.hint(size)).coalesced()));
            group.writes[at] = Write { buffer, index: own_index.clone(), ..write };
        }
    }
    copies
}

/// The axis of the lanes and the order of all axes, outermost first, if `job` is a reduction that serves one direction.
fn own_order(job: &Job, facts: &Facts) -> Option<(usize, Vec<usize>)> {
    let group = &job.group;
    let takes_detour = || facts.is_gpu() && serves_two_directions(group, &|size| facts.hint(size));
    (group.is_reduction() && !group.has_dots() && job.remaining.is_none() && !takes_detour()).then_some(())?;
    let lane_axis = if job.is_columnwise(facts) { group.parallel } else { group.axes.len() } - 1;
    let leader = job.main_accesses(facts).into_iter().find(|access| access.strides[lane_axis] == 1)?;
    let mut order = Vec::from_iter(0..group.axes.len());
    order.sort_by_key(|&axis| std::cmp::Reverse(leader.outwardness(axis)));
    // The taps of a window may move along other axes as little, and a copy in their order would serve no better.
    let is_served = order.iter().rfind(|&&axis| group.axes[axis] != 1) == Some(&lane_axis);
    (is_served && (facts.is_gpu() || facts.hint(&group.axes[lane_axis]) > MAX_SHUFFLED_SIDE))
        .then_some((lane_axis, order))
}

/// Whether `access` is a large read that runs across the group's `lane_axis`, and that a kernel could copy first.
pub(crate) fn may_relay(group: &Group, access: &Access, lane_axis: usize, target: &Target) -> bool {
    let mut reads = group.nodes.iter().filter(|node| node.buffer() == Some(access.buffer));
    let is_alone = reads.next().is_some_and(|read| read.inputs().is_empty()) && reads.next().is_none();
    !access.is_write && is_alone && crosses(access, lane_axis, target)
}

fn crosses(access: &Access, lane_axis: usize, target: &Target) -> bool {
    let min_bytes =
        if let Target::Gpu(gpu) = target { MIN_GPU_BYTES * gpu.multiprocessors as i64 } else { MIN_CPU_BYTES };
    let step = access.strides[lane_axis] * access.dtype.size() as i64;
    access.bytes >= min_bytes && access.strides.contains(&1) && step >= SECTOR_BYTES
}
