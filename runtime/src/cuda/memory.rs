//! Device memory for this crate's own tensors, all in the order of the default stream.

use std::ptr::null_mut;

use super::context::{Context, outside_capture};
use super::{Stream, driver, is_capturing};
use crate::{Error, Result};

/// An allocation on a GPU.
pub(crate) struct DeviceMemory {
    pub address: u64,
    context: Context,
}

impl DeviceMemory {
    pub(crate) fn allocate(ordinal: u8, bytes: usize) -> Result<Self> {
        Self::in_context(Context::of(ordinal)?, bytes)
    }

    pub(super) fn in_context(context: Context, bytes: usize) -> Result<Self> {
        let (_current, mut address) = (context.enter()?, 0);
        // SAFETY: the pointer is to a live address, and the default stream is always valid.
        let status = outside_capture(|| unsafe {
            if context.has_pools {
                driver::cuMemAllocAsync(&mut address, bytes.max(1), null_mut())
            } else {
                driver::cuMemAlloc_v2(&mut address, bytes.max(1))
            }
        });
        status.describe("allocating memory").map(|()| Self { address, context })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // These calls fail once the context is lost, and its memory with it.
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: this is the allocation's only owner, and the kernels that use it were queued earlier.
        let _ = outside_capture(|| unsafe {
            if self.context.has_pools {
                driver::cuMemFreeAsync(self.address, null_mut())
            } else {
                let _ = driver::cuStreamSynchronize(null_mut());
                driver::cuMemFree_v2(self.address)
            }
        });
    }
}

fn on_gpu(ordinal: u8, activity: &str, work: impl FnOnce() -> driver::Status) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    outside_capture(work).describe(activity)
}

/// Copies `bytes` to a GPU.
///
/// # Safety
///
/// `address` must be valid on that GPU for as many bytes.
pub(crate) unsafe fn upload(ordinal: u8, address: u64, bytes: &[u8]) -> Result<()> {
    // SAFETY: the caller vouches for the address.
    let copy = || unsafe { driver::cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()) };
    on_gpu(ordinal, "copying to the GPU", copy)
}

/// Copies within a GPU.
///
/// # Safety
///
/// Both addresses must be valid on that GPU for as many bytes.
pub(crate) unsafe fn copy(ordinal: u8, to: u64, from: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller vouches for the addresses.
    on_gpu(ordinal, "copying on the GPU", || unsafe { driver::cuMemcpyDtoD_v2(to, from, bytes) })
}

/// Fills a GPU's memory with zeros.
///
/// # Safety
///
/// `address` must be valid on that GPU for as many bytes.
pub(crate) unsafe fn clear(ordinal: u8, address: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller vouches for the address.
    on_gpu(ordinal, "clearing memory", || unsafe { driver::cuMemsetD8Async(address, 0, bytes, null_mut()) })
}

/// Waits until what [`upload`], [`copy`] and [`clear`] have written can be read from any stream.
pub(crate) fn finish_uploads(ordinal: u8) -> Result<()> {
    // SAFETY: the default stream is always valid.
    on_gpu(ordinal, "copying to the GPU", || unsafe { driver::cuStreamSynchronize(null_mut()) })
}

/// Fills `bytes` from a GPU, once the work on its default stream is done.
///
/// # Safety
///
/// `address` must be valid on that GPU for as many bytes.
pub(crate) unsafe fn download(ordinal: u8, address: u64, bytes: &mut [u8]) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    // SAFETY: the caller vouches for the address.
    unsafe { driver::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, bytes.len()) }.describe("copying from the GPU")
}

/// The boolean at `address`, once the work on `stream` is done.
///
/// # Safety
///
/// The address and the stream must belong to that GPU.
pub(crate) unsafe fn read_flag(ordinal: u8, address: u64, stream: Stream) -> Result<bool> {
    let (_current, mut flag) = (Context::of(ordinal)?.enter()?, 0u8);
    // SAFETY: the caller vouches for the address and the stream, and the byte outlives the copy.
    unsafe {
        if is_capturing(stream) {
            return Err(Error::Cuda("a program with branches or loops cannot be captured in a CUDA graph".into()));
        }
        driver::cuMemcpyDtoHAsync_v2((&raw mut flag).cast(), address, 1, stream.0.cast())
            .describe("reading a condition")?;
        driver::cuStreamSynchronize(stream.0.cast()).describe("reading a condition")?;
    }
    Ok(flag != 0)
}
