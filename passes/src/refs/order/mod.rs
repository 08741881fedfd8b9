//! Sorting and selecting.
//!
//! Elements become integer [keys](keys), and equal keys keep their order. A very short row is sorted by exchanges, and a longer
//! one by `prims.sort`. Where a key has no room for its position, an element's *rank* is the count of those that come before it.

mod keys;
mod top;

use primfuse_dialects::limits;

use self::keys::{Codes, stable_keys};
pub(super) use self::top::top;
use super::indexing::coordinates;
use super::prelude::*;

/// Ranks cost the square of a row's length. Beyond this, the library's sort is the faster.
const MAX_RANKED: i64 = 128;
/// Rows this short are sorted by exchanges, in one thread's registers.
const MAX_EXCHANGED: i64 = 9;
/// A CPU's one thread has the code for a whole row, which takes long to compile.
const MAX_SORTED_ON_CPU: i64 = 256;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, First:
        sort(context, self, dim = -1, descending = false) => |cx, x, dim, descending| sort(cx, x, None, dim, descending);
        sort(context, self; stable, dim = -1, descending = false) => sort;
        argsort(context, self, dim = -1, descending = false) => argsort;
        argsort(context, self; stable, dim = -1, descending = false) =>
            |cx, x, _: Ignored, dim, descending| argsort(cx, x, dim, descending);
        msort(context, self) => |cx, x| sorted(&Rows::new(cx, x, 0)?, false, false).map(|both| both[0]);
    }
    rows! { table, aten, Contiguous:
        topk(context, self, k, dim = -1, largest = true, sorted = true) =>
            |cx, x, k, dim, largest, _: bool| top(cx, x, k, dim, largest, needs_positions(cx));
        kthvalue(context, self, k, dim = -1, keepdim = false) => kth_smallest;
        median(context, self) => |cx, x| of_all(cx, x, false);
        median(context, self, dim, keepdim = false) => |cx, x, dim, keepdim| median(cx, x, dim, keepdim, false);
        nanmedian(context, self) => |cx, x| of_all(cx, x, true);
        nanmedian(context, self, dim, keepdim = false) => |cx, x, dim, keepdim| median(cx, x, dim, keepdim, true);
        mode(context, self, dim = -1, keepdim = false) => mode;
    }
}

/// Elements, and their positions unless nothing needs those.
type Found<'b> = [Option<Val<'b>>; 2];

fn needs_positions(context: &Context) -> bool {
    context.used_results.borrow().get(1) != Some(&false)
}

/// A tensor with the dimension to order moved to the end.
struct Rows<'b> {
    x: Val<'b>,
    dim: usize,
    is_scalar: bool,
    /// The longest that `prims.sort` is to take.
    most_sorted: i64,
}

impl<'b> Rows<'b> {
    fn new(context: &Context, x: Val<'b>, dim: i64) -> Result<Self> {
        if x.builder.equal(&x.tensor().numel(), &Expr::ZERO) {
            return Err(Error::unsupported("it has no elements"));
        }
        let (dim, is_scalar) = (axis(dim, x.rank())?, x.rank() == 0);
        let x = if is_scalar { x.reshape(&[Expr::ONE]) } else { x };
        let order: Vec<usize> = (0..x.rank()).filter(|&own| own != dim).chain([dim]).collect();
        let most_sorted =
            if context.standalone || context.is_gpu(x.device()) { limits::SORTED } else { MAX_SORTED_ON_CPU };
        Ok(Self { x: x.permute(&order), dim, is_scalar, most_sorted })
    }

    fn check_length(&self, most: i64) -> Result<()> {
        let too_long = || Error::unsupported(format!("it orders more than {most} elements"));
        is_at_most(self.x, most).then_some(()).ok_or_else(too_long)
    }

    /// The codes by which a network is to sort the rows, or `None` if they are to be ranked.
    fn codes(&self, descending: bool, with_positions: bool) -> Result<Option<Codes>> {
        let codes = Codes::new(self.x.dtype(), descending, with_positions);
        self.check_length(if codes.is_some() { self.most_sorted } else { MAX_RANKED }).map(|()| codes)
    }

