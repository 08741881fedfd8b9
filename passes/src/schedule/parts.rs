//! The parts of a `cat`: points that take the same place in every one, or a kernel for each.
//!
//! With a point for each element, a GPU's thread works out the formulas of all the parts, and keeps one. If the parts are
//! equally long, as those of a chunked tensor's gradient are, it can write them all instead. The guards fold away, and
//! what the formulas have in common is done once. A CPU does the same, but may give the short parts of a line a loop each.
//! Unequal parts that are costly get a kernel each, or on a GPU a loop each if they share sectors.
//! Sums do likewise where their rows fall into such parts, as those for the bias before a gate do.

use std::collections::BTreeSet;
use std::ops::Range;

use primfuse_dialects::{Expr, Target};

use super::cpu::axes_of_lanes;
use super::facts::Facts;
use super::gpu::is_clearly_faster;
use super::job::Job;
use super::neighbours::{INSTRUCTIONS_A_BYTE, tiled};
use crate::group::{Access, Copier, Group, SECTOR_BYTES, fold_constants};

const MAX_PARTS: i64 = 4;
/// For each multiprocessor. With fewer, the launch takes longer than the formulas.
const MIN_POINTS: i64 = 1 << 13;
/// The same for a launch for each part.
const MIN_POINTS_APART: i64 = 1 << 16;
/// Parts of a line that are no multiple of this would spoil their vectors, or share lines of memory.
const MIN_PART_ELEMENTS: i64 = 32;
/// A CPU's shorter parts would leave their vectors partial, where the whole line may fill them.
const MIN_LOOP_ELEMENTS: i64 = 16;
/// In longer lines, few sectors are shared.
const MAX_SHORT_LINE_BYTES: i64 = 1024;
/// What a GPU's loop over a part spends on finding each element.
const LOOP_INSTRUCTIONS: f64 = 30.0;
/// Sums side by side crowd the registers, and parts apart take more launches. Either must leave at most this share of the work.
const MAX_WORK: f64 = 0.6;

pub(super) fn with_parts_together(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let is_plain = (!group.is_reduction() || group.has_only_plain_sums()) && !job.accumulates_in_memory();
    (is_plain && facts.hint(&Expr::product(&group.axes)) >= MIN_POINTS * facts.multiprocessors()).then_some(())?;
    let (axis, parts) = (0..group.parallel).rev().find_map(|axis| {
        let parts = equal_parts(group, axis)?;
        let is_along_lanes = match facts.target {
            Target::Cpu(cpu) if !group.is_reduction() => axis >= axes_of_lanes(job, facts, cpu).start,
            _ => false,
        };
        (!is_along_lanes || suits_one_loop(job, axis, parts, facts)).then_some((axis, parts))
    })?;
    let together = together(group, axis, parts, facts);
    let pays = match group.is_reduction() {
        true => instructions(&together, facts) < MAX_WORK * instructions(job, facts),
        false => !facts.is_gpu() || is_clearly_faster(std::slice::from_ref(&together), job, facts),
    };
    pays.then_some(together)
}

fn together(group: &Group, axis: usize, parts: i64, facts: &Facts) -> Job {
    let split = group.split_axis(axis, &group.axes[axis].floor_div(parts));
    let mut sides = vec![1; split.parallel];
    sides[axis] = parts;
    Job::new(tiled(&split, &sides, facts))
}

/// Whether to take the parts of a CPU's line together: they fill its vectors, or a vector across them would work out several
/// costly formulas.
fn suits_one_loop(job: &Job, axis: usize, parts: i64, facts: &Facts) -> bool {
    let saves_work =
        || instructions(&together(&job.group, axis, parts, facts), facts) < MAX_WORK * instructions(job, facts);
    facts.hint(&Expr::product(&job.group.axes[axis..])) / parts >= MIN_LOOP_ELEMENTS
        || (is_costly(job, facts) && saves_work())
}

/// Whether its formulas take longer than memory does.
fn is_costly(job: &Job, facts: &Facts) -> bool {
    instructions(job, facts) > INSTRUCTIONS_A_BYTE * job.bytes_moved(facts)
}

/// A job for each of the unequal parts of a `cat`, if working out all their formulas at every element would take longer than
/// memory does. A CPU's pointwise loops have code or a branch for each part already.
pub(super) fn parts_apart(job: &Job, facts: &Facts) -> Option<Vec<Job>> {
    let parts =
        costly_parts(job, facts).filter(|parts| job.group.is_reduction() || !parts.share_sectors(job, facts))?.jobs;
    (job.group.is_reduction() || is_clearly_faster(&parts, job, facts)).then_some(parts)
}

/// The unequal parts of an axis.
pub(super) struct Parts {
    pub axis: usize,
    /// From zero to its extent.
    pub ends: Vec<i64>,
    jobs: Vec<Job>,
}

