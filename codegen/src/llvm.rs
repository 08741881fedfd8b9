//! The few calls of LLVM's C API that take a module to machine code.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Once;

use llvm_sys::core::*;
use llvm_sys::prelude::*;
use llvm_sys::target::*;
use llvm_sys::target_machine::*;
use llvm_sys::transforms::pass_builder::*;
use llvm_sys::{
    LLVMAttributeFunctionIndex, LLVMAttributeReturnIndex, LLVMDiagnosticSeverity, LLVMLinkage, bit_reader, error,
    linker,
};

use crate::machine::Machine;
use crate::{Error, Result};

/// What to make of a module.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Output {
    Ir,
    Assembly,
    Object,
}

/// An LLVM object, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: each `Owned` is made from a new object and that type's destructor.
        unsafe { (self.1)(self.0) }
    }
}

/// The context of one compilation. It collects the errors that LLVM would otherwise print before exiting.
pub(crate) struct Context {
    raw: Owned<llvm_sys::LLVMContext>,
    errors: Rc<RefCell<Vec<String>>>,
}

impl Context {
    pub fn new() -> Self {
        extern "C" fn collect(diagnostic: LLVMDiagnosticInfoRef, errors: *mut c_void) {
            // SAFETY: LLVM passes a live diagnostic, and the pointer given below, which outlives the context.
            unsafe {
                if LLVMGetDiagInfoSeverity(diagnostic) == LLVMDiagnosticSeverity::LLVMDSError {
                    let errors = &*errors.cast::<RefCell<Vec<String>>>();
                    errors.borrow_mut().push(take_message(LLVMGetDiagInfoDescription(diagnostic)));
                }
            }
        }
        let errors = Rc::<RefCell<Vec<String>>>::default();
        // SAFETY: the context is new, and is dropped before `errors`.
        unsafe {
            let raw = Owned(LLVMContextCreate(), LLVMContextDispose);
            LLVMContextSetDiscardValueNames(raw.0, 1);
            LLVMContextSetDiagnosticHandler(raw.0, Some(collect), Rc::as_ptr(&errors).cast_mut().cast());
            Self { raw, errors }
        }
    }

    pub fn as_raw(&self) -> LLVMContextRef {
        self.raw.0
    }

    fn take_errors(&self) -> String {
        self.errors.take().join("; ")
    }
}

/// A module of LLVM IR.
pub(crate) struct Module<'c> {
    raw: Owned<llvm_sys::LLVMModule>,
    context: &'c Context,
}

impl<'c> Module<'c> {
    /// Takes over `raw`, unless it is null.
    ///
    /// # Safety
    /// `raw` must be null, or a module of `context` that nothing else owns.
    pub unsafe fn from_raw(context: &'c Context, raw: LLVMModuleRef) -> Option<Self> {
        (!raw.is_null()).then(|| Self { raw: Owned(raw, LLVMDisposeModule), context })
    }

    /// Whether the name of some function starts with `prefix`.
    pub fn imports(&self, prefix: &str) -> bool {
        // SAFETY: the functions are alive, and LLVM gives each name's length.
        self.functions().any(|function| unsafe {
            let mut length = 0;
            let name = LLVMGetValueName2(function, &mut length);
            std::slice::from_raw_parts(name.cast::<u8>(), length).starts_with(prefix.as_bytes())
        })
    }

    /// Says of each call of `intrinsic` that its `i32` result is in `0..end`.
    pub fn bound_results(&self, intrinsic: &CStr, end: u32) {
        // SAFETY: the module is alive, an intrinsic is used only by calls, and each bound is the one word of 32 bits.
        unsafe {
            let function = LLVMGetNamedFunction(self.raw.0, intrinsic.as_ptr());
            if function.is_null() {
                return;
            }
            let kind = LLVMGetEnumAttributeKindForName(c"range".as_ptr(), c"range".count_bytes());
            let range = LLVMCreateConstantRangeAttribute(self.context.as_raw(), kind, 32, &0, &end.into());
            let mut call = LLVMGetFirstUse(function);
            while !call.is_null() {
                LLVMAddCallSiteAttribute(LLVMGetUser(call), LLVMAttributeReturnIndex, range);
                call = LLVMGetNextUse(call);
            }
        }
    }

