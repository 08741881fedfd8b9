//! Waiting for one program's work, on whichever streams it was queued.
//!
//! Waiting for the whole GPU would spoil any graph capture in progress, on any thread.

use std::sync::{Mutex, PoisonError};

use cudarc::driver::{result, sys};

use super::context::{Context, Describe, outside_capture};
use super::{Stream, is_capturing};
use crate::Result;

/// A stream that does nothing but wait for the work that it is shown.
pub(super) struct Tail {
    context: Context,
    stream: sys::CUstream,
    event: Mutex<sys::CUevent>,
}

impl Tail {
    pub fn new(context: Context) -> Result<Self> {
        let _current = context.enter()?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking).describe("making a stream")?;
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).describe("making an event")?;
        Ok(Self { context, stream, event: Mutex::new(event) })
    }

    /// Notes what `stream` has queued so far. Captured work has not been queued, and is its graph's concern.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this context, which must be current.
    pub unsafe fn follow(&self, stream: Stream) -> Result<()> {
        let event = self.event.lock().unwrap_or_else(PoisonError::into_inner);
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the caller vouches for the stream. A wait is for the last record before it, which the lock makes ours.
        unsafe {
            if is_capturing(stream) {
                return Ok(());
            }
            let recorded = result::event::record(*event, stream.0.cast());
            recorded.and_then(|()| result::stream::wait_event(self.stream, *event, flags)).describe("ordering streams")
        }
    }

    /// Returns once that work is done, or the context is lost. The context must be current.
    pub fn wait(&self) {
        // SAFETY: the stream is alive.
        let _ = outside_capture(|| unsafe { result::stream::synchronize(self.stream) });
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        // These calls fail once the context is lost.
        let Ok(_current) = self.context.enter() else { return };
        let event = *self.event.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: this is the only owner of the stream and the event.
        outside_capture(|| unsafe {
            let _ = result::stream::destroy(self.stream);
            let _ = result::event::destroy(event);
        });
    }
}
