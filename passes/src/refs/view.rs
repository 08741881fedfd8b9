//! Ops that return views, and the ops that write through one into a copy.

use primfuse_dialects::limits;

use super::prelude::*;
use super::promotion::broadcast_shape;
use crate::eager::layout;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        alias | detach | lift | lift_fresh | positive | real | conj | _conj(self) => |x: Tensor<'b>| x;
        conj_physical(self) => |x: Tensor<'b>| x;
        _assert_tensor_metadata(a, size = None, stride = None, dtype = None; device = None, layout = None) =>
            |_: Ignored, _: Ignored, _: Ignored, _: Ignored, _: Ignored, _: Ignored| Vec::<Output>::new();
        view | reshape | _unsafe_view | _reshape(self, size) => reshape;
        view(self, dtype) => reinterpret;
        _reshape_alias(self, size, stride) => |x, shape, _: Ignored| reshape(x, shape);
        view_as | reshape_as(self, other) => |x, other: Tensor<'b>| reshape(x, other.shape());
        flatten(self, start_dim = 0, end_dim = -1) => flatten;
        ravel(self) => |x: Tensor<'b>| {
            let is_dense = layout::is_dense_in(x.builder(), &x.ty(), &(0..x.rank()).collect::<Vec<_>>());
            flatten(if is_dense { x } else { x.context.fresh(x.read(), Layout::contiguous(&x.shape())) }, 0, -1)
        };
        unflatten(self, dim, sizes) => unflatten;
        squeeze(self, dim = None) => squeeze;
        unsqueeze(self, dim) => unsqueeze;
        permute(self, dims) => permute;
        transpose | swapaxes | swapdims(self, dim0, dim1) => transpose;
        t | matrix_H(self) => |x| transpose(x, 0, -1);
        mT | mH | adjoint(self) => |x| transpose(x, -2, -1);
        numpy_T(self) => |x: Tensor<'b>| x.permute(&(0..x.rank()).rev().collect::<Vec<_>>());
        movedim | moveaxis(self, source, destination) => movedim;
        expand | broadcast_to(self, size; implicit = false) => |x, shape, _: bool| expand(x, shape);
        expand_as(self, other) => |x, other: Tensor<'b>| expand(x, other.shape());
        broadcast_tensors(tensors) => broadcast_tensors;
        slice(self, dim = 0, start = None, end = None, step = 1) => slice;
        narrow(self, dim, start, length) => narrow;
        select(self, dim, index) => select;
        unbind(self, dim = 0) => unbind;
        split | unsafe_split(self, split_size, dim = 0) => split;
        split | split_with_sizes | unsafe_split_with_sizes(self, split_sizes, dim = 0) => split_with_sizes;
        chunk | unsafe_chunk(self, chunks, dim = 0) => chunk;
        diagonal(self, offset = 0, dim1 = 0, dim2 = 1) => diagonal;
        unfold(self, dimension, size, step) => unfold;
        as_strided(self, size, stride, storage_offset = None) => as_strided;

        slice_backward(grad_output, input_sizes, dim, start, end, step) => |grad, shape, dim, start, end, step| {
            embedded(grad, shape, |zeros| slice(zeros, dim, start, end, step))
        };
        select_backward(grad_output, input_sizes, dim, index) => |grad, shape, dim, index| {
            embedded(grad, shape, |zeros| select(zeros, dim, index))
        };
        diagonal_backward(grad_output, input_sizes, offset, dim1, dim2) => |grad, shape, offset, dim1, dim2| {
            embedded(grad, shape, |zeros| diagonal(zeros, offset, dim1, dim2))
        };
    }
    rows! { table, aten, Elementwise:
        resolve_conj(self) => |x: Tensor<'b>| copy_if(x.signs().is_conjugated, x);
        resolve_neg(self) => |x: Tensor<'b>| copy_if(x.signs().is_negated, x);
        slice_scatter(self, src, dim = 0, start = None, end = None, step = 1) => |x, src, dim, start, end, step| {
            patched(x, src, |copy| slice(copy, dim, start, end, step))
        };
        select_scatter(self, src, dim, index) => |x, src, dim, index| patched(x, src, |copy| select(copy, dim, index));
        diagonal_scatter(self, src, offset = 0, dim1 = 0, dim2 = 1) => |x, src, offset, dim1, dim2| {
            patched(x, src, |copy| diagonal(copy, offset, dim1, dim2))
        };
        as_strided_scatter(self, src, size, stride, storage_offset = None) => as_strided_scatter;
    }
}

