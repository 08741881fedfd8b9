//! Constant folding.

use egg::Id;
use primfuse_dialects::{Prim, Scalar};

use super::{Graph, Node, Rule, VIEWS, elementwise, function};

pub fn rules() -> Vec<Rule> {
    vec![
        function("fold", elementwise(), fold),
        function("rearrange a constant", VIEWS.into_iter().chain(["cat", "transfer"]), rearrange),
        function("known size", ["size"], known_size),
        function("check that cannot fail", ["check"], passing_check),
    ]
}

fn fold(graph: &mut Graph, node: &Node) -> Option<Id> {
    let operands = node.operands.iter().map(|&operand| graph.constant(operand)).collect::<Option<Vec<_>>>()?;
    let dtypes = [graph.ty(*node.operands.last()?).dtype, node.ty.dtype];
    let op = node.scalar_op().filter(|_| !dtypes.iter().any(|dtype| dtype.is_complex()))?;
    let value = op.evaluate(&operands, dtypes[0], dtypes[1]);
    Some(graph.add_constant(value, &node.ty))
}

fn rearrange(graph: &mut Graph, node: &Node) -> Option<Id> {
    let value = graph.constant(node.operands[0])?;
    let is_uniform = node.operands.iter().all(|&operand| graph.constant(operand) == Some(value));
    is_uniform.then(|| graph.add_constant(value, &node.ty))
}

fn known_size(graph: &mut Graph, node: &Node) -> Option<Id> {
    let Prim::Size { value } = node.prim()? else { return None };
    Some(graph.add_constant(value.as_const()?.into(), &node.ty))
}

fn passing_check(graph: &mut Graph, node: &Node) -> Option<Id> {
    (graph.constant(node.operands[1])? == Scalar::Bool(true)).then_some(node.operands[0])
}
