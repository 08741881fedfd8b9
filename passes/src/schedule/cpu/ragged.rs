//! Rows that are made of lines of an odd length, as a channel of a batch of 7 by 7 images is.

use primfuse_dialects::Expr;

use super::lanes::{UNROLL, shortest_line, vectors_together};
use super::{MAX_CACHED_LENGTH, ROW_CHUNK};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Lanes, Point, Sweep, below};

const SHORTEST_CHUNK: i64 = 256;
/// Where only whole axes can make a chunk, even one this short does better than gathers across the ends of lines.
const SHORTEST_AXES: i64 = 32;

/// Whether a row is made of lines whose ends a vector would straddle, which would take a gather.
pub(super) fn has_ragged_lines(job: &Job, facts: &Facts, lanes: i64) -> bool {
    let [_, .., line] = job.group.reduced_axes() else { return false };
    job.remaining.is_none()
        && !job.group.is_ordered()
        && line.alignment(lanes) < lanes
        && facts.hint(line) >= shortest_line(lanes)
}

/// The length of chunks that hold whole lines of such a row, and divide it.
pub(super) fn whole_lines(job: &Job, facts: &Facts) -> Option<Expr> {
    const WIDEST_LANES: i64 = 16;
    let axes @ [outer @ .., line] = job.group.reduced_axes() else { return None };
    (!outer.is_empty() && line.alignment(WIDEST_LANES) < WIDEST_LANES).then_some(())?;
    let Some(mut length) = line.as_const() else { return whole_axes(axes, facts) };
    (length <= MAX_CACHED_LENGTH).then_some(())?;
    for extent in outer.iter().rev().map_while(Expr::as_const) {
        let factor = (1..=ROW_CHUNK / length.max(1)).rev().find(|factor| extent % factor == 0).unwrap_or(1);
        length *= factor;
        if factor < extent {
            break;
        }
    }
    (length >= SHORTEST_CHUNK).then(|| length.into())
}

/// The fewest last axes that make a chunk. Where sizes are known only at launch, no part of an axis is known to divide it.
fn whole_axes(axes: &[Expr], facts: &Facts) -> Option<Expr> {
    let reaching = |shortest: i64| {
        let mut lengths = (1..axes.len()).rev().map(|first| Expr::product(&axes[first..]));
        Some((lengths.find(|length| facts.hint(length) >= shortest)?, shortest))
    };
    // An export would need further variants for the shorter ones.
    let (length, shortest) =
        reaching(SHORTEST_CHUNK).or_else(|| reaching(SHORTEST_AXES).filter(|_| facts.can_recompile))?;
    (facts.at_most(&length, 8 * MAX_CACHED_LENGTH) && facts.at_least(&length, shortest)).then_some(length)
}

/// Sweeps over such a row: the whole vectors of every line, and then what is left of each.
pub(super) fn line_by_line(job: &Job, row: &Point, lanes: i64) -> Vec<Sweep> {
    let (outer, line) = job.group.reduced_axes().split_at(job.group.reduced_axes().len() - 1);
    let lanes = line[0].as_const().map_or(lanes, |length| lanes.min((length as u64).next_power_of_two() as i64));
    let (lines, vectors) = (Expr::product(outer), line[0].floor_div(lanes));
    let at = |number: Expr, vector: &Expr, is_masked: bool| {
        let position = vector * lanes + Counter::Lane.up_to(lanes);
        let mask = is_masked.then(|| below(&position, &line[0]));
        Point::new([row.axes.clone(), number.unflatten(outer), vec![position]].concat(), Lanes::line(lanes), mask)
    };
    let (each, all) = (vectors.maximum(1), &lines * &vectors);
    let whole = |number: Expr| at(number.floor_div(&each), &number.modulo(&each), false);
    let unroll = vectors_together(job, UNROLL, lanes);
    let (trips, first) = (all.floor_div(unroll), Counter::Trip.up_to(all.floor_div(unroll).maximum(1)) * unroll);
    vec![
        Sweep::repeated(trips.clone(), (0..unroll).map(|step| whole(&first + step)).collect()),
        Sweep::repeated(all.modulo(unroll), vec![whole(trips * unroll + Counter::Trip.up_to(unroll))]),
        Sweep::repeated(lines.clone(), vec![at(Counter::Trip.up_to(lines), &vectors, true)]),
    ]
}
