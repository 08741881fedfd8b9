//! Removes a pass over the row where a sum needs an earlier result only as an offset `c`:
//!
//! - `sum(exp(x - c))` is `s * exp(shift - c)`, where `s` is summed under a running `shift` (online softmax);
//! - `sum((x - c)^2)` is `m2 + n * (mean - c)^2`, from running moments (Welford).

use primfuse_dialects::{Reduction, ScalarOp};

use crate::group::{Copier, Group, Kind, Node, NodeId, Reducer};

pub(super) fn with_online_reductions(group: &Group) -> Group {
    let mut online = Group::new(group.parallel_axes(), group.reduced_axes());
    Copier::new(group, &group.positions()).copy_writes(&mut online, &mut |online: &mut Group, _, node: &Node| {
        let (reducer, x, offset) = offset_sum(online, node)?;
        let parts: Vec<NodeId> =
            (0..reducer.parts()).map(|part| online.add(Kind::Reduce { reducer, part }, &[x], node.dtype)).collect();
        Some(match parts[..] {
            [shift, sum] => {
                let gap = online.map(ScalarOp::Sub, &[shift, offset]);
                let scale = online.map(ScalarOp::Exp, &[gap]);
                online.map(ScalarOp::Mul, &[sum, scale])
            }
            [count, mean, deviations] => {
                let gap = online.map(ScalarOp::Sub, &[mean, offset]);
                let weighted = online.map(ScalarOp::Mul, &[count, gap]);
                online.map(ScalarOp::Fma, &[weighted, gap, deviations])
            }
            _ => return None,
        })
    });
    online.pruned()
}

/// The reducer, `x` and `c`, if `node` is one of the two sums.
fn offset_sum(group: &Group, node: &Node) -> Option<(Reducer, NodeId, NodeId)> {
    if !matches!(node.kind, Kind::Reduce { reducer: Reducer::Plain(Reduction::Sum), .. }) || !node.dtype.is_float() {
        return None;
    }
    let summand = &group.nodes[node.operands[0]];
    let reducer = match summand.operands[..] {
        [_] if summand.is_map(ScalarOp::Exp) => Reducer::SumExp,
        [left, right] if summand.is_map(ScalarOp::Mul) && left == right => Reducer::Moments,
        _ => return None,
    };
    let difference = &group.nodes[summand.operands[0]];
    let &[x, offset] = &difference.operands[..] else { return None };
    let timings = group.timings();
    let saves_a_pass = !timings[offset].varies && timings[offset].level > timings[x].level;
    (difference.is_map(ScalarOp::Sub) && saves_a_pass).then_some((reducer, x, offset))
}
