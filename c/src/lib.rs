//! The C interface to saved programs. `include/pfx.h` is generated from this file, with these comments.

mod failure;

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use primfuse_runtime::cuda::Stream;
use primfuse_runtime::saved::{Extent, LoadedProgram, PreparedCall, SavedProgram};
use primfuse_runtime::{DType, Device};

use self::failure::{c_string, given, list, or};

/// The device that is no GPU. Those are numbered from 0.
pub const PFX_CPU: i32 = -1;

/// An extent that may differ from call to call.
pub const PFX_DYNAMIC: i64 = -1;

/// The type of a row-major tensor.
#[repr(C)]
pub struct PfxType {
    /// The name of its element type, such as "f32", "bf16" or "i64".
    pub dtype: *const c_char,
    /// The number of its axes.
    pub rank: usize,
    /// The extent of each.
    pub shape: *const i64,
}

/// A saved program on one device. Any number of threads may use it at once.
pub struct PfxProgram {
    loaded: Arc<LoadedProgram>,
    description: CString,
    inputs: Types,
}

/// A program for inputs of given types. It may be run any number of times, and may outlive the program's handle.
pub struct PfxCall {
    /// Dropped before the program that it borrows.
    prepared: PreparedCall<'static>,
    program: Arc<LoadedProgram>,
    outputs: Types,
}

/// Types for C, with the memory that they point to.
struct Types {
    types: Vec<PfxType>,
    _parts: Vec<(CString, Vec<i64>)>,
}

impl Types {
    fn new(types: impl Iterator<Item = (DType, Vec<i64>)>) -> Self {
        let parts: Vec<_> = types.map(|(dtype, shape)| (c_string(&dtype.to_string()), shape)).collect();
        let types =
            parts.iter().map(|(dtype, own)| PfxType { dtype: dtype.as_ptr(), rank: own.len(), shape: own.as_ptr() });
        Self { types: types.collect(), _parts: parts }
    }

    fn at(&self, position: usize) -> failure::Result<*const PfxType> {
        let count = self.types.len();
        Ok(self.types.get(position).ok_or_else(|| format!("there is no position {position} among {count}"))?)
    }
}

fn handle(loaded: LoadedProgram) -> *mut PfxProgram {
    let extent = |extent: &Extent| if let Extent::Fixed(fixed) = *extent { fixed } else { PFX_DYNAMIC };
    let inputs =
        Types::new(loaded.saved().inputs().iter().map(|own| (own.dtype, own.shape.iter().map(extent).collect())));
    let description = c_string(&loaded.saved().to_string());
    Box::into_raw(Box::new(PfxProgram { loaded: loaded.into(), description, inputs }))
}

/// Why this thread's last call failed that returned null or false. The text lasts until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pfx_last_error() -> *const c_char {
    failure::last()
}

/// Reads a .pfx file, and brings it to `PFX_CPU` or to the GPU with this number.
///
/// # Safety
///
/// `path` must be a C string. The file holds machine code: trust it as you would a shared library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_load(path: *const c_char, device: i32) -> *mut PfxProgram {
    or(null_mut(), || {
        let gpu = || u8::try_from(device).map(Device::Cuda).map_err(|_| format!("there is no device {device}"));
        let device = if device == PFX_CPU { Device::Cpu } else { gpu()? };
        // SAFETY: the caller vouches for the path and the file.
        unsafe {
            let path = given(path, "path").map(|_| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()))?;
            Ok(handle(SavedProgram::open(path)?.load(device)?))
        }
    })
}

/// A program with the same code and weights, and a copy of the state.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_fork(program: *const PfxProgram) -> *mut PfxProgram {
    // SAFETY: the caller vouches for the program.
    or(null_mut(), || Ok(handle(unsafe { given(program, "program") }?.loaded.fork()?)))
}

/// Returns the state to what was exported.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_reset(program: *const PfxProgram) -> bool {
    // SAFETY: the caller vouches for the program.
    or(false, || Ok(unsafe { given(program, "program") }?.loaded.reset().map(|()| true)?))
}

