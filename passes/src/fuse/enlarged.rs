//! How often a resizing by an uneven factor takes each element of a value.
//!
//! Its places are rounded from floats, so no tile of neighbours can see what they share, and a CPU looks each read up.

use primfuse_dialects::{Function, Op, OpKind, Prim, ScalarOp, Value};

/// For each value, the times that the gathers which enlarge it so take an element, if its lines run along memory.
pub(super) fn times_enlarged(
    function: &Function,
    numel: &impl Fn(Value) -> f64,
    is_transparent: &impl Fn(&Op) -> bool,
) -> Vec<f64> {
    let (is_rounded, is_across) = (rounded_places(function), lies_across(function, numel));
    let mut times = vec![0.0; function.types.len()];
    for op in function.body.ops.iter().rev() {
        let (&[result], [source, places @ ..]) = (&op.results[..], &op.operands[..]) else { continue };
        let (ratio, again) = (numel(result) / numel(*source).max(1.0), times[result.index()]);
        let is_uneven = || places.iter().any(|place| is_rounded[place.index()]);
        times[source.index()] += match op.kind {
            OpKind::Prim(Prim::Gather { .. }) if ratio > 1.0 && is_uneven() && !is_across[source.index()] => {
                ratio * f64::max(again, 1.0)
            }
            _ if is_transparent(op) => again,
            _ => 0.0,
        };
    }
    times
}

/// Whether each value is an integer that comes from a float.
fn rounded_places(function: &Function) -> Vec<bool> {
    let is_float = |value: Value| function.ty(value).dtype().is_some_and(|dtype| dtype.is_float());
    spread(function, vec![false; function.types.len()], |op, is_rounded| {
        let rounds = matches!(op.kind, OpKind::Scalar { op: ScalarOp::Convert, .. }) && is_float(op.operands[0]);
        !is_float(op.results[0]) && (rounds || op.operands.iter().any(|operand| is_rounded[operand.index()]))
    })
}

/// Whether each value draws on memory that does not run along its last dimension, other than through a broadcast.
/// Lanes then run along the channels, and look nothing up.
fn lies_across(function: &Function, numel: &impl Fn(Value) -> f64) -> Vec<bool> {
    let in_memory = function.types.iter().map(|ty| {
        let layout = ty.as_tensor().and_then(|tensor| tensor.layout.as_ref());
        layout.and_then(|layout| layout.strides.last()).is_some_and(|stride| *stride != 1)
    });
    spread(function, in_memory.collect(), |op, is_across| {
        let is_laid_out = function.ty(op.results[0]).as_tensor().is_some_and(|tensor| tensor.layout.is_some());
        let moves_last = matches!(&op.kind, OpKind::Prim(Prim::Permute { dims }) if dims.last().is_some_and(|last| last + 1 != dims.len()));
        let spreads = op.operands.first().is_some_and(|&first| numel(op.results[0]) > numel(first))
            && matches!(op.kind, OpKind::Prim(Prim::Broadcast { .. }));
        !(is_laid_out || spreads) && (moves_last || op.operands.iter().any(|operand| is_across[operand.index()]))
    })
}

/// The `marks`, and one for the result of each op that `passes` on those before it.
fn spread(function: &Function, mut marks: Vec<bool>, passes: impl Fn(&Op, &[bool]) -> bool) -> Vec<bool> {
    for op in function.body.ops.iter().filter(|op| op.results.len() == 1) {
        marks[op.results[0].index()] |= passes(op, &marks);
    }
    marks
}
