//! Device memory for this crate's own tensors, all in the order of the default stream.

use cudarc::driver::result;

use super::context::{Context, Describe, outside_capture};
use crate::Result;

/// An allocation on a GPU.
pub(crate) struct DeviceMemory {
    pub address: u64,
    context: Context,
}

impl DeviceMemory {
    pub(crate) fn allocate(ordinal: u8, bytes: usize) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let _current = context.enter()?;
        // SAFETY: the default stream is always valid.
        let address = outside_capture(|| unsafe { result::malloc_async(result::stream::null(), bytes.max(1)) });
        Ok(Self { address: address.describe("allocating memory")?, context })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // Both calls fail once the context is lost, and its memory with it.
        if let Ok(_current) = self.context.enter() {
            // SAFETY: this is the allocation's only owner, and the kernels that use it were queued earlier.
            let _ = outside_capture(|| unsafe { result::free_async(self.address, result::stream::null()) });
        }
    }
}

/// Copies `bytes` to a GPU.
///
/// # Safety
///
/// `address` must be valid on that GPU for as many bytes.
pub(crate) unsafe fn upload(ordinal: u8, address: u64, bytes: &[u8]) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    // SAFETY: the caller vouches for the address.
    outside_capture(|| unsafe { result::memcpy_htod_sync(address, bytes) }).describe("copying to the GPU")
}

/// Waits until what [`upload`] has copied can be read from any stream.
pub(crate) fn finish_uploads(ordinal: u8) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    // SAFETY: the default stream is always valid.
    outside_capture(|| unsafe { result::stream::synchronize(result::stream::null()) }).describe("copying to the GPU")
}

/// Fills `bytes` from a GPU, once the work on its default stream is done.
///
/// # Safety
///
/// `address` must be valid on that GPU for as many bytes.
pub(crate) unsafe fn download(ordinal: u8, address: u64, bytes: &mut [u8]) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    // SAFETY: the caller vouches for the address.
    unsafe { result::memcpy_dtoh_sync(bytes, address) }.describe("copying from the GPU")
}
