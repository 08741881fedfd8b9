//! Ops that PyTorch itself defines by others. An FX graph never holds them, but a TorchScript trace does.

use super::indexing::{gather, positions, take_along};
use super::movement::{cat, flip, repeat};
use super::normalization::group_norm;
use super::prelude::*;
use super::promotion::broadcast_shape;
use super::reduction::{Axes, norm, sum};
use super::{arithmetic, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        atleast_1d(self) => |x| at_least(x, 1);
        atleast_2d(self) => |x| at_least(x, 2);
        atleast_3d(self) => |x| at_least(x, 3);
        meshgrid(tensors; indexing = "ij") => meshgrid;
        tile(self, dims) => |x: Val<'b>, counts: Vec<Expr>| {
            repeat(x, [vec![Expr::ONE; x.rank().saturating_sub(counts.len())], counts].concat())
        };
        repeat_interleave(self, repeats, dim = None; output_size = None) => repeat_interleave;
        take_along_dim(self, indices, dim = None) => take_along_dim;
        sum_to_size(self, size) => sum_to_size;
        outer | ger(self, vec2) =>
            |a, b: Val<'b>| view::unsqueeze(a, -1).map(|column| arithmetic::mul(column.read().into(), b.into()));
        cosine_similarity(x1, x2, dim = 1, eps = 1e-8) => cosine_similarity;
        pairwise_distance(x1, x2, p = 2, eps = 1e-6, keepdim = false) => |a: Val<'b>, b: Val<'b>, p, eps: f64, keepdim| {
            let (difference, dtype) = (widened(a) - widened(b), float_type(a.dtype()));
            let difference = difference.to(float_type(difference.dtype()));
            norm(difference + eps, p, vec![-1], keepdim, None).map(|distance| distance.to(dtype))
        };
        instance_norm(input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps, cudnn_enabled) =>
            |x: Val<'b>, weight, bias, (), (), _: bool, _: Ignored, eps, _: Ignored| {
                group_norm(x, x.builder.pin(&x.extent(1)), weight, bias, eps).map(|[result, ..]| result)
            };
    }
    rows! { table, aten, Channels:
        hstack(tensors) => |parts: Vec<Tensor<'b>>| {
            let dim = parts.first().is_some_and(|part| part.rank() > 1).into();
            joined(parts, 1, dim)
        };
        vstack | row_stack(tensors) => |parts| joined(parts, 2, 0);
        dstack(tensors) => |parts| joined(parts, 3, 2);
    }
    rows! { table, aten, Elementwise:
        flipud(self) => |x| flip(x, vec![0]);
        fliplr(self) => |x| flip(x, vec![1]);
    }
}

/// `x` with extents of 1 added where NumPy adds them, until it has `rank` dimensions.
fn at_least(x: Tensor, rank: usize) -> Result<Tensor> {
    (x.rank()..rank).try_fold(x, |x, own| view::unsqueeze(x, if own == 2 { -1 } else { 0 }))
}

fn joined(parts: Vec<Tensor>, rank: usize, dim: i64) -> Result<Val> {
    cat(parts.into_iter().map(|part| Ok(at_least(part, rank)?.read())).collect::<Result<_>>()?, dim)
}

fn meshgrid(vectors: Vec<Tensor>, indexing: String) -> Result<Vec<Tensor>> {
    let place = |at: usize| if indexing == "xy" && at < 2 && vectors.len() > 1 { 1 - at } else { at };
    let shape: Vec<Expr> = (0..vectors.len()).map(|dim| vectors[place(dim)].ty().numel()).collect();
    let grids = vectors.iter().enumerate().map(|(at, vector)| {
        let mut along = vec![Expr::ONE; shape.len()];
        along[place(at)] = vector.ty().numel();
        vector.reshape(&along)?.expand(&shape)
    });
    grids.collect()
}

fn flattened(x: Val) -> Val {
    x.reshape(&[x.tensor().numel()])
}

fn repeat_interleave(x: Val, count: i64, dim: Option<i64>, _length: Ignored) -> Result<Val> {
    let x = if dim.is_none() || x.rank() == 0 { flattened(x) } else { x };
    let dim = axis(dim.unwrap_or(0), x.rank())?;
    Ok(take_along(x, dim, positions(x, x.extent(dim) * count) / count.max(1), true))
}

fn take_along_dim<'b>(x: Val<'b>, index: Val<'b>, dim: Option<i64>) -> Result<Val<'b>> {
    let Some(dim) = dim else { return gather(flattened(x), 0, flattened(index)) };
    ensure!(x.rank() == index.rank() && x.rank() > 0, "the index needs as many dimensions as the tensor");
    let along = axis(dim, x.rank())?;
    let stretched = |own: Val<'b>, other: Val<'b>| {
        let mut shape = other.shape();
        shape[along] = own.extent(along);
        own.expand(&broadcast_shape(x.builder, &own.shape(), &shape))
    };
    let index = index.replace_where(index.lt(0), index + &x.extent(along));
    gather(stretched(x, index), dim, stretched(index, x))
}

fn sum_to_size(x: Tensor, shape: Vec<Expr>) -> Result<Output> {
    ensure!(shape.len() <= x.rank(), "a tensor of shape {:?} cannot be summed to {shape:?}", x.shape());
    let aligned = [vec![Expr::ONE; x.rank() - shape.len()], shape.clone()].concat();
    if x.shape() == shape && x.rank() > 0 {
        return Ok(Output::Alias(x));
    }
    let dims = (0..).zip(&aligned).filter(|(_, extent)| **extent == 1).map(|(dim, _)| dim).collect();
    Ok(Output::Fresh(sum(x.read(), dims, false, None)?.reshape(&shape)))
}

fn cosine_similarity<'b>(a: Operand<'b>, b: Operand<'b>, dim: i64, eps: f64) -> Result<Val<'b>> {
    let dtype = result_type(&[a, b]);
    let [a, b] = promoted([a, b], dtype);
    let row = Axes::new(a, &[dim])?;
    let unit = |x: Val<'b>| x / row.spread(row.sum(x * x).sqrt().max(eps));
    Ok(row.sum(unit(a) * unit(b)).to(dtype))
}