fn copy_if(copies: bool, x: Tensor) -> Output {
    if copies { Output::Fresh(x.read()) } else { Output::Alias(x) }
}

/// Whether the last dimension is dense, and each of its rows is whole groups of `size` elements of the storage.
pub(super) fn has_dense_groups(x: Tensor, size: i64) -> bool {
    let (Layout { strides, offset }, shape, builder) = (x.layout(), x.shape(), x.builder());
    let (Some((last, outer)), Some(length)) = (strides.split_last(), shape.last()) else { return false };
    let is_whole = |count: &Expr| builder.equal(&count.modulo(size), &Expr::ZERO);
    // Eager's strides along extents of 1 are not tracked, and no element depends on them.
    let mut moving = outer.iter().zip(&shape).filter(|(_, extent)| **extent != 1).map(|(stride, _)| stride);
    (*length == 1 || builder.equal(last, &Expr::ONE)) && is_whole(length) && is_whole(&offset) && moving.all(is_whole)
}

/// The view of the same bytes as `dtype`.
fn reinterpret(x: Tensor, dtype: DType) -> Result<Tensor> {
    let own = x.ty().dtype;
    if dtype == own {
        return Ok(x);
    } else if x.is_lazy() || [own, dtype].contains(&DType::Bool) {
        return Err(Error::unsupported("its elements are not just their bytes"));
    }
    let group = (dtype.size() / own.size()).max(1) as i64;
    if dtype.size() != own.size() && !has_dense_groups(x, group) {
        return Err(Error::unsupported("eager refuses to regroup these bytes"));
    } else if !own.is_complex() && !dtype.is_complex() {
        return Ok(x.viewed_as(dtype));
    }
    // Each element of the wider dtype becomes a row, which is regrouped by way of the parts.
    let rows = match group {
        1 => unsqueeze(x, -1)?,
        _ => unflatten(x, -1, vec![x.shape()[x.rank() - 1].floor_div(group), group.into()])?,
    };
    let parts = if own.is_complex() { flatten(rows.in_pairs(), -2, -1)? } else { rows }.viewed_as(dtype.part());
    let rows = if dtype.is_complex() { unflatten(parts, -1, vec![(-1).into(), 2.into()])?.as_complex() } else { parts };
    if x.rank() == 0 { rows.reshape(&[]) } else { flatten(rows, -2, -1) }
}

/// The tensor that owns the storage of `x`, with the elements that `x` sees.
fn storage_of(x: Tensor) -> Result<Tensor> {
    let (owner, dtype) = (x.owner(), x.ty().dtype);
    let is_like = |own: DType| own == dtype || own.size() == dtype.size() && !own.is_complex() && !dtype.is_complex();
    if x.is_lazy() || !is_like(owner.ty().dtype) {
        return Err(Error::unsupported("its storage holds other elements"));
    }
    Ok(owner.viewed_as(dtype))
}

/// A copy of `x` with `update` written to a view of it.
fn patched<'b>(x: Tensor<'b>, update: Val<'b>, view: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>) -> Result<Val<'b>> {
    let copy = x.context.fresh(x.read(), Layout::contiguous(&x.shape()));
    view(copy)?.write(update.to(x.ty().dtype))?;
    Ok(copy.read())
}

/// Zeros of this shape, with `part` written to a view of them.
fn embedded<'b>(
    part: Tensor<'b>,
    shape: Vec<Expr>,
    view: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>,
) -> Result<Val<'b>> {
    let zeros = part.builder().constant(0, TensorType::new(part.ty().dtype, &shape[..], part.ty().device));
    patched(part.context.fresh(zeros, Layout::contiguous(&shape)), part.read(), view)
}

