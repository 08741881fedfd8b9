//! How points are dealt out to blocks and loops.

use primfuse_dialects::Expr;

use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::{Counter, Point, Sweep, below};

/// The elements of one block: few enough that threads share out the tensors of a small model evenly.
pub(super) const BLOCK_ELEMENTS: i64 = 1 << 13;

pub(super) fn may_repeat_points(job: &Job) -> bool {
    !job.updates_in_place() && !job.accumulates_in_memory()
}

/// Whether the last `side` points along `extent` may move back to end with it, and do some again. Masked accesses are slow.
pub(super) fn may_move_back(job: &Job, facts: &Facts, extent: &Expr, side: i64) -> bool {
    may_repeat_points(job) && facts.hint(extent) >= side && facts.at_least(extent, side)
}

/// Rows dealt out to blocks: the blocks, the trips of each one's loop over rows, and the row's number.
pub(super) fn deal_rows(rows: &Expr, each: Option<i64>) -> (Expr, Expr, Expr) {
    let Some(each) = each else { return (rows.minimum(1), rows.clone(), Counter::Row.up_to(rows)) };
    let each = rows.as_const().map_or(each, |rows| each.min(rows)).max(1);
    let blocks = rows.ceil_div(each);
    let first = Counter::Block.up_to(&blocks) * each;
    (blocks, (rows - &first).minimum(each), first + Counter::Row.up_to(each))
}

/// Lines of this `length` along the `outer` axes, dealt out likewise, with the line's place along each axis.
///
/// At symbolic sizes a block stays within the last axis, if that has work enough, so its loop over lines divides nothing.
pub(super) fn deal_lines(outer: &[Expr], length: &Expr, each: i64, facts: &Facts) -> (Expr, Expr, Vec<Expr>) {
    const MIN_ELEMENTS: i64 = BLOCK_ELEMENTS / 8;
    let divides_by_sizes = outer.iter().skip(1).any(|extent| extent.as_const().is_none());
    let is_enough = |last: &Expr| facts.hint(last).saturating_mul(facts.hint(length)) >= MIN_ELEMENTS;
    let Some((last, others)) = outer.split_last().filter(|(last, _)| divides_by_sizes && is_enough(last)) else {
        let (blocks, trips, number) = deal_rows(&Expr::product(outer), Some(each));
        return (blocks, trips, number.unflatten(outer));
    };
    let each = last.as_const().map_or(each, |last| each.min(last));
    let grid = [others, &[last.ceil_div(each)]].concat();
    let blocks = Expr::product(&grid);
    let mut place = Counter::Block.up_to(&blocks).unflatten(&grid);
    let first = &place[others.len()] * each;
    place[others.len()] = &first + Counter::Row.up_to(each);
    (blocks, (last - first).minimum(each), place)
}

/// Sweeps over `0..length`, which is at most `limit`: whole trips of `unroll` vectors, whole vectors, then a masked one.
pub(super) fn line_sweeps(
    length: &Expr,
    limit: &Expr,
    lanes: i64,
    unroll: i64,
    at: impl Fn(&Expr, Option<Expr>) -> Point,
) -> Vec<Sweep> {
    let vector = |number: Expr| number * lanes + Counter::Lane.up_to(lanes);
    let vectors = length.floor_div(lanes);
    let trips = vectors.floor_div(unroll);
    let first = Counter::Trip.up_to(limit.floor_div(lanes * unroll).maximum(1)) * unroll;
    let body = (0..unroll).map(|step| at(&vector(&first + step), None)).collect();
    let rest = at(&vector(&trips * unroll + Counter::Trip.up_to(unroll)), None);
    let tail = vector(vectors.clone());
    vec![
        Sweep::repeated(trips, body),
        Sweep::repeated(vectors.modulo(unroll), vec![rest]),
        Sweep::when(length.modulo(lanes) - 1, vec![at(&tail, Some(below(&tail, length)))]),
    ]
}
