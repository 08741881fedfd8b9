//! Copies that rearrange elements by position: joining, padding, flipping, rolling and repeating.

use primfuse_dialects::{OpKind, Prim};

use super::indexing::{positions, take_along};
use super::prelude::*;
use super::reduction::Axes;
use super::view;
use crate::eager::layout;

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Channels:
        cat | concat | concatenate(tensors, dim = 0) => cat;
        constant_pad_nd(self, pad, value = 0) => constant_pad;
        pad(self, pad, mode = "constant", value = None) => pad;
    }
    rows! { table, aten, ContiguousOnGpu:
        reflection_pad1d | reflection_pad2d | reflection_pad3d(self, padding) => reflected;
        replication_pad1d | replication_pad2d | replication_pad3d(self, padding) => |x, widths| {
            remapped(x, widths, replicate)
        };
        reflection_pad1d_backward | reflection_pad2d_backward | reflection_pad3d_backward(
            grad_output, self, padding
        ) => |grad, x, widths| unpadded(grad, x, widths, reflected_border);
        replication_pad1d_backward | replication_pad2d_backward | replication_pad3d_backward(
            grad_output, self, padding
        ) => |grad, x, widths| unpadded(grad, x, widths, replicated_border);
        pixel_shuffle(self, upscale_factor) => pixel_shuffle;
        pixel_unshuffle(self, downscale_factor) => pixel_unshuffle;
    }
    rows! { table, aten, Elementwise:
        flip(self, dims) => flip;
    }
    rows! { table, aten, Contiguous:
        _pad_circular(self, pad) => wrapped_around;
        stack(tensors, dim = 0) => stack;
        roll(self, shifts, dims = None) => rolled;
        repeat(self, repeats) => repeat;
        tril(self, diagonal = 0) => |x, diagonal| triangle(x, diagonal, Val::le);
        triu(self, diagonal = 0) => |x, diagonal| triangle(x, diagonal, Val::ge);
    }
}

pub(super) fn cat(parts: Vec<Val>, dim: i64) -> Result<Val> {
    let dtype = parts.iter().map(|part| part.dtype()).reduce(DType::promote);
    let dtype = dtype.ok_or_else(|| Error::invalid("there are no tensors to join"))?;
    // A tensor of shape [0] may be joined to anything.
    let first = parts.iter().copied().find(|part| part.shape() != [Expr::ZERO]).unwrap_or(parts[0]);
    let dim = axis(dim, first.rank())?;
    let mut joined = Vec::new();
    for part in parts.into_iter().filter(|part| part.shape() != [Expr::ZERO]) {
        let fits = |other| other == dim || part.builder.equal(&part.extent(other), &first.extent(other));
        let fits = part.rank() == first.rank() && part.rank() > 0 && (0..part.rank()).all(fits);
        ensure!(fits, "the shapes {:?} and {:?} cannot be joined along {dim}", first.shape(), part.shape());
        if part.extent(dim) != 0 {
            joined.push(part.to(dtype));
        }
    }
    if joined.is_empty() {
        return Ok(first.to(dtype));
    }
    Ok(going_round(&joined, dim).unwrap_or_else(|| first.builder.cat(&joined, dim)))
}

/// The `cat` as one read, if each of its parts goes on round one tensor from where the last has ended.
fn going_round<'b>(parts: &[Val<'b>], dim: usize) -> Option<Val<'b>> {
    let as_slice = |part: Val<'b>| match part.builder.definition(part) {
        Some((OpKind::Prim(Prim::Slice { starts, steps }), of)) if steps.iter().all(|step| *step == 1) => {
            let is_whole = |other: usize| other == dim || part.extent(other) == of[0].extent(other);
            if (0..part.rank()).all(is_whole) { (of[0], starts[dim].clone()) } else { (part, Expr::ZERO) }
        }
        _ => (part, Expr::ZERO),
    };
    let (source, start) = as_slice(parts[0]);
    let (extent, mut end) = (source.extent(dim), start.clone());
    for &part in parts {
        let (own, from) = as_slice(part);
        (own.value == source.value && from == end.modulo(&extent)).then_some(())?;
        end = end + part.extent(dim);
    }
    // A choice between two parts costs no more than the remainder.
    let is_worth_it = parts.len() > 2 && start != 0 && (&extent - 1).is_non_negative();
    is_worth_it.then(|| take_along(source, dim, (positions(source, end - &start) + &start) % &extent, true))
}

