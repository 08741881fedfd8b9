//! One element's value, and how each dtype rounds and stores it.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

use crate::float8::e8m0;
use crate::{DType, Float8};

/// A number. Equality is by bits, so NaN equals itself and the two zeros differ.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// A `bool`.
    Bool(bool),
    /// A value of any integer type.
    Int(i64),
    /// A value of any floating-point type, or of a complex type with no imaginary part.
    Float(f64),
}

impl Scalar {
    /// The nearest `f64`.
    #[inline]
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.as_i64() as f64,
        }
    }

    /// The value as an integer, truncated and saturated.
    #[inline]
    pub fn as_i64(self) -> i64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Whether the value is not zero.
    pub fn as_bool(self) -> bool {
        self.as_f64() != 0.0
    }

    /// Converts as PyTorch does: integers wrap, and floats of 8 or 16 bits round by way of `f32`.
    pub fn cast(self, dtype: DType) -> Self {
        Self::from_bits(self.to_bits(dtype), dtype)
    }

    /// The bits that store this value as `dtype`, in the low `dtype.size()` bytes; if that is complex, as one part.
    #[inline]
    pub fn to_bits(self, dtype: DType) -> u64 {
        let single = || match self {
            Self::Float(value) => value as f32,
            _ => self.as_i64() as f32,
        };
        match dtype {
            DType::Bool => self.as_bool().into(),
            DType::F16 => f16::from_f32(single()).to_bits().into(),
            DType::BF16 => bf16::from_f32(single()).to_bits().into(),
            DType::F32 | DType::C64 => single().to_bits().into(),
            DType::F64 | DType::C128 => self.as_f64().to_bits(),
            DType::F8E4M3FN => Float8::E4M3FN.encode(single()).into(),
            DType::F8E5M2 => Float8::E5M2.encode(single()).into(),
            DType::F8E8M0FNU => e8m0::encode(single()).into(),
            DType::U64 => match self {
                Self::Float(value) if value > 0.0 => value as u64,
                _ => self.as_i64() as u64,
            },
            DType::U8 | DType::U16 | DType::U32 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                self.as_i64() as u64 & (u64::MAX >> (64 - 8 * dtype.size()))
            }
        }
    }

    /// The value that the low `dtype.size()` bytes of `bits` store.
    #[inline]
    pub fn from_bits(bits: u64, dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool(bits as u8 != 0),
            DType::U8 => Self::Int((bits as u8).into()),
            DType::I8 => Self::Int((bits as i8).into()),
            DType::I16 => Self::Int((bits as i16).into()),
            DType::I32 => Self::Int((bits as i32).into()),
            DType::U16 => Self::Int((bits as u16).into()),
            DType::U32 => Self::Int((bits as u32).into()),
            DType::I64 | DType::U64 => Self::Int(bits as i64),
            DType::F8E4M3FN => Self::Float(Float8::E4M3FN.decode(bits as u8)),
            DType::F8E5M2 => Self::Float(Float8::E5M2.decode(bits as u8)),
            DType::F8E8M0FNU => Self::Float(e8m0::decode(bits as u8)),
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 | DType::C64 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 | DType::C128 => Self::Float(f64::from_bits(bits)),
        }
    }

    /// The value that nothing of `dtype` is below: minus infinity for floats.
    pub fn lowest(dtype: DType) -> Self {
        dtype.int_range().map_or(Self::Float(f64::NEG_INFINITY), |(low, _)| Self::Int(low as i64).cast(dtype))
    }

    /// The value that nothing of `dtype` is above: infinity for floats.
    pub fn highest(dtype: DType) -> Self {
        dtype.int_range().map_or(Self::Float(f64::INFINITY), |(_, high)| Self::Int(high as i64).cast(dtype))
    }

    /// The largest finite value of a floating-point dtype, whose code is the one before that of an overflow.
    pub fn largest_finite(dtype: DType) -> f64 {
        Self::from_bits(Self::Float(f64::INFINITY).to_bits(dtype) - 1, dtype).as_f64()
    }

    fn key(self) -> (u8, u64) {
        match self {
            Self::Bool(value) => (0, value.into()),
            Self::Int(value) => (1, value as u64),
            Self::Float(value) if value.is_nan() => (2, f64::NAN.to_bits()),
            Self::Float(value) => (2, value.to_bits()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if value.is_nan() => write!(f, "nan"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}
