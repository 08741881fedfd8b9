//! The prims that are not elementwise. A result's shape comes from its type.

use super::ops;
use crate::attr::keywords;
use crate::{DType, Expr, Scalar, ScalarOp};

ops! {
    /// A prim that creates, moves or combines elements.
    pub enum Prim {
        /// `value` everywhere. Also makes vectors.
        Constant "constant" { value: Scalar },
        /// The symbolic integer `value` everywhere: an `i64` tensor, or a `size`. In a group or kernel, an integer
        /// scalar that holds one of the function's symbols.
        Size "size" { value: Expr },
        /// Each element's own `i64` index along `dim`. In a kernel, each lane's number.
        Iota "iota" { dim: usize },
        /// `(x)`: dimension `k` of `x` becomes dimension `dims[k]`, in rising order. Extents of 1 stretch.
        Broadcast "broadcast" { dims: Vec<usize> },
        /// `(x)`: dimension `k` of the result is dimension `dims[k]` of `x`.
        Permute "permute" { dims: Vec<usize> },
        /// `(x)`: the same elements in row-major order.
        Reshape "reshape",
        /// `(x)`: element `i` along each dimension is element `starts + i * steps` of `x`. Steps may be negative.
        Slice "slice" { starts: Vec<Expr>, steps: Vec<Expr> },
        /// `(parts...)`, joined along `dim`. Padding is a `cat` with constants.
        Cat "cat" { dim: usize },
        /// `(x, indices...)`: `x` at one `i64` index for each of its dimensions, all of the result's shape. An index
        /// out of range is a [`Fault::Index`], or is moved to the nearest edge if `clamp`. Arithmetic on `iota`
        /// becomes address arithmetic, so this is also the general view.
        Gather "gather" { clamp: bool },
        /// `(base, updates, indices...)`: `base`, with each update written at its indices as for `gather`, or joined
        /// to what is there by `combine`. Which of several plain writes to one place wins is open.
        Scatter "scatter" { combine: Option<Combine> },
        /// `(x)`: removes the rising `dims` by reducing over them.
        Reduce "reduce" { kind: Reduction, dims: Vec<usize> },
        /// `(left, right)`: the matrix product of the last two dimensions. It sums in any fixed order, in at least 32
        /// bits, and rounds once, to the result's dtype.
        ///
        /// Where the result is in memory, so are the operands, and fusion may leave the product to a library. It may then
        /// be `(left, right, addend)`: `alpha` times the product plus `beta` times the addend, which is broadcast.
        Contract "contract" { alpha: Option<Scalar>, beta: Option<Scalar> },
        /// `(x)`: the inclusive running `combine` along `dim`.
        Scan "scan" { combine: Combine, dim: usize },
        /// `(x)`: the `i32` or `i64` elements of each row along `dim`, from the smallest up. Kernels take rows of up to
        /// [`limits::SORTED`](crate::limits::SORTED).
        Sort "sort" { dim: usize },
        /// `(x, ok)`: `x`, and a `fault` if an element is used where `ok` is false.
        Check "check" { fault: Fault },
        /// `(x)`: a 0-d CPU tensor's value on the result's device. It travels as a kernel argument.
        Transfer "transfer",
        /// `(x)`: `x` in fresh storage, with the result's layout. Outputs and opaque ops need their operands in memory.
        Materialize "materialize",
        /// `(x)`: another view of the storage of `x`, which is in memory. The first element lies at the result's
        /// offset less that of `x`, counted from the first element of `x`. The dtype may change, but kernels take a
        /// storage only in the dtype that it was made with, or in that of its complex numbers' parts.
        AsStrided "as_strided",
        /// `(target, x)`: overwrites `target`, an input or an `as_strided` of one, with `x`. It takes effect after
        /// every other op has read the old contents, and after earlier write-backs.
        WriteBack "write_back",
    }
}

keywords! {
    /// An associative way to join two elements.
    pub enum Combine {
        /// Addition.
        Sum "sum",
        /// Multiplication.
        Prod "prod",
        /// The larger, or NaN if either is. On `bool`, or.
        Max "max",
        /// The smaller, or NaN if either is. On `bool`, and.
        Min "min",
    }
}

impl Combine {
    /// The elementwise op that does the joining.
    pub fn op(self) -> ScalarOp {
        match self {
            Self::Sum => ScalarOp::Add,
            Self::Prod => ScalarOp::Mul,
            Self::Max => ScalarOp::Max,
            Self::Min => ScalarOp::Min,
        }
    }

    /// The result over no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::Int(0).cast(dtype),
            Self::Prod => Scalar::Int(1).cast(dtype),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }
}

keywords! {
    /// What a reduction computes. The order of a float sum is open, but the same on every run.
    pub enum Reduction {
        /// See [`Combine::Sum`].
        Sum "sum",
        /// See [`Combine::Prod`].
        Prod "prod",
        /// See [`Combine::Max`].
        Max "max",
        /// See [`Combine::Min`].
        Min "min",
        /// The row-major `i64` position, among the reduced dimensions, of the first NaN or else the first maximum.
        ArgMax "argmax",
        /// As `ArgMax`, for the minimum.
        ArgMin "argmin",
    }
}

impl Reduction {
    /// How the elements' values are joined.
    pub fn combine(self) -> Combine {
        match self {
            Self::Sum => Combine::Sum,
            Self::Prod => Combine::Prod,
            Self::Max | Self::ArgMax => Combine::Max,
            Self::Min | Self::ArgMin => Combine::Min,
        }
    }

    /// Whether the result is a position rather than a value.
    pub fn is_positional(self) -> bool {
        matches!(self, Self::ArgMax | Self::ArgMin)
    }
}

impl From<Combine> for Reduction {
    fn from(combine: Combine) -> Self {
        match combine {
            Combine::Sum => Self::Sum,
            Combine::Prod => Self::Prod,
            Combine::Max => Self::Max,
            Combine::Min => Self::Min,
        }
    }
}

keywords! {
    /// An error in the data, found while a kernel runs. A CPU raises it; a GPU fails a device-side assertion.
    pub enum Fault {
        /// An index is out of range.
        Index "index",
        /// An integer was divided by zero.
        ZeroDivision "zero_division",
        /// A value lies outside what the op accepts.
        Domain "domain",
    }
}

impl Fault {
    /// Its bit in a CPU kernel's return value.
    pub fn bit(self) -> u32 {
        1 << self as u32
    }

    /// What to tell the user.
    pub fn message(self) -> &'static str {
        match self {
            Self::Index => "index out of range",
            Self::ZeroDivision => "ZeroDivisionError: integer division by zero",
            Self::Domain => "a value is outside the range that the operator accepts",
        }
    }
}
