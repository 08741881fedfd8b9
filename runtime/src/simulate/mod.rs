//! The simulator: runs the kernel dialect on host memory, and reports what hardware would leave undefined.
//!
//! The threads of a cluster run in lockstep, each op for all active threads before the next. Races do not depend on
//! that order: two accesses race unless they are one thread's, or a barrier that both threads passed lies between.

mod access;
mod chunks;
mod cluster;
mod costs;
mod group_mma;
mod memory;
mod mma;
mod overlap;
mod races;

use std::ops::Range;

use primfuse_dialects::plan::SlotId;
use primfuse_dialects::{Block, DType, Fault, Function, FunctionKind, KernelOp, Location, Op, OpKind, Target};
use rustc_hash::FxHashMap;

use self::cluster::Cluster;
pub use self::costs::{LaunchCost, Share};
use self::memory::Memory;
use crate::{Error, Result};

const WARP: usize = 32;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// What the simulator knows during one call of a program.
#[derive(Default)]
pub(crate) struct Simulation {
    tensors: FxHashMap<SlotId, Memory>,
    /// The blocks that the current launch has run so far.
    blocks_run: u32,
    /// The first fault of the current launch on a CPU, where a kernel carries on after one.
    fault: Option<Fault>,
    /// What the last grid wrote, which a kernel must await. `None` if other work came last, which may write anything.
    pub unfinished: Option<Vec<SlotId>>,
}

/// One member of a launch.
pub(crate) struct Grid<'a> {
    pub kernel: &'a Function,
    pub target: &'a Target,
    pub blocks: i64,
    /// The kernel's arguments.
    pub words: &'a [u64],
    /// The slot that each pointer among them points into.
    pub slots: &'a [SlotId],
}

impl Simulation {
    /// Makes the memory of the tensor in `slot` known, unless it is already. A `fresh` one counts as unwritten.
    ///
    /// # Safety
    ///
    /// `addresses` must be valid host memory, which no other thread writes, until [`Simulation::forget`].
    pub(crate) unsafe fn track(
        &mut self,
        slot: SlotId,
        addresses: Range<u64>,
        dtype: DType,
        fresh: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let memory = self.tensors.entry(slot).or_insert_with(|| unsafe { Memory::global(addresses, dtype.size()) });
        // An element that no kernel writes then shows as NaN or -1, and not as a plausible zero.
        if fresh { memory.poison(if dtype == DType::Bool { 1 } else { 0xff }) } else { Ok(()) }
    }

    /// Forgets a tensor, because it is freed or because the host may write to it.
    pub(crate) fn forget(&mut self, slot: SlotId) {
        self.tensors.remove(&slot);
    }

    /// Looks for races in every tensor that `kernel` writes. Call this for all members before running any.
    pub(crate) fn watch(&mut self, kernel: &Function, slots: &[SlotId]) -> Result<()> {
        written_slots(kernel, slots)
            .iter()
            .try_for_each(|slot| self.tensors.get_mut(slot).map_or(Ok(()), Memory::watch))
    }

    /// Runs every block of one member.
    pub(crate) fn run(&mut self, grid: &Grid) -> Result<()> {
        let FunctionKind::Kernel { threads, cluster, .. } = grid.kernel.kind else {
            return Err(Error::invalid(format!("@{} is not a kernel", grid.kernel.name)));
        };
        check_grid(grid, threads, cluster).map_err(|problem| hazard(grid.kernel, &grid.kernel.location, problem))?;
        overlap::check(grid, self.unfinished.as_deref())?;
        let mut machine = Cluster::new(self, grid, threads, cluster)?;
        (0..grid.blocks).step_by(cluster).try_for_each(|first_block| machine.run(first_block))
    }

    /// Ends a launch: everything in it now happens before whatever follows.
    pub(crate) fn end_launch(&mut self, slots: impl Iterator<Item = SlotId>) -> Result<()> {
        for slot in slots {
            self.tensors.entry(slot).and_modify(Memory::end_launch);
        }
        self.blocks_run = 0;
        self.fault.take().map_or(Ok(()), |fault| Err(Error::Fault(Location::default(), fault)))
    }
}

/// Those of the `slots` behind the pointers of `kernel` that it writes.
pub(crate) fn written_slots(kernel: &Function, slots: &[SlotId]) -> Vec<SlotId> {
    let mut written = vec![false; kernel.types.len()];
    kernel.body.walk(&mut |op| {
        if let OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) = op.kind {
            written[op.operands[0].index()] = true;
        }
    });
    kernel.body.params.iter().zip(slots).filter(|(param, _)| written[param.index()]).map(|(_, &slot)| slot).collect()
}

fn shared_bytes(kernel: &Function) -> usize {
    let bytes = |op: &Op| match op.kind {
        OpKind::Kernel(KernelOp::Shared { elements }) => {
            elements.saturating_mul(kernel.ty(op.results[0]).dtype().map_or(0, DType::size))
        }
        _ => 0,
    };
    kernel.body.ops.iter().map(bytes).fold(0, usize::saturating_add)
}

fn check_grid(grid: &Grid, threads: usize, cluster: usize) -> Result<(), String> {
    let Target::Gpu(gpu) = grid.target else { return Ok(()) };
    let (shared, limit) = (shared_bytes(grid.kernel), gpu.shared_bytes() - RESERVED_SHARED_BYTES);
    if shared > limit {
        Err(format!("a block needs {shared} bytes of shared memory, but has {limit}"))
    } else if !threads.is_multiple_of(WARP) {
        Err(format!("{threads} threads are not whole warps"))
    } else if grid.blocks % cluster as i64 != 0 {
        Err(format!("{} blocks are not whole clusters of {cluster}", grid.blocks))
    } else if cluster > 1 && gpu.sm < 90 {
        Err(format!("sm_{} has no clusters", gpu.sm))
    } else if grid.kernel.await_position().is_some() && gpu.sm < 90 {
        Err(format!("sm_{} cannot await a launch", gpu.sm))
    } else if grid.kernel.uses_warp_groups() && !gpu.has_warp_groups {
        Err(format!("sm_{} has no products of warp groups", gpu.sm))
    } else {
        Ok(())
    }
}

fn hazard(kernel: &Function, location: &Location, problem: String) -> Error {
    Error::Hazard(location.clone(), format!("in @{}: {problem}", kernel.name))
}

/// Marks each value of `block` that may depend on something loaded from memory.
fn mark_data_dependent(block: &Block, dependent: &mut [bool]) {
    for op in &block.ops {
        let is_load = matches!(
            op.kind,
            OpKind::Kernel(
                KernelOp::Load { .. } | KernelOp::LoadMatrices { .. } | KernelOp::LoadPeer | KernelOp::GroupMma { .. }
            )
        );
        let mut depends = is_load || op.operands.iter().any(|operand| dependent[operand.index()]);
        for region in &op.regions {
            region.params.iter().for_each(|param| dependent[param.index()] = depends);
            mark_data_dependent(region, dependent);
            depends |= region.results.iter().any(|result| dependent[result.index()]);
        }
        op.results.iter().for_each(|result| dependent[result.index()] = depends);
    }
}