/// `shape` with its -1, if it has one, replaced so that it holds `numel` elements.
fn completed(mut shape: Vec<Expr>, numel: &Expr, x: Tensor) -> Result<Vec<Expr>> {
    let is_open = |extent: &Expr| x.builder().hint(extent) == -1 && x.builder().pin(extent) == -1;
    if let Some(open) = shape.iter().position(is_open) {
        shape[open] = Expr::ONE;
        let rest = Expr::product(&shape);
        ensure!(x.builder().hint(&rest) > 0, "the extent -1 is ambiguous here");
        shape[open] = numel.floor_div(&rest);
    }
    ensure!(x.builder().hints(&shape).iter().all(|&extent| extent >= 0), "{shape:?} is not a shape");
    Ok(shape)
}

pub(super) fn reshape(x: Tensor, shape: Vec<Expr>) -> Result<Tensor> {
    x.reshape(&completed(shape, &x.ty().numel(), x)?)
}

pub(super) fn flatten(x: Tensor, first: i64, last: i64) -> Result<Tensor> {
    let (first, last, mut shape) = (axis(first, x.rank())?, axis(last, x.rank())?, x.shape());
    ensure!(first <= last, "the first dimension to flatten comes after the last");
    shape.resize(shape.len().max(1), Expr::ONE);
    let merged = Expr::product(&shape[first..=last]);
    shape.splice(first..=last, [merged]);
    x.reshape(&shape)
}

/// The position of dimension `dim` of `x`, and its extent, for ops that refuse 0-d tensors.
fn dimension(x: Tensor, dim: i64) -> Result<(usize, Expr)> {
    ensure!(x.rank() > 0, "a 0-d tensor has no dimension {dim}");
    let dim = axis(dim, x.rank())?;
    Ok((dim, x.ty().shape[dim].clone()))
}

pub(super) fn unflatten(x: Tensor, dim: i64, extents: Vec<Expr>) -> Result<Tensor> {
    let ((dim, extent), mut shape) = (dimension(x, dim)?, x.shape());
    let parts = completed(extents, &extent, x)?;
    ensure!(x.builder().equal(&Expr::product(&parts), &extent), "an extent of {extent} cannot be split into {parts:?}");
    shape.splice(dim..=dim, parts);
    x.reshape(&shape)
}

pub(super) fn squeeze(x: Tensor, dims: Option<Vec<i64>>) -> Result<Tensor> {
    let dims = dims.map(|dims| dims.iter().map(|&dim| axis(dim, x.rank())).collect::<Result<Vec<_>>>()).transpose()?;
    let stays = |(dim, extent): &(usize, Expr)| {
        dims.as_ref().is_some_and(|dims| !dims.contains(dim)) || !x.builder().equal(extent, &Expr::ONE)
    };
    x.reshape(&x.shape().into_iter().enumerate().filter(stays).map(|(_, extent)| extent).collect::<Vec<_>>())
}

pub(super) fn unsqueeze(x: Tensor, dim: i64) -> Result<Tensor> {
    let mut shape = x.shape();
    shape.insert(axis(dim, x.rank() + 1)?, Expr::ONE);
    x.reshape(&shape)
}

pub(super) fn permute(x: Tensor, dims: Vec<i64>) -> Result<Tensor> {
    let order = dims.iter().map(|&dim| axis(dim, x.rank())).collect::<Result<Vec<_>>>()?;
    let is_permutation = order.len() == x.rank() && (0..x.rank()).all(|dim| order.contains(&dim));
    ensure!(is_permutation, "{dims:?} is not a permutation of {} dimensions", x.rank());
    Ok(x.permute(&order))
}

pub(super) fn transpose(x: Tensor, first: i64, second: i64) -> Result<Tensor> {
    let mut order: Vec<usize> = (0..x.rank().max(1)).collect();
    order.swap(axis(first, x.rank())?, axis(second, x.rank())?);
    Ok(x.permute(&order[..x.rank()]))
}

fn movedim(x: Tensor, sources: Vec<i64>, destinations: Vec<i64>) -> Result<Tensor> {
    let mut order = vec![None; x.rank().max(1)];
    for (&source, &destination) in sources.iter().zip(&destinations) {
        order[axis(destination, x.rank())?] = Some(axis(source, x.rank())?);
    }
    let mut others = (0..x.rank()).filter(|&dim| !order.contains(&Some(dim)));
    permute(x, order[..x.rank()].iter().filter_map(|dim| Some(dim.or_else(|| others.next())? as i64)).collect())
}

