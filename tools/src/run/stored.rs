//! Reading one tensor of a `.npy` or `.safetensors` file: first the header, and then only that tensor's bytes.

use std::error::Error;
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use npyz::{Endianness, NpyHeader, Order};
use primfuse::ir::{DType, Device, limits};
use primfuse::runtime::{Geometry, Tensor};
use safetensors::SafeTensorError;
use safetensors::tensor::Metadata;

use super::files::{DTYPES, FileResult};
use crate::failure::some_of;
use crate::{Failure, Result};

/// All that version 1 of the format allows. Only records need more.
const MAX_NPY_HEADER_BYTES: u64 = u16::MAX as u64;
/// A plain header opens two. Its parser takes time exponential in their depth.
const MAX_NPY_BRACKETS: usize = 4;
/// The format's own limit.
const MAX_SAFETENSORS_HEADER_BYTES: u64 = 100_000_000;

/// A tensor whose type is known, and whose elements are still in its file.
pub(crate) struct StoredTensor {
    path: PathBuf,
    name: String,
    header: Header,
    /// The whole file, if it is a pipe or the like, which can be read only once.
    contents: Option<Vec<u8>>,
}

struct Header {
    dtype: DType,
    shape: Vec<i64>,
    start: u64,
    bytes: u64,
    is_big_endian: bool,
    is_column_major: bool,
}

#[derive(Clone, Copy)]
enum Format {
    Npy { length_bytes: usize },
    Safetensors,
}

impl StoredTensor {
    /// Finds the tensor in a file of either format. Of several, it is the one called `name`.
    pub(crate) fn open(path: &Path, name: &str) -> Result<Self> {
        let (header, contents) = read_header(path, name).map_err(|error| unreadable(path, name, &*error))?;
        Ok(Self { path: path.into(), name: name.into(), header, contents })
    }

    pub(super) fn dtype(&self) -> DType {
        self.header.dtype
    }

    pub(super) fn shape(&self) -> &[i64] {
        &self.header.shape
    }

    pub(crate) fn read(&self) -> Result<Tensor> {
        self.elements().map_err(|error| unreadable(&self.path, &self.name, &*error))
    }

    fn elements(&self) -> FileResult<Tensor> {
        let Header { dtype, ref shape, start, bytes, is_big_endian, is_column_major } = self.header;
        let mut bytes = match &self.contents {
            Some(contents) => read_part(&mut Cursor::new(contents), start, bytes)?,
            None => read_part(&mut File::open(&self.path)?, start, bytes)?,
        };
        if is_big_endian {
            bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        if !is_column_major {
            return Ok(Tensor::from_bytes(dtype, shape, &bytes)?);
        }
        let reversed = |dims: &[i64]| dims.iter().rev().copied().collect::<Vec<_>>();
        let transposed = Tensor::from_bytes(dtype, &reversed(shape), &bytes)?;
        Ok(transposed.as_strided(shape, &reversed(transposed.strides()), 0)?)
    }
}

fn unreadable(path: &Path, name: &str, error: &dyn Error) -> Failure {
    Failure::in_file(path, format!("cannot read input `{name}`: {error}"))
}

/// The header, and the file's contents unless it can be read again.
fn read_header(path: &Path, name: &str) -> FileResult<(Header, Option<Vec<u8>>)> {
    let (mut file, mut contents) = (File::open(path)?, Vec::new());
    (&file).take(9).read_to_end(&mut contents)?;
    let format = match contents[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', version, ..] => {
            Format::Npy { length_bytes: if version < 2 { 2 } else { 4 } }
        }
        [_, _, _, _, _, _, _, _, b'{'] => Format::Safetensors,
        _ => return Err("it is neither a .npy nor a .safetensors file".into()),
    };
    if file.metadata()?.is_file() {
        return Ok((format.header(&mut file, name)?, None));
    }
    file.read_to_end(&mut contents)?;
    Ok((format.header(&mut Cursor::new(&contents), name)?, Some(contents)))
}

impl Format {
    fn header(self, file: &mut (impl Read + Seek), name: &str) -> FileResult<Header> {
        match self {
            Self::Npy { length_bytes } => npy_header(file, length_bytes),
            Self::Safetensors => safetensors_header(file, name),
        }
    }
}

