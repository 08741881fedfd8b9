//! Integers that stand for elements, and compare as those are to be ordered.

use primfuse_dialects::limits;

use super::{Found, along, last};
use crate::refs::prelude::*;

/// Turns a float's bits into an integer of the same order, and back.
fn flip_negatives(bits: Val) -> Val {
    let magnitude = if bits.dtype() == DType::I32 { i32::MAX.into() } else { i64::MAX };
    bits.lt(0).select(bits ^ magnitude, bits)
}

/// The largest comes first. NaN is larger than any number, and -0 smaller than 0. Only an `i32` or `i64` can have the lowest
/// key of its dtype.
pub(super) fn keys(x: Val, descending: bool) -> Result<Val> {
    let of_float = |dtype: DType, bits: DType| {
        let (x, nan) = (x.to(dtype), Scalar::Float(f64::NAN).to_bits(dtype) as i64);
        flip_negatives(x.bitcast(bits)).replace_where(x.is_nan(), nan)
    };
    let keys = match x.dtype() {
        DType::F16 | DType::BF16 | DType::F32 => of_float(DType::F32, DType::I32),
        DType::F64 => of_float(DType::F64, DType::I64),
        DType::U8 | DType::I8 | DType::I16 | DType::I32 => x.to(DType::I32),
        DType::I64 => x,
        other => return Err(Error::unsupported(format!("its ref does not order {other}"))),
    };
    Ok(if descending { keys } else { !keys })
}

/// As [`keys`], with the two zeros equal.
pub(super) fn stable_keys(x: Val, descending: bool) -> Result<Val> {
    keys(if x.dtype().is_float() { x.replace_where(widened(x).eq(0), 0) } else { x }, descending)
}

/// The elements that have these [`keys`]. A NaN has lost its sign and its payload.
pub(super) fn elements_of(keys: Val, dtype: DType, descending: bool) -> Val {
    let keys = if descending { keys } else { !keys };
    let float = if keys.dtype() == DType::I32 { DType::F32 } else { DType::F64 };
    if dtype.is_float() { flip_negatives(keys).bitcast(float) } else { keys }.to(dtype)
}

/// Keys of 64 bits that all differ: those of 32, with ties broken by `positions`.
pub(super) fn distinct<'b>(keys: Val<'b>, positions: Val<'b>) -> Val<'b> {
    (keys.to(DType::I64) << 32) | (positions ^ 0xffff_ffff_i64)
}

/// The positions that [`distinct`] has put into `keys`.
pub(super) fn positions_in(keys: Val) -> Val {
    !keys & 0xffff_ffff_i64
}

/// What a network sorts in place of a row's elements: their keys, of which the smallest now comes first.
///
/// A *tagged* code ends with its element's position, and with a bit that tells a -0 from the 0 whose key it has.
#[derive(Clone, Copy)]
pub(super) struct Codes {
    dtype: DType,
    descending: bool,
    is_tagged: bool,
}

const TAG_BITS: i64 = limits::SORTED.ilog2() as i64 + 1;

impl Codes {
    /// `None` if a key leaves no room for a tag.
    pub fn new(dtype: DType, descending: bool, is_tagged: bool) -> Option<Self> {
        (!is_tagged || dtype.size() <= 4).then_some(Self { dtype, descending, is_tagged })
    }

    /// The last bits of a 16-bit float's key say nothing, so its tag takes their place.
    fn spare_bits(self) -> i64 {
        if self.dtype.is_half() { TAG_BITS } else { 0 }
    }

    /// The codes of each row of `x`, in order.
    pub fn sorted(self, x: Val) -> Result<Val> {
        if !self.is_tagged {
            return Ok((!keys(x, self.descending)?).sort(last(x)));
        }
        let dtype = if self.dtype.size() <= 2 { DType::I32 } else { DType::I64 };
        let mut tags = along(x).to(dtype) << 1;
        if self.dtype.is_float() {
            tags = tags | x.to(DType::F32).bitcast(DType::I32).eq(i64::from(i32::MIN)).to(dtype);
        }
        let keys = !stable_keys(x, self.descending)? >> self.spare_bits();
        Ok((keys.to(dtype) << TAG_BITS | tags).sort(last(x)))
    }

    /// The elements that have these `codes`.
    pub fn elements(self, codes: Val) -> Val {
        if !self.is_tagged {
            return elements_of(!codes, self.dtype, self.descending);
        }
        let keys = (codes >> TAG_BITS).to(DType::I32) << self.spare_bits();
        // A 16-bit float ends with zeros, which are ones in a negative code.
        let keys = keys | (keys >> 31 & ((1 << self.spare_bits()) - 1));
        let elements = elements_of(!keys, self.dtype, self.descending);
        if self.dtype.is_float() { elements.replace_where((codes & 1).ne(0), -0.0) } else { elements }
    }

    /// The same, and their positions if the codes tell them.
    pub fn decoded(self, codes: Val) -> Found {
        [Some(self.elements(codes)), self.is_tagged.then(|| (codes >> 1 & (limits::SORTED - 1)).to(DType::I64))]
    }
}
