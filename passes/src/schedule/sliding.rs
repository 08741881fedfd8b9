//! Sums over sliding windows, as the gradient of a stencil's weights is: a point takes several terms of every sum.
//!
//! For `s[k] = sum(g[h] * x[h + k])` with three `k`, a point of four `h` reads `g` four times and `x` six times for twelve
//! terms. Each term by itself would take two reads.

use primfuse_dialects::{DType, Expr, ScalarOp};

use super::facts::Facts;
use super::job::Job;
use super::neighbours::{MAX_NODES, POINTS_TO_FILL, even_side, instructions, tiled, widest_window};
use crate::group::{Access, Copier, Group, Kind, NodeId, fold_constants};

/// The sums that a point may have. Each takes a register, and a GPU's thread has room for more where its lanes share them.
const MAX_SUMS: i64 = 27;
const MAX_SHARED_SUMS: i64 = 49;
/// On a CPU and on a GPU.
const MAX_TERMS: [i64; 2] = [4, 8];
/// The new points must bring the cost of a term below this share.
const WORTHWHILE: f64 = 0.75;

pub(super) fn with_terms_together(job: &Job, facts: &Facts) -> Option<Job> {
    let (group, machine) = (&job.group, usize::from(facts.is_gpu()));
    let points = facts.hint(&Expr::product(&group.axes));
    let is_plain = group.has_only_plain_sums() && !job.accumulates_in_memory() && !job.updates_in_place();
    (is_plain && job.remaining.is_none() && points >= POINTS_TO_FILL * facts.multiprocessors()).then_some(())?;
    let follows_rows = |access: &Access| !access.is_write && !access.strides[group.parallel..].contains(&0);
    let reads = Vec::from_iter(group.accesses(&|size| facts.hint(size)).into_iter().filter(follows_rows));
    let window = widest_window(&reads)?;

    // Rows that only shift the window are taps too.
    let (mut sides, mut sums) = (vec![1; group.parallel], job.state_size());
    let most_sums = if facts.is_gpu() && !job.is_columnwise(facts) { MAX_SHARED_SUMS } else { MAX_SUMS };
    for axis in (0..group.parallel).rev() {
        let reach = |axis: usize| window.strides[axis].saturating_mul(facts.hint(&group.axes[axis]));
        let overlaps = |along: usize| window.strides[along] < reach(axis) && window.strides[axis] < reach(along);
        let shifts =
            (group.parallel..group.axes.len()).any(overlaps) && reads.iter().any(|read| read.strides[axis] == 0);
        if let Some(extent) = group.axes[axis].as_const().filter(|extent| shifts && sums * extent <= most_sums) {
            (sides[axis], sums) = (extent, sums * extent);
        }
    }
    let rows = tiled(group, &sides, facts);

    let last = rows.axes.len() - usize::from(!Job::new(rows.clone()).is_columnwise(facts));
    let tiles = (rows.parallel..last).filter_map(|axis| {
        let most = MAX_TERMS[machine].min((2 * MAX_NODES / rows.nodes.len()) as i64);
        let extent = &rows.axes[axis];
        let terms = match extent.as_const() {
            Some(extent) => even_side(extent, most),
            None => (2..=most).rev().find(|&terms| facts.hint(extent) % terms == 0 && facts.divides(terms, extent))?,
        };
        (terms > 1).then(|| Job::new(in_terms(&rows, axis, terms)))
    });
    let (least, best) =
        tiles.map(|tile| (instructions(&tile, facts), tile)).min_by(|left, right| left.0.total_cmp(&right.0))?;
    (least <= WORTHWHILE * instructions(job, facts)).then_some(best)
}

/// The group with so many `terms` along a reduced `axis` at each point. They divide its extent, unless that is constant.
fn in_terms(group: &Group, axis: usize, terms: i64) -> Group {
    let (extent, mut axes) = (&group.axes[axis], group.axes.clone());
    let repeated = extent.as_const().map_or(0, |extent| (-extent).rem_euclid(terms));
    axes[axis] = (extent + repeated).floor_div(terms);
    let mut tiled = Group::new(&axes[..group.parallel], &axes[group.parallel..]);
    let (own, sums) = (tiled.positions(), Vec::from_iter(group.reductions()));
    // The last point moves back to end with the axis, and drops the terms that the one before it has.
    let first = if repeated > 0 { (&own[axis] * terms).minimum(extent - terms) } else { &own[axis] * terms };
    let is_early = tiled.add(Kind::Holds(vec![&axes[axis] - 2 - &own[axis]]), &[], DType::Bool);

    let mut totals: Vec<Option<NodeId>> = vec![None; sums.len()];
    for term in 0..terms {
        let mut positions = own.clone();
        positions[axis] = &first + term;
        let mut copier = Copier::new(group, &positions);
        for (&sum, total) in sums.iter().zip(&mut totals) {
            let value = copier.copy(&mut tiled, &group.nodes[sum].operands, &mut fold_constants)[0];
            let mut next = total.map_or(value, |total| add(&mut tiled, value, total));
            if term + 1 == repeated {
                let zero = tiled.constant(0, group.nodes[sum].dtype);
                next = tiled.map(ScalarOp::Select, &[is_early, next, zero]);
            }
            *total = Some(next);
        }
        for write in group.writes.iter().filter(|write| !write.per_row) {
            let write = copier.copy_write(&mut tiled, write, &mut fold_constants);
            tiled.writes.push(write);
        }
    }

    let mut copier = Copier::new(group, &own);
    for (sum, total) in sums.into_iter().zip(totals.into_iter().flatten()) {
        let node = &group.nodes[sum];
        copier.copies[sum] = Some(tiled.add(node.kind.clone(), &[total], node.dtype));
    }
    for write in group.writes.iter().filter(|write| write.per_row) {
        let write = copier.copy_write(&mut tiled, write, &mut fold_constants);
        tiled.writes.push(write);
    }
    tiled.pruned()
}

/// `term + total`.
fn add(group: &mut Group, term: NodeId, total: NodeId) -> NodeId {
    match group.nodes[term].operands[..] {
        [left, right, _] if group.is_unrounded_product(term) => group.map(ScalarOp::Fma, &[left, right, total]),
        _ => group.map(ScalarOp::Add, &[term, total]),
    }
}