    /// Links in the functions of a bitcode library that this module calls, without reading the others.
    pub fn link_needed(&self, bitcode: &[u8]) -> Result<()> {
        let failure = || Error::Libdevice(format!("cannot link libdevice: {}", self.context.take_errors()));
        // SAFETY: the library takes over the buffer, and linking consumes the library, all while `bitcode` lives.
        unsafe {
            let buffer = LLVMCreateMemoryBufferWithMemoryRange(bitcode.as_ptr().cast(), bitcode.len(), c"".as_ptr(), 0);
            let mut library = null_mut();
            bit_reader::LLVMGetBitcodeModuleInContext2(self.context.as_raw(), buffer, &mut library);
            let library = Self::from_raw(self.context, library).ok_or_else(failure)?;
            let own: Vec<_> = self.definitions().collect();
            // The linker copies a function of this linkage only if something refers to it.
            library.definitions().for_each(|function| LLVMSetLinkage(function, LLVMLinkage::LLVMLinkOnceODRLinkage));
            if linker::LLVMLinkModules2(self.raw.0, std::mem::ManuallyDrop::new(library).raw.0) != 0 {
                return Err(failure());
            }
            for function in self.definitions().filter(|function| !own.contains(function)) {
                LLVMSetLinkage(function, LLVMLinkage::LLVMInternalLinkage);
            }
        }
        Ok(())
    }

    /// Moves everything in `other` into this module.
    pub fn absorb(&self, other: Self) -> Result<()> {
        // SAFETY: both modules are alive and of one context, and linking consumes the second.
        let failed = unsafe { linker::LLVMLinkModules2(self.raw.0, std::mem::ManuallyDrop::new(other).raw.0) };
        if failed == 0 { Ok(()) } else { Err(Error::Llvm(self.context.take_errors())) }
    }

    /// Optimises the module for `machine`, and generates `output`.
    pub fn compile(self, machine: &Machine, output: Output) -> Result<Vec<u8>> {
        let target = target_machine(machine)?;
        self.describe(machine, target.0);
        self.optimize(machine.pipeline, target.0)?;
        let kind = match output {
            // SAFETY: the module is alive, and the text is ours to free.
            Output::Ir => return Ok(unsafe { take_message(LLVMPrintModuleToString(self.raw.0)) }.into_bytes()),
            Output::Assembly => LLVMCodeGenFileType::LLVMAssemblyFile,
            Output::Object => LLVMCodeGenFileType::LLVMObjectFile,
        };
        let (mut message, mut buffer) = (null_mut(), null_mut());
        // SAFETY: the module and target are alive. LLVM sets the buffer always, and the message on failure.
        unsafe {
            let failed = LLVMTargetMachineEmitToMemoryBuffer(target.0, self.raw.0, kind, &mut message, &mut buffer);
            let buffer = Owned(buffer, LLVMDisposeMemoryBuffer);
            let errors = if failed != 0 { take_message(message) } else { self.context.take_errors() };
            if !errors.is_empty() {
                return Err(Error::Llvm(errors));
            }
            Ok(std::slice::from_raw_parts(LLVMGetBufferStart(buffer.0).cast(), LLVMGetBufferSize(buffer.0)).to_vec())
        }
    }

    fn describe(&self, machine: &Machine, target: LLVMTargetMachineRef) {
        // SAFETY: the module and target are alive, and LLVM copies the strings and the layout.
        unsafe {
            LLVMSetTarget(self.raw.0, c_string(machine.triple).as_ptr());
            let layout = Owned(LLVMCreateTargetDataLayout(target), LLVMDisposeTargetData);
            LLVMSetModuleDataLayout(self.raw.0, layout.0);
            for function in self.definitions() {
                for (key, value) in &machine.attributes {
                    let (key, value) = (key.as_bytes(), value.as_bytes());
                    let attribute = LLVMCreateStringAttribute(
                        self.context.as_raw(),
                        key.as_ptr().cast(),
                        key.len() as u32,
                        value.as_ptr().cast(),
                        value.len() as u32,
                    );
                    LLVMAddAttributeAtIndex(function, LLVMAttributeFunctionIndex, attribute);
                }
            }
        }
    }

