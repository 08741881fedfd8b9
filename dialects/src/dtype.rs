//! Element types.

use crate::Float8;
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
        /// 16-bit unsigned integer: a storage type.
        U16 "u16",
        /// 32-bit unsigned integer: a storage type.
        U32 "u32",
        /// 64-bit unsigned integer: a storage type. A [`Scalar`](crate::Scalar) holds the `i64` of the same bits.
        U64 "u64",
        /// A storage type with 4 bits of exponent and 3 of mantissa. It has no infinity, and overflows to NaN.
        F8E4M3FN "f8e4m3fn",
        /// A storage type with 5 bits of exponent and 2 of mantissa.
        F8E5M2 "f8e5m2",
        /// A storage type for the powers of two from 2^-127 to 2^127, and NaN. It has no sign and no zero.
        F8E8M0FNU "f8e8m0fnu",
        /// A complex number, as two `f32` with the real part first. Only programs have it: kernels work on the parts.
        C64 "c64",
        /// A complex number, as two `f64`.
        C128 "c128",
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
    /// Pairs of floats.
    Complex,
}

impl DType {
    /// The dtypes that PyTorch's ops take in general. It has kernels of only some ops for each of the others.
    pub const GENERAL: &[Self] = Self::ALL.split_at(Self::U16 as usize).0;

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
            9 => Self::C64,
            10 => Self::C128,
            11 => Self::Bool,
            15 => Self::BF16,
            23 => Self::F8E5M2,
            24 => Self::F8E4M3FN,
            27 => Self::U16,
            28 => Self::U32,
            29 => Self::U64,
            44 => Self::F8E8M0FNU,
            _ => return None,
        })
    }

    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3FN | Self::F8E5M2 | Self::F8E8M0FNU => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    /// The kind of number.
    pub fn category(self) -> Category {
        match self {
            Self::Bool => Category::Bool,
            Self::C64 | Self::C128 => Category::Complex,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::I8 | Self::I16 | Self::I32 | Self::I64 => {
                Category::Int
            }
            Self::F8E4M3FN | Self::F8E5M2 | Self::F8E8M0FNU | Self::F16 | Self::BF16 | Self::F32 | Self::F64 => {
                Category::Float
            }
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

    /// Whether this is a complex type.
    pub fn is_complex(self) -> bool {
        self.category() == Category::Complex
    }

    /// Whether this is a floating-point or a complex type.
    pub fn is_inexact(self) -> bool {
        self.category() >= Category::Float
    }

    /// The type of each part of a complex number. Any other type is its own.
    pub fn part(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            real => real,
        }
    }

    /// The complex type that a value of this one promotes to.
    pub fn complex(self) -> Self {
        if self.part() == Self::F64 { Self::C128 } else { Self::C64 }
    }

    /// Whether this is `f16` or `bf16`.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a float of 8 bits.
    pub fn is_float8(self) -> bool {
        self.is_float() && self.size() == 1
    }

    /// Whether this is an integer type with no negative values.
    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this type has no arithmetic: its values only convert, select and bitcast.
    pub fn is_storage(self) -> bool {
        self.computed_as() != self
    }

    /// The type in which arithmetic on this one is done. For `u64` it keeps the bits, but not the order.
    pub fn computed_as(self) -> Self {
        match self {
            Self::F8E4M3FN | Self::F8E5M2 | Self::F8E8M0FNU | Self::F16 | Self::BF16 => Self::F32,
            Self::U16 => Self::I32,
            Self::U32 | Self::U64 => Self::I64,
            Self::Bool | Self::U8 | Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::F32 | Self::F64 => self,
            Self::C64 | Self::C128 => self,
        }
    }

    /// The integer type with arithmetic that holds the bits of an element, or of one of its parts.
    pub fn bits(self) -> Self {
        [Self::I8, Self::I16, Self::I32, Self::I64][self.part().size().ilog2() as usize]
    }

    /// The format of a signed float of 8 bits.
    pub fn float8(self) -> Option<Float8> {
        match self {
            Self::F8E4M3FN => Some(Float8::E4M3FN),
            Self::F8E5M2 => Some(Float8::E5M2),
            _ => None,
        }
    }

    /// The smallest and largest value of an integer type or `bool`.
    pub fn int_range(self) -> Option<(i128, i128)> {
        let values = 1 << (8 * self.size());
        match self.category() {
            Category::Bool => Some((0, 1)),
            Category::Int if self.is_unsigned() => Some((0, values - 1)),
            Category::Int => Some((-values / 2, values / 2 - 1)),
            Category::Float | Category::Complex => None,
        }
    }

    /// The significant bits of a float's normal numbers, and the bits of its exponent.
    pub fn float_bits(self) -> Option<(u32, u32)> {
        match self {
            Self::F8E4M3FN => Some((4, 4)),
            Self::F8E5M2 => Some((3, 5)),
            Self::F8E8M0FNU => Some((1, 8)),
            Self::F16 => Some((11, 5)),
            Self::BF16 => Some((8, 8)),
            Self::F32 => Some((24, 8)),
            Self::F64 => Some((53, 11)),
            Self::Bool | Self::U8 | Self::U16 | Self::U32 | Self::U64 => None,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::C64 | Self::C128 => None,
        }
    }

    /// Whether every value of this type survives a conversion to `other`.
    pub fn fits_in(self, other: Self) -> bool {
        match ((self.int_range(), self.float_bits()), (other.int_range(), other.float_bits())) {
            _ if self == other || other.is_float8() => self == other,
            _ if other.is_complex() => self.part().fits_in(other.part()),
            ((Some((low, high)), _), (Some((other_low, other_high)), _)) => other_low <= low && high <= other_high,
            ((Some((_, high)), _), (_, Some((digits, _)))) => high < 1 << digits,
            ((_, Some(own)), (_, Some(wider))) => own.0 <= wider.0 && own.1 <= wider.1,
            _ => false,
        }
    }

    /// PyTorch's `promote_types`. Where that refuses a pair, this is a dtype that holds both as well as any does.
    pub fn promote(self, other: Self) -> Self {
        if self.is_complex() || other.is_complex() {
            self.part().promote(other.part()).complex()
        } else if self.category() != other.category() {
            std::cmp::max_by_key(self, other, |dtype| dtype.category())
        } else if self.fits_in(other) {
            other
        } else if other.fits_in(self) {
            self
        } else if self.is_float() {
            Self::F32
        } else {
            [Self::I16, Self::I32]
                .into_iter()
                .find(|&wide| self.fits_in(wide) && other.fits_in(wide))
                .unwrap_or(Self::I64)
        }
    }
}
