//! Scratch memory that is taken and returned in the order of the caller's stream.

use cudarc::driver::{result, sys};

use super::Stream;
use super::context::{Context, Describe, outside_capture};
use super::tail::Tail;
use crate::Result;

/// A pool that keeps what it has handed out, so that calls after the first get their memory without waiting.
///
/// Dropping it waits for the work that it has lent memory to.
pub(crate) struct Pool {
    context: Context,
    pool: sys::CUmemoryPool,
    tail: Tail,
}

// SAFETY: the driver lets any number of threads use one pool.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Pool {
    pub(crate) fn new(ordinal: u8) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let _current = context.enter()?;
        // SAFETY: zero is valid for every field. Their number and names differ between cudarc's versions of CUDA.
        let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = ordinal.into();
        let (mut pool, tail) = (std::ptr::null_mut(), Tail::new(context)?);
        // SAFETY: both pointers are to live values.
        outside_capture(|| unsafe { sys::cuMemPoolCreate(&mut pool, &properties) })
            .result()
            .describe("making a memory pool")?;
        let (created, mut kept_bytes) = (Self { context, pool, tail }, u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool has just been made, and this attribute is a 64-bit integer.
        let status =
            outside_capture(|| unsafe { sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut kept_bytes).cast()) });
        status.result().describe("making a memory pool").map(|()| created)
    }

    /// Calls `work` with the address of `bytes` bytes, which are for what it queues on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this GPU.
    pub(crate) unsafe fn lend(&self, bytes: usize, stream: Stream, work: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let _current = self.context.enter()?;
        let mut address = 0;
        // SAFETY: the pool is alive, and the caller vouches for the stream.
        let status = unsafe { sys::cuMemAllocFromPoolAsync(&mut address, bytes.max(1), self.pool, stream.0.cast()) };
        status.result().describe("allocating memory")?;
        let outcome = work(address);
        // SAFETY: everything that uses the memory has been queued on this stream.
        let freed = unsafe { result::free_async(address, stream.0.cast()) }.describe("freeing memory");
        // SAFETY: the caller vouches for the stream, and the context is current.
        outcome.and(freed).and(unsafe { self.tail.follow(stream) })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Both calls fail once the context is lost, and its memory with it.
        if let Ok(_current) = self.context.enter() {
            self.tail.wait();
            // SAFETY: this is the pool's only owner, and no queued work uses its memory any more.
            let _ = outside_capture(|| unsafe { sys::cuMemPoolDestroy(self.pool) });
        }
    }
}
