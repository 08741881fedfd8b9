//! Sorting and selecting, as reductions.
//!
//! Elements become integer *keys*, of which the largest comes first, and equal keys keep their order. A very short row
//! is sorted by exchanges. In a short one, an element's *rank* is the count of those that come before it. The first few
//! of a row take one reduction each. A long row is cut into chunks, as its `k` first elements lie in the `k` chunks whose
//! own first come first:
//!
//! ```text
//! 3 9 1 | 4 2 2 | 8 0 7 | 5 1 1    the two largest lie under the maxima 9 and 8: among 3 9 1 8 0 7
//! ```

use super::indexing::coordinates;
use super::prelude::*;

/// Ranks cost the square of a row's length. Beyond this, the library's sort is the faster.
const MAX_RANKED: i64 = 128;
/// Rows this short are sorted by exchanges, in one thread's registers.
const MAX_EXCHANGED: i64 = 9;
/// Taking the first elements one by one needs the row to stay in registers.
const MAX_ROUNDS: i64 = 8;
const MAX_ROW_FOR_ROUNDS: i64 = 1024;
/// Selection ends in ranking several times this many keys.
const MAX_SELECTED: i64 = 64;
/// A CPU repays that only on rows of so many times the elements that are selected.
const MIN_SHRINKAGE_ON_CPU: i64 = 64;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, First:
        sort(self, dim = -1, descending = false) => sort;
        sort(self; stable, dim = -1, descending = false) => |x, _: Ignored, dim, descending| sort(x, dim, descending);
        argsort(self, dim = -1, descending = false) => |x, dim, descending| sort(x, dim, descending).map(|both| both[1]);
        msort(self) => |x| sort(x, 0, false).map(|both| both[0]);
    }
    rows! { table, aten, Contiguous:
        topk(self, k, dim = -1, largest = true, sorted = true) => |x, k, dim, largest, _: bool| top(x, k, dim, largest);
        kthvalue(self, k, dim = -1, keepdim = false) => kth_smallest;
        median(self) => |x| of_all(x, false);
        median(self, dim, keepdim = false) => |x, dim, keepdim| median(x, dim, keepdim, false);
        nanmedian(self) => |x| of_all(x, true);
        nanmedian(self, dim, keepdim = false) => |x, dim, keepdim| median(x, dim, keepdim, true);
        mode(self, dim = -1, keepdim = false) => mode;
    }
}

/// A tensor with the dimension to order moved to the end.
struct Rows<'b> {
    x: Val<'b>,
    dim: usize,
    is_scalar: bool,
}

impl<'b> Rows<'b> {
    fn new(x: Val<'b>, dim: i64) -> Result<Self> {
        if x.builder.equal(&x.tensor().numel(), &Expr::ZERO) {
            return Err(Error::unsupported("it has no elements"));
        }
        let (dim, is_scalar) = (axis(dim, x.rank())?, x.rank() == 0);
        let x = if is_scalar { x.reshape(&[Expr::ONE]) } else { x };
        let order: Vec<usize> = (0..x.rank()).filter(|&own| own != dim).chain([dim]).collect();
        Ok(Self { x: x.permute(&order), dim, is_scalar })
    }

    fn short(x: Val<'b>, dim: i64) -> Result<Self> {
        let rows = Self::new(x, dim)?;
        let too_long = || Error::unsupported(format!("it orders more than {MAX_RANKED} elements"));
        is_at_most(rows.x, MAX_RANKED).then_some(rows).ok_or_else(too_long)
    }

