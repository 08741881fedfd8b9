//! Element types.

use crate::attr::keywords;

keywords! {
    /// The type of one element.
    pub enum DType {
        /// One byte in memory, 0 or 1.
        Bool "bool",
        /// 8-bit unsigned integer.
        U8 "u8",
        /// 8-bit signed integer.
        I8 "i8",
        /// 16-bit signed integer.
        I16 "i16",
        /// 32-bit signed integer.
        I32 "i32",
        /// 64-bit signed integer.
        I64 "i64",
        /// IEEE half precision: a storage type, with no arithmetic.
        F16 "f16",
        /// bfloat16: a storage type, with no arithmetic.
        BF16 "bf16",
        /// IEEE single precision.
        F32 "f32",
        /// IEEE double precision.
        F64 "f64",
    }
}

/// The kinds of number, in the order in which they promote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    /// `bool`.
    Bool,
    /// Signed and unsigned integers.
    Int,
    /// Floating point.
    Float,
}

impl DType {
    /// The dtype that PyTorch numbers so in `c10::ScalarType`, as TorchScript and its C interface give it.
    pub const fn from_c10(code: i64) -> Option<Self> {
        Some(match code {
            0 => Self::U8,
            1 => Self::I8,
            2 => Self::I16,
            3 => Self::I32,
            4 => Self::I64,
            5 => Self::F16,
            6 => Self::F32,
            7 => Self::F64,
            11 => Self::Bool,
            15 => Self::BF16,
            _ => return None,
        })
    }

    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// The kind of number.
    pub fn category(self) -> Category {
        match self {
            Self::Bool => Category::Bool,
            Self::U8 | Self::I8 | Self::I16 | Self::I32 | Self::I64 => Category::Int,
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 => Category::Float,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.category() == Category::Float
    }

    /// Whether this is an integer type; `bool` is not.
    pub fn is_int(self) -> bool {
        self.category() == Category::Int
    }

    /// Whether this is `f16` or `bf16`.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The type in which arithmetic on this one is done.
    pub fn computed_as(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// The smallest and largest value of an integer type or `bool`.
    pub fn int_range(self) -> Option<(i64, i64)> {
        match self {
            Self::Bool => Some((0, 1)),
            Self::U8 => Some((0, 255)),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => {
                let max = i64::MAX >> (64 - 8 * self.size());
                Some((-max - 1, max))
            }
            _ => None,
        }
    }

    /// Whether every value of this type survives a conversion to `other`.
    pub fn fits_in(self, other: Self) -> bool {
        let mantissa_bits = |float| match float {
            Self::BF16 => 8,
            Self::F16 => 11,
            Self::F32 => 24,
            _ => 53,
        };
        match (self.int_range(), other.int_range()) {
            (Some((low, high)), Some((other_low, other_high))) => other_low <= low && high <= other_high,
            (Some((_, high)), None) => high < 1 << mantissa_bits(other),
            (None, Some(_)) => false,
            (None, None) => self == other || self.size() < other.size(),
        }
    }

    /// PyTorch's `promote_types`.
    pub fn promote(self, other: Self) -> Self {
        if self.category() != other.category() {
            std::cmp::max_by_key(self, other, |dtype| dtype.category())
        } else if self.fits_in(other) {
            other
        } else if other.fits_in(self) {
            self
        } else if self.is_float() {
            Self::F32
        } else {
            Self::I16
        }
    }
}
