//! Reads that run across a reduction whose rows no block can hold. A kernel of its own copies each into the reduction's
//! order first: that moves it three times, where reading it in place would fetch a sector for every element.

use primfuse_dialects::{Expr, GpuTarget, Layout};

use super::SECTOR_BYTES;
use super::crossing::Crossing;
use crate::group::{Access, Copier, Group, NodeId, Write};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::split::Scratch;

/// For each multiprocessor. Smaller tensors stay in the cache, and do not repay a launch.
const MIN_BYTES: i64 = 32 << 10;

/// The copies, and the job that reads them.
pub(in crate::schedule) fn with_relays(
    job: Job,
    facts: &Facts,
    gpu: &GpuTarget,
    scratch: &mut Scratch,
) -> (Vec<Job>, Job) {
    let (group, accesses) = (&job.group, job.main_accesses(facts));
    if !group.is_reduction() || group.has_dots() || job.remaining.is_some() || Crossing::find(&job, facts).is_some() {
        return (Vec::new(), job);
    }
    let lane_axis = if job.is_columnwise(facts) { group.parallel } else { group.axes.len() } - 1;
    let Some(leader) = accesses.iter().find(|access| access.strides[lane_axis] == 1) else { return (Vec::new(), job) };
    let moves = group.axes_of_nodes();
    let own_axes = |read: NodeId| {
        let mut axes = Vec::from_iter((0..group.axes.len()).filter(|axis| moves[read] >> axis & 1 == 1));
        axes.sort_by_key(|&axis| std::cmp::Reverse(leader.outwardness(axis)));
        axes
    };
    let crosses = |access: &&Access| {
        let step = access.strides[lane_axis] * access.dtype.size() as i64;
        !access.is_write
            && access.bytes >= MIN_BYTES * gpu.multiprocessors as i64
            && access.strides.contains(&1)
            && step >= SECTOR_BYTES
    };
    let crossing: Vec<_> = accesses.iter().filter(crosses).map(|access| access.buffer).collect();
    let is_alone = |buffer| group.read_buffers().filter(|&own| own == buffer).count() == 1;
    let is_relayed = |&id: &NodeId| {
        let node = &group.nodes[id];
        node.inputs().is_empty() && node.buffer().is_some_and(|buffer| crossing.contains(&buffer) && is_alone(buffer))
    };
    let reads: Vec<NodeId> = (0..group.nodes.len()).filter(is_relayed).collect();
    if reads.is_empty() {
        return (Vec::new(), job);
    }

    let positions = group.positions();
    let (mut reader, mut copier) =
        (Group::new(group.parallel_axes(), group.reduced_axes()), Copier::new(group, &positions));
    let relay = |read: NodeId| {
        let (axes, dtype) = (own_axes(read), group.nodes[read].dtype);
        let mut copy = Group::new(&group.extents(&axes), &[]);
        let (buffer, strides) = (scratch.add(dtype, copy.rows()), Layout::contiguous(&copy.axes).strides);
        let mut place = vec![Expr::ZERO; positions.len()];
        axes.iter().zip(copy.positions()).for_each(|(&axis, position)| place[axis] = position);
        let value = Copier::new(group, &place).copy(&mut copy, &[read], &mut |_, _, _| None)[0];
        copy.writes.push(Write::new(buffer, Expr::dot(&copy.positions(), &strides), value, false));
        let own = Vec::from_iter(axes.iter().map(|&axis| positions[axis].clone()));
        copier.copies[read] = Some(reader.read(buffer, Expr::dot(&own, &strides), dtype));
        Job::new(copy.normalized(&|size| facts.hint(size)).coalesced())
    };
    let copies = reads.into_iter().map(relay).collect();
    copier.copy_writes(&mut reader, &mut |_, _, _| None);
    (copies, Job::new(reader.pruned().coalesced()))
}