    fn restored(&self, x: Val<'b>) -> Val<'b> {
        let mut order = Vec::from_iter(0..last(x));
        order.insert(self.dim, last(x));
        if self.is_scalar { x.reshape(&[]) } else { x.permute(&order) }
    }

    /// The elements at `positions`, and those.
    fn taken(&self, positions: Val<'b>) -> [Val<'b>; 2] {
        [take(self.x, positions), positions].map(|x| self.restored(x))
    }

    /// As [`taken`](Self::taken), for one position in each row.
    fn taken_once(&self, position: Val<'b>, keepdim: bool) -> [Val<'b>; 2] {
        self.taken(as_column(position)).map(|x| if keepdim { x } else { x.reshape(&position.shape()) })
    }

    /// The element of each row that has this `rank` among the `keys`, and its position.
    fn at_rank(&self, keys: Val<'b>, rank: Val<'b>, keepdim: bool) -> [Val<'b>; 2] {
        let Some(sorted) = self.sorted_by_exchanges(keys) else {
            return self.taken_once(position_of(ranks(keys).eq(repeated(rank, length(keys)))), keepdim);
        };
        sorted.map(|places| {
            let chosen =
                (0..).zip(&places).fold(places[0], |rest, (at, &own)| as_column(rank).eq(at).select(own, rest));
            if keepdim { self.restored(chosen) } else { chosen.reshape(&rank.shape()) }
        })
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

/// Turns a float's bits into an integer of the same order, and back.
fn flip_negatives(bits: Val) -> Val {
    let magnitude = if bits.dtype() == DType::I32 { i32::MAX.into() } else { i64::MAX };
    bits.lt(0).select(bits ^ magnitude, bits)
}

/// NaN is larger than any number, and -0 smaller than 0. Only an `i32` or `i64` can have the lowest key of its dtype.
fn keys(x: Val, descending: bool) -> Result<Val> {
    let of_float = |dtype: DType, bits: DType| {
        let (x, nan) = (x.to(dtype), Scalar::Float(f64::NAN).to_bits(dtype) as i64);
        flip_negatives(x.bitcast(bits)).replace_where(x.is_nan(), nan)
    };
    let keys = match x.dtype() {
        DType::F16 | DType::BF16 | DType::F32 => of_float(DType::F32, DType::I32),
        DType::F64 => of_float(DType::F64, DType::I64),
        DType::U8 | DType::I8 | DType::I16 | DType::I32 => x.to(DType::I32),
        DType::I64 => x,
        other => return Err(Error::unsupported(format!("its ref does not order {other}"))),
    };
    Ok(if descending { keys } else { !keys })
}

/// As [`keys`], with the two zeros equal.
fn stable_keys(x: Val, descending: bool) -> Result<Val> {
    keys(if x.dtype().is_float() { x.replace_where(widened(x).eq(0), 0) } else { x }, descending)
}

/// Keys of 64 bits that all differ: those of 32, with ties broken by `positions`.
fn distinct<'b>(keys: Val<'b>, positions: Val<'b>) -> Val<'b> {
    (keys.to(DType::I64) << 32) | (positions ^ 0xffff_ffff_i64)
}

/// The positions that [`distinct`] has put into `keys`.
fn positions_in(keys: Val) -> Val {
    !keys & 0xffff_ffff_i64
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

fn sort(x: Val, dim: i64, descending: bool) -> Result<[Val; 2]> {
    let rows = Rows::short(x, dim)?;
    let keys = stable_keys(rows.x, descending)?;
    if let Some(sorted) = rows.sorted_by_exchanges(keys) {
        return Ok(sorted.map(|places| rows.restored(x.builder.cat(&places, last(keys)))));
    }
    let mut places = coordinates(x, &rows.x.shape());
    places[last(rows.x)] = ranks(keys).to(DType::I64);
    Ok([rows.x, along(rows.x)].map(|moved| rows.restored(moved.constant(0).scatter(moved, &places, None))))
}

pub(super) fn top(x: Val, count: Expr, dim: i64, largest: bool) -> Result<[Val; 2]> {
    let rows = Rows::new(x, dim)?;
    let keys = keys(rows.x, largest)?;
    if !x.builder.at_most(&Expr::ONE, &count) || !x.builder.at_most(&count, &length(keys)) {
        return Err(Error::unsupported("it selects no elements, or more than there are"));
    }
    let is_wide = keys.dtype() == DType::I64;
    let count_is_at_most = |limit: i64| x.builder.at_most(&count, &limit.into());
    if !is_wide && count_is_at_most(MAX_ROUNDS) && is_at_most(keys, MAX_ROW_FOR_ROUNDS) {
        // Decoding the keys, rather than reading `x` again, leaves nothing of the row's size to store.
        let first = first_by_rounds(distinct(keys, along(keys)), x.builder.pin(&count));
        let keys = (first >> 32).to(DType::I32);
        let keys = if largest { keys } else { !keys };
        let values = if x.dtype().is_float() { flip_negatives(keys).bitcast(DType::F32) } else { keys };
        Ok([values.to(x.dtype()), positions_in(first)].map(|result| rows.restored(result)))
    } else if is_at_most(keys, MAX_RANKED) {
        Ok(rows.taken(first_by_ranks(keys, count)))
    } else if x.dtype().is_float() && count_is_at_most(MAX_SELECTED) && is_at_most(keys, u32::MAX.into()) {
        let count = x.builder.pin(&count);
        if x.device() == Device::Cpu && is_at_most(keys, count * MIN_SHRINKAGE_ON_CPU) {
            return Err(Error::unsupported("for so large a share of a row, the library's selection is the faster"));
        }
        Ok(rows.taken(first_by_chunks(keys, count)))
    } else {
        Err(Error::unsupported(format!("of a long row, its ref selects up to {MAX_SELECTED} floats")))
    }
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
fn first_by_chunks<'b>(keys: Val<'b>, count: i64) -> Val<'b> {
    let suits_rounds =
        |row: Val| keys.dtype() == DType::I32 && count <= MAX_ROUNDS && is_at_most(row, MAX_ROW_FOR_ROUNDS);
    if suits_rounds(keys) {
        return positions_in(first_by_rounds(distinct(keys, along(keys)), count));
    }
    if is_at_most(keys, MAX_RANKED.max(8 * count)) {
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
    let (candidates, positions) = members(first_by_chunks(reduced(members(all).0, Reduction::Max), count));
    let [candidates, positions] = [candidates, positions].map(|x| x.reshape(&with_length((count * width).into())));
    let candidates = if keys.dtype() == DType::I32 { distinct(candidates, positions) } else { candidates };
    if suits_rounds(candidates) {
        return positions_in(first_by_rounds(candidates, count));
    }
    take(positions, first_by_chunks(candidates, count))
}

fn kth_smallest(x: Val, k: Expr, dim: i64, keepdim: bool) -> Result<[Val; 2]> {
    let rows = Rows::short(x, dim)?;
    if !x.builder.at_most(&Expr::ONE, &k) || !x.builder.at_most(&k, &length(rows.x)) {
        return Err(Error::unsupported("no element has that rank"));
    }
    let rank =
        x.builder.constant(0, TensorType::new(DType::I32, &rows.x.shape()[..last(rows.x)], x.device())) + &(k - 1);
    Ok(rows.at_rank(stable_keys(rows.x, false)?, rank, keepdim))
}

/// The lower of the middle elements. Unless it `skips_nan`, a row that has a NaN gives its first.
fn median(x: Val, dim: i64, keepdim: bool, skips_nan: bool) -> Result<[Val; 2]> {
    let rows = Rows::short(x, dim)?;
    let numbers = reduced((!widened(rows.x).is_nan()).to(DType::I32), Reduction::Sum);
    let middle = (numbers - 1).max(0) / 2;
    let wanted = if skips_nan { middle } else { numbers.eq(&length(rows.x)).select(middle, numbers) };
    Ok(rows.at_rank(stable_keys(rows.x, false)?, wanted, keepdim))
}

fn of_all(x: Val, skips_nan: bool) -> Result<Val> {
    Ok(median(x.reshape(&[x.tensor().numel()]), 0, false, skips_nan)?[0])
}

/// The smallest of the most frequent elements, at its last position.
fn mode(x: Val, dim: i64, keepdim: bool) -> Result<[Val; 2]> {
    let rows = Rows::short(x, dim)?;
    let (keys, count, wide) = (stable_keys(rows.x, false)?, length(rows.x), widened(rows.x));
    let repeats =
        reduced(repeated(wide, &count).eq(stacked(wide, count.clone())).to(DType::I32), Reduction::Sum).max(1);
    let is_largest = |x| Val::eq(x, repeated(reduced(x, Reduction::Max), &count));
    let is_frequent = is_largest(repeats);
    let is_mode = is_frequent & is_largest(is_frequent.select(keys, Scalar::lowest(keys.dtype())));
    Ok(rows.taken_once(reduced(is_mode.select(along(keys), 0), Reduction::Max), keepdim))
}
