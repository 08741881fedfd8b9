//! The lenses that views are made of: how each reads its parent, lies in memory, and takes a write.

use primfuse_dialects::{Builder, DType, Device, Expr, Layout, Result, TensorType, Val, ensure};

use super::{SizeQueries, Tensor, layout};

/// How a view's elements are found in its parent, and put back. The view's shape is kept beside it.
#[derive(Clone)]
pub(super) enum Lens {
    Permute(Vec<usize>),
    Reshape,
    /// Aligned at the last dimension.
    Expand,
    Slice {
        dim: usize,
        start: Expr,
        step: Expr,
    },
    /// For each dimension of the parent, its index: a start, plus a multiple of each of the view's indices.
    Affine(Vec<(Expr, Vec<Expr>)>),
    /// The same bits, as another dtype of the same size.
    Bitcast(DType),
}

impl Lens {
    pub fn read<'b>(&self, parent: Val<'b>, shape: &[Expr]) -> Val<'b> {
        match self {
            Self::Permute(dims) => parent.permute(dims),
            Self::Reshape => parent.reshape(shape),
            Self::Expand => parent.expand(shape),
            Self::Slice { dim, start, step } => parent.slice(*dim, start, &shape[*dim], step),
            Self::Affine(map) => parent.gather(&affine_indices(parent.builder, map, shape, parent.device()), false),
            Self::Bitcast(dtype) => parent.bitcast(*dtype),
        }
    }

    /// The one lens that does this and then `next`, where they are of a kind.
    pub fn then(&self, next: &Self) -> Option<Self> {
        match (self, next) {
            (Self::Permute(first), Self::Permute(dims)) => {
                Some(Self::Permute(dims.iter().map(|&dim| first[dim]).collect()))
            }
            (Self::Reshape, Self::Reshape) => Some(Self::Reshape),
            (Self::Slice { dim: first, start: origin, step: stride }, Self::Slice { dim, start, step })
                if first == dim =>
            {
                Some(Self::Slice { dim: *dim, start: origin + stride * start, step: stride * step })
            }
            _ => None,
        }
    }

    /// The parent, with the viewed elements replaced by `update`.
    pub fn write<'b>(&self, parent: Val<'b>, update: Val<'b>) -> Result<Val<'b>> {
        let (builder, shape) = (parent.builder, parent.shape());
        if update.tensor().numel() == 0 {
            return Ok(parent);
        }
        Ok(match self {
            Self::Permute(dims) => {
                let mut inverse = dims.clone();
                dims.iter().enumerate().for_each(|(position, &dim)| inverse[dim] = position);
                update.permute(&inverse)
            }
            Self::Reshape | Self::Expand => {
                let distinct = builder.equal(&update.tensor().numel(), &Expr::product(&shape));
                ensure!(distinct, "several elements of the updated tensor share one place in memory");
                update.reshape(&shape)
            }
            Self::Slice { dim, start, step } if *step == 1 => {
                let end = start + update.extent(*dim);
                let parts = [parent.slice(*dim, 0, start, 1), update, parent.slice(*dim, &end, &shape[*dim] - &end, 1)];
                builder.cat(&parts.into_iter().filter(|part| part.extent(*dim) != 0).collect::<Vec<_>>(), *dim)
            }
            Self::Slice { dim, start, step } => {
                let mut indices: Vec<Val> =
                    (0..shape.len()).map(|dim| builder.iota(&shape, dim, parent.device())).collect();
                let along = indices[*dim] - start;
                let hit = along.ge(0) & along.lt(&(update.extent(*dim) * step)) & (along.max(0) % step).eq(0);
                indices[*dim] = along.max(0) / step;
                hit.select(update.gather(&indices, true), parent)
            }
            Self::Affine(map) => {
                parent.scatter(update, &affine_indices(builder, map, &update.shape(), parent.device()), None)
            }
            Self::Bitcast(_) => update.bitcast(parent.dtype()),
        })
    }

    /// The view's layout; `None` for a reshape that needs a copy.
    pub fn layout(&self, builder: &Builder, parent: &TensorType, shape: &[Expr]) -> Option<Layout> {
        let Layout { mut strides, mut offset } = parent.layout.clone()?;
        match self {
            Self::Permute(dims) => strides = dims.iter().map(|&dim| strides[dim].clone()).collect(),
            Self::Reshape => strides = layout::reshaped_strides(builder, parent, shape)?,
            Self::Expand => {
                let added = shape.len() - parent.rank();
                for (dim, stride) in strides.iter_mut().enumerate() {
                    if !builder.equal(&parent.shape[dim], &shape[added + dim]) {
                        *stride = Expr::ZERO;
                    }
                }
                strides.splice(0..0, vec![Expr::ZERO; added]);
            }
            Self::Slice { dim, start, step } => {
                offset = offset + start * &strides[*dim];
                strides[*dim] = &strides[*dim] * step;
            }
            Self::Affine(map) => {
                let parts = || map.iter().zip(&strides);
                offset = offset + parts().map(|((start, _), stride)| start * stride).sum::<Expr>();
                let stride = |dim: usize| parts().map(|((_, factors), stride)| &factors[dim] * stride).sum();
                strides = (0..shape.len()).map(stride).collect();
            }
            Self::Bitcast(_) => {}
        }
        Some(Layout { strides, offset })
    }
}

