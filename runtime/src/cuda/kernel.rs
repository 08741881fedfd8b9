//! A loaded kernel, and launching it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys;
use primfuse_dialects::{Entry, FunctionKind, TableLayout};
use smallvec::SmallVec;

use super::context::{Context, driver_version, outside_capture};
use super::module::Module;
use super::{Stream, driver, is_capturing};
use crate::{Error, Result};

/// CUDA 12.3, the first whose stream capture can record a launch that overlaps with the one before it.
const MIN_OVERLAP_DRIVER_VERSION: i32 = 12030;

/// What every launch of an entry has in common.
#[derive(Clone, Copy)]
pub(crate) struct BlockShape {
    pub threads: u32,
    /// The shared memory to ask for, beyond what the code declares.
    pub shared_bytes: u32,
    pub table: Option<TableLayout>,
    /// See [`Entry::awaits`].
    pub awaits: bool,
}

impl BlockShape {
    pub(crate) fn of(entry: &Entry) -> Result<Self> {
        let Some(&FunctionKind::Kernel { threads, .. }) = entry.bodies.first().map(|body| &body.kind) else {
            return Err(Error::invalid(format!("{} is not a kernel", entry.name)));
        };
        let shared_bytes = entry.dynamic_shared_bytes() as u32;
        Ok(Self { threads: threads as u32, shared_bytes, table: entry.table, awaits: entry.awaits() })
    }
}

/// One PTX entry, loaded on one GPU.
pub(crate) struct CudaKernel {
    pub ordinal: u8,
    name: Arc<str>,
    context: Context,
    module: Module,
    shape: BlockShape,
    /// Whether a launch may start before the one before it has ended. If not, an await has nothing to wait for.
    pub(super) overlaps: bool,
    /// Whether a CUDA graph has recorded a launch. That graph may outlive the kernel's owner, so the module must stay.
    is_captured: AtomicBool,
}

// SAFETY: the driver lets any thread launch a function or unload a module, and only an atomic is mutated here.
unsafe impl Send for CudaKernel {}
// SAFETY: as for `Send`.
unsafe impl Sync for CudaKernel {}

impl CudaKernel {
    pub(crate) fn load(name: &str, shape: BlockShape, ptx: &[u8], ordinal: u8) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let _current = context.enter()?;
        let overlaps = shape.awaits && driver_version()? >= MIN_OVERLAP_DRIVER_VERSION;
        outside_capture(|| {
            let (mut module, shared_bytes) = (Module::load(ptx, name)?, shape.shared_bytes);
            // Kernels that ask for shared memory are laid out for the blocks that it has room for.
            if shared_bytes == 0 {
                module = module.with_room_for_two_blocks(ptx, name, shape.threads);
            }
            // Built first, so that a failure unloads the module.
            let kernel =
                Self { ordinal, name: name.into(), context, module, shape, overlaps, is_captured: false.into() };
            if shared_bytes > 0 {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: the function has just been found in a loaded module.
                unsafe { driver::cuFuncSetAttribute(module.function, limit, shared_bytes as i32) }
                    .describe("reserving shared memory")?;
            }
            Ok(kernel)
        })
    }

    pub(crate) fn table(&self) -> Option<TableLayout> {
        self.shape.table
    }

    /// The address of each parameter among `words`.
    pub(super) fn params(&self, words: &mut [u64]) -> SmallVec<[*mut c_void; 32]> {
        let (first, count) = (words.as_mut_ptr(), if self.shape.table.is_some() { 1 } else { words.len() });
        (0..count).map(|at| first.wrapping_add(at).cast()).collect()
    }

    /// A launch, as a graph describes it.
    pub(super) fn node(&self, blocks: u32, params: &mut [*mut c_void]) -> sys::CUDA_KERNEL_NODE_PARAMS {
        sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.module.function,
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shape.shared_bytes,
            kernelParams: params.as_mut_ptr(),
            extra: std::ptr::null_mut(),
            kern: std::ptr::null_mut(),
            ctx: std::ptr::null_mut(),
        }
    }

    /// Queues `blocks` blocks on `stream`. The driver copies `words` before this returns, also into a captured graph.
    ///
    /// # Safety
    ///
    /// `words` must be the entry's arguments, or its whole table, and `stream` must belong to this GPU.
    pub(crate) unsafe fn launch(&self, stream: Stream, blocks: u32, words: &mut [u64]) -> Result<()> {
        let mut params = self.params(words);
        let _current = self.context.enter()?;
        // SAFETY: the caller vouches for the stream.
        if unsafe { is_capturing(stream) } {
            self.is_captured.store(true, Ordering::Relaxed);
        }
        // Only with this attribute is it a programmatic dependent launch.
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shape.shared_bytes,
            hStream: stream.0.cast(),
            attrs: &raw mut attribute,
            numAttrs: self.overlaps.into(),
        };
        // SAFETY: the caller vouches for the words and the stream, and the attribute outlives the call. The PTX declares
        // its cluster.
        unsafe { driver::cuLaunchKernelEx(&config, self.module.function, params.as_mut_ptr(), std::ptr::null_mut()) }
            .describe(format_args!("launching {}", self.name))
    }
}

impl Drop for CudaKernel {
    fn drop(&mut self) {
        // This fails once the driver has shut down, which has then freed the module.
        if !*self.is_captured.get_mut()
            && let Ok(_current) = self.context.enter()
        {
            // SAFETY: only this kernel holds the module, whose context is current.
            outside_capture(|| unsafe { self.module.unload() });
        }
    }
}