    fn restored(&self, x: Val<'b>) -> Val<'b> {
        let mut order = Vec::from_iter(0..last(x));
        order.insert(self.dim, last(x));
        if self.is_scalar { x.reshape(&[]) } else { x.permute(&order) }
    }

    fn all_restored(&self, found: Found<'b>) -> Found<'b> {
        found.map(|own| own.map(|own| self.restored(own)))
    }

    /// The elements at `positions`, and those.
    fn taken(&self, positions: Val<'b>) -> Found<'b> {
        [Some(take(self.x, positions)), Some(positions)]
    }

    /// What was `found` as a column, in the shape of a reduction's result.
    fn once_a_row(&self, found: Found<'b>, keepdim: bool) -> Found<'b> {
        let shape = &self.x.shape()[..last(self.x)];
        if keepdim { self.all_restored(found) } else { found.map(|own| own.map(|own| own.reshape(shape))) }
    }

    /// The element of each row that has some rank, counted from the smallest. `rank_in` gets the rows in any order.
    fn at_rank(&self, with_positions: bool, rank_in: impl Fn(Val<'b>) -> Val<'b>) -> Result<Found<'b>> {
        let (keys, wanted) = (stable_keys(self.x, false)?, |rows| repeated(rank_in(rows), length(self.x)));
        if let Some(sorted) = self.sorted_by_exchanges(keys) {
            let rank = as_column(rank_in(self.x));
            let choose = |rest, (at, own): (i64, Val<'b>)| rank.eq(at).select(own, rest);
            return Ok(sorted.map(|places| Some((0..).zip(places.clone()).fold(places[0], choose))));
        }
        let Some(codes) = self.codes(false, with_positions)? else {
            return Ok(self.taken(as_column(position_of(ranks(keys).eq(wanted(self.x))))));
        };
        let sorted = codes.sorted(self.x)?;
        let chosen = along(keys).to(DType::I32).eq(wanted(codes.elements(sorted))).select(sorted, 0);
        Ok(codes.decoded(as_column(reduced(chosen, Reduction::Sum))))
    }

    /// The elements and their positions, as a column for each rank, if the rows are very short.
    ///
    /// Only neighbours change places, and only if their keys differ, so equal keys keep their order.
    fn sorted_by_exchanges(&self, keys: Val<'b>) -> Option<[Vec<Val<'b>>; 2]> {
        let length = length(keys).as_const().filter(|&length| length <= MAX_EXCHANGED)?;
        let columns = |x: Val<'b>| Vec::from_iter((0..length).map(|place| x.slice(last(x), place, 1, 1)));
        let (mut keys, mut values) = (columns(keys), columns(self.x));
        let mut positions = Vec::from_iter((0..length).map(|place| keys[0].to(DType::I32).constant(place)));
        for round in 0..keys.len() {
            for left in (round % 2..keys.len() - 1).step_by(2) {
                let exchanges = keys[left].lt(keys[left + 1]);
                for places in [&mut keys, &mut values, &mut positions] {
                    let (own, other) = (places[left], places[left + 1]);
                    (places[left], places[left + 1]) = (exchanges.select(other, own), exchanges.select(own, other));
                }
            }
        }
        Some([values, positions.into_iter().map(|position| position.to(DType::I64)).collect()])
    }
}

fn last(x: Val) -> usize {
    x.rank() - 1
}

fn length(x: Val) -> Expr {
    x.extent(last(x))
}

fn is_at_most(x: Val, limit: i64) -> bool {
    x.builder.at_most(&length(x), &limit.into())
}

/// Each element's position in its row.
fn along(x: Val) -> Val {
    x.builder.iota(&x.shape(), last(x), x.device())
}

/// `x`, with each element repeated along a new last dimension.
fn repeated<'b>(x: Val<'b>, count: impl Into<Expr>) -> Val<'b> {
    x.broadcast(&[x.shape(), vec![count.into()]].concat(), &Vec::from_iter(0..x.rank()))
}

fn as_column(x: Val) -> Val {
    x.reshape(&[x.shape(), vec![Expr::ONE]].concat())
}

/// Each row of `x`, so many times over.
fn stacked<'b>(x: Val<'b>, count: Expr) -> Val<'b> {
    let mut shape = x.shape();
    shape.insert(last(x), count);
    x.broadcast(&shape, &(0..last(x)).chain([x.rank()]).collect::<Vec<_>>())
}

fn reduced(x: Val, kind: Reduction) -> Val {
    x.reduce(kind, &[last(x)])
}

/// The elements of each row of `x` at `positions`, which may have more dimensions.
fn take<'b>(x: Val<'b>, positions: Val<'b>) -> Val<'b> {
    x.gather(&[&coordinates(x, &positions.shape())[..last(x)], &[positions]].concat(), true)
}

fn ranks(keys: Val) -> Val {
    let pair = |x| (repeated(x, length(keys)), stacked(x, length(keys)));
    let ((own, other), (own_place, other_place)) = (pair(keys), pair(along(keys).to(DType::I32)));
    reduced((other.gt(own) | (other.eq(own) & other_place.lt(own_place))).to(DType::I32), Reduction::Sum)
}

/// The position of the one element of each row for which `chosen` holds.
fn position_of(chosen: Val) -> Val {
    reduced(chosen.select(along(chosen).to(DType::I32), 0), Reduction::Sum).to(DType::I64)
}

/// Without `stable`, and with no positions to show it, the two zeros may come in either order.
fn sort<'b>(context: &'b Context, x: Val<'b>, stable: Option<bool>, dim: i64, descending: bool) -> Result<Found<'b>> {
    let keeps_zeros_in_order = stable == Some(true) && x.dtype().is_float();
    sorted(&Rows::new(context, x, dim)?, descending, keeps_zeros_in_order || needs_positions(context))
}

fn argsort<'b>(context: &'b Context, x: Val<'b>, dim: i64, descending: bool) -> Result<Option<Val<'b>>> {
    Ok(sorted(&Rows::new(context, x, dim)?, descending, true)?[1])
}

fn sorted<'b>(rows: &Rows<'b>, descending: bool, with_positions: bool) -> Result<Found<'b>> {
    let (x, keys) = (rows.x, stable_keys(rows.x, descending)?);
    Ok(rows.all_restored(if let Some(sorted) = rows.sorted_by_exchanges(keys) {
        sorted.map(|places| Some(x.builder.cat(&places, last(x))))
    } else if let Some(codes) = rows.codes(descending, with_positions)? {
        codes.decoded(codes.sorted(x)?)
    } else {
        let mut places = coordinates(x, &x.shape());
        places[last(x)] = ranks(keys).to(DType::I64);
        [x, along(x)].map(|moved| Some(moved.constant(0).scatter(moved, &places, None)))
    }))
}

