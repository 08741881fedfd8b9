//! Reads and writes at indices that are data.

use super::inverted_scatters::by_gathering_rows;
use super::one_hot_scatters::by_comparing_positions;
use super::prelude::*;
use super::promotion::broadcast_shape;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        embedding(weight, indices, padding_idx = -1, scale_grad_by_freq = false, sparse = false) =>
            |weight, indices, _: Ignored, _: Ignored, _: Ignored| embedding(weight, indices);
        embedding_dense_backward(context, grad_output, indices, num_weights, padding_idx, scale_grad_by_freq) =>
            embedding_backward;
        index_select(self, dim, index) => index_select;
        gather(self, dim, index; sparse_grad = false) => |x, dim, index, _: Ignored| gather(x, dim, index);
        index | _unsafe_index(self, indices) => index;
        take(self, index) => |x: Val<'b>, at| index(x.reshape(&[x.tensor().numel()]), vec![Some(at)]);
        index_add(context, self, dim, index, source; alpha = 1) => index_add;
        index_copy(context, self, dim, index, source) => |cx, x, dim, index, source| {
            write_slices(cx, x, dim, index, source, None)
        };
        index_reduce(context, self, dim, index, source, reduce; include_self = true) => index_reduce;
        scatter(context, self, dim, index, src) => |cx, x, dim, index, source| scatter(cx, x, dim, index, source, None);
        scatter(context, self, dim, index, src; reduce) => |cx, x, dim, index, source, how: String| {
            scatter(cx, x, dim, index, source, Some(if how == "add" { Combine::Sum } else { Combine::Prod }))
        };
        scatter_add(context, self, dim, index, src) => |cx, x, dim, index, source| {
            scatter(cx, x, dim, index, source, Some(Combine::Sum))
        };
        scatter_reduce(context, self, dim, index, src, reduce; include_self = true) => scatter_reduce;
    }
    rows! { table, aten, Elementwise:
        index_put | _unsafe_index_put(context, self, indices, values, accumulate = false) => index_put;
        _index_put_impl(context, self, indices, values, accumulate = false, unsafe = false) =>
            |cx, x, indices, values, accumulate, _: Ignored| index_put(cx, x, indices, values, accumulate);
        index_fill(context, self, dim, index, value) => index_fill;
    }
}

/// The integers from 0 up to `count`, on the device of `beside`.
pub(super) fn positions(beside: Val, count: Expr) -> Val {
    beside.builder.iota(&[count], 0, beside.device())
}

/// Each element's index along each dimension of `shape`.
pub(super) fn coordinates<'b>(beside: Val<'b>, shape: &[Expr]) -> Vec<Val<'b>> {
    (0..shape.len()).map(|dim| beside.builder.iota(shape, dim, beside.device())).collect()
}

/// A 0-d tensor as one of a single element; any other as it is.
fn at_least_1d(x: Val) -> Val {
    if x.rank() == 0 { x.reshape(&[Expr::ONE]) } else { x }
}

/// An index into `x`, as `i64` on its device.
fn index_for<'b>(x: Val<'b>, index: Val<'b>) -> Result<Val<'b>> {
    let index = index.transfer(x.device());
    if !matches!(index.dtype(), DType::I64 | DType::I32) || index.device() != x.device() {
        return Err(Error::unsupported("an index is a mask, or on another device"));
    }
    Ok(index.to(DType::I64))
}

/// The indices into `x` that replace its dimensions `dims` by the shape of `chosen`, at position `at` among the rest.
fn placed<'b>(x: Val<'b>, dims: &[usize], chosen: &[Val<'b>], at: usize) -> Vec<Val<'b>> {
    let joint = chosen.iter().fold(Vec::new(), |joint, index| broadcast_shape(x.builder, &joint, &index.shape()));
    let mut shape: Vec<Expr> = (0..x.rank()).filter(|dim| !dims.contains(dim)).map(|dim| x.extent(dim)).collect();
    shape.splice(at..at, joint.iter().cloned());
    let mut others = (0..at).chain(at + joint.len()..shape.len());
    let end = at + joint.len();
    let index = |dim| match dims.iter().position(|&own| own == dim).map(|position| chosen[position]) {
        Some(index) => index.broadcast(&shape, &(end - index.rank()..end).collect::<Vec<_>>()),
        None => x.builder.iota(&shape, others.next().unwrap_or_default(), x.device()),
    };
    (0..x.rank()).map(index).collect()
}

/// `x` with dimension `dim` replaced by the dimensions of `index`, which picks along it.
pub(super) fn take_along<'b>(x: Val<'b>, dim: usize, index: Val<'b>, clamp: bool) -> Val<'b> {
    x.gather(&placed(x, &[dim], &[index], dim), clamp)
}

/// The transpose of [`take_along`]: `base`, with the slices of `updates` added at `index` along `dim`.
pub(super) fn add_along<'b>(
    context: &Context,
    base: Val<'b>,
    dim: usize,
    index: Val<'b>,
    updates: Val<'b>,
) -> Result<Val<'b>> {
    scattered(context, base, updates, &placed(base, &[dim], &[index], dim), Some(Combine::Sum))
}

