//! Windows whose results go on in another direction through memory, as when a channels-last image leaves row-major.
//!
//! A tile that serves both directions holds every tap for all its points, and shares none. So a kernel of its own writes
//! the windows' results in their own order, and the rest reads those across.

use primfuse_dialects::{Expr, Layout};

use super::facts::Facts;
use super::job::Job;
use super::split::Scratch;
use crate::group::{Access, BufferId, Copier, Group, NodeId, Write};

/// The reads of one tensor that cost more in such a tile than a trip through memory does, on a CPU and on a GPU.
const MIN_TAPS: [usize; 2] = [3, 16];
/// So many do on a GPU if the window takes this many instructions.
const MIN_COSTLY_TAPS: usize = 8;
const COSTLY: u32 = 150;
/// A window's value and its position.
const MAX_RESULTS: usize = 2;
/// For each multiprocessor, or for a CPU. Fewer do not repay a launch.
const MIN_POINTS: i64 = 1 << 12;

/// The job of the windows, and that of the rest.
pub(super) fn windows_apart(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<[Job; 2]> {
    let (group, accesses) = (&job.group, job.main_accesses(facts));
    let is_large = facts.hint(&group.rows()) >= MIN_POINTS * facts.multiprocessors();
    (is_large && !group.is_reduction() && job.transposed_axis(facts).is_some()).then_some(())?;
    let taps = |access: &&Access| group.read_buffers().filter(|&own| own == access.buffer).count();
    let window = accesses.iter().max_by_key(taps).filter(|own| taps(own) >= MIN_TAPS[0])?;
    let crosses = |access: &&Access| access.inner_axis() != window.inner_axis();
    let crossing: Vec<BufferId> = accesses.iter().filter(crosses).map(|access| access.buffer).collect();
    let [of_window, of_crossing] =
        [&[window.buffer][..], &crossing].map(|buffers| group.nodes_that_read_from(|own| buffers.contains(&own)));

    let is_early = |id: NodeId| of_window[id] && !of_crossing[id];
    let cost = |id: NodeId| group.nodes[id].cost();
    let instructions: u32 = (0..group.nodes.len()).filter(|&id| is_early(id)).map(cost).sum();
    let is_costly = taps(&window) >= MIN_COSTLY_TAPS && instructions >= COSTLY;
    (taps(&window) >= MIN_TAPS[usize::from(facts.is_gpu())] || is_costly).then_some(())?;

    // What is written along the window's own direction needs no second kernel.
    let goes_along = |write: &&Write| {
        let is_along = accesses.iter().any(|own| own.buffer == write.buffer) && !crossing.contains(&write.buffer);
        is_along
            && is_early(write.value)
            && write.inputs().len() == 1
            && write.combine.is_none()
            && !job.updates_in_place()
    };
    let (early_writes, late_writes): (Vec<&Write>, Vec<&Write>) = group.writes.iter().partition(goes_along);
    let later = group.nodes.iter().zip(&of_crossing).filter(|(_, is_later)| **is_later);
    let needed = later.flat_map(|(node, _)| node.inputs()).chain(late_writes.iter().flat_map(|write| write.inputs()));
    let mut results: Vec<NodeId> = needed.filter(|&id| is_early(id)).map(|id| group.before_widening(id)).collect();
    results.sort_unstable();
    results.dedup();
    let windows_have_work = !(results.is_empty() && early_writes.is_empty());
    (windows_have_work && !late_writes.is_empty() && results.len() <= MAX_RESULTS).then_some(())?;

    let (positions, mut order) = (group.positions(), Vec::from_iter(0..group.axes.len()));
    order.sort_by_key(|&axis| std::cmp::Reverse(window.outwardness(axis)));
    let index = Expr::dot(&positions, &Layout::in_order(&group.axes, &order).strides);
    let [mut first, mut rest] = [(); 2].map(|()| Group::new(&group.axes, &[]));
    let mut early = Copier::new(group, &positions);
    let values = early.copy(&mut first, &results, &mut |_, _, _| None);
    first.writes = early_writes.iter().map(|write| early.copy_write(&mut first, write, &mut |_, _, _| None)).collect();
    let mut copier = Copier::new(group, &positions);
    for (result, value) in results.into_iter().zip(values) {
        let dtype = group.nodes[result].dtype;
        let buffer = scratch.add(dtype, group.rows());
        first.writes.push(Write::new(buffer, index.clone(), value, false));
        copier.copies[result] = Some(rest.read(buffer, index.clone(), dtype));
    }
    rest.writes = late_writes.iter().map(|write| copier.copy_write(&mut rest, write, &mut |_, _, _| None)).collect();
    Some([first, rest].map(|own| Job::new(own.pruned().normalized(&|size| facts.hint(size)).coalesced())))
}
