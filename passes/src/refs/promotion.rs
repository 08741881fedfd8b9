//! PyTorch's rules for dtypes, broadcasting and dimension numbers.

use primfuse_dialects::{Builder, DType, Device, Error, Expr, IntoVal, Result, Scalar, TensorType, Type, Val};

use crate::eager::SizeQueries;

/// A tensor or a Python number.
#[derive(Clone, Copy)]
pub(super) enum Operand<'b> {
    Tensor(Val<'b>),
    Number(&'b Builder, Scalar),
    /// The parts of a complex number.
    Complex(&'b Builder, [Scalar; 2]),
    /// A symbolic integer: a value of type `size`.
    Size(Val<'b>),
}

impl<'b> Operand<'b> {
    pub fn builder(self) -> &'b Builder {
        match self {
            Self::Tensor(val) | Self::Size(val) => val.builder,
            Self::Number(builder, _) | Self::Complex(builder, _) => builder,
        }
    }

    pub fn tensor(self) -> Option<Val<'b>> {
        if let Self::Tensor(val) = self { Some(val) } else { None }
    }

    pub fn number(self) -> Option<Scalar> {
        if let Self::Number(_, number) = self { Some(number) } else { None }
    }

    /// The value of an integer that is known on the host.
    pub fn integer(self) -> Option<Expr> {
        match self {
            Self::Number(_, Scalar::Int(value)) => Some(value.into()),
            Self::Size(val) => match val.ty() {
                Type::Size(size) => Some(size),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn is(self, value: f64) -> bool {
        self.number().is_some_and(|number| number.as_f64() == value)
    }

    /// The dtype that it has when nothing else decides.
    pub fn dtype(self) -> DType {
        match self {
            Self::Tensor(val) => val.dtype(),
            Self::Number(_, Scalar::Bool(_)) => DType::Bool,
            Self::Number(_, Scalar::Float(_)) => DType::F32,
            Self::Complex(..) => DType::C64,
            Self::Number(..) | Self::Size(_) => DType::I64,
        }
    }

    /// Whether eager's kernels receive it by value, as they do numbers and 0-d CPU tensors.
    pub fn is_host_scalar(self) -> bool {
        self.tensor().is_none_or(|val| val.rank() == 0 && val.device() == Device::Cpu)
    }

    /// A tensor of the type `ty` that holds this, converted and broadcast.
    pub fn filling(self, ty: &TensorType) -> Val<'b> {
        let like = || self.builder().constant(0, ty.clone());
        match (self, self.integer()) {
            (Self::Tensor(val), _) => val.transfer(ty.device).to(ty.dtype).expand(&ty.shape),
            (Self::Number(builder, number), _) => builder.constant(number, ty.clone()),
            (Self::Complex(builder, [re, im]), _) => {
                if !ty.dtype.is_complex() {
                    builder.fail(Error::unsupported("a complex number meets a real tensor"));
                }
                let re = builder.constant(re, TensorType::new(ty.dtype.complex().part(), &ty.shape[..], ty.device));
                re.complex(im).to(ty.dtype)
            }
            (_, size) => size.unwrap_or_default().beside(like()),
        }
    }
}

impl<'b> From<Val<'b>> for Operand<'b> {
    fn from(val: Val<'b>) -> Self {
        Self::Tensor(val)
    }
}

impl<'b> IntoVal<'b> for Operand<'b> {
    fn beside(self, peer: Val<'b>) -> Val<'b> {
        match self {
            Self::Tensor(val) => val.transfer(peer.device()).to(peer.dtype()),
            _ => self.filling(&peer.tensor()),
        }
    }
}

/// PyTorch's `result_type`: 0-d tensors, and after them numbers, count only if they are of a higher category.
pub(super) fn result_type(operands: &[Operand]) -> DType {
    let tier = |operand: &Operand| operand.tensor().map_or(2, |val| usize::from(val.rank() == 0));
    let promoted = |wanted: usize| {
        operands.iter().filter(|operand| tier(operand) == wanted).map(|operand| operand.dtype()).reduce(DType::promote)
    };
    let join = |strong: DType, weak: DType| match weak.category() > strong.category() {
        true if strong.is_float() => strong.complex(),
        true => weak,
        false => strong,
    };
    (0..3).filter_map(promoted).reduce(join).unwrap_or(DType::F32)
}

/// The dtype of a function that turns integers into floats.
pub(super) fn float_type(dtype: DType) -> DType {
    if dtype.is_inexact() { dtype } else { DType::F32 }
}

/// `x` in the dtype in which arithmetic on it is done. If it has 16 bits, the rest of the ref may approximate.
pub(super) fn widened(x: Val) -> Val {
    x.builder.set_approximate(x.dtype().is_half());
    x.to(x.dtype().computed_as())
}

/// The operands of arithmetic with a result of `dtype`: broadcast together and [`widened`]. Host scalars are not
/// rounded to 16 bits on the way.
pub(super) fn promoted<'b, const N: usize>(operands: [Operand<'b>; N], dtype: DType) -> [Val<'b>; N] {
    operands[0].builder().set_approximate(dtype.is_half());
    joined(operands, dtype, |operand| !operand.is_host_scalar())
}

