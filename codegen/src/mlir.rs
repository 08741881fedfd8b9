//! MLIR's contexts, and the way from a built module to text or to LLVM IR.

use std::cell::{Cell, OnceCell};
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use melior::diagnostic::DiagnosticSeverity;
use melior::dialect::DialectRegistry;
use melior::ir::operation::{OperationLike, OperationPrintingFlags};
use melior::ir::{Attribute, AttributeLike, BlockLike, Module};
use melior::pass::{PassManager, conversion};
use melior::utility::{parse_pass_pipeline, register_all_dialects, register_all_llvm_translations};
use mlir_sys::MlirAttribute;

use crate::{Error, Result, llvm};

/// A context never frees a type, an attribute or a location, so it is replaced once this many ops were built in it.
const OPS_PER_CONTEXT: usize = 1 << 17;

/// Makes LLVM write `.file` and `.loc` alone. More would mark the PTX as `debug`, which `ptxas` does not optimise.
const LINE_DIRECTIVES: &str = "builtin.module(ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly})";

/// Loading dialects costs as much as compiling a kernel, so contexts outlive the threads that use them.
static IDLE: Mutex<Vec<Context>> = Mutex::new(Vec::new());

/// A dialect's attribute that the C API cannot construct. A context parses each once.
#[derive(Clone, Copy)]
pub(crate) enum FixedAttribute {
    AndReduction,
    ButterflyShuffle,
}

/// An MLIR context, with its passes and the errors that it has reported.
pub(crate) struct Context {
    /// These refer to `inner`, so they are declared, and dropped, first.
    conversion: PassManager<'static>,
    line_directives: PassManager<'static>,
    inner: melior::Context,
    fixed_attributes: [OnceCell<Option<MlirAttribute>>; 2],
    errors: Arc<Mutex<Vec<String>>>,
    ops: Cell<usize>,
}

// SAFETY: a context without threading is tied to no thread, and nothing borrows from it while it is idle.
unsafe impl Send for Context {}

impl Deref for Context {
    type Target = melior::Context;

    fn deref(&self) -> &melior::Context {
        &self.inner
    }
}

/// Lends `work` a context that no other thread is using.
pub(crate) fn with_context<T>(work: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
    let idle = lock(&IDLE).pop();
    let context = idle.map_or_else(Context::new, Ok)?;
    let result = work(&context);
    if context.ops.get() < OPS_PER_CONTEXT {
        lock(&IDLE).push(context);
    }
    result
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    fn new() -> Result<Self> {
        static REGISTER: Once = Once::new();
        // SAFETY: this only adds to MLIR's table of passes, before anything reads it.
        REGISTER.call_once(|| unsafe { mlir_sys::mlirRegisterLLVMDIScopeForLLVMFuncOpPass() });
        let registry = DialectRegistry::new();
        register_all_dialects(&registry);
        let inner = melior::Context::new_with_registry(&registry, false);
        register_all_llvm_translations(&inner);
        let errors = Arc::<Mutex<Vec<String>>>::default();
        let sink = errors.clone();
        inner.attach_diagnostic_handler(move |diagnostic| {
            if matches!(diagnostic.severity(), DiagnosticSeverity::Error) {
                lock(&sink).push(format!("{}: {diagnostic}", diagnostic.location()));
            }
            true
        });
        let [conversion, line_directives] = [(); 2].map(|()| PassManager::new(&inner));
        conversion.add_pass(conversion::create_scf_to_control_flow());
        conversion.add_pass(conversion::create_to_llvm());
        parse_pass_pipeline(line_directives.as_operation_pass_manager(), LINE_DIRECTIVES)
            .map_err(|error| Error::Mlir(error.to_string()))?;
        conversion.enable_verifier(false);
        line_directives.enable_verifier(false);
        Ok(Self { conversion, line_directives, inner, fixed_attributes: Default::default(), errors, ops: Cell::new(0) })
    }

    /// An op can be built only once its dialect is loaded.
    pub fn load_dialects(&self, names: &[&str]) {
        for name in names {
            self.get_or_load_dialect(name);
        }
    }

    pub fn count_op(&self) {
        self.ops.set(self.ops.get() + 1);
    }

    /// Should the attribute not parse, a unit stands in for it, which the verifier then refuses.
    pub fn fixed_attribute(&self, attribute: FixedAttribute) -> Attribute<'_> {
        let text = match attribute {
            FixedAttribute::AndReduction => "#vector.kind<and>",
            FixedAttribute::ButterflyShuffle => "#nvvm<shfl_kind bfly>",
        };
        let parse = || Attribute::parse(self, text).map(|attribute| attribute.to_raw());
        let raw = self.fixed_attributes[attribute as usize].get_or_init(parse);
        // SAFETY: the attribute belongs to this context, which never frees it.
        raw.map_or_else(|| Attribute::unit(self), |raw| unsafe { Attribute::from_raw(raw) })
    }

    /// The text of `module`, with each op's location beside it. It has no aliases, so such texts can be joined.
    pub fn print(&self, module: &Module) -> Result<String> {
        self.verify(module)?;
        let flags = OperationPrintingFlags::new().enable_debug_info(true, false).use_local_scope();
        let text = module.as_operation().to_string_with_flags(flags).map_err(|error| Error::Mlir(error.to_string()))?;
        Ok(text + "\n")
    }

    /// Verifies, converts and translates `module`. That of a GPU keeps its lines.
    pub fn translate<'l>(&self, mut module: Module, into: &'l llvm::Context) -> Result<llvm::Module<'l>> {
        self.verify(&module)?;
        self.conversion.run(&mut module).map_err(|_| self.failure())?;
        let is_for_gpu = module.as_operation().has_attribute("gpu.container_module");
        if is_for_gpu {
            self.line_directives.run(&mut module).map_err(|_| self.failure())?;
        }
        let root = module.body().first_operation().filter(|_| is_for_gpu).unwrap_or(module.as_operation());
        // SAFETY: the op and the context are alive, and the result is a new module of that context, or null.
        let translated = unsafe {
            let translated = mlir_sys::mlirTranslateModuleToLLVMIR(root.to_raw(), into.as_raw().cast());
            llvm::Module::from_raw(into, translated.cast())
        };
        translated.ok_or_else(|| self.failure())
    }

    /// Passes and the printer assume a valid module, and may abort on another.
    fn verify(&self, module: &Module) -> Result<()> {
        if module.as_operation().verify() { Ok(()) } else { Err(self.failure()) }
    }

    fn failure(&self) -> Error {
        Error::Mlir(std::mem::take(&mut *lock(&self.errors)).join("; "))
    }
}
