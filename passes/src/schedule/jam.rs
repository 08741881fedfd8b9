//! Register tiles for products without tensor cores: one row of the new group is a small tile of the old one's rows.
//!
//! The group is copied once for each place in the tile. Equal nodes are shared, so a weight is read and widened once for
//! all the rows that it multiplies, and any scheduler of reductions can take the result.

use primfuse_dialects::Expr;

use super::facts::Facts;
use super::job::Job;
use crate::group::{Copier, Group};

/// The sums that a thread keeps at once: half of the vector registers of a CPU with the fewest.
const MAX_SUMS: i64 = 8;
/// More rows of the wide factor at once would be more streams than memory serves well.
const MAX_WIDE_ROWS: i64 = 4;

pub(super) fn with_register_tiles(job: &Job, facts: &Facts) -> Option<Job> {
    let group = &job.group;
    let product = group.as_product(&|size| facts.hint(size))?;
    let (few, many) = (group.count(&product.few), group.count(&product.many));
    let across_memory = job.is_columnwise(facts);
    // Where lanes run across the weights' rows, each sum takes several vectors.
    let room = (MAX_SUMS / product.dots.len() as i64 / if across_memory { 2 } else { 1 }).max(1);
    let rows = facts.hint(&few).max(1);
    // Equal tiles waste the least on repeats of the last row.
    let width = (rows + (rows + room - 1) / room - 1) / ((rows + room - 1) / room);
    let height = if across_memory || width == 1 { 1 } else { (room / width).clamp(1, MAX_WIDE_ROWS) };
    if width * height == 1 && rows == 1 {
        return None;
    }

    // The tiles that share their weights follow each other, unless the lanes are to run across the weights.
    let mut axes = vec![group.count(&product.batch), many.ceil_div(height), few.ceil_div(width)];
    let (many_axis, few_axis) = if across_memory { (2, 1) } else { (1, 2) };
    axes.swap(1, many_axis);
    let kept: Vec<Expr> = axes.iter().filter(|extent| **extent != 1).cloned().collect();
    let mut tiled = Group::new(&kept, group.reduced_axes());
    let mut own = tiled.positions().into_iter();
    let tile: Vec<Expr> = axes.iter().map(|extent| if *extent == 1 { Expr::ZERO } else { own.next().unwrap_or_default() }).collect();
    let along: Vec<Expr> = own.collect();
    for (down, across) in (0..height).flat_map(|down| (0..width).map(move |across| (down, across))) {
        // Past the end, a tile repeats its last row, and writes the same value to the same place.
        let at = |axis: usize, side: i64, offset: i64, end: &Expr| (&tile[axis] * side + offset).minimum(end - 1);
        let row = product.place(group, &tile[0], &at(many_axis, height, down, &many), &at(few_axis, width, across, &few));
        Copier::new(group, &[row, along.clone()].concat()).copy_writes(&mut tiled, &mut |_, _, _| None);
    }
    let joins = tiled.writes.iter().any(|write| write.combine.is_some());
    (!joins).then(|| Job::new(tiled))
}
