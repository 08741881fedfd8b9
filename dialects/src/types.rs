//! The types of values.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Expr};

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The CUDA device with this ordinal.
    Cuda(u8),
}

/// How a tensor lies in its storage, in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// One for each dimension.
    pub strides: Vec<Expr>,
    /// The position of the first element.
    pub offset: Expr,
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn contiguous(shape: &[Expr]) -> Self {
        Self::in_order(shape, &(0..shape.len()).collect::<Vec<_>>())
    }

    /// How far the last element of `shape` lies from the first, under these `strides`.
    pub fn reach(shape: &[Expr], strides: &[Expr]) -> Expr {
        shape.iter().zip(strides).map(|(extent, stride)| (extent - 1) * stride).sum()
    }

    /// No gaps, with the dimensions nested as `order` lists them, outermost first.
    pub fn in_order(shape: &[Expr], order: &[usize]) -> Self {
        let mut strides = vec![Expr::ONE; shape.len()];
        let mut stride = Expr::ONE;
        for &dim in order.iter().rev() {
            strides[dim] = stride.clone();
            if shape[dim] != 0 {
                stride = stride * &shape[dim];
            }
        }
        Self { strides, offset: Expr::ZERO }
    }
}

/// A tensor's dtype, shape and device, and its layout if it is in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The extent of each dimension.
    pub shape: Vec<Expr>,
    /// Where it lives.
    pub device: Device,
    /// In prims, present exactly on values that are in memory. On a result of an aten op, eager's layout if known.
    pub layout: Option<Layout>,
}

impl TensorType {
    /// A tensor with no layout.
    pub fn new(dtype: DType, shape: impl Into<Vec<Expr>>, device: Device) -> Self {
        Self { dtype, shape: shape.into(), device, layout: None }
    }

    /// This type with `layout`.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..Self::new(self.dtype, self.shape.clone(), self.device) }
    }

    /// This type, row-major.
    pub fn contiguous(&self) -> Self {
        self.with_layout(Layout::contiguous(&self.shape))
    }

    /// A complex tensor as one of its parts, along a new last dimension. Any other stays as it is.
    pub fn in_pairs(&self) -> Self {
        if !self.dtype.is_complex() {
            return self.clone();
        }
        let doubled = |layout: &Layout| Layout {
            strides: layout.strides.iter().map(|stride| stride * 2).chain([Expr::ONE]).collect(),
            offset: &layout.offset * 2,
        };
        let shape = [&self.shape[..], &[2.into()]].concat();
        Self { dtype: self.dtype.part(), shape, device: self.device, layout: self.layout.as_ref().map(doubled) }
    }

    /// How far the first element lies from the start of the storage, in elements of `unit`, which is no wider.
    pub fn offset_in(&self, unit: DType) -> Expr {
        self.layout.as_ref().map_or(Expr::ZERO, |layout| &layout.offset * (self.dtype.size() / unit.size()) as i64)
    }

    /// How far the first element lies after that of `base`, in elements of the narrower of their dtypes.
    pub fn distance_from(&self, base: &Self) -> Expr {
        let unit = std::cmp::min_by_key(self.dtype, base.dtype, |dtype| dtype.size());
        self.offset_in(unit) - base.offset_in(unit)
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn numel(&self) -> Expr {
        Expr::product(&self.shape)
    }
}

/// The memory that a pointer addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// A tensor's storage.
    Global,
    /// One block's own memory: shared memory on a GPU, the stack on a CPU.
    Shared,
}

/// The type of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// A tensor.
    Tensor(Arc<TensorType>),
    /// An integer on the host, equal to this expression.
    Size(Expr),
    /// Something that only the host understands, such as a sparse tensor. Ops that touch one stay opaque.
    Object,
    /// The result of an aten op whose ref will infer it.
    Unknown,
    /// This many lanes in a kernel's registers. One lane is a scalar.
    Vector(DType, usize),
    /// The address of elements, in a group or kernel.
    Pointer(DType, Space),
}

impl Type {
    /// One lane of `dtype`.
    pub fn scalar(dtype: DType) -> Self {
        Self::Vector(dtype, 1)
    }

    /// The tensor type, if this is one.
    pub fn as_tensor(&self) -> Option<&Arc<TensorType>> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The element type of a tensor, vector or pointer.
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Tensor(tensor) => Some(tensor.dtype),
            Self::Vector(dtype, _) | Self::Pointer(dtype, _) => Some(*dtype),
            Self::Size(_) | Self::Object | Self::Unknown => None,
        }
    }

    /// The lanes of a vector; 1 for anything else.
    pub fn lanes(&self) -> usize {
        if let Self::Vector(_, lanes) = self { *lanes } else { 1 }
    }

    /// The type of an elementwise result of `dtype` computed from a value of this type.
    pub fn mapped(&self, dtype: DType) -> Self {
        match self {
            Self::Tensor(tensor) if tensor.dtype == dtype && tensor.layout.is_none() => self.clone(),
            Self::Tensor(tensor) => TensorType::new(dtype, tensor.shape.clone(), tensor.device).into(),
            _ => Self::Vector(dtype, self.lanes()),
        }
    }
}

impl From<TensorType> for Type {
    fn from(tensor: TensorType) -> Self {
        Self::Tensor(Arc::new(tensor))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "tensor<")?;
        for extent in &self.shape {
            if extent.as_const().is_some() { write!(f, "{extent}x") } else { write!(f, "({extent})x") }?;
        }
        write!(f, "{}", self.dtype)?;
        if self.device != Device::Cpu {
            write!(f, ", {}", self.device)?;
        }
        if let Some(layout) = &self.layout {
            if layout.strides == Layout::contiguous(&self.shape).strides {
                write!(f, ", contiguous")?;
            } else {
                write!(f, ", strides {:?}", layout.strides)?;
            }
            if layout.offset != 0 {
                write!(f, ", offset {}", layout.offset)?;
            }
        }
        write!(f, ">")
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Size(size) => write!(f, "size<{size}>"),
            Self::Object => write!(f, "object"),
            Self::Unknown => write!(f, "?"),
            Self::Vector(dtype, 1) => dtype.fmt(f),
            Self::Vector(dtype, lanes) => write!(f, "vector<{lanes}x{dtype}>"),
            Self::Pointer(dtype, Space::Global) => write!(f, "ptr<{dtype}>"),
            Self::Pointer(dtype, Space::Shared) => write!(f, "ptr<{dtype}, shared>"),
        }
    }
}
