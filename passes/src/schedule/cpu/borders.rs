//! Lines whose ends differ from their interior, as those of a padded window do.
//!
//! A guard or a clamp that differs between lanes turns a load into a masked one or a gather. In the interior it cannot
//! apply, and at a constant position it is known for each lane. So the ends get code of their own, and none remains.

use primfuse_dialects::{Atom, Binary, Expr};

use crate::group::{Group, Kind};
use crate::schedule::mapping::{Counter, Point, Sweep, below, is_lane};

/// Each vector at an end is another copy of the kernel's code.
const MAX_END_VECTORS: i64 = 2;

/// Sweeps over a line of `length` elements with its ends apart, if that frees the interior of such reads.
pub(super) fn apart(
    group: &Group,
    length: i64,
    lanes: i64,
    at: impl Fn(&Expr, Option<Expr>) -> Point,
) -> Option<Vec<Sweep>> {
    let vectors = (length + lanes - 1) / lanes;
    let vector = |number: Expr| number * lanes + Counter::Lane.up_to(lanes);
    let interior = |(head, tail): (i64, i64)| at(&vector(Counter::Trip.up_to(vectors - head - tail) + head), None);
    let ragged = i64::from(length % lanes != 0);
    let irregular =
        |ends: &(i64, i64)| if ends.0 + ends.1 < vectors { irregular_reads(group, &interior(*ends)) } else { 0 };
    let before = irregular_reads(group, &at(&vector(Counter::Trip.up_to(vectors)), None));
    (before > 0).then_some(())?;
    let choices = (0..=MAX_END_VECTORS).flat_map(|head| (ragged..=MAX_END_VECTORS).map(move |tail| (head, tail)));
    let (head, tail) =
        choices.min_by_key(|ends| (irregular(ends), ends.0 + ends.1)).filter(|ends| irregular(ends) < before)?;

    let end = |number: i64| {
        let position = vector(number.into());
        Sweep::once(vec![at(&position, Some(below(&position, &length.into())))])
    };
    let middle =
        (head + tail < vectors).then(|| Sweep::repeated((vectors - head - tail).into(), vec![interior((head, tail))]));
    Some((0..head.min(vectors)).map(end).chain(middle).chain((head.max(vectors - tail)..vectors).map(end)).collect())
}

/// How many guards and clamps of the group's reads differ between the lanes of `point`.
fn irregular_reads(group: &Group, point: &Point) -> usize {
    let is_clamp = |atom: &Atom| matches!(atom, Atom::Binary(Binary::Min | Binary::Max, ..));
    let clamps_lanes = |atom: &Atom| is_clamp(atom) && Expr::from(atom.clone()).contains(is_lane);
    let of_node = |kind: &Kind| {
        let Kind::Read { index, guard, .. } = kind else { return 0 };
        let open = guard
            .iter()
            .map(|condition| point.locate(condition))
            .filter(|own| own.contains(is_lane) && !own.is_non_negative());
        open.count() + usize::from(index.contains(is_clamp) && point.locate(index).contains(clamps_lanes))
    };
    group.nodes.iter().map(|node| of_node(&node.kind)).sum()
}
