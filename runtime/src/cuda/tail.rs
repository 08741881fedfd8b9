//! Waiting for one program's work, on whichever streams it was queued.
//!
//! Waiting for the whole GPU would spoil any graph capture in progress, on any thread.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys;

use super::context::{Context, outside_capture};
use super::{Stream, driver, is_capturing};
use crate::Result;

/// A stream that does nothing but wait for the work that it is shown.
///
/// Captured work has not been queued, and is its graph's concern.
pub(crate) struct Tail {
    context: Context,
    stream: sys::CUstream,
    event: Mutex<sys::CUevent>,
}

// SAFETY: the driver lets any number of threads use a stream, and the event is behind a lock.
unsafe impl Send for Tail {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tail {}

impl Tail {
    pub fn new(ordinal: u8) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let (_current, mut stream, mut event) = (context.enter()?, null_mut(), null_mut());
        // SAFETY: the pointers are to live handles.
        unsafe {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            driver::cuStreamCreate(&mut stream, flags).describe("making a stream")?;
            let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            driver::cuEventCreate(&mut event, flags).describe("making an event")?;
        }
        Ok(Self { context, stream, event: Mutex::new(event) })
    }

    /// Notes what `stream` has queued so far.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this GPU.
    pub unsafe fn follow(&self, stream: Stream) -> Result<()> {
        let (_current, event) = (self.context.enter()?, self.event.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the caller vouches for the stream. A wait is for the last record before it, which the lock makes ours.
        unsafe {
            if is_capturing(stream) {
                return Ok(());
            }
            driver::cuEventRecord(*event, stream.0.cast()).describe("ordering streams")?;
            driver::cuStreamWaitEvent(self.stream, *event, 0).describe("ordering streams")
        }
    }

    /// Has `stream` wait for the work that was noted last.
    ///
    /// # Safety
    ///
    /// As for [`Tail::follow`].
    pub unsafe fn precede(&self, stream: Stream) -> Result<()> {
        let (_current, event) = (self.context.enter()?, self.event.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the caller vouches for the stream. An event with no record has nothing to wait for.
        unsafe {
            if is_capturing(stream) {
                return Ok(());
            }
            driver::cuStreamWaitEvent(stream.0.cast(), *event, 0).describe("ordering streams")
        }
    }

    /// Returns once all that was noted is done, or the context is lost.
    pub fn wait(&self) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: the stream is alive.
        let _ = outside_capture(|| unsafe { driver::cuStreamSynchronize(self.stream) });
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        // These calls fail once the context is lost.
        let Ok(_current) = self.context.enter() else { return };
        let event = *self.event.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this is the only owner of the stream and the event.
        outside_capture(|| unsafe {
            let _ = driver::cuStreamDestroy_v2(self.stream);
            let _ = driver::cuEventDestroy_v2(event);
        });
    }
}
