//! The first few elements of a row.
//!
//! Very few take one reduction each. A long row is cut into chunks, as its `k` first elements lie in the `k` chunks whose own
//! first come first:
//!
//! ```text
//! 3 9 1 | 4 2 2 | 8 0 7 | 5 1 1    the two largest lie under the maxima 9 and 8: among 3 9 1 8 0 7
//! ```

use super::keys::{distinct, elements_of, keys, positions_in};
use super::{Found, MAX_RANKED, Rows, along, as_column, is_at_most, last, length};
use super::{position_of, ranks, reduced, repeated, stacked, take};
use crate::refs::prelude::*;

/// Taking the first elements one by one needs the row to stay in registers.
const MAX_ROUNDS: i64 = 8;
const MAX_ROW_FOR_ROUNDS: i64 = 1024;
/// Selection ends in ordering several times this many keys.
const MAX_SELECTED: i64 = 64;
/// Sorting so many takes less time than two more launches.
const MAX_SORTED_CANDIDATES: i64 = 256;
/// A CPU repays the chunks only on rows of so many times the elements that are selected.
const MIN_SHRINKAGE_ON_CPU: i64 = 64;

pub(in crate::refs) fn top<'b>(
    context: &Context,
    x: Val<'b>,
    count: Expr,
    dim: i64,
    largest: bool,
    with_positions: bool,
) -> Result<Found<'b>> {
    let rows = Rows::new(context, x, dim)?;
    let keys = keys(rows.x, largest)?;
    if !x.builder.at_most(&Expr::ONE, &count) || !x.builder.at_most(&count, &length(keys)) {
        return Err(Error::unsupported("it selects no elements, or more than there are"));
    }
    let count_is_at_most = |limit: i64| x.builder.at_most(&count, &limit.into());
    let suits_chunks = || {
        x.dtype().is_float()
            && !is_at_most(keys, MAX_RANKED)
            && count_is_at_most(MAX_SELECTED)
            && is_at_most(keys, u32::MAX.into())
            && !(x.device() == Device::Cpu && is_at_most(keys, x.builder.pin(&count) * MIN_SHRINKAGE_ON_CPU))
    };
    let found = if keys.dtype() == DType::I32 && count_is_at_most(MAX_ROUNDS) && is_at_most(keys, MAX_ROW_FOR_ROUNDS) {
        // Decoding the keys, rather than reading `x` again, leaves nothing of the row's size to store.
        let first = first_by_rounds(distinct(keys, along(keys)), x.builder.pin(&count));
        [Some(elements_of((first >> 32).to(DType::I32), x.dtype(), largest)), Some(positions_in(first))]
    } else if suits_chunks() {
        rows.taken(first_by_chunks(keys, x.builder.pin(&count), rows.most_sorted))
    } else if let Some(codes) = rows.codes(largest, with_positions)? {
        codes.decoded(codes.sorted(rows.x)?.slice(last(keys), 0, count, 1))
    } else {
        rows.taken(first_by_ranks(keys, count))
    };
    Ok(rows.all_restored(found))
}

/// The first `count` of keys that all differ.
fn first_by_rounds(keys: Val, count: i64) -> Val {
    let mut found = vec![reduced(keys, Reduction::Max)];
    for round in 1..count as usize {
        let remains = keys.lt(repeated(found[round - 1], length(keys)));
        found.push(reduced(remains.select(keys, i64::MIN), Reduction::Max));
    }
    keys.builder.cat(&found.into_iter().map(as_column).collect::<Vec<_>>(), last(keys))
}

/// The positions of the first `count` keys.
fn first_by_ranks(keys: Val, count: Expr) -> Val {
    let ranks = stacked(ranks(keys), count);
    position_of(ranks.eq(keys.builder.iota(&ranks.shape(), last(keys), keys.device()).to(DType::I32)))
}

/// The positions of the first `count` keys, none of which is the lowest of its dtype.
fn first_by_chunks<'b>(keys: Val<'b>, count: i64, most_sorted: i64) -> Val<'b> {
    let most_ordered = MAX_RANKED.max(8 * count);
    let first_at_once = |row: Val<'b>, positions: Val<'b>| {
        let row = (row.dtype() == DType::I32).then(|| distinct(row, positions))?;
        if count <= MAX_ROUNDS && is_at_most(row, MAX_ROW_FOR_ROUNDS) {
            return Some(positions_in(first_by_rounds(row, count)));
        }
        let first = || !(!row).sort(last(row)).slice(last(row), 0, count, 1);
        is_at_most(row, most_ordered.max(MAX_SORTED_CANDIDATES).min(most_sorted)).then(|| positions_in(first()))
    };
    if let Some(positions) = first_at_once(keys, along(keys)) {
        return positions;
    } else if is_at_most(keys, most_ordered) {
        return first_by_ranks(keys, count.into());
    }
    // About as many chunks as there will be candidates.
    let width =
        (1..16).map(|bit| 1 << bit).find(|width| is_at_most(keys, 2 * count * width * width)).unwrap_or(1 << 16);
    let members = |chunks: Val<'b>| {
        let starts = repeated(chunks, width) * width;
        let positions = starts + along(starts);
        (take(keys, positions).replace_where(positions.ge(&length(keys)), Scalar::lowest(keys.dtype())), positions)
    };
    let with_length = |length: Expr| [&keys.shape()[..last(keys)], &[length]].concat();
    let all = keys.builder.iota(&with_length((length(keys) + (width - 1)).floor_div(width)), last(keys), keys.device());
    let (candidates, positions) = members(first_by_chunks(reduced(members(all).0, Reduction::Max), count, most_sorted));
    let [candidates, positions] = [candidates, positions].map(|x| x.reshape(&with_length((count * width).into())));
    first_at_once(candidates, positions).unwrap_or_else(|| {
        let candidates = if keys.dtype() == DType::I32 { distinct(candidates, positions) } else { candidates };
        take(positions, first_by_chunks(candidates, count, most_sorted))
    })
}
