//! Reads that a product's factor hides: `select(shown, x[i], 0)` becomes a read that happens only where `shown`.

use primfuse_dialects::{DType, Expr, ScalarOp, VarKind};

use crate::group::{Copier, Group, Hint, Kind, Node};

/// The group with each such read guarded, where the condition stays the same along memory. Elsewhere the guard would
/// break vectors up.
pub(super) fn skip_hidden_reads(group: &Group, hint: Hint) -> Group {
    let (moves, accesses) = (group.axes_of_nodes(), group.accesses(hint));
    let mut skipping = Group::new(group.parallel_axes(), group.reduced_axes());
    Copier::new(group, &group.positions()).copy_writes(&mut skipping, &mut |skipping: &mut Group, old, node: &Node| {
        let (true, &[shown, read, otherwise]) = (node.is_map(ScalarOp::Select), &group.nodes[old].operands[..]) else {
            return None;
        };
        let is_zero = matches!(group.nodes[otherwise].kind, Kind::Constant(value) if value.to_bits(node.dtype) == 0);
        let Kind::Read { buffer, index, .. } = &group.nodes[read].kind else { return None };
        let inner = accesses.iter().find(|access| access.buffer == *buffer && access.index == *index)?.inner_axis()?;
        (is_zero && moves[shown] >> inner & 1 == 0).then_some(())?;

        let Kind::Read { buffer, index, mut guard } = skipping.nodes[node.operands[1]].kind.clone() else {
            return None;
        };
        let flag = skipping.convert(node.operands[0], DType::I64);
        guard.push(Expr::var(VarKind::Data, flag, 2) - 1);
        Some(skipping.add(Kind::Read { buffer, index, guard }, &[], node.dtype))
    });
    skipping.pruned()
}
