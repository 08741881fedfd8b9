//! Taking an LU factorisation apart.

use super::indexing::coordinates;
use super::prelude::*;

/// Each exchange of rows is code of its own.
const MAX_PIVOTS: i64 = 32;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        lu_unpack(factors, pivots, unpack_data = true, unpack_pivots = true) => unpack;
    }
}

/// The permutation, the lower factor and the upper one.
fn unpack<'b>(factors: Val<'b>, pivots: Val<'b>, wants_data: bool, wants_pivots: bool) -> Result<[Val<'b>; 3]> {
    let (builder, rank, dtype) = (factors.builder, factors.rank(), factors.dtype());
    let refusal = || Error::unsupported(format!("its ref unpacks everything, for 1 to {MAX_PIVOTS} pivots"));
    let (batch, [rows, columns]) =
        factors.shape().split_last_chunk().map(|(a, b)| (a.to_vec(), b.clone())).ok_or_else(refusal)?;
    let count =
        rows.minimum(&columns).as_const().filter(|count| (1..=MAX_PIVOTS).contains(count)).ok_or_else(refusal)?;
    let fits = pivots.dtype() == DType::I32 && pivots.shape() == [batch.clone(), vec![count.into()]].concat();
    if !(fits && wants_data && wants_pivots && dtype.is_float()) {
        return Err(refusal());
    }
    let triangle = |dim: usize, keeps: fn(Val<'b>, Val<'b>) -> Val<'b>, of_diagonal: fn(Val<'b>) -> Val<'b>| {
        let part = factors.slice(dim, 0, count, 1);
        let at = coordinates(part, &part.shape());
        let (row, column) = (at[rank - 2], at[rank - 1]);
        row.eq(column).select(of_diagonal(part), keeps(row, column).select(part, 0.0))
    };
    let (lower, upper) = (triangle(rank - 1, Val::gt, |x| x.constant(1.0)), triangle(rank - 2, Val::lt, |x| x));
    // Where each row of the matrix has come to lie, after the exchanges in their order.
    let lines = [batch.clone(), vec![rows.clone()]].concat();
    let pivots = pivots.to(DType::I64) - 1;
    let pivots = pivots.check(pivots.ge(0) & pivots.lt(&rows), Fault::Index);
    let places = (0..count).fold(builder.iota(&lines, rank - 2, factors.device()), |place, step| {
        let other = pivots.slice(rank - 2, step, 1, 1).expand(&lines);
        place.eq(step).select(other, place.replace_where(place.eq(other), step))
    });
    let square = [lines, vec![rows]].concat();
    let places = places.broadcast(&square, &Vec::from_iter(0..rank - 1));
    Ok([places.eq(builder.iota(&square, rank - 1, factors.device())).to(dtype), lower, upper])
}