pub(super) fn expand(x: Tensor, mut shape: Vec<Expr>) -> Result<Tensor> {
    for (wanted, own) in shape.iter_mut().rev().zip(x.shape().into_iter().rev()) {
        if *wanted == -1 {
            *wanted = own;
        }
    }
    x.expand(&shape)
}

fn broadcast_tensors(tensors: Vec<Tensor>) -> Vec<Result<Tensor>> {
    let shape = tensors.iter().fold(Vec::new(), |joint, x| broadcast_shape(x.builder(), &joint, &x.shape()));
    tensors.iter().map(|tensor| tensor.expand(&shape)).collect()
}

/// A position that counts from the end if it is negative.
fn wrapped(x: Tensor, position: Expr, extent: &Expr) -> Expr {
    if x.builder().at_most(&Expr::ZERO, &position) { position } else { position + extent }
}

pub(super) fn slice(x: Tensor, dim: i64, start: Option<Expr>, end: Option<Expr>, step: Expr) -> Result<Tensor> {
    /// No tensor is this long, so such a bound needs no guard.
    const UNBOUNDED: u64 = 1 << 48;
    let (dim, extent) = dimension(x, dim)?;
    ensure!(x.builder().at_most(&Expr::ONE, &step), "the step of a slice must be positive");
    let clamped = |bound: Expr, low: &Expr| {
        let bound = match bound.as_const() {
            Some(far) if far.unsigned_abs() >= UNBOUNDED => return if far < 0 { low.clone() } else { extent.clone() },
            _ => wrapped(x, bound, &extent),
        };
        let bound = if x.builder().at_most(&bound, &extent) { bound } else { extent.clone() };
        if x.builder().at_most(low, &bound) { bound } else { low.clone() }
    };
    let start = start.map_or(Expr::ZERO, |start| clamped(start, &Expr::ZERO));
    let end = end.map_or(extent.clone(), |end| clamped(end, &start));
    let step = step.as_const().map_or(step, |step| step.min(UNBOUNDED as i64).into());
    Ok(x.slice(dim, &start, (end - &start + &step - 1).floor_div(&step), step))
}

fn narrow(x: Tensor, dim: i64, start: Expr, length: Expr) -> Result<Tensor> {
    let (dim, extent) = dimension(x, dim)?;
    let start = wrapped(x, start, &extent);
    let inside =
        [&start, &length, &(&extent - &start - &length)].iter().all(|slack| x.builder().at_most(&Expr::ZERO, slack));
    ensure!(inside, "{length} elements from index {start} are out of range for an extent of {extent}");
    Ok(x.slice(dim, start, length, 1))
}

pub(super) fn select(x: Tensor, dim: i64, index: Expr) -> Result<Tensor> {
    squeeze(narrow(x, dim, index, Expr::ONE)?, Some(vec![dim]))
}

fn count_of_parts(count: i64) -> Result<usize> {
    ensure!((0..=limits::OPS as i64).contains(&count), "an op has at most {} results", limits::OPS);
    Ok(count as usize)
}

fn unbind(x: Tensor, dim: i64) -> Result<Vec<Tensor>> {
    let count = count_of_parts(x.builder().pin(&dimension(x, dim)?.1))?;
    (0..count as i64).map(|index| select(x, dim, index.into())).collect()
}

fn split(x: Tensor, length: Expr, dim: i64) -> Result<Vec<Tensor>> {
    let extent = dimension(x, dim)?.1;
    if extent == 0 {
        return Ok(vec![x]);
    }
    ensure!(x.builder().at_most(&Expr::ONE, &length), "the parts of a split cannot be empty");
    let whole_parts = x.builder().pin(&(&extent - 1).floor_div(&length));
    let mut lengths = vec![length.clone(); count_of_parts(whole_parts)?];
    lengths.push(extent - length * whole_parts);
    split_with_sizes(x, lengths, dim)
}

fn split_with_sizes(x: Tensor, lengths: Vec<Expr>, dim: i64) -> Result<Vec<Tensor>> {
    let (total, extent) = (lengths.iter().cloned().sum(), dimension(x, dim)?.1);
    ensure!(x.builder().equal(&total, &extent), "parts of {lengths:?} do not add up to {extent}");
    let mut end = Expr::ZERO;
    let part = |length: Expr| {
        end = &end + &length;
        narrow(x, dim, &end - &length, length)
    };
    lengths.into_iter().map(part).collect()
}

