//! Chains of conversions. A step that rounds is kept, because eager rounds there too.

use egg::Id;
use primfuse_dialects::{DType, ScalarOp};

use super::{Graph, Node, Rule, function};
use crate::simplify::graph::with_dtype;

pub fn rules() -> Vec<Rule> {
    vec![
        function("convert to the same dtype", ["convert", "bitcast"], identity),
        function("convert twice", ["convert"], |graph, node| skip_step(graph, node, loses_nothing)),
        function("bitcast twice", ["bitcast"], |graph, node| skip_step(graph, node, |_| true)),
        function("convert back through a view", ["convert"], undo_through_view),
        function("round what is round already", ["convert"], undo_idle_rounding),
        function("drop a rounding", ["convert"], |graph, node| skip_step(graph, node, only_rounds)).fast_math(),
    ]
}

fn identity(graph: &mut Graph, node: &Node) -> Option<Id> {
    (graph.ty(node.operands[0]).dtype == node.ty.dtype).then_some(node.operands[0])
}

/// Whether the middle dtype keeps every value, or every bit that the last integer keeps.
fn loses_nothing([first, middle, last]: [DType; 3]) -> bool {
    first.fits_in(middle) || first.is_int() && middle.is_int() && last.is_int() && last.size() <= middle.size()
}

/// Rounding to 8 bits is quantisation, which a program does on purpose.
fn only_rounds(dtypes: [DType; 3]) -> bool {
    dtypes.iter().all(|dtype| dtype.is_float()) && !dtypes[1].is_float8()
}

/// Goes from the first dtype of two such ops straight to the last, where `allowed`.
fn skip_step(graph: &mut Graph, node: &Node, allowed: fn([DType; 3]) -> bool) -> Option<Id> {
    let inner = graph.defined_by(node.operands[0], node.name())?;
    let (source, op) = (inner.operands[0], node.scalar_op()?);
    let first = graph.ty(source).dtype;
    let direct = || if first == node.ty.dtype { source } else { graph.add(op, &[source], &node.ty) };
    allowed([first, inner.ty.dtype, node.ty.dtype]).then(direct)
}

/// `narrow(view(widen(x)))` is `view(x)`.
fn undo_through_view(graph: &mut Graph, node: &Node) -> Option<Id> {
    let (view, source) = graph.alternatives(node.operands[0]).filter(|view| view.is_view()).find_map(|view| {
        let source = graph.defined_by(view.operands[0], ScalarOp::Convert.name())?.operands[0];
        let dtype = graph.ty(source).dtype;
        (dtype == node.ty.dtype && dtype.fits_in(view.ty.dtype)).then(|| (view.clone(), source))
    })?;
    Some(graph.add(view.kind()?.clone(), &[source], &with_dtype(&view.ty, node.ty.dtype)))
}

/// `widen(narrow(x))` is `x` if that is a narrow number, with its sign changed or held between others.
fn undo_idle_rounding(graph: &mut Graph, node: &Node) -> Option<Id> {
    const DEPTH: usize = 3;
    // Reading the narrow copy is cheaper than storing `x` too, or computing it again.
    (!graph.stored.contains(&graph.class(node.operands[0]))).then_some(())?;
    let rounding = graph.defined_by(node.operands[0], ScalarOp::Convert.name())?;
    let (x, narrow) = (rounding.operands[0], rounding.ty.dtype);
    (narrow.is_half() && graph.ty(x).dtype == node.ty.dtype && is_held_by(graph, x, narrow, DEPTH)).then_some(x)
}

/// Whether each element of a class of floats is a value of `dtype`, as far as `depth` ops show.
fn is_held_by(graph: &Graph, id: Id, dtype: DType, depth: usize) -> bool {
    use ScalarOp::*;
    let shows_it = |node: &Node| match node.scalar_op() {
        Some(Convert) => graph.ty(node.operands[0]).dtype.fits_in(dtype),
        Some(Abs | Neg | Min | Max) => node.operands.iter().all(|&own| is_held_by(graph, own, dtype, depth - 1)),
        _ => false,
    };
    match graph.constant(id) {
        Some(value) => value.cast(dtype) == value,
        None => depth > 0 && graph.ty(id).dtype.is_float() && graph.alternatives(id).any(shows_it),
    }
}
