//! Copies that no one can tell from their originals.
//!
//! Eager gives every result storage of its own. A library op neither writes its operands nor returns views of them, so
//! a copy that only such ops see can be any memory with the same contents and layout. Autocast, for one, converts an
//! activation anew for each matmul that takes it.

use primfuse_dialects::{Function, Op, OpKind, Prim, TensorType, Value};
use rustc_hash::FxHashMap;

pub(super) fn is_library_call(op: &Op) -> bool {
    let OpKind::Aten(call) = &op.kind else { return false };
    let name = call.name.strip_prefix("aten.").and_then(|name| name.split('.').next()).unwrap_or_default();
    matches!(name, "mm" | "addmm" | "bmm" | "baddbmm" | "convolution" | "convolution_backward")
        || name.starts_with("_scaled_dot_product_")
}

pub(super) fn reuse_copies(function: &Function) -> Function {
    let mut is_observable = vec![false; function.types.len()];
    function.body.results.iter().for_each(|result| is_observable[result.index()] = true);
    for op in function.body.ops.iter().rev() {
        let observes = match op.kind {
            OpKind::Aten(_) => !is_library_call(op),
            OpKind::Prim(Prim::AsStrided) => is_observable[op.results[0].index()],
            _ => false,
        };
        op.operands.iter().for_each(|operand| is_observable[operand.index()] |= observes);
    }

    let mut reused = function.clone();
    let mut copies: FxHashMap<(Value, &TensorType), Value> = FxHashMap::default();
    let mut replacements: FxHashMap<Value, Value> = FxHashMap::default();
    for op in &mut reused.body.ops {
        op.operands.iter_mut().for_each(|operand| *operand = replacements.get(operand).copied().unwrap_or(*operand));
        let (OpKind::Prim(Prim::Materialize), &[source], &[copy]) = (&op.kind, &op.operands[..], &op.results[..])
        else {
            continue;
        };
        let Some(ty) = function.ty(copy).as_tensor() else { continue };
        let original =
            if function.ty(source) == function.ty(copy) { source } else { *copies.entry((source, ty)).or_insert(copy) };
        if original != copy && !is_observable[copy.index()] {
            replacements.insert(copy, original);
        }
    }
    reused.remove_dead_ops();
    reused
}
