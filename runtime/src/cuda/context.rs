//! Finding the driver, and making a device's primary context current for as long as it is needed.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::OnceLock;

use cudarc::driver::{DriverError, result, sys};

use crate::{Error, Result};

/// CUDA 12.1, the first to take the large parameter of a packed launch.
const MIN_DRIVER_VERSION: i32 = 12010;

/// Turns the driver's error codes into messages.
pub(super) trait Describe<T> {
    fn describe(self, activity: &str) -> Result<T>;
}

impl<T> Describe<T> for Result<T, DriverError> {
    fn describe(self, activity: &str) -> Result<T> {
        self.map_err(|error| {
            let reason = error.error_string().map_or("unknown error".into(), CStr::to_string_lossy);
            Error::Cuda(format!("CUDA error while {activity}: {reason} (code {})", error.0 as u32))
        })
    }
}

fn start_driver() -> Result<i32> {
    // SAFETY: this opens NVIDIA's own library, whose initialisers have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        let advice = "install the NVIDIA driver (version 530 or later), or run on the CPU";
        return Err(Error::Cuda(format!("libcuda was not found: {advice}")));
    }
    if let Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) = result::init() {
        return Err(Error::Cuda("the NVIDIA driver found no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into()));
    }
    result::init().describe("starting the driver")?;
    let version = driver_version()?;
    if version < MIN_DRIVER_VERSION {
        let found = format!("the NVIDIA driver supports CUDA {}.{}", version / 1000, version % 1000 / 10);
        return Err(Error::Cuda(format!("{found}, but primfuse needs 12.1: install driver version 530 or later")));
    }
    result::device::get_count().describe("counting GPUs")
}

/// The newest CUDA that the driver supports, as in 12010. The driver's library must be present.
pub(super) fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().describe("starting the driver")?;
    Ok(version)
}

/// The device with this ordinal. Every use of the driver starts here, as cudarc panics if the library is missing.
pub(super) fn device(ordinal: u8) -> Result<sys::CUdevice> {
    static DEVICES: OnceLock<Result<i32>> = OnceLock::new();
    let count = DEVICES.get_or_init(start_driver).clone()?;
    if i32::from(ordinal) >= count {
        return Err(Error::Cuda(format!("there is no cuda:{ordinal}: the driver sees {count} GPUs")));
    }
    result::device::get(ordinal.into()).describe("opening the GPU")
}

/// A device's primary context, retained until the process ends.
#[derive(Clone, Copy)]
pub(super) struct Context(sys::CUcontext);

// SAFETY: the driver lets any number of threads use one context.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn of(ordinal: u8) -> Result<Self> {
        static CONTEXTS: [OnceLock<Context>; 256] = [const { OnceLock::new() }; 256];
        let cell = &CONTEXTS[usize::from(ordinal)];
        if let Some(&context) = cell.get() {
            return Ok(context);
        }
        let device = device(ordinal)?;
        // SAFETY: the device came from the driver. Threads that race here all get the same context.
        let context = unsafe { result::primary_ctx::retain(device) }.describe("opening the GPU")?;
        Ok(*cell.get_or_init(|| Self(context)))
    }

    /// Makes this the thread's context until the guard is dropped, which leaves the caller's device as it was.
    pub(super) fn enter(self) -> Result<Current> {
        let pushed = result::ctx::get_current().describe("selecting the GPU")? != Some(self.0);
        if pushed {
            // SAFETY: the context is never released.
            unsafe { sys::cuCtxPushCurrent_v2(self.0) }.result().describe("selecting the GPU")?;
        }
        Ok(Current { pushed, on_this_thread: PhantomData })
    }
}

/// See [`Context::enter`].
pub(super) struct Current {
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = std::ptr::null_mut();
            // SAFETY: this undoes the push of `enter`, on the same thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
        }
    }
}

/// Runs `work`, which uses no stream that is being captured, so that it does not spoil a graph capture in progress.
pub(super) fn outside_capture<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a live mode, and the second call restores what the first replaced.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange();
    let outcome = work();
    exchange();
    outcome
}
