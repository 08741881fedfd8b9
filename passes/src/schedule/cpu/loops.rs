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
