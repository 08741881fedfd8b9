//! Points that take the same place in every part of a `cat`.
//!
//! With a point for each element, a GPU's thread works out the formulas of all the parts, and keeps one. If the parts are
//! equally long, as those of a chunked tensor's gradient are, it can write them all instead. The guards fold away, and
//! what the formulas have in common is done once. A CPU does the same, but gives the parts of a line a loop each.
//! Sums do likewise where their rows fall into such parts, as those for the bias before a gate do.

use primfuse_dialects::{Expr, Target};

use super::cpu::axes_of_lanes;
use super::facts::Facts;
use super::gpu::is_clearly_faster;
use super::job::Job;
use super::neighbours::tiled;
use crate::group::Group;

const MAX_PARTS: i64 = 4;
/// For each multiprocessor. With fewer, the launch takes longer than the formulas.
const MIN_POINTS: i64 = 1 << 13;
/// The sums of several parts crowd the registers, so together they must do at most this share of their work apart.
const MAX_WORK_OF_SUMS: f64 = 0.6;

pub(super) fn with_parts_together(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let is_plain = (!group.is_reduction() || group.has_only_plain_sums()) && !job.accumulates_in_memory();
    (is_plain && facts.hint(&Expr::product(&group.axes)) >= MIN_POINTS * facts.multiprocessors()).then_some(())?;
    let axes = match facts.target {
        Target::Cpu(cpu) if !group.is_reduction() => axes_of_lanes(job, facts, cpu).start,
        _ => group.parallel,
    };
    let (axis, parts) = (0..axes).rev().find_map(|axis| Some((axis, equal_parts(group, axis)?)))?;
    let split = group.split_axis(axis, &group.axes[axis].floor_div(parts));
    let mut sides = vec![1; split.parallel];
    sides[axis] = parts;
    let together = Job::new(tiled(&split, &sides, facts));
    let pays = match group.is_reduction() {
        true => (together.element_cost().1 as f64) < MAX_WORK_OF_SUMS * (parts * job.element_cost().1) as f64,
        false => !facts.is_gpu() || is_clearly_faster(&together, job, facts),
    };
    pays.then_some(together)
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
