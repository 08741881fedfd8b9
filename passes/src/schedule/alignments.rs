//! How the first elements of a program's tensors are aligned.

use primfuse_dialects::{Function, Prim, Value};
use rustc_hash::FxHashMap;

use super::STORAGE_ALIGNMENT;

/// In bytes, for the tensors that may have less than [`STORAGE_ALIGNMENT`].
pub(super) struct Alignments(FxHashMap<Value, i64>);

impl Alignments {
    pub fn new(program: &Function, misaligned_inputs: &[usize]) -> Self {
        let mut known =
            Self(misaligned_inputs.iter().filter_map(|&at| Some((*program.body.params.get(at)?, 1))).collect());
        let offset = |value| {
            program.ty(value).as_tensor().and_then(|ty| Some(&ty.layout.as_ref()?.offset * ty.dtype.size() as i64))
        };
        for view in program.body.ops.iter().filter(|op| op.kind == Prim::AsStrided.into()) {
            let moved = offset(view.results[0]).unwrap_or_default() - offset(view.operands[0]).unwrap_or_default();
            known.0.insert(view.results[0], moved.alignment(known.of(view.operands[0])));
        }
        known
    }

    pub fn of(&self, value: Value) -> i64 {
        self.0.get(&value).copied().unwrap_or(STORAGE_ALIGNMENT)
    }
}
