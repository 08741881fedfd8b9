//! Sums of whole rows into zeros, where few rows meet, as in the gradient of a shuffle of tokens.
//!
//! An atomic addition fetches its line and writes it back, and for 16-bit numbers that line is in a wider copy. So each
//! row of the result gathers the last of its updates instead, and only the earlier ones are added. Which those are takes
//! a few small kernels over the indices.

use primfuse_dialects::{OpKind, Prim};

use super::indexing::{positions, take_along};
use super::prelude::*;

/// A smaller result stays in the cache, and does not repay the small kernels.
const MIN_ELEMENTS: i64 = 1 << 22;
/// Beside shorter rows, the work on their indices shows.
const MIN_ROW_ELEMENTS: i64 = 64;
/// With more updates for each row of 16-bit numbers, most are added after all.
const MAX_UPDATES_A_ROW: i64 = 2;

/// `base` with `updates` added at `indices`, in the dtype of `updates`, if this form suits them.
pub(super) fn by_gathering_rows<'b>(base: Val<'b>, updates: Val<'b>, indices: &[Val<'b>]) -> Option<Val<'b>> {
    let (builder, shape, wide) = (base.builder, indices.first()?.shape(), updates.dtype());
    indices.iter().chain([&updates]).all(|own| own.shape() == shape).then_some(())?;
    let rank = (1..base.rank().min(shape.len())).take_while(|&rank| takes_whole_rows(base, indices, rank)).last()?;
    let (places, row) = (&base.shape()[..base.rank() - rank], &shape[shape.len() - rank..]);
    let (rows, count) = (Expr::product(places), Expr::product(&shape[..shape.len() - rank]));
    let [rows_hint, count_hint, length] = [&rows, &count, &Expr::product(row)].map(|size| builder.hint(size));
    let is_widened = wide != base.dtype();
    // Otherwise the gain is smaller, and is sure only for a permutation.
    let is_sparse = if is_widened { count_hint / MAX_UPDATES_A_ROW <= rows_hint } else { count == rows };
    let is_large = length >= MIN_ROW_ELEMENTS && rows_hint.saturating_mul(length) >= MIN_ELEMENTS;
    let is_filled = [&rows, &count, &Expr::product(row)].iter().all(|&size| (size - 1).is_non_negative());
    (is_zero(base) && wide.is_float() && is_sparse && is_large && is_filled).then_some(())?;

    let of_row = |index: &Val<'b>| {
        let first = (shape.len() - rank..shape.len()).fold(*index, |part, dim| part.slice(dim, 0, 1, 1));
        first.reshape(std::slice::from_ref(&count))
    };
    let keys = Vec::from_iter(indices[..places.len()].iter().map(of_row));
    let numbers = positions(base, count.clone());
    let filled = |value: i64| builder.constant(value, TensorType::new(DType::I64, places.to_vec(), base.device()));
    let last = filled(-1).scatter(numbers, &keys, Some(Combine::Max));
    let is_earlier = last.gather(&keys, true).ne(numbers);

    let updates = updates.reshape(&[&[count], row].concat());
    let earlier = rows_where(is_earlier, updates, numbers, -0.0);
    let mut targets = Vec::from_iter(keys.iter().map(|key| key.broadcast(&earlier.shape(), &[0])));
    targets.extend((1..=rank).map(|dim| builder.iota(&earlier.shape(), dim, base.device())));
    let lasts = rows_where(last.ge(0), updates, last, 0.0);
    if !is_widened {
        // A sum that starts from zero is never a negative zero.
        return Some((lasts + 0.0).scatter(earlier, &targets, Some(Combine::Sum)));
    }
    let has_earlier = filled(0).scatter(is_earlier.to(DType::I64), &keys, Some(Combine::Max)).gt(0);
    let sums = base
        .to(wide)
        .scatter(earlier, &targets, Some(Combine::Sum))
        .reshape(&[std::slice::from_ref(&rows), row].concat());
    Some(lasts + rows_where(has_earlier, sums, positions(base, rows).reshape(places), 0.0))
}

/// The rows of `table` with these `numbers`, or `otherwise` where not `is_wanted`. Those all read the first row, which
/// stays in the cache.
fn rows_where<'b>(is_wanted: Val<'b>, table: Val<'b>, numbers: Val<'b>, otherwise: f64) -> Val<'b> {
    let taken = take_along(table, 0, is_wanted.select(numbers, 0), true);
    is_wanted.broadcast(&taken.shape(), &Vec::from_iter(0..is_wanted.rank())).select(taken, otherwise)
}

/// Whether the last `rank` of the `indices` walk all of those dimensions of `base`, and the others stay meanwhile.
fn takes_whole_rows(base: Val, indices: &[Val], rank: usize) -> bool {
    let (shape, (keys, columns)) = (indices[0].shape(), indices.split_at(indices.len() - rank));
    let first = shape.len() - rank;
    let stays = |key: &Val| match base.builder.definition(*key) {
        Some((OpKind::Prim(Prim::Iota { dim }), _)) => dim < first,
        Some((OpKind::Prim(Prim::Broadcast { dims }), sources)) => {
            dims.iter().zip(sources[0].shape()).all(|(&dim, extent)| dim < first || extent == 1)
        }
        _ => false,
    };
    let walks = |(column, own): (&Val, usize)| matches!(base.builder.definition(*column), Some((OpKind::Prim(Prim::Iota { dim }), _)) if dim == own);
    base.shape()[keys.len()..] == shape[first..] && keys.iter().all(stays) && columns.iter().zip(first..).all(walks)
}

fn is_zero(x: Val) -> bool {
    let definition = x.builder.definition(x);
    matches!(definition, Some((OpKind::Prim(Prim::Constant { value }), _)) if value.as_f64().to_bits() == 0)
}