fn embedding<'b>(weight: Val<'b>, indices: Val<'b>) -> Result<Val<'b>> {
    ensure!(weight.rank() == 2, "an embedding's weight has two dimensions");
    Ok(take_along(weight, 0, index_for(weight, indices)?, false))
}

fn index_select<'b>(x: Val<'b>, dim: i64, index: Val<'b>) -> Result<Val<'b>> {
    let taken = take_along(at_least_1d(x), axis(dim, x.rank())?, at_least_1d(index_for(x, index)?), false);
    Ok(if x.rank() == 0 { taken.reshape(&[]) } else { taken })
}

/// The indices into `x` that follow `index` along `dim`, and its own position along the other dimensions.
fn element_indices<'b>(x: Val<'b>, dim: i64, index: Val<'b>) -> Result<Vec<Val<'b>>> {
    let (dim, index) = (axis(dim, x.rank())?, at_least_1d(index_for(x, index)?));
    ensure!(index.rank() == x.rank().max(1), "the index needs as many dimensions as the tensor");
    let mut indices = coordinates(x, &index.shape());
    indices[dim] = index;
    Ok(indices)
}

pub(super) fn gather<'b>(x: Val<'b>, dim: i64, index: Val<'b>) -> Result<Val<'b>> {
    if index.tensor().numel() == 0 {
        return Ok(index.to(x.dtype()));
    }
    Ok(at_least_1d(x).gather(&element_indices(x, dim, index)?, false).reshape(&index.shape()))
}

/// An index that counts from the end if it is negative.
fn wrapped<'b>(index: Val<'b>, extent: &Expr) -> Val<'b> {
    index.replace_where(index.lt(0), index + extent)
}

/// NumPy's advanced indexing: the indexed dimensions stay in place if they are adjacent, and otherwise come first.
fn advanced_indices<'b>(x: Val<'b>, indices: &[Option<Val<'b>>]) -> Result<Vec<Val<'b>>> {
    let given = || indices.iter().enumerate().filter_map(|(dim, index)| Some((dim, (*index)?)));
    let dims: Vec<usize> = given().map(|(dim, _)| dim).collect();
    let chosen = given().map(|(dim, index)| Ok(wrapped(index_for(x, index)?, &x.extent(dim))));
    let chosen = chosen.collect::<Result<Vec<_>>>()?;
    ensure!(!dims.is_empty() && indices.len() <= x.rank(), "{} indices cannot index {:?}", dims.len(), x.shape());
    let adjacent = dims.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    Ok(placed(x, &dims, &chosen, if adjacent { dims[0] } else { 0 }))
}

fn index<'b>(x: Val<'b>, indices: Vec<Option<Val<'b>>>) -> Result<Val<'b>> {
    Ok(x.gather(&advanced_indices(x, &indices)?, false))
}

/// `base` with `updates` written or combined at `indices`. Narrow dtypes combine in 32 bits, and round once.
pub(super) fn scattered<'b>(
    context: &Context,
    base: Val<'b>,
    updates: Val<'b>,
    indices: &[Val<'b>],
    combine: Option<Combine>,
) -> Result<Val<'b>> {
    let dtype = base.dtype();
    let depends_on_order = combine.is_none_or(|combine| dtype.is_inexact() && combine <= Combine::Prod);
    if context.deterministic && depends_on_order && base.device() != Device::Cpu {
        return Err(Error::unsupported("its result would depend on the order of threads"));
    }
    if indices.first().is_some_and(|index| index.tensor().numel() == 0) {
        return Ok(base);
    }
    let wide = match dtype {
        _ if combine.is_none() || dtype.size() >= 4 => dtype,
        _ if dtype.is_float() => DType::F32,
        _ => DType::I32,
    };
    let (base, updates) = (context.for_memory(base), updates.transfer(base.device()).to(dtype).to(wide));
    let touched = indices.first().map_or(1, |index| base.builder.hint(&index.tensor().numel()));
    // Beside a large base, only the places that are touched are widened, in scratch memory that is never filled.
    if wide != dtype && context.scatters_beat_copy(base, 2, touched) {
        let scratch = base.to(wide).constant(0).scatter(base.gather(indices, false).to(wide), indices, None);
        return Ok(base.scatter(
            scratch.scatter(updates, indices, combine).gather(indices, true).to(dtype),
            indices,
            None,
        ));
    }
    let is_gpu_sum = combine == Some(Combine::Sum) && context.is_gpu(base.device());
    if is_gpu_sum && let Some(sums) = by_gathering_rows(base, updates, indices) {
        return Ok(sums.to(dtype));
    }
    let copies = copies_against_contention(base, touched);
    if combine == Some(Combine::Sum) && copies > 1 {
        let sums = sum_of_copies(base.to(wide), copies, updates, indices);
        // A negative zero that nothing is added to stays negative.
        return Ok(sums.eq(0).select(base, (base.to(wide) + sums).to(dtype)));
    }
    Ok(base.to(wide).scatter(updates, indices, combine).to(dtype))
}

