//! Plain strided tensors, for the Rust API and the tools.

mod element;
mod pieces;
mod storage;

use std::fmt;
use std::ops::Range;
use std::rc::Rc;

pub use element::Element;
use primfuse_dialects::{DType, Device, Expr, Scalar, Sizes, TensorType};

use self::storage::Storage;
use crate::{Dims, Error, Geometry, Result};

/// A strided view of memory on the host or on a GPU.
///
/// Clones and views share their storage, and programs may write to it, so a tensor stays on its thread.
#[derive(Clone)]
pub struct Tensor {
    storage: Rc<Storage>,
    geometry: Geometry,
    offset: i64,
}

impl Tensor {
    /// A row-major host tensor with a copy of `elements`.
    pub fn from_slice<T: Element>(shape: &[i64], elements: &[T]) -> Result<Self> {
        let mut bytes = Vec::with_capacity(size_of_val(elements));
        elements.iter().for_each(|element| element.store(&mut bytes));
        Self::from_bytes(T::DTYPE, shape, &bytes)
    }

    /// A row-major host tensor with a copy of `bytes`, which are in this machine's byte order.
    pub fn from_bytes(dtype: DType, shape: &[i64], bytes: &[u8]) -> Result<Self> {
        let geometry = Geometry::contiguous(dtype, Device::Cpu, shape);
        check_length(&geometry, bytes)?;
        let tensor = Self::empty(&geometry)?;
        tensor.storage.write(0, bytes)?;
        Ok(tensor)
    }

    /// A tensor in fresh storage, with unspecified elements.
    pub fn empty(geometry: &Geometry) -> Result<Self> {
        let storage = Storage::allocate(geometry.device, span_bytes(geometry)?)?;
        Ok(Self { storage: storage.into(), geometry: geometry.clone(), offset: 0 })
    }

    /// A tensor of the type `ty` under the hints of `sizes`, in fresh storage, with unspecified elements.
    pub fn of_type(ty: &TensorType, sizes: &Sizes) -> Result<Self> {
        let hints = |exprs: &[Expr]| exprs.iter().map(|expr| sizes.hint(expr)).collect::<Dims>();
        let mut geometry = Geometry::contiguous(ty.dtype, ty.device, &hints(&ty.shape));
        let mut offset = 0;
        if let Some(layout) = &ty.layout {
            (geometry.strides, offset) = (hints(&layout.strides), sizes.hint(&layout.offset));
        }
        let storage = Geometry::contiguous(ty.dtype, ty.device, &[offset.saturating_add(geometry.span())]);
        Self::empty(&storage)?.as_strided(&geometry.shape, &geometry.strides, offset)
    }