impl Parts {
    /// Whether they meet within the sectors of short lines, which separate kernels would each fetch to fill in a little.
    fn share_sectors(&self, job: &Job, facts: &Facts) -> bool {
        let is_cut = |write: &Access| {
            let step = write.strides[self.axis].saturating_mul(write.dtype.size() as i64);
            write.is_write
                && self.ends.iter().all(|end| end.saturating_mul(step) <= MAX_SHORT_LINE_BYTES)
                && self.ends.iter().any(|end| end * step % SECTOR_BYTES != 0)
        };
        job.main_accesses(facts).iter().any(is_cut)
    }

    /// Whether they should be loops of one kernel: they share sectors, and save more than such loops cost.
    pub fn take_turns(&self, job: &Job, facts: &Facts) -> bool {
        let (group, accesses) = (&job.group, job.main_accesses(facts));
        let step = Expr::product(&group.axes[self.axis + 1..]).as_const();
        let is_dense = accesses.iter().any(|access| access.is_write && Some(access.strides[self.axis]) == step);
        let saved = instructions(job, facts) - self.jobs.iter().map(|part| instructions(part, facts)).sum::<f64>();
        let pays = saved >= LOOP_INSTRUCTIONS * facts.hint(&group.rows()) as f64;
        pays && is_dense
            && !group.is_reduction()
            && job.transposed_axis(facts).is_none()
            && self.share_sectors(job, facts)
    }
}

/// The parts of a large job, if one formula at each point would save most of its work.
pub(super) fn costly_parts(job: &Job, facts: &Facts) -> Option<Parts> {
    let group = &job.group;
    let points = facts.hint(&Expr::product(&group.axes));
    let work = |job: &Job| instructions(job, facts);
    let is_large = points >= MIN_POINTS_APART * facts.multiprocessors();
    let is_plain = if group.is_reduction() { group.has_only_plain_sums() } else { facts.is_gpu() };
    (is_plain && is_large && !job.accumulates_in_memory()).then_some(())?;
    is_costly(job, facts).then_some(())?;
    (0..group.parallel).find_map(|axis| {
        let (extent, borders) = (group.axes[axis].as_const()?, borders(group, axis));
        let inside = borders.into_iter().filter(|border| (1..extent).contains(border));
        let ends = Vec::from_iter([0].into_iter().chain(inside).chain([extent]));
        (3..=MAX_PARTS as usize + 1).contains(&ends.len()).then_some(())?;
        let steps = job.main_accesses(facts).into_iter().map(|access| access.strides[axis]).filter(|&step| step != 0);
        let step = steps.min()?;
        let keeps_vectors = ends.iter().all(|end| end.saturating_mul(step) % MIN_PART_ELEMENTS == 0);
        (keeps_vectors || !group.is_reduction()).then_some(())?;
        let jobs = Vec::from_iter(ends.windows(2).map(|ends| part(group, axis, ends[0]..ends[1], facts)));
        (jobs.iter().map(work).sum::<f64>() < MAX_WORK * work(job)).then_some(Parts { axis, ends, jobs })
    })
}

/// Those of all the points of a pointwise job, or of all the elements of a reduction of one pass.
fn instructions(job: &Job, facts: &Facts) -> f64 {
    let of_all_nodes = || job.group.nodes.iter().map(|node| i64::from(node.cost())).sum();
    let each = if job.group.is_reduction() { job.element_cost().1 } else { of_all_nodes() };
    facts.hint(&Expr::product(&job.group.axes)) as f64 * each as f64
}

fn part(group: &Group, axis: usize, Range { start, end }: Range<i64>, facts: &Facts) -> Job {
    let mut axes = group.axes.clone();
    axes[axis] = (end - start).into();
    let mut part = Group::new(&axes[..group.parallel], &axes[group.parallel..]);
    let mut positions = part.positions();
    positions[axis] = &positions[axis] + start;
    Copier::new(group, &positions).copy_writes(&mut part, &mut fold_constants);
    Job::new(part.pruned().normalized(&|size| facts.hint(size)).coalesced())
}

/// The fewest equal parts of `axis` within which no guard on it alone changes.
fn equal_parts(group: &Group, axis: usize) -> Option<i64> {
    let (extent, borders) = (group.axes[axis].as_const()?, borders(group, axis));
    let divides = |parts: &i64| extent % parts == 0 && borders.iter().all(|border| border % (extent / parts) == 0);
    (2..=MAX_PARTS.min(extent - 1)).find(divides).filter(|_| !borders.is_empty())
}

/// The places along `axis` at which a guard that no other axis decides changes.
fn borders(group: &Group, axis: usize) -> BTreeSet<i64> {
    let position = Expr::axis(axis, &group.axes[axis]);
    let guards = group.nodes.iter().flat_map(|node| node.exprs().enumerate().filter(|(at, _)| node.is_guard(*at)));
    // Inner axes may add to the guard, if less than one step does.
    let rising = |guard: &Expr| {
        let step = guard.summands().find_map(|term| Expr::from(term).exact_div(&position)?.as_const())?;
        let (start, inner) = (guard.constant(), guard - guard.constant() - &position * step);
        (step > 0 && start % step == 0 && inner.is_within(&step.into())).then(|| -(start / step))
    };
    guards.filter_map(|(_, guard)| rising(guard).or_else(|| rising(&(Expr::from(-1) - guard)))).collect()
}
