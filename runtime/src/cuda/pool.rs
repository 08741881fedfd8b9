//! Scratch memory that is taken and returned in the order of the caller's stream.

use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;

use super::context::{Context, outside_capture};
use super::tail::Tail;
use super::{DeviceMemory, Stream, driver, is_capturing};
use crate::Result;

/// A pool that keeps what it has handed out, so that calls after the first get their memory without waiting.
///
/// Dropping it waits for the work that it has lent memory to.
pub(crate) struct Pool {
    context: Context,
    source: Source,
    tail: Tail,
}

enum Source {
    Driver(sys::CUmemoryPool),
    /// For a device that has no pools, as some virtual ones do not. Calls then take turns.
    Blocks(Mutex<Blocks>),
}

#[derive(Default)]
struct Blocks {
    /// With its bytes.
    shared: Option<(DeviceMemory, usize)>,
    /// Each belongs to a CUDA graph, which may be replayed at any time.
    captured: Vec<DeviceMemory>,
}

// SAFETY: the driver lets any number of threads use one pool.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Pool {
    pub(crate) fn new(ordinal: u8) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let (_current, tail) = (context.enter()?, Tail::new(ordinal)?);
        if !context.has_pools {
            return Ok(Self { context, source: Source::Blocks(Mutex::default()), tail });
        }
        // SAFETY: zero is valid for every field. Their number and names differ between cudarc's versions of CUDA.
        let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = ordinal.into();
        let mut pool = std::ptr::null_mut();
        // SAFETY: both pointers are to live values.
        outside_capture(|| unsafe { driver::cuMemPoolCreate(&mut pool, &properties) })
            .describe("making a memory pool")?;
        let (created, mut kept_bytes) = (Self { context, source: Source::Driver(pool), tail }, u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool has just been made, and this attribute is a 64-bit integer.
        let status =
            outside_capture(|| unsafe { driver::cuMemPoolSetAttribute(pool, threshold, (&raw mut kept_bytes).cast()) });
        status.describe("making a memory pool").map(|()| created)
    }

    /// Calls `work` with the address of `bytes` bytes, which are for what it queues on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this GPU.
    pub(crate) unsafe fn lend(&self, bytes: usize, stream: Stream, work: impl FnOnce(u64)) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the pool is alive, the context is current, and the caller vouches for the stream. Memory is freed
        // only after all that uses it has been queued there.
        unsafe {
            match &self.source {
                Source::Driver(pool) => {
                    let mut address = 0;
                    driver::cuMemAllocFromPoolAsync(&mut address, bytes.max(1), *pool, stream.0.cast())
                        .describe("allocating memory")?;
                    work(address);
                    driver::cuMemFreeAsync(address, stream.0.cast())
                        .describe("freeing memory")
                        .and(self.tail.follow(stream))
                }
                Source::Blocks(blocks) => {
                    let mut blocks = blocks.lock().unwrap_or_else(PoisonError::into_inner);
                    self.tail.precede(stream)?;
                    work(self.block(&mut blocks, bytes, is_capturing(stream))?);
                    self.tail.follow(stream)
                }
            }
        }
    }

    fn block(&self, blocks: &mut Blocks, bytes: usize, is_captured: bool) -> Result<u64> {
        if let Some((memory, _)) = blocks.shared.as_ref().filter(|&&(_, own)| own >= bytes && !is_captured) {
            return Ok(memory.address);
        }
        let memory = DeviceMemory::in_context(self.context, bytes)?;
        let address = memory.address;
        if is_captured {
            blocks.captured.push(memory);
        } else {
            self.tail.wait();
            blocks.shared = Some((memory, bytes));
        }
        Ok(address)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.tail.wait();
        // Both calls fail once the context is lost, and its memory with it.
        if let (&Source::Driver(pool), Ok(_current)) = (&self.source, self.context.enter()) {
            // SAFETY: this is the pool's only owner, and no queued work uses its memory any more.
            let _ = outside_capture(|| unsafe { driver::cuMemPoolDestroy(pool) });
        }
    }
}