/// A GPU's atomic additions to one place take turns, so a small table that many reach is kept in several copies.
fn copies_against_contention(base: Val, updates: i64) -> i64 {
    /// So many places keep all of the cache's slices busy.
    const PLACES: i64 = 1 << 18;
    /// Fewer additions to each place do not repay clearing and summing the copies.
    const ADDITIONS_A_PLACE: i64 = 16;
    const FEWEST_COPIES: i64 = 16;
    let elements = base.builder.hint(&base.tensor().numel()).max(1);
    let copies = PLACES.min(updates / ADDITIONS_A_PLACE) / elements;
    if base.device() == Device::Cpu || updates < PLACES || copies < FEWEST_COPIES { 1 } else { 1 << copies.ilog2() }
}

/// The sums of `updates` in a tensor `like` this. Each warp's worth of them goes to the next of its `copies`.
fn sum_of_copies<'b>(like: Val<'b>, copies: i64, updates: Val<'b>, indices: &[Val<'b>]) -> Val<'b> {
    const WARP: i64 = 32;
    let shape = like.builder.broadcast_together(&[&[updates], indices].concat())[0].shape();
    let copy = (positions(like, Expr::product(&shape)) / WARP % copies).reshape(&shape);
    let all = TensorType::new(like.dtype(), [vec![copies.into()], like.shape()].concat(), like.device());
    let zeros = like.builder.constant(0, all);
    zeros.scatter(updates, &[&[copy], indices].concat(), Some(Combine::Sum)).reduce(Reduction::Sum, &[0])
}

fn index_put<'b>(
    context: &Context,
    x: Val<'b>,
    indices: Vec<Option<Val<'b>>>,
    values: Val<'b>,
    accumulate: bool,
) -> Result<Val<'b>> {
    let given: Vec<(usize, Val)> = indices.iter().enumerate().filter_map(|(dim, at)| Some((dim, (*at)?))).collect();
    // One value under one mask needs no count of the mask's elements.
    if let ([(first, mask)], true) = (&given[..], values.tensor().numel() == 1)
        && (mask.dtype(), mask.device()) == (DType::Bool, x.device())
    {
        let mask = mask.broadcast(&x.shape(), &(*first..first + mask.rank()).collect::<Vec<_>>());
        let (value, one) = (Operand::from(values.reshape(&[])), Operand::Number(x.builder, Scalar::Int(1)));
        let value = if accumulate { super::arithmetic::add(x.into(), value, one).into() } else { value };
        return Ok(x.replace_where(mask, value));
    }
    if let [(first, mask)] = given[..]
        && (mask.dtype(), mask.device(), values.device()) == (DType::Bool, x.device(), x.device())
    {
        return put_under_mask(x, first, mask, values, accumulate);
    }
    let indices = advanced_indices(x, &indices)?;
    let surplus = values.rank().saturating_sub(indices[0].rank());
    let values = values.reshape(&values.shape()[surplus..]).transfer(x.device()).expand(&indices[0].shape());
    scattered(context, x, values, &indices, accumulate.then_some(Combine::Sum))
}

