//! The signs of arithmetic on positions.
//!
//! Indexing, `//` and `%` all correct for negative numbers. Where there are none, dropping the correction leaves an
//! expression that fusion turns into an address, with no check.

use egg::Id;
use primfuse_dialects::{DType, Expr, Prim, Scalar, ScalarOp};

use super::{Graph, Node, Rule, function};

/// How many nodes one question may look at.
const MAX_VISITS: usize = 64;
/// Bounds stay so far below 64 bits that nothing on the way to them has wrapped around.
const MAX_COEFFICIENT: u64 = 1 << 30;

pub fn rules() -> Vec<Rule> {
    vec![function("sign of a position", ["lt"], never_negative)]
}

fn never_negative(graph: &mut Graph, node: &Node) -> Option<Id> {
    let (x, limit) = (node.operands[0], node.operands[1]);
    if graph.constant(limit)? != Scalar::Int(0) || graph.ty(x).dtype != DType::I64 {
        return None;
    }
    let [least, _] = Search { graph, visits: 0 }.range(x)?;
    least.is_non_negative().then(|| graph.add_constant(false.into(), &node.ty))
}

struct Search<'g> {
    graph: &'g Graph<'g>,
    visits: usize,
}

impl Search<'_> {
    /// Bounds from below and above on the elements of an `i64` class.
    fn range(&mut self, id: Id) -> Option<[Expr; 2]> {
        let is_modest = |bound: &Expr| bound.summands().all(|term| term.coefficient.unsigned_abs() <= MAX_COEFFICIENT);
        let range = match self.graph.constant(id) {
            Some(value) => [value.as_i64().into(), value.as_i64().into()],
            None => self.graph.alternatives(id).find_map(|node| self.range_of(node))?,
        };
        range.iter().all(is_modest).then_some(range)
    }

    fn range_of(&mut self, node: &Node) -> Option<[Expr; 2]> {
        use ScalarOp::*;
        self.visits += 1;
        match node.prim() {
            _ if self.visits > MAX_VISITS => return None,
            _ if node.is_view() => return self.range(node.operands[0]),
            Some(Prim::Iota { dim }) => return Some([Expr::ZERO, &node.ty.shape[*dim] - 1]),
            Some(Prim::Size { value }) => return Some([value.clone(), value.clone()]),
            _ => {}
        }
        let op = node.scalar_op().filter(|op| matches!(op, Neg | Abs | Add | Sub | Mul | Div | Rem | Min | Max))?;
        let [low, high] = self.range(node.operands[0])?;
        let [other_low, other_high] = match node.operands.get(1) {
            Some(&other) => self.range(other)?,
            None => [&high * -1, &low * -1],
        };
        let divides = low.is_non_negative() && other_low == other_high && (&other_low - 1).is_non_negative();
        let is_scaling = low.is_non_negative() && other_low.is_non_negative();
        Some(match op {
            Neg => [other_low, other_high],
            Abs => [Expr::ZERO, high.maximum(other_high)],
            Add => [low + other_low, high + other_high],
            Sub => [low - other_high, high - other_low],
            Mul if is_scaling && (high.as_const().is_some() || other_high.as_const().is_some()) => {
                [low * other_low, high * other_high]
            }
            Div if divides => [low.floor_div(&other_low), high.floor_div(&other_low)],
            Rem if divides => [Expr::ZERO, other_low - 1],
            Min => [low.minimum(other_low), high.minimum(other_high)],
            Max => [low.maximum(other_low), high.maximum(other_high)],
            _ => return None,
        })
    }
}