fn stack(parts: Vec<Tensor>, dim: i64) -> Result<Val> {
    cat(parts.into_iter().map(|part| Ok(view::unsqueeze(part, dim)?.read())).collect::<Result<_>>()?, dim)
}

/// Each padded dimension with the widths before and after it. PyTorch lists the last dimension first.
fn padded_dims(x: Val, widths: &[Expr]) -> Result<Vec<(usize, Expr, Expr)>> {
    ensure!(widths.len().is_multiple_of(2) && widths.len() <= 2 * x.rank(), "{widths:?} cannot pad {:?}", x.shape());
    Ok((0..x.rank()).rev().zip(widths.chunks(2)).map(|(dim, pair)| (dim, pair[0].clone(), pair[1].clone())).collect())
}

/// `x` with `value` before and after it along `dim`. A negative width removes elements.
pub(super) fn pad_along<'b>(x: Val<'b>, dim: usize, before: &Expr, after: &Expr, value: Scalar) -> Val<'b> {
    let split = |width: &Expr| {
        let adds = x.builder.at_most(&Expr::ZERO, width);
        if adds { (width.clone(), Expr::ZERO) } else { (Expr::ZERO, -width.clone()) }
    };
    let ((before, skipped), (after, dropped)) = (split(before), split(after));
    let border = |width: Expr| {
        let mut shape = x.shape();
        shape[dim] = width;
        x.builder.constant(value, TensorType::new(x.dtype(), shape, x.device()))
    };
    let kept = x.slice(dim, &skipped, x.extent(dim) - &skipped - dropped, 1);
    let parts: Vec<Val> =
        [border(before), kept, border(after)].into_iter().filter(|part| part.extent(dim) != 0).collect();
    if parts.is_empty() { kept } else { x.builder.cat(&parts, dim) }
}

fn constant_pad(x: Tensor, widths: Vec<Expr>, value: Scalar) -> Result<Output> {
    let dims = padded_dims(x.read(), &widths)?;
    let padded = dims.iter().fold(x.read(), |x, (dim, before, after)| pad_along(x, *dim, before, after, value));
    if x.builder().hints(&widths).iter().any(|&width| width > 0) {
        return Ok(Output::Fresh(padded));
    }
    // Where nothing is added, eager clones a slice.
    let slice = padded.tensor().with_layout(x.layout()).into();
    Ok(Output::New(x.context.fresh(padded, layout::preserved(x.builder(), &slice))))
}

fn pad<'b>(x: Tensor<'b>, widths: Vec<Expr>, mode: String, value: Option<Scalar>) -> Result<Output<'b>> {
    let finished = |padded: Val<'b>| match x.ty().device {
        Device::Cpu => Output::Fresh(padded),
        _ => Output::New(x.context.fresh(padded, Layout::contiguous(&padded.shape()))),
    };
    match mode.as_str() {
        "constant" => constant_pad(x, widths, value.unwrap_or(Scalar::Int(0))),
        "reflect" => reflected(x.read(), widths).map(finished),
        "replicate" => remapped(x.read(), widths, replicate).map(finished),
        "circular" => {
            let padded = wrapped_around(x.read(), widths)?;
            Ok(Output::New(x.context.fresh(padded, Layout::contiguous(&padded.shape()))))
        }
        _ => Err(Error::invalid(format!("there is no padding mode \"{mode}\""))),
    }
}

/// Brings a position beyond either end of an extent inside it.
type Remap<'b> = fn(Val<'b>, &Expr) -> Val<'b>;

/// Padding that finds each of its elements in `x`.
fn remapped<'b>(x: Val<'b>, widths: Vec<Expr>, source: Remap<'b>) -> Result<Val<'b>> {
    Ok(padded_dims(x, &widths)?.into_iter().fold(x, |x, (dim, before, after)| {
        let padded = positions(x, x.extent(dim) + &before + after);
        take_along(x, dim, source(padded - &before, &x.extent(dim)), true)
    }))
}