/// `x` with the slices of `values` in turn where `mask`, which covers its dimensions from `first` on, is true.
fn put_under_mask<'b>(x: Val<'b>, first: usize, mask: Val<'b>, values: Val<'b>, accumulate: bool) -> Result<Val<'b>> {
    let (builder, end, places) = (x.builder, first + mask.rank(), mask.tensor().numel());
    let fits = end <= x.rank() && (first..end).all(|dim| builder.equal(&x.extent(dim), &mask.extent(dim - first)));
    let is_empty = builder.at_most(&(x.tensor().numel() * values.tensor().numel()), &Expr::ZERO);
    if !fits || is_empty || values.dtype() != x.dtype() || values.rank() + mask.rank() > x.rank() + 1 {
        return Err(Error::unsupported("its values are empty, or do not fit the mask"));
    }
    // Such a dimension of `values` lines up with the places that the mask chooses.
    let own_dim = values.rank().checked_sub(x.rank() - end + 1);
    let count = own_dim.map_or(Expr::ONE, |dim| values.extent(dim));
    let slices = values.expand(&[&x.shape()[..first], std::slice::from_ref(&count), &x.shape()[end..]].concat());
    let rank = if builder.equal(&count, &Expr::ONE) {
        mask.to(DType::I64).constant(0)
    } else {
        let seen = mask.reshape(std::slice::from_ref(&places)).to(DType::I64).scan(Combine::Sum, 0);
        let is_complete = seen.slice(0, places - 1, 1, 1).eq(&count).expand(&seen.shape());
        (seen.check(is_complete, Fault::Index) - 1).reshape(&mask.shape())
    };
    let (chosen, one) = (take_along(slices, first, rank, true), Operand::Number(builder, Scalar::Int(1)));
    let chosen = if accumulate { super::arithmetic::add(x.into(), chosen.into(), one) } else { chosen };
    Ok(mask.broadcast(&x.shape(), &Vec::from_iter(first..end)).select(chosen, x))
}

/// The indices of the whole slices of `x` that `index` picks along `dim`.
fn slice_indices<'b>(x: Val<'b>, dim: i64, index: Val<'b>) -> Result<Vec<Val<'b>>> {
    let dim = axis(dim, x.rank())?;
    Ok(placed(at_least_1d(x), &[dim], &[at_least_1d(index_for(x, index)?)], dim))
}

fn write_slices<'b>(
    context: &Context,
    x: Val<'b>,
    dim: i64,
    index: Val<'b>,
    source: Val<'b>,
    combine: Option<Combine>,
) -> Result<Val<'b>> {
    Ok(scattered(context, at_least_1d(x), source, &slice_indices(x, dim, index)?, combine)?.reshape(&x.shape()))
}

fn index_add<'b>(
    context: &Context,
    x: Val<'b>,
    dim: i64,
    index: Val<'b>,
    source: Val<'b>,
    alpha: Operand<'b>,
) -> Result<Val<'b>> {
    let source = if alpha.is(1.0) { source } else { super::arithmetic::mul(source.into(), alpha) };
    write_slices(context, x, dim, index, source, Some(Combine::Sum))
}

fn index_fill<'b>(context: &Context, x: Val<'b>, dim: i64, index: Val<'b>, value: Operand<'b>) -> Result<Val<'b>> {
    let indices = slice_indices(x, dim, wrapped(index, &x.extent(axis(dim, x.rank())?)))?;
    let value = value.filling(&TensorType::new(x.dtype(), [], x.device()));
    Ok(context.for_memory(at_least_1d(x)).scatter(value, &indices, None).reshape(&x.shape()))
}

/// The part of `source` that a scatter with these indices reads.
fn scatter_source<'b>(x: Val<'b>, source: Operand<'b>, indices: &[Val<'b>]) -> Val<'b> {
    let shape = indices[0].shape();
    match source.tensor() {
        Some(source) => (0..shape.len()).fold(at_least_1d(source), |part, dim| part.slice(dim, 0, &shape[dim], 1)),
        None => source.filling(&TensorType::new(x.dtype(), shape, x.device())),
    }
}