    fn optimize(&self, pipeline: &str, target: LLVMTargetMachineRef) -> Result<()> {
        // SAFETY: the module and target are alive. Reading an error's message consumes the error.
        unsafe {
            let options = Owned(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
            let failure = LLVMRunPasses(self.raw.0, c_string(pipeline).as_ptr(), target, options.0);
            if failure.is_null() {
                return Ok(());
            }
            let message = Owned(error::LLVMGetErrorMessage(failure), error::LLVMDisposeErrorMessage);
            Err(Error::Llvm(CStr::from_ptr(message.0).to_string_lossy().into_owned()))
        }
    }

    fn functions(&self) -> impl Iterator<Item = LLVMValueRef> {
        let present = |function: LLVMValueRef| (!function.is_null()).then_some(function);
        // SAFETY: the module is alive.
        let first = present(unsafe { LLVMGetFirstFunction(self.raw.0) });
        // SAFETY: so are its functions.
        std::iter::successors(first, move |&function| present(unsafe { LLVMGetNextFunction(function) }))
    }

    fn definitions(&self) -> impl Iterator<Item = LLVMValueRef> {
        // SAFETY: the functions are alive.
        self.functions().filter(|&function| unsafe { LLVMIsDeclaration(function) == 0 })
    }
}

fn target_machine(machine: &Machine) -> Result<Owned<LLVMOpaqueTargetMachine>> {
    static INITIALIZE: Once = Once::new();
    INITIALIZE.call_once(initialize);
    let [triple, cpu, features] = [machine.triple, &machine.cpu, &machine.features].map(c_string);
    let (mut target, mut message) = (null_mut(), null_mut());
    // SAFETY: the strings outlive the calls, and LLVM sets either the target or the message.
    unsafe {
        if LLVMGetTargetFromTriple(triple.as_ptr(), &mut target, &mut message) != 0 {
            return Err(Error::Llvm(take_message(message)));
        }
        let raw = LLVMCreateTargetMachine(
            target,
            triple.as_ptr(),
            cpu.as_ptr(),
            features.as_ptr(),
            LLVMCodeGenOptLevel::LLVMCodeGenLevelDefault,
            LLVMRelocMode::LLVMRelocPIC,
            LLVMCodeModel::LLVMCodeModelDefault,
        );
        Ok(Owned(raw, LLVMDisposeTargetMachine))
    }
}

fn initialize() {
    // Eager's kernels were built with precise square roots, which libdevice asks about inside `asin` and `hypot`.
    let options = [c"primfuse".as_ptr(), c"-nvvm-reflect-add=__CUDA_PREC_SQRT=1".as_ptr()];
    // SAFETY: these only fill LLVM's options and registry, and run once.
    unsafe {
        llvm_sys::support::LLVMParseCommandLineOptions(options.len() as i32, options.as_ptr(), c"".as_ptr());
        LLVMInitializeNVPTXTargetInfo();
        LLVMInitializeNVPTXTarget();
        LLVMInitializeNVPTXTargetMC();
        LLVMInitializeNVPTXAsmPrinter();
        #[cfg(target_arch = "x86_64")]
        {
            LLVMInitializeX86TargetInfo();
            LLVMInitializeX86Target();
            LLVMInitializeX86TargetMC();
            LLVMInitializeX86AsmPrinter();
        }
        #[cfg(target_arch = "aarch64")]
        {
            LLVMInitializeAArch64TargetInfo();
            LLVMInitializeAArch64Target();
            LLVMInitializeAArch64TargetMC();
            LLVMInitializeAArch64AsmPrinter();
        }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// # Safety
/// `message` must be a string that LLVM left for the caller to free.
unsafe fn take_message(message: *mut c_char) -> String {
    let message = Owned(message, LLVMDisposeMessage);
    // SAFETY: by the contract above.
    unsafe { CStr::from_ptr(message.0) }.to_string_lossy().into_owned()
}
