//! Having the driver assemble PTX.

use std::ffi::{CStr, CString, c_void};

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use super::driver;
use crate::{Error, Result};

/// A block of this many threads has a multiprocessor to itself if each takes more than so many registers.
const USUAL_THREADS: u32 = 256;
const REGISTERS_FOR_TWO_BLOCKS: i32 = 128;
/// Up to so many bytes of spills cost less than a second block gains.
const MAX_SPILLED_BYTES: i32 = 64;

/// A module of the current context, and its one entry. Nothing unloads it but [`Module::unload`].
#[derive(Clone, Copy)]
pub(super) struct Module {
    handle: sys::CUmodule,
    pub function: sys::CUfunction,
}

impl Module {
    pub fn load(ptx: &[u8], name: &str) -> Result<Self> {
        let (Ok(text), Ok(symbol)) = (CString::new(ptx.strip_suffix(&[0]).unwrap_or(ptx)), CString::new(name)) else {
            return Err(Error::invalid(format!("the code of {name} is not the PTX of a kernel")));
        };
        let mut module = Self { handle: assemble(&text, name)?, function: std::ptr::null_mut() };
        // SAFETY: the module has just been loaded in the current context, and nothing else has it.
        unsafe {
            let found = driver::cuModuleGetFunction(&mut module.function, module.handle, symbol.as_ptr());
            found.describe("loading a kernel").inspect_err(|_| module.unload())?;
        }
        Ok(module)
    }

    /// This module of `ptx`, or the same in fewer registers if that lets two blocks run side by side at little cost.
    ///
    /// Only the assembler knows how many registers a kernel takes. Told of a limit beforehand, it would give light
    /// kernels more than they need.
    pub fn with_room_for_two_blocks(self, ptx: &[u8], name: &str, threads: u32) -> Self {
        let is_alone = threads == USUAL_THREADS
            && self.attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS).is_some_and(|own| own > REGISTERS_FOR_TWO_BLOCKS);
        let limited =
            is_alone.then(|| String::from_utf8_lossy(ptx).replace("\n.maxntid", "\n.minnctapersm 2\n.maxntid"));
        let Some(limited) = limited.and_then(|text| Self::load(text.as_bytes(), name).ok()) else { return self };
        let spilled = limited.attribute(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
        let (kept, dropped) =
            if spilled.is_some_and(|bytes| bytes <= MAX_SPILLED_BYTES) { (limited, self) } else { (self, limited) };
        // SAFETY: nothing has launched either yet.
        unsafe { dropped.unload() };
        kept
    }

    /// # Safety
    ///
    /// Its context must be current, and nothing may use it afterwards. The driver lets queued launches finish first.
    pub unsafe fn unload(self) {
        // SAFETY: the caller vouches for the module. This fails once the driver has shut down, which has then freed it.
        let _ = unsafe { driver::cuModuleUnload(self.handle) };
    }

    fn attribute(self, attribute: Attribute) -> Option<i32> {
        let mut value = 0;
        // SAFETY: the function is in a loaded module, and the pointer is to a live integer.
        let status = unsafe { driver::cuFuncGetAttribute(&mut value, attribute, self.function) };
        status.describe("inspecting a kernel").ok().map(|()| value)
    }
}

/// Compiles and loads `ptx` in the current context. A failure carries the assembler's own message.
fn assemble(ptx: &CStr, name: &str) -> Result<sys::CUmodule> {
    use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    let mut log = [0u8; 4096];
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    // The driver takes an integer option in the place of a pointer.
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(log.len() - 1)];
    let mut module = std::ptr::null_mut();
    // SAFETY: the text ends in a NUL, both arrays have two items, and the log is as long as they say.
    let status = unsafe {
        driver::cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
    };
    status.describe(format_args!("loading {name}")).map(|()| module).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Error::Cuda(format!("{error}\n{log}").trim_end().into())
    })
}
