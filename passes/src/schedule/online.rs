//! Removes a pass over the row where a sum needs an earlier result only as an offset `c`:
//!
//! - `sum(exp(x - c))` is `s * exp(shift - c)`, where `s` is summed under a running `shift` (online softmax);
//! - `dot(exp(x - c) * r, v)`, for an `r` of the whole row, is likewise `s * exp(shift - c) * r` (flash attention);
//! - `sum((x - c)^2)` is `m2 + n * (mean - c)^2`, from running moments (Welford);
//! - `sum(x == c)`, if `c` is the greatest `x` or the least, is a count that starts again at each new extremum.

use primfuse_dialects::{DType, Reduction, ScalarOp};

use crate::group::{Copier, Group, Kind, Node, NodeId, Reducer};

pub(super) fn with_online_reductions(group: &Group) -> Group {
    let mut online = Group::new(group.parallel_axes(), group.reduced_axes());
    let is_nest = group.is_nest();
    Copier::new(group, &group.positions()).copy_writes(
        &mut online,
        &mut |online: &mut Group, _, node: &Node| match node.kind {
            Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), .. } if node.dtype.is_float() => {
                sum_of_exponentials(online, node).or_else(|| if is_nest { None } else { sum_of_squares(online, node) })
            }
            Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), .. } if !is_nest => count_of_ties(online, node),
            Kind::Reduce { reducer: Reducer::Dot, .. } if is_nest => dot_of_exponentials(online, node),
            _ => None,
        },
    );
    online.pruned()
}

fn sum_of_exponentials(group: &mut Group, sum: &Node) -> Option<NodeId> {
    let [x, offset] = exponent(group, sum.operands[0])?;
    Some(unshifted(group, Reducer::SumExp, &[x], offset))
}

fn dot_of_exponentials(group: &mut Group, dot: &Node) -> Option<NodeId> {
    let (&[mut weight, value], timings) = (&dot.operands[..], group.timings()) else { return None };
    group.as_nest().ok()?.widths[value]?;
    // The ops between the exponential and the sum that may as well follow it, each with the place of its weight.
    let mut moved = Vec::new();
    while !group.nodes[weight].is_map(ScalarOp::Exp) {
        let node = group.nodes[weight].clone();
        let mut varying = (0..node.operands.len()).filter(|&at| timings[node.operands[at]].varies);
        let (at, None) = (varying.next()?, varying.next()) else { return None };
        let is_zero = |id: NodeId| matches!(group.nodes[id].kind, Kind::Constant(value) if value.as_f64() == 0.0);
        weight = node.operands[at];
        match (&node.kind, at) {
            (Kind::Map { op: ScalarOp::Convert, .. }, _) if group.nodes[weight].dtype.is_float() => {}
            (Kind::Map { op: ScalarOp::Mul, .. }, _) | (Kind::Map { op: ScalarOp::Div, .. }, 0) => {
                moved.push((node, at))
            }
            (Kind::Map { op: ScalarOp::Select, .. }, 1 | 2) if is_zero(node.operands[3 - at]) => moved.push((node, at)),
            _ => return None,
        }
    }
    let [x, offset] = exponent(group, weight).filter(|&[x, _]| group.nodes[x].dtype == dot.dtype)?;
    let sum = unshifted(group, Reducer::DotExp, &[x, value], offset);
    Some(moved.into_iter().rev().fold(sum, |sum, (Node { kind, mut operands, .. }, at)| {
        operands[at] = sum;
        let first = usize::from(operands.len() == 3);
        operands[first..].iter_mut().for_each(|operand| *operand = group.convert(*operand, dot.dtype));
        group.add(kind, &operands, dot.dtype)
    }))
}

