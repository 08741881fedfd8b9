//! Having the driver assemble PTX.

use std::ffi::{CStr, CString, c_void};

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};

use super::driver;
use crate::{Error, Result};

/// A block of this many threads has a multiprocessor to itself if each takes more than half the registers that it may.
const USUAL_THREADS: u32 = 256;
const REGISTERS: u32 = 1 << 16;
/// A thread's registers come in multiples of this.
const REGISTER_GRAIN: u32 = 8;
/// With fewer, few kernels can do without memory.
const MIN_REGISTERS: u32 = 40;
/// Up to so many bytes of spills cost less than a second block gains, and than a second wave loses.
const MAX_SPILLED_BYTES: [i32; 2] = [64, 144];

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

    /// This module of `ptx`, or the same in fewer registers if that lets enough blocks run side by side at little cost:
    /// two, or the `share` of a launch that falls to a multiprocessor, if the last few would otherwise run alone.
    ///
    /// Only the assembler knows how many registers a kernel takes. Told of a limit beforehand, it would give light
    /// kernels more than they need.
    pub fn with_room_for_blocks(self, ptx: &[u8], name: &str, threads: u32, share: Option<u32>) -> Self {
        let Some(registers) = self.attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS) else { return self };
        let Some((blocks, most_spilled)) = wanted_blocks(registers as u32, threads, share) else { return self };
        let limit = format!("\n.minnctapersm {blocks}\n.maxntid");
        let limited = String::from_utf8_lossy(ptx).replace("\n.maxntid", &limit);
        let Ok(limited) = Self::load(limited.as_bytes(), name) else { return self };
        let spilled = limited.attribute(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
        let (kept, dropped) =
            if spilled.is_some_and(|bytes| bytes <= most_spilled) { (limited, self) } else { (self, limited) };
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

/// How many blocks should fit on a multiprocessor, if fewer do, and the bytes of spills that this is worth.
fn wanted_blocks(registers: u32, threads: u32, share: Option<u32>) -> Option<(u32, i32)> {
    let fitting = REGISTERS / (registers.next_multiple_of(REGISTER_GRAIN) * threads).max(1);
    let most = REGISTERS / (MIN_REGISTERS * threads).max(1);
    match share {
        Some(share) if fitting < share && share < 2 * fitting && share <= most => Some((share, MAX_SPILLED_BYTES[1])),
        _ => (threads == USUAL_THREADS && fitting == 1).then_some((2, MAX_SPILLED_BYTES[0])),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registers_are_limited_for_a_second_block_or_to_spare_a_short_second_wave() {
        let wanted = |registers, threads, share| wanted_blocks(registers, threads, share).map(|(blocks, _)| blocks);
        assert_eq!([wanted(128, 256, None), wanted(130, 256, None), wanted(130, 128, None)], [None, Some(2), None]);
        assert_eq!([3, 4, 5, 6].map(|share| wanted(156, 128, Some(share))), [None, Some(4), Some(5), None]);
        assert_eq!(wanted(40, 128, Some(14)), None);
    }
}
