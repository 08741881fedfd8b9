//! The memory behind a tensor.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use primfuse_dialects::Device;

use crate::cuda::{self, DeviceMemory};
use crate::{Error, Result};

/// Vector loads are fastest when they stay inside one cache line.
const CACHE_LINE: usize = 64;

/// Bytes on some device. They are only ever copied in and out, so no reference to them outlives a call.
pub(super) struct Storage {
    pub device: Device,
    pub address: u64,
    pub bytes: usize,
    _owner: Owner,
}

/// What frees the memory.
enum Owner {
    Host { _memory: HostMemory },
    Device { _memory: DeviceMemory },
    Caller,
}

struct HostMemory(NonNull<u8>, Layout);

impl HostMemory {
    fn zeroed(bytes: usize) -> Option<Self> {
        // With so little alignment the allocator hands out fresh pages without clearing them again.
        let layout = Layout::from_size_align(bytes.checked_add(CACHE_LINE)?, 1).ok()?;
        // SAFETY: the size is not zero.
        Some(Self(NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?, layout))
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: this pointer was allocated with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
    }
}

impl Storage {
    pub(super) fn allocate(device: Device, bytes: usize) -> Result<Self> {
        let (address, owner) = match device {
            Device::Cpu => {
                let memory = HostMemory::zeroed(bytes).ok_or(Error::OutOfMemory(bytes))?;
                let address = memory.0.as_ptr().expose_provenance().next_multiple_of(CACHE_LINE);
                (address as u64, Owner::Host { _memory: memory })
            }
            Device::Cuda(ordinal) => {
                let memory = DeviceMemory::allocate(ordinal, bytes)?;
                (memory.address, Owner::Device { _memory: memory })
            }
        };
        Ok(Self { device, address, bytes, _owner: owner })
    }

    /// # Safety
    ///
    /// See [`Tensor::from_raw`](super::Tensor::from_raw).
    pub(super) unsafe fn borrowed(device: Device, address: u64, bytes: usize) -> Self {
        Self { device, address, bytes, _owner: Owner::Caller }
    }

    /// Fills `bytes` from position `start` on.
    pub(super) fn read(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let Some(address) = self.locate(start, bytes.len())? else { return Ok(()) };
        // SAFETY: the range lies inside the storage, which no reference points into.
        unsafe {
            match self.device {
                Device::Cpu => bytes.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, bytes.len()),
                Device::Cuda(ordinal) => cuda::download(ordinal, address, bytes)?,
            }
        }
        Ok(())
    }

    /// Stores `bytes` from position `start` on.
    pub(super) fn write(&self, start: usize, bytes: &[u8]) -> Result<()> {
        let Some(address) = self.locate(start, bytes.len())? else { return Ok(()) };
        // SAFETY: the range lies inside the storage, which no reference points into and no other thread holds.
        unsafe {
            match self.device {
                Device::Cpu => bytes.as_ptr().copy_to_nonoverlapping(address as *mut u8, bytes.len()),
                Device::Cuda(ordinal) => cuda::upload(ordinal, address, bytes)?,
            }
        }
        Ok(())
    }

    /// The address of a range, or `None` if it is empty.
    fn locate(&self, start: usize, length: usize) -> Result<Option<u64>> {
        if length > 0 && start.saturating_add(length) > self.bytes {
            return Err(Error::invalid("a tensor lies outside its storage"));
        }
        Ok((length > 0).then(|| self.address + start as u64))
    }
}
