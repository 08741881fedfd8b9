//! Sums of rows in which only one place holds a number, as in the gradient of a loss on each row's label.

use egg::Id;
use primfuse_dialects::{DType, Expr, Prim, Reduction, Scalar, ScalarOp};

use super::{Graph, Node, Rule, function};
use crate::simplify::graph::{with_dtype, with_shape};

pub fn rules() -> Vec<Rule> {
    vec![function("sum of one place", ["reduce"], sum_of_one_place)]
}

/// `sum(select(position == label, value, 0))`, if the label and the value are the same all along a row.
fn sum_of_one_place(graph: &mut Graph, node: &Node) -> Option<Id> {
    let Prim::Reduce { kind: Reduction::Sum, dims } = node.prim()? else { return None };
    let (&[dim], select) = (&dims[..], graph.defined_by(node.operands[0], "select")?) else { return None };
    let length = select.ty.shape[dim].as_const().filter(|&length| length > 1)?;
    let zero = graph.constant(select.operands[2]).filter(|other| *other == Scalar::Int(0).cast(node.ty.dtype))?;
    let equality = graph.defined_by(select.operands[0], "eq")?;
    let is_position = |id: Id| graph.alternatives(id).any(|own| own.prim() == Some(&Prim::Iota { dim }));
    let position = equality.operands.iter().position(|&operand| is_position(operand))?;
    let label = OfRows::find(graph, equality.operands[1 - position], dim)?;
    let value = OfRows::find(graph, select.operands[1], dim)?;

    let (label, value) = (label.add(graph, node), value.add(graph, node));
    let (labels, truths) = (with_dtype(&node.ty, DType::I64), with_dtype(&node.ty, DType::Bool));
    let [first, end] = [0, length].map(|bound| graph.add_constant(Scalar::Int(bound), &labels));
    let bounds = [graph.add(ScalarOp::Le, &[first, label], &truths), graph.add(ScalarOp::Lt, &[label, end], &truths)];
    let (is_inside, zero) = (graph.add(ScalarOp::And, &bounds, &truths), graph.add_constant(zero, &node.ty));
    // The row's other zeros turn -0 into 0.
    let sum = graph.add(ScalarOp::Add, &[value, zero], &node.ty);
    Some(graph.add(ScalarOp::Select, &[is_inside, sum, zero], &node.ty))
}

/// A broadcast that does not move along some dimension.
struct OfRows {
    source: Id,
    /// The source's shape, and where its dimensions go, without that one.
    shape: Vec<Expr>,
    dims: Vec<usize>,
}

impl OfRows {
    fn find(graph: &Graph, id: Id, dim: usize) -> Option<Self> {
        let broadcast = graph.defined_by(id, "broadcast")?;
        let (Prim::Broadcast { dims }, source) = (broadcast.prim()?, broadcast.operands[0]) else { return None };
        let ty = graph.ty(source);
        let (along, others): (Vec<_>, Vec<_>) = dims.iter().zip(&ty.shape).partition(|(own, _)| **own == dim);
        let without = |(&own, extent): (&usize, &Expr)| (own - usize::from(own > dim), extent.clone());
        let (dims, shape) = others.into_iter().map(without).unzip();
        along.iter().all(|(_, extent)| **extent == 1).then_some(Self { source, shape, dims })
    }

    /// Its value for each of the `rows`.
    fn add(self, graph: &mut Graph, rows: &Node) -> Id {
        let ty = graph.ty(self.source);
        let source = graph.add(Prim::Reshape, &[self.source], &with_shape(&ty, &self.shape));
        graph.add(Prim::Broadcast { dims: self.dims }, &[source], &with_shape(&ty, &rows.ty.shape))
    }
}
