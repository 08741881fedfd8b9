//! The prims that change shapes, as methods that work out their result types.

use std::sync::Arc;

use crate::{Builder, Combine, DType, Device, Error, Expr, Fault, Layout, Prim, Reduction, TensorType, Type, Val};

impl Builder {
    /// Each element's index along `dim` of `shape`.
    pub fn iota(&self, shape: &[Expr], dim: usize, device: Device) -> Val<'_> {
        self.op(Prim::Iota { dim }, &[], TensorType::new(DType::I64, shape, device))
    }

    /// `parts` joined along `dim`.
    pub fn cat<'b>(&'b self, parts: &[Val<'b>], dim: usize) -> Val<'b> {
        let Some(first) = parts.first().filter(|first| dim < first.rank()) else {
            return self.op(Prim::Cat { dim }, parts, Type::Unknown);
        };
        if parts.len() == 1 {
            return *first;
        }
        let mut shape = first.shape();
        shape[dim] = parts.iter().map(|part| part.extent(dim)).sum();
        self.op(Prim::Cat { dim }, parts, first.reshaped_type(&shape))
    }

    /// Brings values to one shape by NumPy's rule, or to one number of lanes. A 0-d CPU tensor joins the others'
    /// device.
    pub fn broadcast_together<'b>(&'b self, vals: &[Val<'b>]) -> Vec<Val<'b>> {
        let types: Vec<Type> = vals.iter().map(|val| val.ty()).collect();
        let Some(tensors) = types.iter().map(Type::as_tensor).collect::<Option<Vec<_>>>() else {
            let lanes = types.iter().map(Type::lanes).max().unwrap_or(1);
            return vals.iter().map(|val| val.splat(lanes)).collect();
        };
        if tensors.windows(2).all(|pair| pair[0].shape == pair[1].shape && pair[0].device == pair[1].device) {
            return vals.to_vec();
        }
        let mut shape = vec![Expr::ONE; tensors.iter().map(|tensor| tensor.rank()).max().unwrap_or(0)];
        for tensor in &tensors {
            for (joint, own) in shape.iter_mut().rev().zip(tensor.shape.iter().rev()) {
                if *own != 1 && self.sizes().equal(joint, &Expr::ONE) {
                    *joint = own.clone();
                }
            }
        }
        let device = tensors.iter().map(|tensor| tensor.device).max().unwrap_or_default();
        vals.iter().map(|val| val.transfer(device).expand(&shape)).collect()
    }
}

impl<'b> Val<'b> {
    /// The tensor type. Anything else records an error and counts as a 0-d tensor.
    pub fn tensor(self) -> Arc<TensorType> {
        let ty = self.ty();
        ty.as_tensor().cloned().unwrap_or_else(|| {
            self.builder.fail(Error::invalid(format!("expected a tensor, found {ty}")));
            TensorType::new(self.dtype(), [], Device::Cpu).into()
        })
    }

    /// The shape.
    pub fn shape(self) -> Vec<Expr> {
        self.tensor().shape.clone()
    }

    /// The number of dimensions.
    pub fn rank(self) -> usize {
        self.tensor().rank()
    }

    /// The extent of `dim`; 1 past the last dimension, as PyTorch has it for 0-d tensors.
    pub fn extent(self, dim: usize) -> Expr {
        self.tensor().shape.get(dim).cloned().unwrap_or(Expr::ONE)
    }

    /// The device.
    pub fn device(self) -> Device {
        self.tensor().device
    }

    /// A 0-d CPU tensor on `device`; any other tensor as it is.
    pub fn transfer(self, device: Device) -> Self {
        if self.device() == device || self.device() != Device::Cpu || self.rank() > 0 {
            return self;
        }
        self.builder.op(Prim::Transfer, &[self], TensorType::new(self.dtype(), [], device))
    }

    /// Broadcast to `shape`, with dimension `k` becoming `dims[k]`.
    pub fn broadcast(self, shape: &[Expr], dims: &[usize]) -> Self {
        // Extents may be equal, or 1, only by a guard. A reshape gives them the spelling that the op needs.
        let respell = |(own, &dim): (&Expr, &usize)| match shape.get(dim) {
            Some(wanted) if *own != 1 && self.builder.sizes().equal(own, wanted) => wanted.clone(),
            _ if self.builder.sizes().equal(own, &Expr::ONE) => Expr::ONE,
            _ => own.clone(),
        };
        let own = self.shape();
        let respelt = if own.len() == dims.len() { own.iter().zip(dims).map(respell).collect() } else { own };
        let source = self.reshape(&respelt);
        if respelt == shape && dims.iter().copied().eq(0..shape.len()) {
            return source;
        }
        self.builder.op(Prim::Broadcast { dims: dims.to_vec() }, &[source], self.reshaped_type(shape))
    }

    /// Broadcast to `shape`, aligned at the last dimension.
    pub fn expand(self, shape: &[Expr]) -> Self {
        self.broadcast(shape, &(shape.len().saturating_sub(self.rank())..shape.len()).collect::<Vec<_>>())
    }

    /// With dimension `k` taken from `dims[k]`.
    pub fn permute(self, dims: &[usize]) -> Self {
        if dims.iter().copied().eq(0..self.rank()) {
            return self;
        }
        let shape: Vec<Expr> = dims.iter().map(|&dim| self.extent(dim)).collect();
        self.builder.op(Prim::Permute { dims: dims.to_vec() }, &[self], self.reshaped_type(&shape))
    }

    /// The same elements in `shape`.
    pub fn reshape(self, shape: &[Expr]) -> Self {
        if self.tensor().shape == shape {
            return self;
        }
        let numel = self.tensor().numel();
        self.builder.sizes().equal(&numel, &Expr::product(shape));
        self.builder.op(Prim::Reshape, &[self], self.reshaped_type(shape))
    }

    /// `length` elements along `dim`, from `start` by `step`.
    pub fn slice(self, dim: usize, start: impl Into<Expr>, length: impl Into<Expr>, step: impl Into<Expr>) -> Self {
        let mut shape = self.shape();
        let (mut starts, mut steps) = (vec![Expr::ZERO; shape.len()], vec![Expr::ONE; shape.len()]);
        if dim >= shape.len() {
            self.builder.fail(Error::invalid(format!("cannot slice dimension {dim} of {}", self.ty())));
            return self;
        }
        (starts[dim], shape[dim], steps[dim]) = (start.into(), length.into(), step.into());
        if starts[dim] == 0 && steps[dim] == 1 && shape[dim] == self.extent(dim) {
            return self;
        }
        self.builder.op(Prim::Slice { starts, steps }, &[self], self.reshaped_type(&shape))
    }

    /// The elements at `indices`, one for each dimension and broadcast together. See [`Prim::Gather`].
    pub fn gather(self, indices: &[Self], clamp: bool) -> Self {
        let indices = self.builder.broadcast_together(indices);
        let Some(first) = indices.first() else { return self };
        let ty = self.reshaped_type(&first.shape());
        self.builder.op(Prim::Gather { clamp }, &[&[self], &indices[..]].concat(), ty)
    }

    /// With `updates` written at `indices`, all broadcast together. See [`Prim::Scatter`].
    pub fn scatter(self, updates: Self, indices: &[Self], combine: Option<Combine>) -> Self {
        let rest = self.builder.broadcast_together(&[&[updates], indices].concat());
        self.builder.op(Prim::Scatter { combine }, &[&[self], &rest[..]].concat(), self.ty().mapped(self.dtype()))
    }

    /// Reduced over `dims`, which are removed.
    pub fn reduce(self, kind: Reduction, dims: &[usize]) -> Self {
        let mut dims = dims.to_vec();
        dims.sort_unstable();
        let kept = self.shape().into_iter().enumerate().filter(|(dim, _)| !dims.contains(dim));
        let dtype = if kind.is_positional() { DType::I64 } else { self.dtype() };
        let ty = TensorType::new(dtype, kept.map(|(_, extent)| extent).collect::<Vec<_>>(), self.device());
        self.builder.op(Prim::Reduce { kind, dims }, &[self], ty)
    }

    /// The matrix product with `right`, summed in `dtype`. See [`Prim::Contract`].
    pub fn contract(self, right: Self, dtype: DType) -> Self {
        let mut shape = self.shape();
        shape.pop();
        shape.push(right.extent(shape.len()));
        let ty = TensorType::new(dtype, shape, self.device());
        self.builder.op(Prim::Contract { alpha: None, beta: None }, &[self, right], ty)
    }

    /// The running `combine` along `dim`.
    pub fn scan(self, combine: Combine, dim: usize) -> Self {
        self.builder.op(Prim::Scan { combine, dim }, &[self], self.ty().mapped(self.dtype()))
    }

    /// The integers of each row along `dim`, from the smallest up.
    pub fn sort(self, dim: usize) -> Self {
        self.builder.op(Prim::Sort { dim }, &[self], self.ty().mapped(self.dtype()))
    }

    /// This, with a `fault` where `ok` is false.
    pub fn check(self, ok: Self, fault: Fault) -> Self {
        let operands = self.builder.broadcast_together(&[self, ok]);
        self.builder.op(Prim::Check { fault }, &operands, operands[0].ty().mapped(self.dtype()))
    }

    /// This and `other` side by side, along a new last dimension.
    pub fn paired_with(self, other: Self) -> Self {
        let shape = [self.shape(), vec![Expr::ONE]].concat();
        self.builder.cat(&[self.reshape(&shape), other.reshape(&shape)], self.rank())
    }

    /// The reverse of [`Val::paired_with`].
    pub fn unpaired(self) -> [Self; 2] {
        let last = self.rank().saturating_sub(1);
        [0, 1].map(|side| self.slice(last, side, 1, 1).reshape(&self.shape()[..last]))
    }

    /// A copy in fresh storage with these strides.
    pub fn materialize(self, strides: &[Expr]) -> Self {
        let layout = Layout { strides: strides.to_vec(), offset: Expr::ZERO };
        self.builder.op(Prim::Materialize, &[self], self.tensor().with_layout(layout))
    }

    /// Another view of this tensor's storage. See [`Prim::AsStrided`].
    pub fn as_strided(self, shape: &[Expr], layout: Layout) -> Self {
        self.viewed_as(self.reshaped_type(shape).with_layout(layout))
    }

    /// As [`Val::as_strided`], where the dtype may change too.
    pub fn viewed_as(self, ty: TensorType) -> Self {
        if *self.tensor() == ty { self } else { self.builder.op(Prim::AsStrided, &[self], ty) }
    }

    fn reshaped_type(self, shape: &[Expr]) -> TensorType {
        TensorType::new(self.dtype(), shape, self.device())
    }
}