/// The operands of an exact op on `dtype`: each is rounded to it, then widened and broadcast.
pub(super) fn compared<'b, const N: usize>(operands: [Operand<'b>; N], dtype: DType) -> [Val<'b>; N] {
    joined(operands, dtype, |_| true)
}

fn joined<'b, const N: usize>(operands: [Operand<'b>; N], dtype: DType, rounds: fn(Operand) -> bool) -> [Val<'b>; N] {
    let ty = broadcast_type(&operands, dtype.computed_as());
    operands.map(|operand| match operand {
        Operand::Tensor(val) if rounds(operand) => Operand::Tensor(val.transfer(ty.device).to(dtype)).filling(&ty),
        Operand::Number(builder, number) if rounds(operand) => builder.constant(number.cast(dtype), ty.clone()),
        _ => operand.filling(&ty),
    })
}

/// The shape and device that the operands broadcast to. A misfit is recorded in the builder.
pub(super) fn broadcast_type(operands: &[Operand], dtype: DType) -> TensorType {
    let tensors = || operands.iter().filter_map(|operand| operand.tensor());
    let device = tensors().map(Val::device).max().unwrap_or_default();
    if let Some(stray) = tensors().find(|&val| val.device() != device && !Operand::Tensor(val).is_host_scalar()) {
        stray.builder.fail(Error::invalid(format!("the tensors are on both {} and {device}", stray.device())));
    }
    let shape = tensors().fold(Vec::new(), |joint, val| broadcast_shape(val.builder, &joint, &val.tensor().shape));
    TensorType::new(dtype, shape, device)
}

/// The shape that two shapes broadcast to. A misfit is recorded in the builder.
pub(super) fn broadcast_shape(builder: &Builder, first: &[Expr], second: &[Expr]) -> Vec<Expr> {
    let mut shape = [&second[..second.len().saturating_sub(first.len())], first].concat();
    for (joint, own) in shape.iter_mut().rev().zip(second.iter().rev()) {
        if *own == 1 || (*joint != 1 && builder.equal(joint, own)) {
            continue;
        }
        if builder.equal(joint, &Expr::ONE) {
            *joint = own.clone();
        } else if !builder.equal(own, &Expr::ONE) {
            builder.fail(Error::invalid(format!("the shapes {first:?} and {second:?} do not broadcast")));
        }
    }
    shape
}

/// The position of dimension `dim`, which counts from the end if negative. A 0-d tensor has a dimension 0.
pub(super) fn axis(dim: i64, rank: usize) -> Result<usize> {
    let count = rank.max(1) as i64;
    primfuse_dialects::ensure!((-count..count).contains(&dim), "a tensor of rank {rank} has no dimension {dim}");
    Ok(dim.rem_euclid(count) as usize)
}