fn reflected(x: Val, widths: Vec<Expr>) -> Result<Val> {
    for (dim, before, after) in padded_dims(x, &widths)? {
        let fits = x.builder.at_most(&(before.maximum(after) + 1), &x.extent(dim));
        ensure!(fits, "a reflection must be shorter than its dimension, but {widths:?} pads {:?}", x.shape());
    }
    remapped(x, widths, reflect)
}

/// Negative widths are cut off first, and only what remains goes round.
fn wrapped_around(x: Val, widths: Vec<Expr>) -> Result<Val> {
    let cuts: Vec<Expr> = widths.iter().map(|width| width.clone().minimum(0)).collect();
    let cut = padded_dims(x, &cuts)?
        .iter()
        .fold(x, |x, (dim, before, after)| pad_along(x, *dim, before, after, Scalar::Int(0)));
    remapped(cut, widths.into_iter().map(|width| width.maximum(0)).collect(), wrap)
}

/// What the gradient of a border adds along `dim`, and how far from the edge that starts.
type Fold<'b> = fn(Val<'b>, usize) -> (Val<'b>, i64);

fn reflected_border(border: Val, dim: usize) -> (Val, i64) {
    (border.slice(dim, border.extent(dim) - 1, border.extent(dim), -1), 1)
}

fn replicated_border(border: Val, dim: usize) -> (Val, i64) {
    let axes = Axes::of(border, |own| own == dim);
    (axes.keep(axes.sum(border), true), 0)
}

/// The gradient of [`remapped`]: that of the middle, with those of the borders folded back onto it.
fn unpadded<'b>(grad: Val<'b>, x: Val<'b>, widths: Vec<Expr>, fold: Fold<'b>) -> Result<Val<'b>> {
    let (mut sum, zero) = (widened(grad), Scalar::Int(0));
    for (dim, before, after) in padded_dims(x, &widths)? {
        let extent = x.extent(dim);
        let adds = |width: &Expr| !x.builder.at_most(width, &Expr::ZERO);
        // What a negative width has cut off gets no gradient of its own.
        let cut = |width: &Expr| if adds(width) { Expr::ZERO } else { -width.clone() };
        let whole = pad_along(sum, dim, &cut(&before), &cut(&after), zero);
        let start = &before + cut(&before);
        sum = whole.slice(dim, &start, &extent, 1);
        for (width, is_first) in [(before, true), (after, false)].into_iter().filter(|(width, _)| adds(width)) {
            let (part, gap) =
                fold(whole.slice(dim, if is_first { Expr::ZERO } else { &start + &extent }, width, 1), dim);
            let (near, far) = (Expr::from(gap), &extent - gap - part.extent(dim));
            let (before, after) = if is_first { (near, far) } else { (far, near) };
            sum = sum + pad_along(part, dim, &before, &after, zero);
        }
    }
    Ok(sum.to(grad.dtype()))
}

fn reflect<'b>(position: Val<'b>, extent: &Expr) -> Val<'b> {
    let mirrored = position.max(position * -1);
    mirrored.min((extent * 2 - 2).beside(position) - mirrored)
}

fn replicate<'b>(position: Val<'b>, extent: &Expr) -> Val<'b> {
    position.max(0).min(&(extent - 1))
}

fn wrap<'b>(position: Val<'b>, extent: &Expr) -> Val<'b> {
    (position + extent) % extent
}

pub(super) fn flip(x: Val, dims: Vec<i64>) -> Result<Val> {
    dims.iter().try_fold(x, |x, &dim| {
        let dim = axis(dim, x.rank())?;
        Ok(if x.extent(dim) == 0 || x.extent(dim) == 1 {
            x
        } else {
            x.slice(dim, x.extent(dim) - 1, x.extent(dim), -1)
        })
    })
}