fn scatter<'b>(
    context: &Context,
    x: Val<'b>,
    dim: i64,
    index: Val<'b>,
    source: Operand<'b>,
    combine: Option<Combine>,
) -> Result<Val<'b>> {
    if index.tensor().numel() == 0 {
        return Ok(x);
    }
    let indices = element_indices(x, dim, index)?;
    let (base, updates, dim) = (at_least_1d(x), scatter_source(x, source, &indices), axis(dim, x.rank())?);
    let chosen = by_comparing_positions(base, updates, indices[dim], dim, combine);
    Ok(chosen.map_or_else(|| scattered(context, base, updates, &indices, combine), Ok)?.reshape(&x.shape()))
}

fn scatter_reduce<'b>(
    context: &Context,
    x: Val<'b>,
    dim: i64,
    index: Val<'b>,
    source: Operand<'b>,
    how: String,
    include_self: bool,
) -> Result<Val<'b>> {
    if index.tensor().numel() == 0 {
        return Ok(x);
    }
    let indices = element_indices(x, dim, index)?;
    reduce_at(context, x, scatter_source(x, source, &indices), &indices, &how, include_self)
}

fn index_reduce<'b>(
    context: &Context,
    x: Val<'b>,
    dim: i64,
    index: Val<'b>,
    source: Val<'b>,
    how: String,
    include_self: bool,
) -> Result<Val<'b>> {
    reduce_at(context, x, source, &slice_indices(x, dim, index)?, &how, include_self)
}

fn reduce_at<'b>(
    context: &Context,
    x: Val<'b>,
    updates: Val<'b>,
    indices: &[Val<'b>],
    how: &str,
    include_self: bool,
) -> Result<Val<'b>> {
    let combine = match how {
        "sum" | "mean" => Combine::Sum,
        "prod" => Combine::Prod,
        "amax" => Combine::Max,
        "amin" => Combine::Min,
        _ => return Err(Error::invalid(format!("there is no reduction \"{how}\""))),
    };
    context.leave_to_eager_if(how == "mean" && x.dtype() == DType::Bool, "eager takes no mean of bool")?;
    let base = at_least_1d(x);
    let start =
        if include_self { base } else { base.scatter(updates.constant(combine.identity(x.dtype())), indices, None) };
    let mut result = scattered(context, start, updates, indices, Some(combine))?;
    if how == "mean" {
        let counts = base.to(DType::I32).constant(include_self);
        let counts = counts.scatter(indices[0].to(DType::I32).constant(1), indices, Some(Combine::Sum)).max(1);
        let rounding = (!x.dtype().is_float()).then(|| "floor".into());
        result = super::arithmetic::div(result.into(), counts.into(), rounding)?.to(x.dtype());
    }
    Ok(result.reshape(&x.shape()))
}

pub(super) fn embedding_backward<'b>(
    context: &Context,
    grad: Val<'b>,
    indices: Val<'b>,
    rows: Expr,
    padding: Expr,
    by_frequency: bool,
) -> Result<Val<'b>> {
    ensure!(grad.rank() == indices.rank() + 1, "the gradient needs one dimension more than the indices");
    let (indices, mut updates) = (index_for(grad, indices)?, widened(grad));
    let per_index = |x: Val<'b>| x.broadcast(&grad.shape(), &(0..indices.rank()).collect::<Vec<_>>());
    if by_frequency {
        let counts =
            positions(grad, rows.clone()).constant(0).scatter(indices.constant(1), &[indices], Some(Combine::Sum));
        updates = updates / per_index(counts.gather(&[indices], false).to(updates.dtype()));
    }
    if padding != -1 {
        updates = updates.replace_where(per_index(indices.eq(&padding)), 0.0);
    }
    // The scatter itself sums in 32 bits, and knows when it need not widen all of a table.
    let dtype = if by_frequency { updates.dtype() } else { grad.dtype() };
    let table = TensorType::new(dtype, [rows, grad.extent(indices.rank())], grad.device());
    let zeros = grad.builder.constant(0, table);
    Ok(add_along(context, zeros, 0, indices, updates)?.to(grad.dtype()))
}