fn affine_indices<'b>(builder: &'b Builder, map: &[(Expr, Vec<Expr>)], shape: &[Expr], device: Device) -> Vec<Val<'b>> {
    let zero = builder.constant(0, TensorType::new(DType::I64, shape, device));
    let index = |(start, factors): &(Expr, Vec<Expr>)| {
        let terms = factors.iter().enumerate().filter(|(_, factor)| **factor != 0);
        terms.fold(zero + start, |sum, (dim, factor)| sum + builder.iota(shape, dim, device) * factor)
    };
    map.iter().map(index).collect()
}

impl Tensor<'_> {
    /// The view whose dimension `k` is `dims[k]`, which must be a permutation.
    pub fn permute(self, dims: &[usize]) -> Self {
        let shape = self.shape();
        self.view(Lens::Permute(dims.to_vec()), dims.iter().map(|&dim| shape[dim].clone()).collect())
    }

    /// The view of the same bits as `dtype`, which must have the same size.
    pub fn viewed_as(self, dtype: DType) -> Self {
        if dtype == self.ty().dtype { self } else { self.view(Lens::Bitcast(dtype), self.shape()) }
    }

    /// A view with this shape where the strides allow one, and otherwise a row-major copy.
    pub fn reshape(self, shape: &[Expr]) -> Result<Self> {
        let fits = self.builder().equal(&self.ty().numel(), &Expr::product(shape));
        ensure!(fits, "a tensor of shape {:?} cannot be given the shape {shape:?}", self.shape());
        Ok(self.view(Lens::Reshape, shape.to_vec()))
    }

    /// The view that repeats extents of 1, and adds leading dimensions, to reach `shape`.
    pub fn expand(self, shape: &[Expr]) -> Result<Self> {
        let own = self.shape();
        let stretches = |(own, wanted): (&Expr, &Expr)| {
            *own == 1 || self.builder().equal(own, wanted) || self.builder().equal(own, &Expr::ONE)
        };
        let fits = own.len() <= shape.len() && own.iter().rev().zip(shape.iter().rev()).all(stretches);
        ensure!(fits, "a tensor of shape {own:?} cannot be expanded to {shape:?}");
        Ok(self.view(Lens::Expand, shape.to_vec()))
    }

    /// The view of `length` elements along `dim`, from `start` by a positive `step`.
    pub fn slice(self, dim: usize, start: impl Into<Expr>, length: impl Into<Expr>, step: impl Into<Expr>) -> Self {
        let mut shape = self.shape();
        shape[dim] = length.into();
        self.view(Lens::Slice { dim, start: start.into(), step: step.into() }, shape)
    }

    /// The view of this `shape` that finds, for each `(start, factors)` of `map`, the index along one of this
    /// tensor's dimensions as `start` plus the dot product of `factors` with its own indices.
    pub fn affine(self, map: Vec<(Expr, Vec<Expr>)>, shape: &[Expr]) -> Self {
        self.view(Lens::Affine(map), shape.to_vec())
    }
}
