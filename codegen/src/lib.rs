//! The code generator: from a scheduled kernel to PTX or a native object.
//!
//! Both targets take the same four steps.
//!
//! 1. `legalize` rewrites, within the kernel dialect, the ops that the machine lacks or leaves undefined.
//! 2. `lower` writes the result as MLIR, in the gpu, nvvm, vector, scf, arith, math and llvm dialects.
//! 3. `mlir` converts that to the llvm dialect and translates it to LLVM IR.
//! 4. `llvm` runs a short optimisation pipeline, and then the target's back end.

mod legalize;
mod libdevice;
mod llvm;
mod lower;
mod machine;
mod mlir;

pub use libdevice::set_libdevice;
use llvm::Output;
use machine::Machine;
use primfuse_dialects::{Entry, Target};

/// Why no code was generated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The kernel is malformed, or needs something that its target lacks.
    #[error(transparent)]
    Kernel(#[from] primfuse_dialects::Error),
    /// The kernel calls NVIDIA's math library, which cannot be had.
    #[error(
        "error: {0}. Run `pip install nvidia-cuda-nvcc-cu12`, install the CUDA toolkit, or set PRIMFUSE_LIBDEVICE to \
         the path of libdevice.10.bc"
    )]
    Libdevice(String),
    /// MLIR refused the lowered kernel.
    #[error("error: MLIR refused a kernel: {0}")]
    Mlir(String),
    /// LLVM refused the lowered kernel.
    #[error("error: LLVM refused a kernel: {0}")]
    Llvm(String),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// A stage of code generation to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The MLIR that a kernel is lowered to.
    Mlir,
    /// Optimised LLVM IR.
    Llvm,
    /// PTX, for a GPU only.
    Ptx,
    /// The target's assembly, which on a GPU is PTX.
    Asm,
}

/// Compiles `entry` to PTX text for a GPU, or to a relocatable ELF object for a CPU. Threads may call this at once.
pub fn compile(entry: &Entry, target: &Target) -> Result<Vec<u8>> {
    let output = if matches!(target, Target::Gpu(_)) { Output::Assembly } else { Output::Object };
    generate(&[entry], target, output)
}

/// The text of `entry` at one stage of [`compile`].
pub fn emit(entry: &Entry, target: &Target, format: Format) -> Result<String> {
    emit_together(&[entry], target, format)
}

/// As [`emit`], for entries with distinct names, in one file that the stock tools accept.
pub fn emit_together(entries: &[&Entry], target: &Target, format: Format) -> Result<String> {
    let output = match (format, target) {
        (Format::Mlir, _) => return entries.iter().map(|entry| lower::lower(entry, target)).collect(),
        (Format::Llvm, _) => Output::Ir,
        (Format::Ptx, Target::Cpu(_)) => {
            return Err(primfuse_dialects::Error::invalid("PTX needs a GPU target, such as sm_90").into());
        }
        (Format::Ptx | Format::Asm, _) => Output::Assembly,
    };
    Ok(String::from_utf8_lossy(&generate(entries, target, output)?).into_owned())
}

fn generate(entries: &[&Entry], target: &Target, output: Output) -> Result<Vec<u8>> {
    let machine = Machine::new(target)?;
    let context = llvm::Context::new();
    let mut modules = entries.iter().map(|entry| mlir::translate(&lower::lower(entry, target)?, &context));
    let Some(module) = modules.next().transpose()? else { return Ok(Vec::new()) };
    modules.try_for_each(|other| module.absorb(other?))?;
    if matches!(target, Target::Gpu(_)) && module.imports(libdevice::PREFIX) {
        module.link_needed(&libdevice::bitcode()?)?;
    }
    module.compile(&machine, output)
}