fn sum_of_squares(group: &mut Group, sum: &Node) -> Option<NodeId> {
    let square = &group.nodes[sum.operands[0]];
    let &[left, right] = &square.operands[..] else { return None };
    let [x, offset] = from_late_offset(group, left).filter(|_| square.is_map(ScalarOp::Mul) && left == right)?;
    let [count, mean, deviations] =
        [0, 1, 2].map(|part| group.add(Kind::Reduce { reducer: Reducer::Moments, part }, &[x], sum.dtype));
    let gap = group.map(ScalarOp::Sub, &[mean, offset]);
    let weighted = group.map(ScalarOp::Mul, &[count, gap]);
    Some(group.map(ScalarOp::Fma, &[weighted, gap, deviations]))
}

fn count_of_ties(group: &mut Group, sum: &Node) -> Option<NodeId> {
    let term = &group.nodes[sum.operands[0]];
    let test = &group.nodes[*term.operands.first().filter(|_| term.is_map(ScalarOp::Convert))?];
    let (true, &[left, right]) = (test.is_map(ScalarOp::Eq), &test.operands[..]) else { return None };
    let (x, greatest) = extremum_of(group, left, right).or_else(|| extremum_of(group, right, left))?;
    let is_short = group.row_length().as_const().is_some_and(|length| i32::try_from(length).is_ok());
    let dtype = if is_short { DType::I32 } else { DType::I64 };
    let one = group.constant(1, dtype);
    let count = group.add(Kind::Reduce { reducer: Reducer::Ties { greatest }, part: 1 }, &[x, one], dtype);
    Some(group.convert(count, sum.dtype))
}

/// The operand of the reduction that gives `extremum`, and whether that is its greatest, if it has the values of `x`.
fn extremum_of(group: &Group, extremum: NodeId, x: NodeId) -> Option<(NodeId, bool)> {
    // An extremum is one of the values, so it loses nothing in a dtype that holds them all.
    let origin = |mut id: NodeId, values: Option<DType>| loop {
        let node = &group.nodes[id];
        let is_exact = |from: &NodeId| values.unwrap_or(group.nodes[*from].dtype).fits_in(node.dtype);
        match node.operands.first().copied().filter(|from| node.is_map(ScalarOp::Convert) && is_exact(from)) {
            Some(from) => id = from,
            None => return id,
        }
    };
    let x = origin(x, None);
    let reduction = &group.nodes[origin(extremum, Some(group.nodes[x].dtype))];
    let Kind::Reduce { reducer: Reducer::Plain(kind @ (Reduction::Max | Reduction::Min)), .. } = reduction.kind else {
        return None;
    };
    (origin(reduction.operands[0], None) == x).then_some((reduction.operands[0], kind == Reduction::Max))
}

/// The sum that `reducer` makes under its own shift, as it is under `offset`.
fn unshifted(group: &mut Group, reducer: Reducer, operands: &[NodeId], offset: NodeId) -> NodeId {
    let dtype = group.nodes[offset].dtype;
    let [shift, sum] = [0, 1].map(|part| group.add(Kind::Reduce { reducer, part }, operands, dtype));
    let gap = group.map(ScalarOp::Sub, &[shift, offset]);
    let scale = group.map(ScalarOp::Exp, &[gap]);
    group.map(ScalarOp::Mul, &[sum, scale])
}

/// `x` and `c`, if `node` is `exp(x - c)` with a late `c`.
fn exponent(group: &Group, node: NodeId) -> Option<[NodeId; 2]> {
    group.nodes[node].is_map(ScalarOp::Exp).then(|| from_late_offset(group, group.nodes[node].operands[0]))?
}

/// `x` and `c`, if `node` is `x - c`, and `c` is the same along the row but known later than `x`.
fn from_late_offset(group: &Group, node: NodeId) -> Option<[NodeId; 2]> {
    let &[x, offset] = &group.nodes[node].operands[..] else { return None };
    let timings = group.timings();
    let saves_a_pass = !timings[offset].varies && timings[offset].level > timings[x].level;
    (group.nodes[node].is_map(ScalarOp::Sub) && saves_a_pass).then_some([x, offset])
}