fn chunk(x: Tensor, count: i64, dim: i64) -> Result<Vec<Tensor>> {
    ensure!(count > 0, "the number of chunks must be positive");
    let extent = dimension(x, dim)?.1;
    if extent == 0 { Ok(vec![x; count_of_parts(count)?]) } else { split(x, (extent + count - 1).floor_div(count), dim) }
}

/// The factors of an affine index that follows dimension `dim` of `rank`.
fn unit(dim: usize, rank: usize) -> Vec<Expr> {
    (0..rank).map(|other| i64::from(other == dim).into()).collect()
}

pub(super) fn diagonal(x: Tensor, offset: i64, first: i64, second: i64) -> Result<Tensor> {
    let ((first, rows), (second, columns)) = (dimension(x, first)?, dimension(x, second)?);
    ensure!(first != second, "a diagonal needs two different dimensions");
    let (row, column) = (offset.saturating_neg().max(0), offset.max(0));
    let others: Vec<usize> = (0..x.rank()).filter(|dim| ![first, second].contains(dim)).collect();
    let mut shape: Vec<Expr> = others.iter().map(|&dim| x.ty().shape[dim].clone()).collect();
    shape.push((rows - row).minimum(columns - column).maximum(0));
    let index = |dim: usize| match others.iter().position(|&other| other == dim) {
        Some(position) => (Expr::ZERO, unit(position, shape.len())),
        None => (if dim == first { row } else { column }.into(), unit(others.len(), shape.len())),
    };
    Ok(x.affine((0..x.rank()).map(index).collect(), &shape))
}

fn unfold(x: Tensor, dim: i64, window: Expr, step: i64) -> Result<Tensor> {
    if x.rank() == 0 {
        return narrow(unsqueeze(x, dim)?, 0, Expr::ZERO, window);
    }
    let ((dim, extent), mut shape) = (dimension(x, dim)?, x.shape());
    ensure!(step > 0 && x.builder().at_most(&window, &extent), "the windows do not fit in {extent} elements");
    shape[dim] = (extent - &window).floor_div(step) + 1;
    shape.push(window);
    let mut map: Vec<_> = (0..x.rank()).map(|dim| (Expr::ZERO, unit(dim, shape.len()))).collect();
    (map[dim].1[dim], map[dim].1[x.rank()]) = (step.into(), Expr::ONE);
    Ok(x.affine(map, &shape))
}

pub(super) fn as_strided(x: Tensor, shape: Vec<Expr>, strides: Vec<Expr>, offset: Option<Expr>) -> Result<Tensor> {
    ensure!(shape.len() == strides.len(), "each dimension needs one stride");
    let (owner, builder) = (storage_of(x)?, x.builder());
    let (order, numel) = (layout::storage_order(builder, &owner.ty()), owner.ty().numel());
    let first = offset.unwrap_or(x.layout().offset) - owner.layout().offset;
    let last = &first + Layout::reach(&shape, &strides);
    let slacks = [first.clone(), &numel - 1 - last];
    let inside = || slacks.iter().chain(&strides).all(|slack| builder.at_most(&Expr::ZERO, slack));
    if !layout::is_dense_in(builder, &owner.ty(), &order) || !(Expr::product(&shape) == 0 || inside()) {
        return Err(Error::unsupported("it may reach memory that the graph does not describe"));
    }
    Ok(owner.permute(&order).reshape(&[numel])?.affine(vec![(first, strides)], &shape))
}

fn as_strided_scatter<'b>(
    x: Tensor<'b>,
    update: Val<'b>,
    shape: Vec<Expr>,
    strides: Vec<Expr>,
    offset: Option<Expr>,
) -> Result<Val<'b>> {
    let storage = x.context.fresh(storage_of(x)?.read(), x.owner().layout());
    let own = x.layout();
    let result = as_strided(storage, x.shape(), own.strides, Some(own.offset.clone()))?;
    as_strided(storage, shape, strides, offset.or(Some(own.offset)))?.write(update.to(x.ty().dtype))?;
    Ok(if x.ty() == storage.ty() { storage } else { result }.read())
}
