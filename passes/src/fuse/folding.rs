//! Joining groups whose points differ in number, by letting each point do the work of several.
//!
//! A consumer over `[3]` that reads `t[2*r]` and `t[2*r + 1]` has half the points of its producer, which is then folded first.
//! So is the larger of two groups that only read the same tensor.
//! Over a batch of small matrices, where a point needs the results of others, both are folded until a point has a whole one.

use primfuse_dialects::Expr;

use super::merge::MAX_NODES;
use crate::group::{Group, Hint, SECTOR_BYTES};

/// A point may take so many of a larger group's. With fewer points in all, that only makes more code.
pub(super) const MAX_FOLDED_PARTS: i64 = 4;
const MIN_FOLDED_POINTS: i64 = 1 << 8;
/// Or all of so many columns that are summed, whose short rows the other group has written out.
const MAX_FOLDED_COLUMNS: i64 = 9;
/// A larger result loses more in registers than it saves in traffic.
const MAX_FOLDED_NODES: usize = 320;
/// The points of a small matrix.
const MAX_RECORD_POINTS: i64 = 16;

/// Joins a producer and a consumer as they are.
type Join<'j> = &'j dyn Fn([&Group; 2]) -> Option<Group>;

pub(super) fn join_folded(groups @ [producer, consumer]: [&Group; 2], hint: Hint, join: Join) -> Option<Group> {
    // The results of short rows are pointwise work once those are written out, and then join any user.
    let with_rows_written_out = || {
        // In a reduction, each thread would read a record of its own, and each of its loads touch many lines.
        let row_bytes = || {
            let widest = producer.main_accesses(hint).iter().map(|access| access.dtype.size() as i64).max();
            hint(&producer.row_length()) * widest.unwrap_or(0)
        };
        let suits = producer.is_reduction() && !(consumer.is_reduction() && row_bytes() > SECTOR_BYTES);
        let start = record_starts(producer, hint).next().filter(|_| suits)?;
        let groups = [&producer.as_records(start, hint)?, consumer];
        (groups[0].nodes.len() + consumer.nodes.len() <= MAX_FOLDED_NODES).then_some(())?;
        join(groups).or_else(|| join_with_one_folded(groups, hint, join))
    };
    join_with_one_folded(groups, hint, join)
        .or_else(|| join_as_records(groups, hint, join))
        .or_else(with_rows_written_out)
}

fn join_with_one_folded(groups: [&Group; 2], hint: Hint, join: Join) -> Option<Group> {
    (0..2).find_map(|larger| {
        let other = groups[1 - larger];
        let with = |folded: Group| join(if larger == 0 { [&folded, other] } else { [other, &folded] });
        folds_to_match(groups[larger], other, hint).filter_map(with).min_by_key(|merged| merged.nodes.len())
    })
}

/// The forms of `group` with as many points as `other`, if that takes a few of them at each, as a rotation of pairs does.
fn folds_to_match<'g>(group: &'g Group, other: &Group, hint: Hint<'g>) -> impl Iterator<Item = Group> + use<'g> {
    let parts = Expr::product(&group.axes).exact_div(&Expr::product(&other.axes)).and_then(|parts| parts.as_const());
    let room = MAX_FOLDED_NODES.saturating_sub(other.nodes.len());
    let fits = |&parts: &i64| {
        let is_narrow = group.rows() == parts && group.has_only_plain_sums();
        (2..=if is_narrow { MAX_FOLDED_COLUMNS } else { MAX_FOLDED_PARTS }).contains(&parts)
            && group.nodes.len() <= room
            && only_stores(group)
            && hint(&Expr::product(&group.axes)) >= MIN_FOLDED_POINTS
    };
    // Where each part has a formula of its own, as in a `cat`, the folded group is no larger.
    let folds = parts.filter(fits).into_iter().flat_map(move |parts| group.folds(parts, hint));
    folds.map(|folded| folded.pruned()).filter(move |folded| folded.nodes.len() <= room)
}

fn join_as_records(groups: [&Group; 2], hint: Hint, join: Join) -> Option<Group> {
    let [ours, theirs] = groups.map(|group| Vec::from_iter(record_starts(group, hint)));
    let records = |group: &Group, start: usize| Expr::product(&group.axes[..start]);
    ours.into_iter().find_map(|own| {
        let other = theirs.iter().find(|&&other| records(groups[1], other) == records(groups[0], own))?;
        let is_folded = own < groups[0].axes.len() || *other < groups[1].axes.len();
        let [producer, consumer] =
            [is_folded.then(|| groups[0].as_records(own, hint))??, groups[1].as_records(*other, hint)?];
        (producer.nodes.len() + consumer.nodes.len() <= MAX_NODES).then(|| join([&producer, &consumer]))?
    })
}

/// The axes from which on `group` could be written out within a point, the last first.
fn record_starts<'g>(group: &'g Group, hint: Hint<'g>) -> impl Iterator<Item = usize> + 'g {
    let suits = move |&start: &usize| {
        let points = Expr::product(&group.axes[start..]).as_const();
        points.is_some_and(|points| {
            (1..=MAX_RECORD_POINTS).contains(&points) && points as usize * group.nodes.len() <= 2 * MAX_NODES
        }) && hint(&Expr::product(&group.axes[..start])) >= MIN_FOLDED_POINTS
            && only_stores(group)
    };
    (1..=group.parallel).rev().take_while(suits)
}

pub(super) fn only_stores(group: &Group) -> bool {
    group.writes.iter().all(|write| write.combine.is_none())
}
