//! Reductions whose terms stay the same along some of their axes, as those of a bias's gradient do after a mean.
//!
//! Those axes go, and a sum gets their extents as a factor. That waits until fusion is over, since they cost nothing in a
//! kernel that walks them anyway.

use primfuse_dialects::{Expr, Reduction, ScalarOp};

use super::job::Job;
use crate::group::{Copier, Group, Kind, NodeId, Reducer, Write};

pub(super) fn without_repeated_terms(job: &Job) -> Option<Job> {
    let group = &job.group;
    let is = |id: NodeId, kind| group.nodes[id].kind == Kind::Reduce { reducer: Reducer::Plain(kind), part: 0 };
    let is_sum = |id: NodeId| is(id, Reduction::Sum) && group.nodes[id].dtype.is_float();
    let are_plain = group.reductions().all(|id| is_sum(id) || is(id, Reduction::Max) || is(id, Reduction::Min));
    let has_only_results = group.writes.iter().all(|write| write.per_row) && job.remaining.is_none();
    (are_plain && has_only_results && !group.is_ordered() && !group.needs_nest()).then_some(())?;
    let moves = group.axes_of_nodes().into_iter().fold(0, |all, own| all | own);
    // An axis that may be empty stays, since the result then owes nothing to the term.
    let repeats = |&axis: &usize| moves >> axis & 1 == 0 && (&group.axes[axis] - 1).is_non_negative();
    let (dropped, kept): (Vec<usize>, Vec<usize>) = (group.parallel..group.axes.len()).partition(repeats);
    (!dropped.is_empty()).then_some(())?;

    let mut shorter = Group::new(group.parallel_axes(), &group.extents(&kept));
    let mut point = vec![Expr::ZERO; group.axes.len()];
    (0..group.parallel).chain(kept).zip(shorter.positions()).for_each(|(axis, at)| point[axis] = at);
    let mut copier = Copier::new(group, &point);
    for id in group.reductions() {
        let node = &group.nodes[id];
        let mut total = copier.copy(&mut shorter, &node.operands, &mut |_, _, _| None)[0];
        if shorter.is_reduction() {
            total = shorter.add(node.kind.clone(), &[total], node.dtype);
        }
        if is_sum(id) {
            let times = shorter.index(group.count(&dropped));
            // A sum starts from +0, which turns a negative zero positive.
            let operands = [total, shorter.convert(times, node.dtype), shorter.constant(0, node.dtype)];
            total = shorter.map(ScalarOp::Fma, &operands);
        }
        copier.copies[id] = Some(total);
    }
    for write in &group.writes {
        let write = copier.copy_write(&mut shorter, write, &mut |_, _, _| None);
        shorter.writes.push(Write { per_row: shorter.is_reduction(), ..write });
    }
    Some(Job::new(shorter.coalesced()))
}