/// On the CPU, eager joins two slices for each dimension, and so keeps an image channels-last unless one is empty.
fn rolled(x: Tensor, shifts: Vec<Expr>, dims: Vec<i64>) -> Result<Output> {
    let moves = |(shift, &dim): (&Expr, &i64)| {
        axis(dim, x.rank())
            .ok()
            .and_then(|dim| x.shape().get(dim).cloned())
            .is_some_and(|extent| x.builder().hint(shift) % x.builder().hint(&extent).max(1) != 0)
    };
    let keeps_format = x.ty().device == Device::Cpu && !dims.is_empty() && shifts.iter().zip(&dims).all(moves);
    let order = layout::channel_order(x.builder(), x.rank(), &Vec::from_iter(keeps_format.then(|| x.ty())));
    Ok(Output::New(x.context.fresh(roll(x.read(), shifts, dims)?, Layout::in_order(&x.shape(), &order))))
}

fn roll(x: Val, shifts: Vec<Expr>, dims: Vec<i64>) -> Result<Val> {
    if x.builder.equal(&x.tensor().numel(), &Expr::ZERO) || x.rank() == 0 {
        return Ok(x);
    }
    if dims.is_empty() {
        return Ok(roll(x.reshape(&[x.tensor().numel()]), shifts, vec![0])?.reshape(&x.shape()));
    }
    ensure!(shifts.len() == dims.len(), "each rolled dimension needs one shift");
    dims.iter().zip(shifts).try_fold(x, |x, (&dim, shift)| {
        let dim = axis(dim, x.rank())?;
        let extent = x.extent(dim);
        Ok(take_along(x, dim, (positions(x, extent.clone()) + &(-shift).modulo(&extent)) % &extent, true))
    })
}

pub(super) fn repeat(x: Val, counts: Vec<Expr>) -> Result<Val> {
    ensure!(counts.len() >= x.rank(), "each dimension needs a number of repeats");
    let extents = [vec![Expr::ONE; counts.len() - x.rank()], x.shape()].concat();
    let pairs = || counts.iter().zip(&extents);
    let copies: Vec<Expr> = pairs().flat_map(|(count, extent)| [count.clone(), extent.clone()]).collect();
    let dims: Vec<usize> = (counts.len() - x.rank()..counts.len()).map(|dim| 2 * dim + 1).collect();
    Ok(x.broadcast(&copies, &dims).reshape(&pairs().map(|(count, extent)| count * extent).collect::<Vec<_>>()))
}

fn triangle<'b>(x: Val<'b>, diagonal: Expr, keeps: fn(Val<'b>, Val<'b>) -> Val<'b>) -> Result<Val<'b>> {
    ensure!(x.rank() >= 2, "a triangle needs two dimensions");
    let [row, column] = [2, 1].map(|back| x.builder.iota(&x.shape(), x.rank() - back, x.device()));
    Ok(keeps(column - row, diagonal.beside(row)).select(x, 0))
}

/// `x` with its last three dimensions split into `split`, reordered by `order`, and merged into `merged`.
fn regrouped<'b>(x: Val<'b>, split: [Expr; 5], order: [usize; 5], merged: [Expr; 3]) -> Val<'b> {
    let batch = &x.shape()[..x.rank() - 3];
    let order: Vec<usize> = (0..batch.len()).chain(order.map(|dim| batch.len() + dim)).collect();
    x.reshape(&[batch, &split].concat()).permute(&order).reshape(&[batch, &merged].concat())
}

fn image_extents(x: Val, factor: i64) -> Result<[Expr; 3]> {
    ensure!(x.rank() >= 3 && factor > 0, "shuffling pixels needs three dimensions and a positive factor");
    Ok([3, 2, 1].map(|back| x.extent(x.rank() - back)))
}

fn pixel_shuffle(x: Val, factor: i64) -> Result<Val> {
    let [channels, height, width] = image_extents(x, factor)?;
    let channels = channels.floor_div(&(Expr::from(factor) * factor));
    let merged = [channels.clone(), &height * factor, &width * factor];
    Ok(regrouped(x, [channels, factor.into(), factor.into(), height, width], [0, 3, 1, 4, 2], merged))
}

fn pixel_unshuffle(x: Val, factor: i64) -> Result<Val> {
    let [channels, height, width] = image_extents(x, factor)?;
    let [height, width] = [height, width].map(|extent| extent.floor_div(factor));
    let merged = [&channels * factor * factor, height.clone(), width.clone()];
    Ok(regrouped(x, [channels, height, factor.into(), width, factor.into()], [0, 2, 4, 1, 3], merged))
}