/// Frees a program. Null is ignored.
///
/// # Safety
///
/// `program` must not be in use, nor be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_free(program: *mut PfxProgram) {
    // SAFETY: the caller gives up a pointer that came from a box.
    drop((!program.is_null()).then(|| unsafe { Box::from_raw(program) }));
}

/// Its inputs, ranges, outputs, state, targets and sizes, for people. The text lasts as long as the program.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_describe(program: *const PfxProgram) -> *const c_char {
    // SAFETY: the caller vouches for the program.
    or(null(), || Ok(unsafe { given(program, "program") }?.description.as_ptr()))
}

/// The number of its inputs, of which a seed is the last.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_input_count(program: *const PfxProgram) -> usize {
    // SAFETY: the caller vouches for the program.
    or(0, || Ok(unsafe { given(program, "program") }?.inputs.types.len()))
}

/// The number of its outputs.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_output_count(program: *const PfxProgram) -> usize {
    // SAFETY: the caller vouches for the program.
    or(0, || Ok(unsafe { given(program, "program") }?.loaded.saved().outputs().len()))
}

/// The type of an input, whose extents may be `PFX_DYNAMIC`. It lasts as long as the program.
///
/// # Safety
///
/// `program` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_input(program: *const PfxProgram, position: usize) -> *const PfxType {
    // SAFETY: the caller vouches for the program.
    or(null(), || unsafe { given(program, "program") }?.inputs.at(position))
}

/// Checks the types of the inputs, and works out everything that depends on them.
///
/// # Safety
///
/// `program` must not have been freed, and `inputs` must hold `count` types.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_prepare(program: *const PfxProgram, inputs: *const PfxType, count: usize) -> *mut PfxCall {
    // SAFETY: the caller vouches for the pointers. The call holds the program that it borrows, which does not move.
    or(null_mut(), || unsafe {
        let (program, mut types) = (given(program, "program")?.loaded.clone(), Vec::new());
        for PfxType { dtype, rank, shape } in list(inputs, count, "inputs")? {
            let name = given(*dtype, "dtype").map(|_| CStr::from_ptr(*dtype).to_string_lossy())?;
            let dtype = DType::from_name(&name).ok_or_else(|| format!("there is no dtype `{name}`"))?;
            types.push((dtype, list(*shape, *rank, "shape")?));
        }
        let prepared = (*Arc::as_ptr(&program)).prepare(&types)?;
        let outputs = Types::new(prepared.outputs().iter().map(|own| (own.dtype, own.shape.to_vec())));
        Ok(Box::into_raw(Box::new(PfxCall { prepared, program, outputs })))
    })
}

/// The type of an output, for which the caller provides the memory. It lasts as long as the call.
///
/// # Safety
///
/// `call` must not have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_output(call: *const PfxCall, position: usize) -> *const PfxType {
    // SAFETY: the caller vouches for the call.
    or(null(), || unsafe { given(call, "call") }?.outputs.at(position))
}

/// Runs on the tensors at these addresses, and advances the program's state. On a GPU this queues the work on `stream`,
/// which may be null, and each address must be a multiple of 16.
///
/// # Safety
///
/// There must be an address for each input and output, of a tensor of its type on the program's device, which stays
/// valid until the work is done. An output must overlap nothing else. `stream` must be of the GPU's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_run(
    call: *const PfxCall,
    inputs: *const *const c_void,
    outputs: *const *mut c_void,
    stream: *mut c_void,
) -> bool {
    // SAFETY: the caller vouches for everything, and an address has 64 bits.
    or(false, || unsafe {
        let PfxCall { prepared, program, .. } = given(call, "call")?;
        let inputs = list(inputs.cast(), program.saved().inputs().len(), "inputs")?;
        let outputs = list(outputs.cast(), prepared.outputs().len(), "outputs")?;
        Ok(prepared.run(inputs, outputs, Stream(stream)).map(|()| true)?)
    })
}

/// Frees a call. Null is ignored.
///
/// # Safety
///
/// `call` must not be in use, nor be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pfx_free_call(call: *mut PfxCall) {
    // SAFETY: the caller gives up a pointer that came from a box.
    drop((!call.is_null()).then(|| unsafe { Box::from_raw(call) }));
}
