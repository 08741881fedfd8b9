//! Points that take the same place in every part of a `cat`.
//!
//! With a point for each element, a GPU's thread works out the formulas of all the parts, and keeps one. If the parts are
//! equally long, as those of a chunked tensor's gradient are, it can write them all instead. The guards fold away, and
//! what the formulas have in common is done once. A CPU gives each part a loop of its own.

use primfuse_dialects::Expr;

use super::facts::Facts;
use super::gpu::is_clearly_faster;
use super::job::Job;
use super::neighbours::tiled;
use crate::group::Group;

const MAX_PARTS: i64 = 4;
/// For each multiprocessor. With fewer, the launch takes longer than the formulas.
const MIN_POINTS: i64 = 1 << 13;

pub(super) fn with_parts_together(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let is_plain = facts.is_gpu() && !group.is_reduction() && !job.accumulates_in_memory();
    (is_plain && facts.hint(&group.rows()) >= MIN_POINTS * facts.multiprocessors()).then_some(())?;
    let (axis, parts) = (0..group.parallel).rev().find_map(|axis| Some((axis, equal_parts(group, axis)?)))?;
    let split = group.split_axis(axis, &group.axes[axis].floor_div(parts));
    let mut sides = vec![1; split.parallel];
    sides[axis] = parts;
    Some(Job::new(tiled(&split, &sides, facts))).filter(|together| is_clearly_faster(together, job, facts))
}

/// The fewest equal parts of `axis` within which no guard on it alone changes.
fn equal_parts(group: &Group, axis: usize) -> Option<i64> {
    let (extent, position) = (group.axes[axis].as_const()?, Expr::axis(axis, &group.axes[axis]));
    let guards = group.nodes.iter().flat_map(|node| node.exprs().enumerate().filter(|(at, _)| node.is_guard(*at)));
    let border = |(_, guard): (usize, &Expr)| (&position - guard).as_const().or((guard + &position + 1).as_const());
    let borders = Vec::from_iter(guards.filter_map(border));
    let divides = |parts: &i64| extent % parts == 0 && borders.iter().all(|border| border % (extent / parts) == 0);
    (2..=MAX_PARTS.min(extent - 1)).find(divides).filter(|_| !borders.is_empty())
}
