//! NVIDIA GPUs, through the driver and cuBLASLt. All work happens in each device's primary context, which PyTorch and the
//! CUDA runtime also use.

mod blas;
mod blas_algorithm;
mod blas_library;
mod context;
mod kernel;
mod memory;
mod pool;
mod tail;

use std::ffi::c_void;

use cudarc::driver::{result, sys};
use primfuse_dialects::GpuTarget;

pub use self::blas::prepare_blas;
pub(crate) use self::blas::{Terms, WORKSPACE_BYTES, multiply};
use self::context::{Context, Describe};
pub(crate) use self::kernel::{BlockShape, CudaKernel};
pub(crate) use self::memory::{DeviceMemory, download, finish_uploads, upload};
pub(crate) use self::pool::Pool;
use crate::{Error, Result};

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub *mut c_void);

impl Stream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(std::ptr::null_mut());
}

/// # Safety
///
/// `stream` must belong to the current context.
unsafe fn is_capturing(stream: Stream) -> bool {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // The default stream cannot be captured. A failure leaves the status as it is, and the launch then reports it.
    if !stream.0.is_null() {
        // SAFETY: the caller vouches for the stream, and the pointer is to a live status.
        unsafe { sys::cuStreamIsCapturing(stream.0.cast(), &mut status) };
    }
    status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}

/// The machine to compile for, for the GPU with this ordinal. The error says what is missing if there is none.
pub fn target(ordinal: u8) -> Result<GpuTarget> {
    use sys::CUdevice_attribute::*;
    let device = context::device(ordinal)?;
    let read = |attribute| {
        // SAFETY: the device came from the driver.
        unsafe { result::device::get_attribute(device, attribute) }.describe("querying the GPU")
    };
    let major = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let sm = (10 * major + read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
    if sm < 80 {
        return Err(Error::Cuda(format!("cuda:{ordinal} is an sm_{sm} GPU, but primfuse needs sm_80 or later")));
    }
    Ok(GpuTarget {
        sm,
        multiprocessors: read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        has_warp_groups: sm == 90,
    })
}

/// Waits for all work on the GPU with this ordinal, and reports a kernel's failure if there was one.
pub fn synchronize(ordinal: u8) -> Result<()> {
    let _current = Context::of(ordinal)?.enter()?;
    result::ctx::synchronize().describe("running kernels")
}
