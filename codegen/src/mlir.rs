//! From MLIR text to LLVM IR.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use melior::Context;
use melior::diagnostic::DiagnosticSeverity;
use melior::dialect::DialectRegistry;
use melior::ir::operation::OperationLike;
use melior::ir::{BlockLike, Module};
use melior::pass::{PassManager, conversion};
use melior::utility::{register_all_dialects, register_all_llvm_translations};

use crate::{Error, Result, llvm};

/// A context never frees a type or attribute, so it is replaced once it has read this much text.
const SOURCE_BYTES_PER_CONTEXT: usize = 8 << 20;

/// Loading dialects costs as much as compiling a kernel, so contexts outlive the threads that use them.
static IDLE: Mutex<Vec<Session>> = Mutex::new(Vec::new());

struct Session {
    /// Refers to `context`, so it is declared, and dropped, first.
    passes: PassManager<'static>,
    context: Context,
    errors: Arc<Mutex<Vec<String>>>,
    source_bytes: usize,
}

// SAFETY: a context without threading is tied to no thread, and nothing borrows from it while it is idle.
unsafe impl Send for Session {}

/// Parses, verifies and converts a lowered kernel.
pub(crate) fn translate<'c>(source: &str, into: &'c llvm::Context) -> Result<llvm::Module<'c>> {
    let idle = lock(&IDLE).pop();
    let mut session = idle.unwrap_or_else(Session::new);
    let module = session.translate(source, into);
    let errors = std::mem::take(&mut *lock(&session.errors));
    session.source_bytes += source.len();
    if session.source_bytes < SOURCE_BYTES_PER_CONTEXT {
        lock(&IDLE).push(session);
    }
    module.ok_or_else(|| Error::Mlir(errors.join("; ")))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    fn new() -> Self {
        let registry = DialectRegistry::new();
        register_all_dialects(&registry);
        let context = Context::new_with_registry(&registry, false);
        register_all_llvm_translations(&context);
        let errors = Arc::<Mutex<Vec<String>>>::default();
        let sink = errors.clone();
        context.attach_diagnostic_handler(move |diagnostic| {
            if matches!(diagnostic.severity(), DiagnosticSeverity::Error) {
                lock(&sink).push(format!("{}: {diagnostic}", diagnostic.location()));
            }
            true
        });
        let passes = PassManager::new(&context);
        passes.enable_verifier(false);
        passes.add_pass(conversion::create_scf_to_control_flow());
        passes.add_pass(conversion::create_to_llvm());
        Self { passes, context, errors, source_bytes: 0 }
    }

    fn translate<'c>(&self, source: &str, into: &'c llvm::Context) -> Option<llvm::Module<'c>> {
        let mut module = Module::parse(&self.context, source)?;
        self.passes.run(&mut module).ok()?;
        let device_module = module.body().first_operation().filter(|op| {
            let name = op.name();
            name.as_string_ref().as_str() == Ok("gpu.module")
        });
        let root = device_module.unwrap_or(module.as_operation());
        // SAFETY: the op and the context are alive, and the result is a new module of that context, or null.
        unsafe {
            let translated = mlir_sys::mlirTranslateModuleToLLVMIR(root.to_raw(), into.as_raw().cast());
            llvm::Module::from_raw(into, translated.cast())
        }
    }
}