fn kth_smallest<'b>(context: &'b Context, x: Val<'b>, k: Expr, dim: i64, keepdim: bool) -> Result<Found<'b>> {
    let rows = Rows::new(context, x, dim)?;
    if !x.builder.at_most(&Expr::ONE, &k) || !x.builder.at_most(&k, &length(rows.x)) {
        return Err(Error::unsupported("no element has that rank"));
    }
    let rank =
        x.builder.constant(0, TensorType::new(DType::I32, &rows.x.shape()[..last(rows.x)], x.device())) + &(k - 1);
    Ok(rows.once_a_row(rows.at_rank(needs_positions(context), |_| rank)?, keepdim))
}

fn median<'b>(context: &'b Context, x: Val<'b>, dim: i64, keepdim: bool, skips_nan: bool) -> Result<Found<'b>> {
    middle(&Rows::new(context, x, dim)?, keepdim, skips_nan, needs_positions(context))
}

fn of_all<'b>(context: &'b Context, x: Val<'b>, skips_nan: bool) -> Result<Option<Val<'b>>> {
    Ok(middle(&Rows::new(context, x.reshape(&[x.tensor().numel()]), 0)?, false, skips_nan, false)?[0])
}

/// The lower of the middle elements. Unless it `skips_nan`, a row that has a NaN gives its first.
fn middle<'b>(rows: &Rows<'b>, keepdim: bool, skips_nan: bool, with_positions: bool) -> Result<Found<'b>> {
    let rank_in = |x: Val<'b>| {
        let numbers = reduced((!widened(x).is_nan()).to(DType::I32), Reduction::Sum);
        let middle = (numbers - 1).max(0) / 2;
        if skips_nan { middle } else { numbers.eq(&length(x)).select(middle, numbers) }
    };
    Ok(rows.once_a_row(rows.at_rank(with_positions, rank_in)?, keepdim))
}

/// The smallest of the most frequent elements, at its last position.
fn mode<'b>(context: &'b Context, x: Val<'b>, dim: i64, keepdim: bool) -> Result<Found<'b>> {
    let rows = Rows::new(context, x, dim)?;
    rows.check_length(MAX_RANKED)?;
    let (keys, count, wide) = (stable_keys(rows.x, false)?, length(rows.x), widened(rows.x));
    let repeats =
        reduced(repeated(wide, &count).eq(stacked(wide, count.clone())).to(DType::I32), Reduction::Sum).max(1);
    let is_largest = |x| Val::eq(x, repeated(reduced(x, Reduction::Max), &count));
    let is_frequent = is_largest(repeats);
    let is_mode = is_frequent & is_largest(is_frequent.select(keys, Scalar::lowest(keys.dtype())));
    let position = reduced(is_mode.select(along(keys), 0), Reduction::Max);
    Ok(rows.once_a_row(rows.taken(as_column(position)), keepdim))
}
