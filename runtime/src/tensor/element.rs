//! The Rust types of elements.

use half::{bf16, f16};
use primfuse_dialects::DType;

/// A Rust type that stands for a [`DType`].
pub trait Element: Copy {
    /// The dtype.
    const DTYPE: DType;

    /// Appends the bytes that store this value.
    fn store(self, bytes: &mut Vec<u8>);

    /// The value that `DTYPE.size()` bytes store.
    fn load(bytes: &[u8]) -> Self;
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    fn store(self, bytes: &mut Vec<u8>) {
        bytes.push(self.into());
    }

    fn load(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

macro_rules! numbers {
    ($($number:ident $dtype:ident),*) => {$(
        impl Element for $number {
            const DTYPE: DType = DType::$dtype;

            fn store(self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_ne_bytes());
            }

            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(std::array::from_fn(|at| bytes[at]))
            }
        }
    )*};
}

numbers!(u8 U8, u16 U16, u32 U32, u64 U64, i8 I8, i16 I16, i32 I32, i64 I64, f16 F16, bf16 BF16, f32 F32, f64 F64);
