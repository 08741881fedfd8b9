//! Finding the driver, and making a device's primary context current for as long as it is needed.

use std::marker::PhantomData;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys;

use super::driver;
use crate::{Error, Result};

/// CUDA 12.1, the first to take the large parameter of a packed launch.
const MIN_DRIVER_VERSION: i32 = 12010;

/// What ROCm's programs open to reach a GPU.
const AMD_DEVICE: &str = "/dev/kfd";

fn start_driver() -> Result<i32> {
    if !driver::is_present() {
        return Err(Error::Cuda(if Path::new(AMD_DEVICE).exists() {
            "primfuse does not support AMD GPUs or ROCm: run on the CPU".into()
        } else {
            "libcuda was not found: install the NVIDIA driver (version 530 or later), or run on the CPU".into()
        }));
    }
    // SAFETY: it has no preconditions.
    let started = unsafe { driver::cuInit(0) };
    if started.is(sys::CUresult::CUDA_ERROR_NO_DEVICE) {
        return Err(Error::Cuda("the NVIDIA driver found no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into()));
    }
    started.describe("starting the driver")?;
    let (version, mut count) = (driver_version()?, 0);
    if version < MIN_DRIVER_VERSION {
        let found = format!("the NVIDIA driver supports CUDA {}.{}", version / 1000, version % 1000 / 10);
        return Err(Error::Cuda(format!("{found}, but primfuse needs 12.1: install driver version 530 or later")));
    }
    // SAFETY: the pointer is to a live integer.
    unsafe { driver::cuDeviceGetCount(&mut count) }.describe("counting GPUs").map(|()| count)
}

/// The newest CUDA that the driver supports, as in 12010.
pub(super) fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { driver::cuDriverGetVersion(&mut version) }.describe("starting the driver").map(|()| version)
}

/// The device with this ordinal. Every use of the driver starts here.
fn device(ordinal: u8) -> Result<sys::CUdevice> {
    static DEVICES: OnceLock<Result<i32>> = OnceLock::new();
    let (count, mut device) = (DEVICES.get_or_init(start_driver).clone()?, 0);
    if i32::from(ordinal) >= count {
        return Err(Error::Cuda(format!("there is no cuda:{ordinal}: the driver sees {count} GPUs")));
    }
    // SAFETY: the pointer is to a live handle.
    unsafe { driver::cuDeviceGet(&mut device, ordinal.into()) }.describe("opening the GPU").map(|()| device)
}

pub(super) fn attribute(ordinal: u8, which: sys::CUdevice_attribute) -> Result<usize> {
    let (device, mut value) = (device(ordinal)?, 0);
    // SAFETY: the device came from the driver, and the pointer is to a live integer.
    unsafe { driver::cuDeviceGetAttribute(&mut value, which, device) }.describe("querying the GPU")?;
    Ok(value as usize)
}

/// A device's primary context, retained until the process ends.
#[derive(Clone, Copy)]
pub(super) struct Context {
    handle: sys::CUcontext,
    /// Whether memory can be taken and returned in the order of a stream.
    pub has_pools: bool,
}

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
        let (device, mut handle) = (device(ordinal)?, null_mut());
        // SAFETY: the device came from the driver. Threads that race here all get the same context.
        unsafe { driver::cuDevicePrimaryCtxRetain(&mut handle, device) }.describe("opening the GPU")?;
        let has_pools = attribute(ordinal, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0
            && std::env::var_os("PRIMFUSE_MEMORY_POOLS").is_none_or(|value| value != "0");
        Ok(*cell.get_or_init(|| Self { handle, has_pools }))
    }

    /// Makes this the thread's context until the guard is dropped, which leaves the caller's device as it was.
    pub(super) fn enter(self) -> Result<Current> {
        let mut current = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { driver::cuCtxGetCurrent(&mut current) }.describe("selecting the GPU")?;
        let pushed = current != self.handle;
        if pushed {
            // SAFETY: the context is never released.
            unsafe { driver::cuCtxPushCurrent_v2(self.handle) }.describe("selecting the GPU")?;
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
            // SAFETY: this undoes the push of `enter`, on the same thread.
            let _ = unsafe { driver::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

/// Runs `work`, which uses no stream that is being captured, so that it does not spoil a graph capture in progress.
pub(super) fn outside_capture<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a live mode, and the second call restores what the first replaced.
    let mut exchange = || _ = unsafe { driver::cuThreadExchangeStreamCaptureMode(&mut mode) };
    exchange();
    let outcome = work();
    exchange();
    outcome
}