    /// A tensor in the caller's memory, whose first element is at `address`.
    ///
    /// # Safety
    ///
    /// The memory must be aligned for the dtype, and valid for the geometry's span on its device while this tensor or
    /// a view of it lives. Nothing else may write to it during a call that uses it, nor read it if the call writes.
    pub unsafe fn from_raw(geometry: &Geometry, address: u64) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let storage = unsafe { Storage::borrowed(geometry.device, address, span_bytes(geometry)?) };
        Ok(Self { storage: storage.into(), geometry: geometry.clone(), offset: 0 })
    }

    /// Another view of this storage, whose first element lies `offset` elements after this tensor's.
    pub fn as_strided(&self, shape: &[i64], strides: &[i64], offset: i64) -> Result<Self> {
        self.view(Geometry { shape: shape.into(), strides: strides.into(), ..self.geometry }, offset)
    }

    /// As [`as_strided`](Self::as_strided), for any dtype. `offset` counts elements of the narrower of the two.
    pub(crate) fn view(&self, geometry: Geometry, offset: i64) -> Result<Self> {
        let [own, size] = [self.dtype(), geometry.dtype].map(|dtype| dtype.size() as i64);
        let start = self.offset.saturating_mul(own).saturating_add(offset.saturating_mul(own.min(size)));
        if start % size != 0 {
            return Err(Error::invalid(format!("{geometry} cannot start at byte {start} of its storage")));
        }
        let (span, offset) = (span_bytes(&geometry)?, start / size);
        let end = (start as usize).saturating_add(span);
        if offset < 0 || (span > 0 && end > self.storage.bytes) {
            return Err(Error::invalid(format!("{geometry} at offset {offset} lies outside its storage")));
        }
        Ok(Self { storage: self.storage.clone(), geometry, offset })
    }

    /// The whole storage, as one row.
    pub fn whole_storage(&self) -> Self {
        let length = (self.storage.bytes / self.dtype().size()) as i64;
        let geometry = Geometry::contiguous(self.dtype(), self.device(), &[length]);
        Self { storage: self.storage.clone(), geometry, offset: 0 }
    }

    /// The dtype, device, shape and strides.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.geometry.dtype
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        self.geometry.device
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[i64] {
        &self.geometry.shape
    }

    /// The stride of each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        &self.geometry.strides
    }

    /// The position of the first element in the storage.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The address of the first element, on the tensor's device.
    pub fn address(&self) -> u64 {
        self.storage.address.wrapping_add(self.start() as u64)
    }

    /// The addresses of the whole storage.
    pub fn storage(&self) -> Range<u64> {
        self.storage.address..self.storage.address + self.storage.bytes as u64
    }

    /// A copy on `device` of the whole storage, viewed in the same way.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let mut bytes = zeros(self.storage.bytes)?;
        self.storage.read(0, &mut bytes)?;
        let storage = Storage::allocate(device, bytes.len())?;
        storage.write(0, &bytes)?;
        Ok(Self {
            storage: storage.into(),
            geometry: Geometry { device, ..self.geometry.clone() },
            offset: self.offset,
        })
    }

    /// The elements, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if self.dtype() != T::DTYPE {
            return Err(Error::invalid(format!("cannot read {} as {}", self.geometry, T::DTYPE)));
        }
        Ok(self.to_bytes()?.chunks(T::DTYPE.size()).map(T::load).collect())
    }

    /// The elements in row-major order, whatever their dtype. A complex one gives its two parts.
    pub fn to_scalars(&self) -> Result<Vec<Scalar>> {
        Ok(self.to_bits()?.into_iter().map(|bits| Scalar::from_bits(bits, self.dtype())).collect())
    }

    /// The bytes of the elements, in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (span, size) = (self.read_span()?, self.dtype().size());
        if self.is_contiguous() {
            return Ok(span);
        }
        let mut bytes = zeros((self.geometry.numel() as usize).saturating_mul(size))?;
        for (element, position) in bytes.chunks_mut(size).zip(self.positions()) {
            element.copy_from_slice(&span[position * size..][..size]);
        }
        Ok(bytes)
    }

    /// Overwrites the elements with those of `source`, which has the same dtype and shape.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        if (self.dtype(), self.shape()) != (source.dtype(), source.shape()) {
            return Err(Error::invalid(format!("cannot copy {} into {}", source.geometry, self.geometry)));
        }
        self.write_bytes(&source.to_bytes()?)
    }

    /// Overwrites the elements, in row-major order, with `values` cast to the tensor's dtype. A complex one takes two.
    pub fn write_scalars(&self, values: impl IntoIterator<Item = Scalar>) -> Result<()> {
        let mut elements = reserve(self.geometry.numel() as usize)?;
        elements.extend(values.into_iter().map(|value| value.to_bits(self.dtype())));
        self.write_bits(&elements)
    }

    /// The bits that store each element, in row-major order.
    pub(crate) fn to_bits(&self) -> Result<Vec<u64>> {
        let widen = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        Ok(self.to_bytes()?.chunks(self.dtype().part().size()).map(widen).collect())
    }

    pub(crate) fn write_bits(&self, elements: &[u64]) -> Result<()> {
        let (mut bytes, size) = (Vec::new(), self.dtype().part().size());
        elements.iter().for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..size]));
        self.write_bytes(&bytes)
    }

    fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        check_length(&self.geometry, bytes)?;
        if self.is_contiguous() {
            return self.storage.write(self.start(), bytes);
        }
        let (mut span, size) = (self.read_span()?, self.dtype().size());
        for (element, position) in bytes.chunks(size).zip(self.positions()) {
            span[position * size..][..size].copy_from_slice(element);
        }
        self.storage.write(self.start(), &span)
    }

    fn read_span(&self) -> Result<Vec<u8>> {
        let mut span = zeros(span_bytes(&self.geometry)?)?;
        self.storage.read(self.start(), &mut span)?;
        Ok(span)
    }

    /// How far each element lies from the first, in row-major order.
    fn positions(&self) -> impl Iterator<Item = usize> {
        (0..self.geometry.numel()).map(|mut flat| {
            let mut position = 0;
            for (extent, stride) in self.shape().iter().zip(self.strides()).rev() {
                position += flat % extent * stride;
                flat /= extent;
            }
            position as usize
        })
    }

    fn is_contiguous(&self) -> bool {
        self.geometry == Geometry::contiguous(self.dtype(), self.device(), self.shape())
    }

    /// The position of the first element in the storage, in bytes.
    fn start(&self) -> usize {
        (self.offset as usize).saturating_mul(self.dtype().size())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.geometry)
    }
}

fn span_bytes(geometry: &Geometry) -> Result<usize> {
    let Geometry { shape, strides, .. } = geometry;
    if shape.len() != strides.len() || shape.iter().chain(strides).any(|&size| size < 0) {
        return Err(Error::invalid(format!("no tensor has the shape {shape:?} and the strides {strides:?}")));
    }
    Ok((geometry.span() as usize).saturating_mul(geometry.dtype.size()))
}

fn check_length(geometry: &Geometry, bytes: &[u8]) -> Result<()> {
    let (expected, size) = (geometry.numel(), geometry.dtype.size());
    if expected.saturating_mul(size as i64) != bytes.len() as i64 {
        return Err(Error::invalid(format!("{geometry} has {expected} elements, not {}", bytes.len() / size)));
    }
    Ok(())
}

/// An empty vector with room for `length` items, or an error where `with_capacity` would abort the process.
fn reserve<T>(length: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(length).map_err(|_| Error::OutOfMemory(length.saturating_mul(size_of::<T>())))?;
    Ok(items)
}

/// A vector of zeros, or an error if there is no memory for it.
pub(crate) fn zeros<T: Clone + Default>(length: usize) -> Result<Vec<T>> {
    let mut items = reserve(length)?;
    items.resize(length, T::default());
    Ok(items)
}
