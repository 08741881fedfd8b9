//! Copies that no one can tell from their originals.
//!
//! Eager gives every result storage of its own. A library op neither writes its operands nor returns views of them, so
//! a copy that only such ops see can be any memory with the same contents and layout. Autocast, for one, converts an
//! activation anew for each matmul that takes it. Nor can the caller tell a copy from an original that it never sees.

use primfuse_dialects::{Function, Op, OpKind, Prim, TensorType, Value};
use rustc_hash::FxHashMap;

use crate::copies::is_library_call;

/// Who besides kernels and library ops sees a value's memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Exposure {
    None,
    Returned,
    /// An op that may write or keep it.
    Lent,
}

/// The value that owns the memory of `value`, if the program or a library op allocates it, and `value` is all of it.
fn allocation(function: &Function, definitions: &[Option<&Op>], value: Value) -> Option<Value> {
    let op = definitions[value.index()]?;
    let numel = |value: Value| function.ty(value).as_tensor().map(|ty| ty.numel());
    match op.kind {
        OpKind::Prim(Prim::AsStrided) if numel(value) == numel(op.operands[0]) => {
            allocation(function, definitions, op.operands[0])
        }
        _ => (op.kind == Prim::Materialize.into() || is_library_call(op)).then_some(value),
    }
}

pub(super) fn reuse_copies(function: &Function) -> Function {
    let mut exposures = vec![Exposure::None; function.types.len()];
    function.body.results.iter().for_each(|result| exposures[result.index()] = Exposure::Returned);
    for op in function.body.ops.iter().rev() {
        let exposure = match op.kind {
            OpKind::Aten(_) if !is_library_call(op) => Exposure::Lent,
            OpKind::Prim(Prim::AsStrided) => exposures[op.results[0].index()],
            _ => Exposure::None,
        };
        op.operands.iter().for_each(|operand| exposures[operand.index()] = exposures[operand.index()].max(exposure));
    }
    let definitions = function.definitions();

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
        let unseen =
            allocation(function, &definitions, original).filter(|own| exposures[own.index()] == Exposure::None);
        match (exposures[copy.index()], unseen) {
            _ if original == copy => continue,
            (Exposure::None, _) => {}
            (Exposure::Returned, Some(owner)) => exposures[owner.index()] = Exposure::Returned,
            _ => continue,
        }
        replacements.insert(copy, original);
    }
    reused.body.results.iter_mut().for_each(|result| *result = replacements.get(result).copied().unwrap_or(*result));
    reused.remove_dead_ops();
    reused
}
