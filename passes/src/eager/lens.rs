//! The lenses that views are made of: how each reads its parent, lies in memory, and takes a write.

use primfuse_dialects::{Builder, DType, Device, Expr, Layout, Reduction, Result, TensorType, Val, ensure};

use super::{SizeQueries, Tensor, layout};

/// How a view's elements are found in its parent, and put back. The view's shape is kept beside it.
#[derive(Clone, PartialEq)]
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
    /// The same bits as another real dtype, whose size may regroup the last dimension.
    Bitcast(DType),
    /// The parts of complex numbers, along a new last dimension.
    Pairs,
    /// The reverse of `Pairs`.
    Complex,
    Conjugate,
    Negate,
}

impl Lens {
    /// Whether it only finds elements, and shows each as it is.
    pub fn keeps_elements(&self) -> bool {
        matches!(self, Self::Permute(_) | Self::Reshape | Self::Expand | Self::Slice { .. } | Self::Affine(_))
    }

    /// Whether it shows a part, and no element twice.
    pub fn shows_a_part(&self, rank: usize) -> bool {
        let is_alone = |factors: &[Expr], dim: usize| {
            factors
                .iter()
                .enumerate()
                .all(|(own, factor)| if own == dim { (factor - 1).is_non_negative() } else { *factor == 0 })
        };
        match self {
            Self::Affine(map) => (0..rank).all(|dim| map.iter().any(|(_, factors)| is_alone(factors, dim))),
            _ => matches!(self, Self::Slice { .. }),
        }
    }

    /// The view's dtype.
    pub fn dtype(&self, parent: DType) -> DType {
        match self {
            Self::Bitcast(dtype) => *dtype,
            Self::Pairs => parent.part(),
            Self::Complex => parent.complex(),
            _ => parent,
        }
    }

    pub fn read<'b>(&self, parent: Val<'b>, shape: &[Expr]) -> Val<'b> {
        match self {
            Self::Permute(dims) => parent.permute(dims),
            Self::Reshape => parent.reshape(shape),
            Self::Expand => parent.expand(shape),
            Self::Slice { dim, start, step } => parent.slice(*dim, start, &shape[*dim], step),
            Self::Affine(map) => parent.gather(&affine_indices(parent.builder, map, shape, parent.device()), false),
            Self::Bitcast(dtype) => regrouped(parent, *dtype, shape),
            Self::Pairs => parent.real().paired_with(parent.imag()),
            Self::Complex => {
                let [real, imaginary] = parent.unpaired();
                real.complex(imaginary)
            }
            Self::Conjugate => parent.conj(),
            Self::Negate => (-parent.to(parent.dtype().computed_as())).to(parent.dtype()),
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
                // In terms of the position itself, so that it all folds away at each place within a step.
                let (at, end) = (indices[*dim], start + update.extent(*dim) * step);
                let hit = at.ge(start) & at.lt(&end) & (at % step).eq(&start.modulo(step));
                indices[*dim] = at / step - &start.floor_div(step);
                hit.select(update.gather(&indices, true), parent)
            }
            Self::Affine(map) => {
                parent.scatter(update, &affine_indices(builder, map, &update.shape(), parent.device()), None)
            }
            Self::Bitcast(_) => regrouped(update, parent.dtype(), &shape),
            Self::Pairs => Self::Complex.read(update, &shape),
            Self::Complex => Self::Pairs.read(update, &shape),
            Self::Conjugate | Self::Negate => self.read(update, &shape),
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
            Self::Bitcast(dtype) if dtype.size() != parent.dtype.size() => {
                let outer = strides.split_last()?.1;
                let scaled = |size: &Expr| (size * parent.dtype.size() as i64).floor_div(dtype.size() as i64);
                (strides, offset) = (outer.iter().map(scaled).chain([Expr::ONE]).collect(), scaled(&offset));
            }
            Self::Pairs => return parent.in_pairs().layout,
            Self::Complex => {
                let outer = strides.split_last()?.1;
                (strides, offset) = (outer.iter().map(|stride| stride.floor_div(2)).collect(), offset.floor_div(2));
            }
            Self::Bitcast(_) | Self::Conjugate | Self::Negate => {}
        }
        Some(Layout { strides, offset })
    }
}

/// The bytes of `x` as elements of `dtype` in `shape`. The low bits of an element come first in memory.
fn regrouped<'b>(x: Val<'b>, dtype: DType, shape: &[Expr]) -> Val<'b> {
    let (own, wanted) = (x.dtype().size() as i64, dtype.size() as i64);
    if own == wanted {
        return x.bitcast(dtype);
    }
    let (wide, wide_shape) = if own > wanted { (x.dtype().bits(), x.shape()) } else { (dtype.bits(), shape.to_vec()) };
    let (last, narrow_bits) = (wide_shape.len(), 8 * own.min(wanted));
    let pieces = [wide_shape, vec![(own.max(wanted) / own.min(wanted)).into()]].concat();
    let shifts = (x.builder.iota(&pieces, last, x.device()) * narrow_bits).to(wide);
    let bits = x.bitcast(x.dtype().bits());
    let regrouped = if own > wanted {
        (bits.broadcast(&pieces, &Vec::from_iter(0..last)) >> shifts).to(dtype.bits()).reshape(shape)
    } else {
        ((bits.reshape(&pieces).to(wide) & ((1i64 << narrow_bits) - 1)) << shifts).reduce(Reduction::Sum, &[last])
    };
    regrouped.bitcast(dtype)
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

    /// The view of the same bits as `dtype`. Neither may be complex, and if their sizes differ, the last dimension must
    /// be dense and each row must consist of whole elements of both.
    pub fn viewed_as(self, dtype: DType) -> Self {
        let (own, mut shape) = (self.ty().dtype, self.shape());
        if let Some(last) = shape.last_mut() {
            *last = (&*last * own.size() as i64).floor_div(dtype.size() as i64);
        }
        if dtype == own { self } else { self.view(Lens::Bitcast(dtype), shape) }
    }

    /// The view of a complex tensor's parts, along a new last dimension.
    pub fn in_pairs(self) -> Self {
        self.view(Lens::Pairs, self.ty().in_pairs().shape)
    }

    /// The reverse of [`Tensor::in_pairs`]. Each pair must lie as a complex number does.
    pub fn as_complex(self) -> Self {
        self.view(Lens::Complex, self.shape()[..self.rank() - 1].to_vec())
    }

    /// The view that conjugates what is read or written through it.
    pub fn conjugated(self) -> Self {
        self.view(Lens::Conjugate, self.shape())
    }

    /// The view that negates what is read or written through it.
    pub fn negated(self) -> Self {
        self.view(Lens::Negate, self.shape())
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
