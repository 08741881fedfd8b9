//! What can be told of a kernel's ops without running them.

use primfuse_dialects::{Function, KernelOp, Op, OpKind, Prim, ScalarOp};

/// Roughly the instructions that a thread spends on each value. Accesses and loops are counted as they run.
pub(super) fn instructions(kernel: &Function) -> Vec<u32> {
    /// A special function unit's instruction and the scaling around it.
    const APPROXIMATE: u32 = 2;
    /// A multiplication and shifts, or a shift alone.
    const BY_A_CONSTANT: [u32; 2] = [3, 1];
    let (mut counts, mut constants) = (vec![0; kernel.types.len()], vec![None; kernel.types.len()]);
    kernel.body.walk(&mut |op| {
        let Some(&result) = op.results.first() else { return };
        let constant = op.operands.last().and_then(|last| constants[last.index()]);
        let (lanes, is_int) = (kernel.ty(result).lanes() as u32, kernel.ty(result).dtype().is_some_and(|d| d.is_int()));
        counts[result.index()] = match (&op.kind, constant) {
            (OpKind::Scalar { op: ScalarOp::Div | ScalarOp::Rem, .. }, Some(divisor)) if is_int => {
                lanes * BY_A_CONSTANT[usize::from(i64::count_ones(divisor) == 1)]
            }
            (OpKind::Scalar { op, approx: true }, _) => lanes * APPROXIMATE.max(op.cost() / 3),
            (OpKind::Scalar { op, .. }, _) => lanes * op.cost(),
            (OpKind::Kernel(KernelOp::Exchange { .. }), _) => lanes,
            (OpKind::Kernel(KernelOp::Mma | KernelOp::GroupMma { .. }), _) => 1,
            _ => 0,
        };
        constants[result.index()] = match op.kind {
            OpKind::Prim(Prim::Constant { value }) => Some(value.as_i64()),
            OpKind::Kernel(KernelOp::Pick { .. }) if op.operands.len() == 1 => constant,
            _ => None,
        };
    });
    counts
}

/// Whether each value has a say in an address, a mask or a branch.
pub(super) fn steering_values(kernel: &Function) -> Vec<bool> {
    let mut ops: Vec<&Op> = Vec::new();
    kernel.body.ops.iter().for_each(|op| op.walk(&mut |op| ops.push(op)));
    let mut steers = vec![false; kernel.types.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for op in ops.iter().rev() {
            let mut needed = match op.kind {
                OpKind::Kernel(KernelOp::Store { .. } | KernelOp::Atomic { .. }) => {
                    op.operands[..2].iter().chain(&op.operands[3..]).collect()
                }
                OpKind::Kernel(KernelOp::For | KernelOp::If) => vec![&op.operands[0]],
                OpKind::Kernel(
                    KernelOp::Load { .. } | KernelOp::LoadMatrices { .. } | KernelOp::LoadPeer | KernelOp::CopyAsync,
                ) => op.operands.iter().collect(),
                _ if op.results.iter().any(|result| steers[result.index()]) => op.operands.iter().collect(),
                _ => Vec::new(),
            };
            for region in &op.regions {
                for (at, (result, yielded)) in op.results.iter().zip(&region.results).enumerate() {
                    if steers[result.index()] || region.params.get(at + 1).is_some_and(|param| steers[param.index()]) {
                        needed.extend(op.operands.get(at + 1).into_iter().chain([yielded]));
                    }
                }
            }
            needed.into_iter().for_each(|value| changed |= !std::mem::replace(&mut steers[value.index()], true));
        }
    }
    steers
}
