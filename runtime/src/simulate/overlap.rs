//! What a kernel may do before its `await`, while the launch before it still runs.

use primfuse_dialects::plan::SlotId;
use primfuse_dialects::{KernelOp, Op, OpKind, Space, Type, Value};

use super::{Grid, hazard};
use crate::Result;

const EARLY_READ: &str = "reads what the step before may still write";

/// Checks the ops before the await of `grid`. The step before it wrote `unfinished`, or else may have written anything.
pub(super) fn check(grid: &Grid, unfinished: Option<&[SlotId]>) -> Result<()> {
    let kernel = grid.kernel;
    let is_global = |op: &Op| matches!(kernel.ty(op.operands[0]), Type::Pointer(_, Space::Global));
    let is_settled = |pointer: Value| {
        let slot = kernel.body.params.iter().zip(grid.slots).find(|(param, _)| **param == pointer);
        slot.zip(unfinished).is_some_and(|((_, slot), unfinished)| !unfinished.contains(slot))
    };
    let problem = |op: &Op| match op.kind {
        OpKind::Kernel(KernelOp::Load { .. }) if is_global(op) && !is_settled(op.operands[0]) => Some(EARLY_READ),
        OpKind::Kernel(KernelOp::CopyAsync) if !is_settled(op.operands[2]) => Some(EARLY_READ),
        OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) if is_global(op) => {
            Some("writes what the step before may still use")
        }
        _ => None,
    };
    let mut early = Vec::new();
    kernel.body.ops[..kernel.await_position().unwrap_or(0)].iter().for_each(|op| op.walk(&mut |op| early.push(op)));
    match early.into_iter().find_map(|op| Some((op, problem(op)?))) {
        Some((op, problem)) => {
            Err(hazard(kernel, &op.location, format!("`{}` comes before the await, and {problem}", op.kind.name())))
        }
        None => Ok(()),
    }
}
