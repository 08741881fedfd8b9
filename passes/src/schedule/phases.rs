//! Rows whose elements take turns between formulas, as the gradient of a strided convolution does under a norm's sums.
//!
//! With a point for each element, all the formulas are worked out and one is kept. A point that takes every *phase* has
//! no choice to make, and reads once what they have in common.

use primfuse_dialects::{Atom, VarKind};

use super::facts::Facts;
use super::job::Job;
use super::neighbours::POINTS_TO_FILL;
use crate::group::{Group, Kind};

/// A stride of 2 in two dimensions.
const MAX_PHASES: i64 = 4;
const MAX_NODES: usize = 640;

pub(super) fn with_phases_together(job: &Job, facts: &Facts) -> Option<Job> {
    let mut group = job.group.clone();
    let points = facts.hint(&(group.rows() * group.row_length()));
    let is_plain = job.remaining.is_none() && !job.accumulates_in_memory() && !group.has_dots();
    (is_plain && points >= POINTS_TO_FILL * facts.multiprocessors()).then_some(())?;
    let mut together = 1;
    for axis in (group.parallel..group.axes.len()).rev() {
        let Some(phases) = group.axes[axis].as_const().filter(|phases| (2..=MAX_PHASES / together).contains(phases))
        else {
            continue;
        };
        if chooses_along(&group, axis) && group.nodes.len() * phases as usize <= MAX_NODES {
            (group, together) = (group.folded(axis, phases, true)?, together * phases);
        }
    }
    (together > 1).then(|| Job::new(group.normalized(&|size| facts.hint(size)).coalesced()))
}

/// Whether some condition depends on the position along `axis`, and on nothing else.
fn chooses_along(group: &Group, axis: usize) -> bool {
    let is_other = |atom: &Atom| matches!(atom, Atom::Var(var) if (var.kind, var.id) != (VarKind::Axis, axis));
    let mut conditions =
        group.nodes.iter().filter(|node| matches!(node.kind, Kind::Holds(_))).flat_map(|node| node.exprs());
    conditions.any(|condition| condition.has_vars() && !condition.contains(is_other))
}
