//! A product plus a few scattered terms, as in the gradient of a table that is both an embedding and a layer's weights.
//!
//! The terms go straight into the product, which saves a tensor of zeros and a pass over both. That is one more order of
//! a sum whose order is open.
//!
//! ```text
//! a @ b + scatter(zeros, terms, indices)  =>  scatter(a @ b, terms, indices)
//! ```

use primfuse_dialects::{Combine, DType, Function, Op, OpKind, Prim, ScalarOp, Value};

use super::demand::use_counts;
use super::placement::LARGE_TENSOR;

/// With more terms for each element, the scatter takes most of the time, and gains more from starting with zeros.
const MAX_TERMS_AN_ELEMENT: f64 = 0.5;

pub(super) fn with_tied_sums(function: &Function) -> Option<Function> {
    let definitions = function.definitions();
    let uses = use_counts(function);
    let numel = |value: Value| function.ty(value).as_tensor().map_or(0.0, |ty| function.sizes.hint(&ty.numel()) as f64);
    let is_product = |mut value: Value| loop {
        let Some(op) = definitions[value.index()] else { return false };
        match op.kind {
            OpKind::Prim(Prim::Contract { .. }) => return true,
            OpKind::Prim(Prim::Permute { .. } | Prim::Reshape | Prim::Slice { .. })
            | OpKind::Scalar { op: ScalarOp::Convert, .. } => value = op.operands[0],
            _ => return false,
        }
    };
    let is_zero = |value: Value| {
        definitions[value.index()]
            .is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Constant { value }) if value.as_f64() == 0.0))
    };
    let rewrite = |sum: &Op| {
        let (OpKind::Scalar { op: ScalarOp::Add, .. }, &[left, right]) = (&sum.kind, &sum.operands[..]) else {
            return None;
        };
        [(left, right), (right, left)].into_iter().find_map(|(product, table)| {
            let scatter = definitions[table.index()]
                .filter(|op| op.kind == Prim::Scatter { combine: Some(Combine::Sum) }.into())?;
            let suits = matches!(function.ty(table).dtype(), Some(DType::F32 | DType::F64))
                && uses[table.index()] == 1
                && numel(table) >= LARGE_TENSOR.max(numel(scatter.operands[1]) / MAX_TERMS_AN_ELEMENT)
                && is_zero(scatter.operands[0])
                && is_product(product);
            let operands = [product].into_iter().chain(scatter.operands[1..].iter().copied());
            suits.then(|| Op { operands: operands.collect(), results: sum.results.clone(), ..scatter.clone() })
        })
    };
    let rewrites = Vec::from_iter(function.body.ops.iter().enumerate().filter_map(|(at, op)| Some((at, rewrite(op)?))));
    (!rewrites.is_empty()).then(|| {
        let mut function = function.clone();
        rewrites.into_iter().for_each(|(at, op)| function.body.ops[at] = op);
        function.remove_dead_ops();
        function
    })
}
