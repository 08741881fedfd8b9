//! Branches around the work that a select discards in all of a CPU's lanes, as it does the other parts of a `cat`.

use indexmap::IndexMap;
use primfuse_dialects::{Atom, Expr, KernelOp, ScalarOp, Val, VarKind};

use super::{Emitter, Frame};
use crate::group::{Kind, NodeId};

/// The instructions that a branch must be expected to save.
const MIN_SAVED: f64 = 6.0;
/// The places at which a condition on positions is tried, to see how often it holds.
const SAMPLES: i64 = 16;

/// A condition, and the value that it must have.
type Gate = (NodeId, bool);

/// For each gate, the nodes whose values matter only where it is open, in order.
pub(super) type Gated = IndexMap<Gate, Vec<NodeId>>;

impl<'b> Emitter<'_, 'b> {
    pub(super) fn find_gated(&self) -> Gated {
        let group = self.group;
        if self.is_gpu || group.is_nest() || group.has_dots() {
            return Gated::default();
        }
        // `None` until a user has been seen.
        let mut gates: Vec<Option<Vec<Gate>>> = vec![None; group.nodes.len()];
        let roots = group.writes.iter().flat_map(|write| write.inputs()).chain(self.row_caches.keys().copied());
        roots.for_each(|id| gates[id] = Some(Vec::new()));
        for (id, node) in group.nodes.iter().enumerate().rev() {
            let is_pure = matches!(node.kind, Kind::Map { .. } | Kind::Read { .. } | Kind::Index(_) | Kind::Holds(_));
            let own = gates[id].take().filter(|_| is_pure).unwrap_or_default();
            for (position, input) in node.inputs().into_iter().enumerate() {
                let side = (node.is_map(ScalarOp::Select) && position > 0).then(|| (node.operands[0], position == 1));
                match &mut gates[input] {
                    Some(common) => common.retain(|gate| own.contains(gate) || side == Some(*gate)),
                    first => {
                        *first = Some(own.iter().copied().chain(side.filter(|side| !own.contains(side))).collect())
                    }
                }
            }
            gates[id] = Some(own);
        }
        let mut gated = Gated::default();
        for (id, own) in gates.into_iter().enumerate() {
            own.into_iter().flatten().for_each(|gate| gated.entry(gate).or_default().push(id));
        }
        gated.retain(|_, nodes| self.cost(nodes) >= MIN_SAVED);
        // Outer branches come before those inside them.
        gated.sort_by(|_, left, _, right| right.len().cmp(&left.len()));
        gated
    }

    /// Evaluates under branches those of the nodes that `roots` need for which that pays, by the gates from `first` on.
    pub(super) fn evaluate_gated(&self, frames: &mut [Frame<'_, 'b>], roots: &[NodeId], first: usize) {
        for (position, (&gate, nodes)) in self.gated.iter().enumerate().skip(first) {
            let (missing, condition) = (self.missing(frames, roots).1, gate.0);
            let is_missing = |id: &NodeId| missing.binary_search(id).is_ok();
            let inside = Vec::from_iter(nodes.iter().copied().filter(is_missing));
            let is_at_hand = || is_missing(&condition) || frames[0].values[condition].is_some();
            if inside.is_empty() || !is_at_hand() || !self.repays_a_branch(gate, &inside, frames) {
                continue;
            }
            let is_inside = |id: &NodeId| inside.binary_search(id).is_ok();
            let inputs = inside.iter().flat_map(|&id| self.group.nodes[id].inputs()).filter(|id| !is_inside(id));
            let before = Vec::from_iter(inputs.chain([condition]));
            self.evaluate_from(position + 1, frames, &before);
            if frames.iter().any(|frame| frame.value(condition).lanes() > 1) {
                continue;
            }
            let users = missing.iter().filter(|id| !is_inside(id));
            let used = users.flat_map(|&id| self.group.nodes[id].inputs()).chain(roots.iter().copied());
            let mut results = Vec::from_iter(used.filter(|id| is_inside(id) && frames[0].values[*id].is_none()));
            results.sort_unstable();
            results.dedup();
            self.branch(gate, frames, &results, position + 1);
        }
    }

    /// The `results` are zero where the gate is shut in all the frames.
    fn branch(&self, (condition, side): Gate, frames: &mut [Frame<'_, 'b>], results: &[NodeId], next_gate: usize) {
        let is_open = frames.iter().map(|frame| if side { frame.value(condition) } else { !frame.value(condition) });
        let Some(is_open) = is_open.reduce(|any, own| any | own).filter(|_| !results.is_empty()) else { return };
        let values = self.only_where(is_open, None, || {
            let mut own = frames.to_vec();
            self.evaluate_from(next_gate, &mut own, results);
            own.iter().flat_map(|frame| results.iter().map(|&id| frame.value(id))).collect()
        });
        for (frame, values) in frames.iter_mut().zip(values.chunks(results.len())) {
            results.iter().zip(values).for_each(|(&id, &value)| frame.values[id] = Some(value));
        }
    }

    /// The values of `then`, which runs only if `condition` holds. If not, those that are given `otherwise`, or zeros.
    pub(super) fn only_where(
        &self,
        condition: Val<'b>,
        otherwise: Option<Vec<Val<'b>>>,
        then: impl FnOnce() -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        let mut types = Vec::new();
        let open = self.builder.region(Vec::new(), |_| {
            let values = then();
            types.extend(values.iter().map(|value| value.ty()));
            values
        });
        let zeros = || types.iter().map(|ty| self.builder.constant(0, ty.clone())).collect();
        let shut = self.builder.region(Vec::new(), |_| otherwise.unwrap_or_else(zeros));
        self.builder.op_with(KernelOp::If, &[condition], types, vec![open, shut])
    }

    fn repays_a_branch(&self, (condition, side): Gate, nodes: &[NodeId], frames: &[Frame]) -> bool {
        let is_known = frames.iter().all(|frame| self.known_truth(condition, frame).is_some());
        let vectors = (frames[0].point.lanes.count() * 4).div_ceil(self.vector_bytes as usize) * frames.len();
        let holding = self.share_that_holds(condition).unwrap_or(0.5);
        !is_known && (if side { 1.0 - holding } else { holding }) * self.cost(nodes) * vectors as f64 >= MIN_SAVED
    }

    fn cost(&self, nodes: &[NodeId]) -> f64 {
        nodes.iter().map(|&id| f64::from(self.group.nodes[id].cost())).sum()
    }

    /// Of all the points, if `condition` depends on positions alone.
    fn share_that_holds(&self, condition: NodeId) -> Option<f64> {
        let Kind::Holds(guard) = &self.group.nodes[condition].kind else { return None };
        let holds_at = |sample: i64| {
            let leaf = |atom: &Atom| match atom {
                Atom::Var(var) if var.kind == VarKind::Axis => {
                    // Each axis goes through the middles of its sixteenths in another order.
                    let part = sample * (6 * var.id as i64 + 1) % SAMPLES;
                    Some(self.facts.hint(&var.extent).saturating_mul(2 * part + 1) / (2 * SAMPLES))
                }
                Atom::Var(_) => None,
                _ => Some(self.facts.hint(&atom.clone().into())),
            };
            guard.iter().try_fold(true, |all, own: &Expr| Some(all && own.evaluate(&leaf)? >= 0))
        };
        let count: Option<i64> = (0..SAMPLES).map(|sample| holds_at(sample).map(i64::from)).sum();
        Some(count? as f64 / SAMPLES as f64)
    }
}
