//! The weights' section, which is a safetensors file.

use std::cmp::Reverse;
use std::ops::Range;

use primfuse_dialects::DType;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use super::FileError;
use super::container::ALIGNMENT;
use crate::{Error, Result, Tensor};

/// The bytes that give the length of a safetensors header.
const LENGTH_BYTES: usize = 8;

/// Where each of the named tensors lies in `section`.
pub(super) fn locate(section: &[u8], names: &[String]) -> Result<Vec<Range<usize>>, FileError> {
    let unreadable = |error| FileError::malformed(format!("its weights cannot be read: {error}"));
    let (header_bytes, metadata) = SafeTensors::read_metadata(section).map_err(unreadable)?;
    let locate = |name: &String| {
        let info = metadata.info(name).ok_or_else(|| FileError::malformed(format!("it lacks the weight {name:?}")))?;
        let (start, end) = info.data_offsets;
        let bytes = LENGTH_BYTES + header_bytes + start..LENGTH_BYTES + header_bytes + end;
        if !bytes.start.is_multiple_of(info.dtype.bitsize().div_ceil(8)) {
            return Err(FileError::malformed(format!("the weight {name:?} is not aligned")));
        }
        Ok(bytes)
    };
    names.iter().map(locate).collect()
}

/// A section that is yet to be written.
pub(super) struct Section<'t> {
    header: Vec<u8>,
    tensors: Vec<&'t Tensor>,
}

impl<'t> Section<'t> {
    pub(super) fn new(weights: impl Iterator<Item = (&'t String, &'t Tensor)>) -> Result<Self> {
        // The format allows no gaps. In this order each tensor is aligned for its dtype, and most to a cache line.
        let mut weights: Vec<_> = weights.collect();
        weights.sort_by_key(|(_, tensor)| Reverse((bytes_of(tensor) | ALIGNMENT).trailing_zeros()));
        let mut end = 0;
        let infos = weights.iter().map(|&(name, tensor)| {
            let pair = tensor.dtype().is_complex().then_some(2);
            let shape = tensor.shape().iter().map(|&extent| extent as usize).chain(pair).collect();
            let data_offsets = (end, end + bytes_of(tensor));
            end = data_offsets.1;
            (name.clone(), TensorInfo { dtype: stored_dtype(tensor.dtype()), shape, data_offsets })
        });
        let failure = |error: &dyn std::error::Error| Error::invalid(format!("cannot store the weights: {error}"));
        let metadata = Metadata::new(None, infos.collect()).map_err(|error| failure(&error))?;
        let mut text = serde_json::to_vec(&metadata).map_err(|error| failure(&error))?;
        text.resize((LENGTH_BYTES + text.len()).next_multiple_of(ALIGNMENT) - LENGTH_BYTES, b' ');
        let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        Ok(Self { header, tensors: weights.into_iter().map(|(_, tensor)| tensor).collect() })
    }

    pub(super) fn len(&self) -> usize {
        self.header.len() + self.tensors.iter().copied().map(bytes_of).sum::<usize>()
    }

    /// Hands over its [`Self::len`] bytes.
    pub(super) fn write(&self, put: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        put(&self.header)?;
        self.tensors.iter().try_for_each(|tensor| tensor.for_each_piece(put))
    }
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.geometry().numel() as usize * tensor.dtype().size()
}

/// A complex tensor is stored as its parts, along a last dimension.
fn stored_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 | DType::C64 => Dtype::F32,
        DType::F64 | DType::C128 => Dtype::F64,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F8E4M3FN => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E8M0FNU => Dtype::F8_E8M0,
    }
}
