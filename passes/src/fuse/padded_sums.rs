//! Reductions of a tensor that is also written out with a little padding, as a gradient is for a library's product.
//!
//! They reduce the padded tensor instead, and drop what the padding gave. Its kernel then has the same points as theirs.
//!
//! ```text
//! sum(g, [0])  =>  sum(cat(g, zeros, 1), [0])[:n]
//! ```

use primfuse_dialects::{Expr, Function, Op, OpKind, Prim, ScalarOp, TensorType, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::placement::LARGE_TENSOR;

/// The most that padding may add, as a share of the elements.
const MAX_PADDING: f64 = 1.0 / 16.0;

pub(super) fn with_padded_sums(mut function: Function) -> Function {
    let rewrites = rewrites(&function);
    if rewrites.is_empty() {
        return function;
    }
    for op in std::mem::take(&mut function.body.ops) {
        match op.results.first().and_then(|result| rewrites.get(result)) {
            Some(&padded) => reduce_padded(&mut function, op, padded),
            None => function.body.ops.push(op),
        }
    }
    function.remove_dead_ops();
    function
}

/// For the result of each such reduction, the padded tensor.
fn rewrites(function: &Function) -> FxHashMap<Value, Value> {
    let definitions = function.definitions();
    let numel = |value: Value| function.ty(value).as_tensor().map_or(0.0, |ty| function.sizes.hint(&ty.numel()) as f64);
    let is_constant = |value: Value| {
        definitions[value.index()].is_some_and(|op| matches!(op.kind, OpKind::Prim(Prim::Constant { .. })))
    };
    let copies = function.body.ops.iter().filter(|op| op.kind == Prim::Materialize.into());
    let written: FxHashSet<Value> = copies.map(|op| op.operands[0]).collect();
    let (mut padded, mut rewrites) = (FxHashMap::default(), FxHashMap::default());
    for op in &function.body.ops {
        match &op.kind {
            &OpKind::Prim(Prim::Cat { dim }) if written.contains(&op.results[0]) => {
                if let &[source, padding] = &op.operands[..]
                    && is_constant(padding)
                    && numel(source) >= LARGE_TENSOR.max(numel(padding) / MAX_PADDING)
                {
                    padded.insert(source, (op.results[0], dim));
                }
            }
            OpKind::Prim(Prim::Reduce { dims, .. }) => {
                let is_conversion = |op: &&Op| matches!(op.kind, OpKind::Scalar { op: ScalarOp::Convert, .. });
                let terms = op.operands[0];
                let source = definitions[terms.index()].filter(is_conversion).map_or(terms, |own| own.operands[0]);
                let found = padded.get(&terms).or(padded.get(&source)).filter(|(_, dim)| !dims.contains(dim));
                rewrites.extend(found.map(|&(whole, _)| (op.results[0], whole)));
            }
            _ => {}
        }
    }
    rewrites
}

/// Adds the ops that give the result of `reduction` from the `padded` form of its terms.
fn reduce_padded(function: &mut Function, reduction: Op, padded: Value) {
    let [Some(whole), Some(terms), Some(result)] =
        [padded, reduction.operands[0], reduction.results[0]].map(|value| function.ty(value).as_tensor().cloned())
    else {
        return function.body.ops.push(reduction);
    };
    let OpKind::Prim(Prim::Reduce { dims, .. }) = &reduction.kind else { return function.body.ops.push(reduction) };
    let mut add = |kind: OpKind, operand: Value, ty: TensorType| {
        let value = function.new_value(ty.into());
        function.body.ops.push(Op {
            kind,
            operands: vec![operand].into(),
            results: [value].into(),
            ..reduction.clone()
        });
        value
    };
    let converted = match whole.dtype == terms.dtype {
        true => padded,
        false => {
            let ty = TensorType::new(terms.dtype, whole.shape.clone(), whole.device);
            add(OpKind::Scalar { op: ScalarOp::Convert, approx: false }, padded, ty)
        }
    };
    let kept = (0..whole.rank()).filter(|dim| !dims.contains(dim)).map(|dim| whole.shape[dim].clone());
    let all = add(reduction.kind.clone(), converted, TensorType::new(result.dtype, Vec::from_iter(kept), whole.device));
    let slice = Prim::Slice { starts: vec![Expr::ZERO; result.rank()], steps: vec![Expr::ONE; result.rank()] };
    function.body.ops.push(Op { kind: slice.into(), operands: vec![all].into(), ..reduction });
}
