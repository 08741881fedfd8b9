//! The code generator: from a scheduled kernel to PTX or a native object.
//!
//! Both targets take the same four steps.
//!
//! 1. `legalize` rewrites, within the kernel dialect, the ops that the machine lacks or leaves undefined. For a
//!    CPU, `interleave` then orders them to hide their latency.
//! 2. `lower` builds the result as MLIR, in the gpu, nvvm, vector, scf, arith, math and llvm dialects. Where a
//!    kernel uses tensor cores, `select` first picks the instructions that widen its narrow numbers.
//! 3. `mlir` converts that to the llvm dialect and translates it to LLVM IR.
//! 4. `llvm` runs a short optimisation pipeline, and then the target's back end.
//!
//! PTX also names the source line of each instruction, which `lines` writes in last.

mod interleave;
mod legalize;
mod libdevice;
mod lines;
mod llvm;
mod lower;
mod machine;
mod mlir;
mod select;

pub use libdevice::set_libdevice;
use lines::Numbering;
use llvm::Output;
use lower::Lines;
use machine::Machine;
use primfuse_dialects::{Entry, KernelOp, Location, OpKind, Target};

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
    /// The MLIR that a kernel is lowered to, with its source locations.
    Mlir,
    /// Optimised LLVM IR. For a GPU, its lines are the numbers of the kernel's ops.
    Llvm,
    /// PTX, for a GPU only.
    Ptx,
    /// The target's assembly, which on a GPU is PTX.
    Asm,
}

/// Compiles `entry` to PTX text for a GPU, or to a relocatable ELF object for a CPU. Threads may call this at once.
pub fn compile(entry: &Entry, target: &Target) -> Result<Vec<u8>> {
    Ok(resolve_lines(compile_numbered(entry, target)?, entry, target))
}

/// As [`compile`], but for a cache: the code has the number of an op wherever it would have that op's source line.
///
/// It serves every entry with the same ops and the same [`quoted_locations`], through [`resolve_lines`].
pub fn compile_numbered(entry: &Entry, target: &Target) -> Result<Vec<u8>> {
    let output = if matches!(target, Target::Gpu(_)) { Output::Assembly } else { Output::Object };
    generate(&[entry], target, output, &mut Numbering::default())
}

/// Writes the source lines of `entry` into code from [`compile_numbered`]. An object for a CPU has none.
pub fn resolve_lines(code: Vec<u8>, entry: &Entry, target: &Target) -> Vec<u8> {
    if let Target::Cpu(_) = target {
        return code;
    }
    let mut numbering = Numbering::default();
    numbering.number(entry);
    numbering.resolve(&code)
}

/// The locations whose file and line the code of `entry` holds as data: those that a GPU's assertions print.
pub fn quoted_locations<'e>(entry: &'e Entry, target: &Target) -> Vec<&'e Location> {
    let mut locations = Vec::new();
    for body in entry.bodies.iter().filter(|_| matches!(target, Target::Gpu(_))) {
        body.body.walk(&mut |op| {
            if let OpKind::Kernel(KernelOp::Assert { .. }) = op.kind {
                locations.push(lines::source_of(&op.location, &body.location));
            }
        });
    }
    locations
}

/// The text of `entry` at one stage of [`compile`].
pub fn emit(entry: &Entry, target: &Target, format: Format) -> Result<String> {
    emit_together(&[entry], target, format)
}

/// As [`emit`], for entries with distinct names, in one file that the stock tools accept.
pub fn emit_together(entries: &[&Entry], target: &Target, format: Format) -> Result<String> {
    let output = match (format, target) {
        (Format::Mlir, _) => return entries.iter().map(|entry| print_mlir(entry, target)).collect(),
        (Format::Llvm, _) => Output::Ir,
        (Format::Ptx, Target::Cpu(_)) => {
            return Err(primfuse_dialects::Error::invalid("PTX needs a GPU target, such as sm_90").into());
        }
        (Format::Ptx | Format::Asm, _) => Output::Assembly,
    };
    let mut numbering = Numbering::default();
    let mut code = generate(entries, target, output, &mut numbering)?;
    if output == Output::Assembly && matches!(target, Target::Gpu(_)) {
        code = numbering.resolve(&code);
    }
    Ok(String::from_utf8_lossy(&code).into_owned())
}

fn print_mlir(entry: &Entry, target: &Target) -> Result<String> {
    let numbering = &mut Numbering::default();
    mlir::with_context(|context| context.print(&lower::lower(context, entry, target, numbering, Lines::Source)?))
}

fn generate(entries: &[&Entry], target: &Target, output: Output, numbering: &mut Numbering) -> Result<Vec<u8>> {
    let machine = Machine::new(target)?;
    let context = llvm::Context::new();
    let mut modules = entries.iter().map(|entry| translate(entry, target, numbering, &context));
    let Some(module) = modules.next().transpose()? else { return Ok(Vec::new()) };
    modules.try_for_each(|other| module.absorb(other?))?;
    if matches!(target, Target::Gpu(_)) && module.imports(libdevice::PREFIX) {
        module.link_needed(&libdevice::bitcode()?)?;
    }
    module.compile(&machine, output)
}

fn translate<'l>(
    entry: &Entry,
    target: &Target,
    numbering: &mut Numbering,
    into: &'l llvm::Context,
) -> Result<llvm::Module<'l>> {
    let module = mlir::with_context(|context| {
        context.translate(lower::lower(context, entry, target, numbering, Lines::Numbers)?, into)
    })?;
    if let Target::Gpu(_) = target {
        for (intrinsic, end) in lower::register_bounds(entry)? {
            module.bound_results(intrinsic, end);
        }
    }
    Ok(module)
}
