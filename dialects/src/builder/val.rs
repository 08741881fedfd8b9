//! Handles on values, with the elementwise prims as methods and operators.

use std::ops;

use crate::{Builder, DType, Expr, KernelOp, OpKind, Prim, Scalar, ScalarOp, Type, Value};

/// A value under construction: a tensor, or a vector in a kernel.
///
/// Elementwise methods insert the broadcasts that their operands need, but never convert a value's dtype.
#[derive(Clone, Copy)]
pub struct Val<'b> {
    /// The builder that made it.
    pub builder: &'b Builder,
    /// The value.
    pub value: Value,
}

/// An operand beside a [`Val`]: another one, or a number that takes its dtype.
pub trait IntoVal<'b> {
    /// The operand, with `peer` giving a number its dtype and shape.
    fn beside(self, peer: Val<'b>) -> Val<'b>;
}

impl<'b> IntoVal<'b> for Val<'b> {
    fn beside(self, _: Val<'b>) -> Val<'b> {
        self
    }
}

impl<'b> IntoVal<'b> for &Expr {
    fn beside(self, peer: Val<'b>) -> Val<'b> {
        match self.as_const() {
            Some(value) => peer.constant(value),
            None => {
                peer.builder.op(Prim::Size { value: self.clone() }, &[], peer.ty().mapped(DType::I64)).to(peer.dtype())
            }
        }
    }
}

macro_rules! numbers_beside {
    ($($number:ty),*) => {$(
        impl<'b> IntoVal<'b> for $number {
            fn beside(self, peer: Val<'b>) -> Val<'b> {
                peer.constant(self)
            }
        }
    )*};
}

numbers_beside!(f64, i64, bool, Scalar);

impl Builder {
    /// `value` everywhere in a tensor or vector of type `ty`.
    pub fn constant(&self, value: impl Into<Scalar>, ty: impl Into<Type>) -> Val<'_> {
        let ty = ty.into();
        let dtype = ty.dtype().unwrap_or(DType::I64);
        self.op(Prim::Constant { value: value.into().cast(dtype) }, &[], ty.mapped(dtype))
    }

    /// An elementwise op on `operands`, broadcast together. Conversions go through [`Val::to`].
    pub fn map<'b>(&'b self, op: ScalarOp, operands: &[Val<'b>]) -> Val<'b> {
        let operands = self.broadcast_together(operands);
        let Some(last) = operands.last() else { return self.op(op, &[], Type::Unknown) };
        let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype()).collect();
        let dtype = op.result_dtype(&dtypes, last.dtype()).unwrap_or(last.dtype());
        let approx = self.approximate.get() && op.has_approximation() && dtype == DType::F32;
        self.op(OpKind::Scalar { op, approx }, &operands, last.ty().mapped(dtype))
    }
}

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("Applies [`ScalarOp::", stringify!($op), "`].")]
        pub fn $method(self) -> Self {
            self.builder.map(ScalarOp::$op, &[self])
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("Applies [`ScalarOp::", stringify!($op), "`].")]
        pub fn $method(self, other: impl IntoVal<'b>) -> Self {
            self.builder.map(ScalarOp::$op, &[self, other.beside(self)])
        }
    )*};
}

impl<'b> Val<'b> {
    unary_methods!(abs Abs, sqrt Sqrt, rsqrt Rsqrt, exp Exp, exp2 Exp2, expm1 Expm1, log Log, log2 Log2, log1p Log1p);
    unary_methods!(sin Sin, cos Cos, tan Tan, tanh Tanh, erf Erf, erfc Erfc, lgamma Lgamma);
    unary_methods!(floor Floor, ceil Ceil, trunc Trunc, round Round, imag Imag);
    binary_methods!(min Min, max Max, pow Pow, copysign CopySign, eq Eq, ne Ne, lt Lt, le Le);
    binary_methods!(atan2 Atan2, hypot Hypot, complex Complex);

    /// The type.
    pub fn ty(self) -> Type {
        self.builder.function.borrow().ty(self.value).clone()
    }

    /// The element type. Values without one count as `i64`, and ops on them fail their checks.
    pub fn dtype(self) -> DType {
        self.ty().dtype().unwrap_or(DType::I64)
    }

    /// `value`, with this one's dtype and shape.
    pub fn constant(self, value: impl Into<Scalar>) -> Self {
        self.builder.constant(value, self.ty())
    }

    /// Converted to `dtype`.
    pub fn to(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.builder.op(ScalarOp::Convert, &[self], self.ty().mapped(dtype)) }
    }

    /// The real part of a complex number; any other as it is.
    pub fn real(self) -> Self {
        self.to(self.dtype().part())
    }

    /// The complex conjugate.
    pub fn conj(self) -> Self {
        if self.dtype().is_complex() { self.real().complex(-self.imag()) } else { self }
    }

    /// The same bits, read as `dtype`.
    pub fn bitcast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.builder.op(ScalarOp::Bitcast, &[self], self.ty().mapped(dtype)) }
    }

    /// `self > other`.
    pub fn gt(self, other: impl IntoVal<'b>) -> Self {
        other.beside(self).lt(self)
    }

    /// `self >= other`.
    pub fn ge(self, other: impl IntoVal<'b>) -> Self {
        other.beside(self).le(self)
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: impl IntoVal<'b>, addend: impl IntoVal<'b>) -> Self {
        self.builder.map(ScalarOp::Fma, &[self, factor.beside(self), addend.beside(self)])
    }

    /// `chosen` where this condition holds, and `otherwise` elsewhere.
    pub fn select(self, chosen: Self, otherwise: impl IntoVal<'b>) -> Self {
        self.builder.map(ScalarOp::Select, &[self, chosen, otherwise.beside(chosen)])
    }

    /// `replacement` where `condition` holds, and this elsewhere.
    pub fn replace_where(self, condition: Self, replacement: impl IntoVal<'b>) -> Self {
        condition.select(replacement.beside(self), self)
    }

    /// The lanes of a vector.
    pub fn lanes(self) -> usize {
        self.ty().lanes()
    }

    /// The chosen lanes of a vector.
    pub fn pick(self, lanes: impl IntoIterator<Item = usize>) -> Self {
        let lanes: Vec<usize> = lanes.into_iter().collect();
        if lanes.iter().copied().eq(0..self.lanes()) {
            return self;
        }
        let ty = Type::Vector(self.dtype(), lanes.len());
        self.builder.op(KernelOp::Pick { lanes }, &[self], ty)
    }

    /// A scalar in each of `lanes` lanes; a vector as it is.
    pub fn splat(self, lanes: usize) -> Self {
        if self.lanes() == 1 { self.pick(std::iter::repeat_n(0, lanes)) } else { self }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: IntoVal<'b>> ops::$operator<T> for Val<'b> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.builder.map(ScalarOp::$op, &[self, other.beside(self)])
            }
        }

        impl<'b> ops::$operator<Val<'b>> for f64 {
            type Output = Val<'b>;
            fn $method(self, other: Val<'b>) -> Val<'b> {
                other.builder.map(ScalarOp::$op, &[other.constant(self), other])
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl ops::Neg for Val<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.builder.map(ScalarOp::Neg, &[self])
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.builder.map(ScalarOp::Not, &[self])
    }
}