fn npy_header(file: &mut (impl Read + Seek), length_bytes: usize) -> FileResult<Header> {
    const MAGIC_AND_VERSION: u64 = 8;
    let length = header_length(file, MAGIC_AND_VERSION, length_bytes, MAX_NPY_HEADER_BYTES)?;
    let text_start = MAGIC_AND_VERSION + length_bytes as u64;
    let (start, header) = (text_start + length, read_part(file, 0, text_start + length)?);
    let text = &header[text_start as usize..];
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > MAX_NPY_BRACKETS {
        return Err(if text.contains(&b'[') { "its elements are records" } else { "its header is malformed" }.into());
    }
    let header = NpyHeader::from_reader(&header[..])?;
    let npyz::DType::Plain(element) = header.dtype() else { return Err("its elements are records".into()) };
    let matches = |(dtype, _, kind): &&(DType, _, _)| {
        *kind == Some(element.type_char()) && dtype.size() as u64 == element.size_field()
    };
    let &(dtype, ..) = DTYPES.iter().find(matches).ok_or_else(|| format!("the dtype `{element}` is not supported"))?;
    let geometry = Geometry::contiguous(dtype, Device::Cpu, &checked_shape(header.shape())?);
    let (elements, bytes) = (geometry.numel() as u64, file.seek(SeekFrom::End(0))?.saturating_sub(start));
    if bytes != elements * dtype.size() as u64 {
        return Err(format!("{geometry} has {elements} elements, not {}", bytes / dtype.size() as u64).into());
    }
    let (is_big_endian, is_column_major) = (element.endianness() == Endianness::Big, header.order() != Order::C);
    Ok(Header { dtype, shape: geometry.shape.to_vec(), start, bytes, is_big_endian, is_column_major })
}

fn safetensors_header(file: &mut (impl Read + Seek), name: &str) -> FileResult<Header> {
    const LENGTH_BYTES: u64 = 8;
    let length = header_length(file, 0, LENGTH_BYTES as usize, MAX_SAFETENSORS_HEADER_BYTES)?;
    let metadata: Metadata = serde_json::from_slice(&read_part(file, LENGTH_BYTES, length)?)
        .map_err(SafeTensorError::InvalidHeaderDeserialization)?;
    let data_start = LENGTH_BYTES + length;
    if file.seek(SeekFrom::End(0))?.checked_sub(data_start) != Some(metadata.data_len() as u64) {
        return Err(SafeTensorError::MetadataIncompleteBuffer.into());
    }
    let only = || if let [only] = &metadata.offset_keys()[..] { metadata.info(only) } else { None };
    let info = metadata.info(name).or_else(only).ok_or_else(|| {
        let mut names = metadata.offset_keys();
        names.sort_unstable();
        format!("the tensors in the file are called {}", some_of(&names))
    })?;
    let known = DTYPES.iter().find(|(_, own, _)| *own == info.dtype);
    let &(dtype, ..) = known.ok_or_else(|| format!("the dtype {} is not supported", info.dtype))?;
    let shape = checked_shape(&info.shape.iter().map(|&extent| extent as u64).collect::<Vec<_>>())?;
    let (start, bytes) = (data_start + info.data_offsets.0 as u64, (info.data_offsets.1 - info.data_offsets.0) as u64);
    Ok(Header { dtype, shape, start, bytes, is_big_endian: false, is_column_major: false })
}

/// The little-endian integer of `bytes` bytes at `start`.
fn header_length(file: &mut (impl Read + Seek), start: u64, bytes: usize, limit: u64) -> FileResult<u64> {
    let length = read_part(file, start, bytes as u64)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
    if length > limit {
        return Err(format!("its header claims {length} bytes, and may have at most {limit}").into());
    }
    Ok(length)
}

fn checked_shape(shape: &[u64]) -> FileResult<Vec<i64>> {
    if shape.len() > limits::RANK {
        return Err(format!("a tensor has at most {} dimensions", limits::RANK).into());
    }
    if shape.iter().fold(1, |elements: u64, &extent| elements.saturating_mul(extent.max(1))) > limits::ELEMENTS as u64 {
        return Err(format!("the shape {shape:?} has more than 2^48 elements").into());
    }
    Ok(shape.iter().map(|&extent| extent as i64).collect())
}

fn read_part(file: &mut (impl Read + Seek), start: u64, bytes: u64) -> FileResult<Vec<u8>> {
    let mut part = Vec::new();
    part.try_reserve_exact(bytes as usize).map_err(|_| primfuse::runtime::Error::OutOfMemory(bytes as usize))?;
    file.seek(SeekFrom::Start(start))?;
    if file.take(bytes).read_to_end(&mut part)? as u64 != bytes {
        return Err("it ends too soon".into());
    }
    Ok(part)
}
