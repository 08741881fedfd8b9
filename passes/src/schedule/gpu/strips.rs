//! Gathers and scatters of rows, one strip of columns after another.
//!
//! Where indices visit each row of a table several times, as the edges of a graph or the experts of a token do, a table
//! that outgrows the cache comes from memory at every visit. A strip of its columns fits, and so comes once.

use std::collections::BTreeMap;

use primfuse_dialects::{Atom, Expr, VarKind};

use crate::group::nest::moves_along;
use crate::group::{Access, Group};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::split::{Chunks, Scratch, split};

/// What stays in the second-level cache while other data streams through it, for each multiprocessor.
const CACHED_BYTES: i64 = 150 << 10;
/// A line of that cache.
const MIN_STRIP_BYTES: i64 = 128;
/// With fewer visits to a row, on average, there is little to find again.
const MIN_VISITS: i64 = 2;

/// The jobs that do the work of `job` strip by strip, where that pays.
pub(super) fn in_strips(job: &Job, facts: &Facts, scratch: &mut Scratch) -> Option<Vec<Job>> {
    let (group, accesses) = (&job.group, job.main_accesses(facts));
    let axis = accesses.iter().filter_map(|access| first_column_axis(group, access)).max()?;
    let width = strip_width(group, &accesses, axis, facts)?;
    if !group.is_reduction() {
        let count = group.axes[axis].floor_div(width);
        let strips =
            Group::new(&[&[count], &group.axes[..axis], &[width.into()], &group.axes[axis + 1..]].concat(), &[]);
        let mut positions = strips.positions();
        positions[axis] = positions.remove(0) * width + &positions[axis];
        return Some(vec![Job::new(group.remapped(strips, &positions))]);
    }
    let is_a_row = (axis, axis + 1) == (group.parallel, group.axes.len()) && job.remaining.is_none();
    // As with chunks of columns, all rows have their first before any has its second.
    (is_a_row && group.has_only_plain_sums()).then(|| split(job, Chunks::down(width), facts, scratch))
}

/// The first of the last axes along which `access` walks one dense row of a table, which data has chosen.
fn first_column_axis(group: &Group, access: &Access) -> Option<usize> {
    let is_dense = |&axis: &usize| {
        moves_along(&access.index, axis) && Expr::product(&group.axes[axis + 1..]) == access.strides[axis]
    };
    (1..group.axes.len()).rev().take_while(is_dense).last().filter(|_| access.needs_data())
}

/// The widest part of `axis` at which the tables that are visited repeatedly fit the cache, unless they nearly do whole.
fn strip_width(group: &Group, accesses: &[Access], axis: usize, facts: &Facts) -> Option<i64> {
    let (length, inner) = (group.axes[axis].as_const()?, Expr::product(&group.axes[axis + 1..]).as_const()?);
    let visits = facts.hint(&Expr::product(&group.axes[..axis]));
    let mut column_bytes = BTreeMap::new();
    for access in accesses.iter().filter(|access| first_column_axis(group, access).is_some()) {
        let rows = rows_to_choose_from(access, facts);
        if visits / MIN_VISITS >= rows {
            column_bytes.insert(access.buffer, rows.saturating_mul(access.dtype.size() as i64));
        }
    }
    let column_bytes = column_bytes.into_values().fold(0, i64::saturating_add);
    let fitting = (CACHED_BYTES * facts.multiprocessors()).checked_div(column_bytes)?;
    let along = accesses.iter().filter(|access| access.strides.last() == Some(&1));
    let line = MIN_STRIP_BYTES / along.map(|access| access.dtype.size() as i64).min()?;
    // Part of a strip that is somewhat too large still stays.
    (2 * fitting < length.saturating_mul(inner) && 3 * fitting >= line).then_some(())?;
    let widest = (fitting.max(line) / inner.max(1)).min(length - 1);
    (1..=widest).rev().find(|width| length % width == 0 && width * inner % line == 0)
}

fn rows_to_choose_from(access: &Access, facts: &Facts) -> i64 {
    let mut choices = BTreeMap::new();
    access.index.visit(&mut |atom| {
        if let Atom::Var(var) = atom
            && var.kind == VarKind::Data
        {
            choices.insert(var.id, facts.hint(&var.extent));
        }
    });
    choices.into_values().fold(1, i64::saturating_mul)
}
