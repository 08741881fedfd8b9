//! Values that many points share, and that cost far more than a load: an earlier job puts them in *tables*.
//!
//! The weights of a channels-last depthwise convolution lie apart along the lanes, so each would be a gather at every point.
//! A norm's `rsqrt` would be worked out again for every tile. A table has its elements in the order of the lanes.

use indexmap::IndexMap;
use primfuse_dialects::{Expr, Layout, Target};

use super::cpu;
use super::facts::Facts;
use super::hoist::Hoisted;
use super::job::Job;
use crate::group::{Group, Kind, NodeId};

/// Fewer points do not repay a launch, nor on a GPU fewer reads of tables for each multiprocessor.
const MIN_POINTS: i64 = 1 << 15;
/// A GPU's threads find elements that are at most this far apart in the same few lines.
const MAX_NEAR_STEP: i64 = 4;
/// How often an element of a table must be read.
const MIN_USES: i64 = 16;
/// Tables with more elements in all would not stay in the cache.
const MAX_ELEMENTS: i64 = 1 << 18;
/// The instructions that a value must save. A scattered read counts as this many.
const MIN_COST: u32 = 8;

/// The values of `job` that should come from tables.
pub(super) fn tables(job: &Job, facts: &Facts) -> Vec<Hoisted> {
    let group = &job.group;
    let points = facts.hint(&Expr::product(&group.axes));
    if points < MIN_POINTS || group.has_dots() || job.remaining.is_some() {
        return Vec::new();
    }
    let end = if group.is_reduction() && job.is_columnwise(facts) { group.parallel } else { group.axes.len() };
    let along = match facts.target {
        Target::Cpu(cpu) => cpu::axes_of_tables(job, facts, cpu),
        Target::Gpu(_) => end.saturating_sub(1)..end,
    };
    let moves = group.axes_of_nodes();
    let across = job.transposed_axis(facts).filter(|_| !group.is_reduction());
    let moves_along = |id: NodeId, axis: usize| moves[id] >> axis & 1 == 1;
    // LLVM takes what is the same in all lanes out of the innermost loop by itself.
    let axes_of = |id: NodeId| {
        let lanes = if along.clone().any(|axis| moves_along(id, axis)) {
            Vec::from_iter(along.clone())
        } else {
            Vec::from_iter(across.filter(|&axis| moves_along(id, axis)))
        };
        let others = (0..group.axes.len()).filter(|&axis| moves_along(id, axis) && !lanes.contains(&axis));
        (!lanes.is_empty()).then(|| others.chain(lanes.iter().copied()).collect::<Vec<usize>>())
    };
    let size = |axes: &[usize]| facts.hint(&group.count(axes));
    // What stays the same along a row is evaluated once for it.
    let evaluations = |id: NodeId| if moves[id] >> group.parallel == 0 { facts.hint(&group.rows()) } else { points };
    let fits = |id: NodeId| axes_of(id).is_none_or(|axes| size(&axes) <= MAX_ELEMENTS.min(evaluations(id) / MIN_USES));

    let dense = Layout::contiguous(&group.axes[along.clone()]).strides;
    let dense: Vec<i64> = dense.iter().map(|stride| facts.hint(stride)).collect();
    let reads = group.accesses(&|size| facts.hint(size)).into_iter().filter(|access| !access.is_write);
    let scattered = reads.map(|access| {
        let steps = &access.strides[along.clone()];
        steps != dense && steps.iter().any(|&step| step > if facts.is_gpu() { MAX_NEAR_STEP } else { 0 })
    });
    // For a GPU, placement has stored the arithmetic that is worth it.
    let (costs, has_read) = (costs(group, !facts.is_gpu(), scattered, fits), group.nodes_that_read());

    // What comes from positions alone stays, so that the emitter sees where it points.
    let users = group.nodes.iter().zip(&costs).filter(|(_, cost)| cost.is_none()).flat_map(|(node, _)| node.inputs());
    let mut wanted: Vec<NodeId> = users.chain(group.writes.iter().flat_map(|write| write.inputs())).collect();
    wanted.retain(|&id| has_read[id] && costs[id].is_some_and(|cost| cost >= MIN_COST));
    wanted.sort_unstable();
    wanted.dedup();
    if points.saturating_mul(wanted.len() as i64) < MIN_POINTS * facts.multiprocessors() {
        return Vec::new();
    }

    let (mut by_axes, mut room) = (IndexMap::<_, Vec<_>>::new(), MAX_ELEMENTS);
    for (id, axes) in wanted.into_iter().filter_map(|id| Some((id, axes_of(id)?))) {
        if size(&axes) <= room {
            room -= size(&axes);
            by_axes.entry(axes).or_default().push(id);
        }
    }
    by_axes.into_iter().map(|(axes, nodes)| Hoisted { axes, nodes }).collect()
}

/// The instructions along the costliest way to each node that an earlier job can compute, and that `fits` a table.
/// `scattered` says of each read whether its lanes lie apart.
fn costs(
    group: &Group,
    counts_arithmetic: bool,
    mut scattered: impl Iterator<Item = bool>,
    fits: impl Fn(NodeId) -> bool,
) -> Vec<Option<u32>> {
    let mut costs: Vec<Option<u32>> = Vec::with_capacity(group.nodes.len());
    for (id, node) in group.nodes.iter().enumerate() {
        let own = match node.kind {
            Kind::Read { buffer, .. } => {
                let cost = if scattered.next() == Some(true) { MIN_COST } else { 0 };
                group.writes.iter().all(|write| write.buffer != buffer).then_some(cost)
            }
            Kind::Map { op, .. } => Some(if counts_arithmetic { op.cost() } else { 0 }),
            Kind::Constant(_) | Kind::Bits(_) | Kind::Index(_) | Kind::Holds(_) | Kind::Check(_) => Some(0),
            Kind::Reduce { .. } | Kind::Inner { .. } | Kind::Scan(_) | Kind::Sort => None,
        };
        let before = node.inputs().iter().try_fold(0, |most, &input| Some(costs[input]?.max(most)));
        costs.push(own.zip(before).filter(|_| fits(id)).map(|(own, before)| own + before));
    }
    costs
}
