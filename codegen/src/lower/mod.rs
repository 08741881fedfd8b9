//! Builds an entry as an MLIR module.
//!
//! Each body becomes a function of its pointers, its symbols and its block's number, which is inlined into an entry
//! point that follows the target's calling convention.

mod attributes;
mod body;
mod builder;
mod control;
mod cpu;
mod gpu;
mod gpu_float8;
mod gpu_groups;
mod gpu_memory;
mod gpu_words;
mod lanes;
mod locations;
mod ops;
mod scalar;
mod symbols;
mod types;

use builder::{MlirBuilder, Reg};
pub(crate) use gpu::register_bounds;
pub(crate) use locations::Lines;
use locations::Locator;
use melior::ir::operation::OperationMutLike;
use melior::ir::{Attribute, Module};
use primfuse_dialects::{
    Combine, DType, Entry, Error, Fault, Function, FunctionKind, GroupProduct, Location, Result, ScalarOp, Target,
    ensure,
};
use types::Ty;

use crate::interleave::interleave;
use crate::legalize::legalize;
use crate::lines::Numbering;
use crate::mlir::Context;

/// The place that a load, store or atomic touches.
#[derive(Clone, Copy)]
struct Access {
    base: Reg,
    index: Reg,
    mask: Option<Reg>,
    /// The type of the elements in memory, with the lanes of the access.
    ty: Ty,
    align: usize,
}

/// The ops whose lowering depends on the target.
trait Backend {
    /// Whether it has arithmetic on two 16-bit floats in a register, of either dtype.
    fn computes_in_pairs(&self) -> bool {
        false
    }
    fn thread_id(&self) -> Reg;
    fn shared(&mut self, bytes: usize) -> Result<Reg>;
    /// `constant` says that the kernel may assume that nothing writes through the access's pointer while it runs.
    fn load(&self, access: Access, constant: bool) -> Reg;
    fn store(&self, access: Access, x: Reg);
    fn load_matrices(&self, rows: Access, transposed: bool) -> Result<Reg>;
    /// `from` has the mask.
    fn copy_async(&self, to: Access, from: Access) -> Result<()>;
    fn await_copies(&self) {}
    fn group_mma(&self, _product: GroupProduct<Reg>, _dtype: DType) -> Result<Vec<Reg>> {
        Err(Error::invalid("`kernel.group_mma` needs a GPU"))
    }
    fn prefetch(&self, address: Reg);
    fn prefetch_range(&self, _address: Reg, _bytes: usize) {}
    fn atomic(&self, access: Access, x: Reg, combine: Combine, dtype: DType) -> Result<()>;
    /// The machine's own way to do [`MlirBuilder::look_up`], where it has one.
    fn permute(&self, _table: Reg, _places: Reg) -> Option<Reg> {
        None
    }
    fn exchange(&self, x: Reg, xor: usize) -> Result<Reg>;
    /// `dtype` is that of the factors.
    fn mma(&self, a: Reg, b: Reg, c: Reg, dtype: DType) -> Result<Reg>;
    fn await_previous(&self) -> Result<()>;
    fn barrier(&self, cluster: bool);
    fn linger(&self) {}
    fn load_peer(&self, access: Access, rank: Reg) -> Reg;
    fn assert(&self, ok: Reg, fault: Fault, location: &Location);
    /// The machine's own way to do an elementwise op that gives `result`, where it has one.
    fn instruction(&self, op: ScalarOp, approx: bool, operands: &[Reg], dtypes: [DType; 2]) -> Option<Reg>;
    /// Applies the math library's function of this C name to each lane.
    fn call_library(&self, name: &str, operands: &[Reg]) -> Reg;
}

/// The module of `entry`, not yet verified. Its ops take the next numbers of `numbering`.
pub(crate) fn lower<'c>(
    context: &'c Context,
    entry: &Entry,
    target: &Target,
    numbering: &mut Numbering,
    lines: Lines,
) -> Result<Module<'c>> {
    let entry = numbering.number(entry);
    let locator = Locator { numbering, lines };
    let location = entry.bodies.first().map(|body| body.location.clone()).unwrap_or_default();
    build_module(context, locator, &entry, target).map_err(|error| locator.restore(error.at(&location)))
}

fn build_module<'c>(context: &'c Context, locator: Locator, entry: &Entry, target: &Target) -> Result<Module<'c>> {
    check(entry)?;
    let mut bodies = entry.bodies.iter().map(|body| legalize(body, target)).collect::<Result<Vec<_>>>()?;
    if let Target::Cpu(cpu) = target {
        bodies.iter_mut().for_each(|body| interleave(body, cpu));
    }
    let entry = Entry { name: entry.name.clone(), bodies, table: entry.table };
    let location = locator.to_mlir(context, &entry.bodies[0].location);
    context.load_dialects(&["arith", "llvm", "math", "scf", "vector"]);
    match target {
        Target::Cpu(cpu) => {
            MlirBuilder::module(context, location, |mlir| cpu::build_module(mlir, locator, &entry, cpu))
        }
        Target::Gpu(gpu) => {
            context.load_dialects(&["gpu", "nvvm"]);
            let mut module =
                MlirBuilder::module(context, location, |mlir| gpu::build_module(mlir, locator, &entry, gpu))?;
            module.as_operation_mut().set_attribute("gpu.container_module", Attribute::unit(context));
            Ok(module)
        }
    }
}

fn check(entry: &Entry) -> Result<()> {
    let name = &entry.name;
    let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    ensure!(is_identifier, "the name of a kernel must be a C identifier, which `{name}` is not");
    let Some(first) = entry.bodies.first() else { return Err(Error::invalid(format!("`{name}` has no body"))) };
    ensure!(entry.bodies.len() == 1 || entry.table.is_some(), "`{name}` needs a table for its several bodies");
    for body in &entry.bodies {
        ensure!(Grid::of(body)?.threads == Grid::of(first)?.threads, "the bodies of `{name}` differ in threads");
    }
    Ok(())
}

/// How a kernel is launched.
#[derive(Clone, Copy)]
struct Grid {
    /// Absent where it depends on symbols.
    blocks: Option<i64>,
    threads: usize,
    cluster: usize,
}

impl Grid {
    fn of(kernel: &Function) -> Result<Self> {
        match kernel.kind {
            FunctionKind::Kernel { ref blocks, threads, cluster } => {
                Ok(Self { blocks: blocks.as_const(), threads, cluster })
            }
            _ => Err(Error::invalid(format!("@{} is not a scheduled kernel", kernel.name))),
        }
    }
}
