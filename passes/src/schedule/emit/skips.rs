//! The work of a CPU's products that a mask hides, as it does the empty part of a cache.

use primfuse_dialects::{Atom, ScalarOp, Type, Val, VarKind};

use super::{Emitter, Frame, Progress};
use crate::group::{Kind, NodeId, Reducer};
use crate::schedule::job::Pass;

impl<'a, 'b> Emitter<'a, 'b> {
    /// Runs `work`, which gives the sums of `pass` their values in `row`, unless selects discard them all.
    pub(super) fn unless_discarded(&self, pass: &Pass, row: &mut Frame<'a, 'b>, work: impl FnOnce(&mut Frame<'a, 'b>)) {
        let sums = Vec::from_iter(pass.accumulators.iter().flat_map(|own| &own.parts).map(|&(_, id)| id));
        let conditions = || sums.iter().map(|&sum| self.keeping_condition(sum)).collect::<Option<Vec<_>>>();
        let is_looped = self.mapping.sweeps.iter().all(|sweep| sweep.trips.is_some());
        let conditions = (is_looped && self.only_multiplies(pass)).then(conditions).flatten();
        let Some(is_kept) = conditions.and_then(|conditions| self.any_holds(&conditions, std::slice::from_mut(row)))
        else {
            return work(row);
        };
        let lanes = self.mapping.row.lanes.count();
        let zero = |&sum: &NodeId| self.builder.constant(0, Type::Vector(self.group.nodes[sum].dtype, lanes));
        let totals = self.only_where(is_kept, Some(sums.iter().map(zero).collect()), || {
            let mut own = row.clone();
            work(&mut own);
            sums.iter().map(|&sum| own.value(sum).splat(lanes)).collect()
        });
        sums.into_iter().zip(totals).for_each(|(sum, total)| row.values[sum] = Some(total));
    }

    /// Advances `pass` at `frames`, which are then of no further use, unless both factors of each term there are zero.
    pub(super) fn advance_unless_zero(&self, pass: &Pass, frames: &mut [Frame<'a, 'b>], progress: &mut Progress<'b>) {
        let of_both = |factors: &[NodeId]| {
            let [left, right] = [*factors.first()?, *factors.get(1)?].map(|factor| self.zero_unless(factor));
            left.filter(|_| left == right)
        };
        let conditions = || pass.accumulators.iter().map(|own| of_both(&own.operands)).collect::<Option<Vec<_>>>();
        let conditions = self.only_multiplies(pass).then(conditions).flatten();
        let Some(is_shown) = conditions.and_then(|conditions| self.any_holds(&conditions, frames)) else {
            return self.advance(pass, frames, progress);
        };
        let before = progress.carried();
        let after = self.only_where(is_shown, Some(before), || {
            self.advance(pass, frames, progress);
            progress.carried()
        });
        progress.resume(&after);
    }

    /// Whether `pass` does nothing but sum products, on a CPU.
    fn only_multiplies(&self, pass: &Pass) -> bool {
        let has_effects = |id: NodeId| matches!(self.group.nodes[id].kind, Kind::Check(_) | Kind::Scan(_) | Kind::Sort);
        let checks = || {
            let needed = self.group.needed_by(pass.roots(), |_| false);
            (0..needed.len()).any(|id| needed[id] && has_effects(id))
        };
        (!self.is_gpu && pass.writes.is_empty() && self.row_caches.is_empty())
            && pass.accumulators.iter().all(|accumulator| accumulator.reducer == Reducer::Dot)
            && !checks()
    }

    /// The condition of the one select that uses `sum`, if the row knows it beforehand.
    fn keeping_condition(&self, sum: NodeId) -> Option<NodeId> {
        let mut users = self.group.nodes.iter().filter(|node| node.inputs().contains(&sum));
        let (Some(select), None) = (users.next(), users.next()) else { return None };
        let is_written = self.group.writes.iter().any(|write| write.inputs().contains(&sum));
        let &[condition, _, otherwise] = &select.operands[..] else { return None };
        let is_known = self.is_row_value(condition) && self.timings[condition].level == 0;
        (select.is_map(ScalarOp::Select) && otherwise != sum && is_known && !is_written).then_some(condition)
    }

    /// The condition without which `id` is zero.
    fn zero_unless(&self, id: NodeId) -> Option<NodeId> {
        let node = &self.group.nodes[id];
        let is_zero = |id: NodeId| matches!(self.group.nodes[id].kind, Kind::Constant(value) if value.as_f64() == 0.0);
        match (&node.kind, &node.operands[..]) {
            (Kind::Map { op: ScalarOp::Select, .. }, &[condition, _, otherwise]) => {
                is_zero(otherwise).then_some(condition)
            }
            (Kind::Map { op: ScalarOp::Convert, .. }, &[source]) => self.zero_unless(source),
            // Fusion spells such a guard as `flag - 1`.
            (Kind::Read { guard, .. }, _) => guard.iter().find_map(|condition| match (condition + 1).as_atom()? {
                Atom::Var(flag)
                    if flag.kind == VarKind::Data && self.group.nodes[flag.id].is_map(ScalarOp::Convert) =>
                {
                    Some(self.group.nodes[flag.id].operands[0])
                }
                _ => None,
            }),
            _ => None,
        }
    }

    /// Whether one of `conditions` holds in one of `frames`. `None` if their lanes differ.
    fn any_holds(&self, conditions: &[NodeId], frames: &mut [Frame<'a, 'b>]) -> Option<Val<'b>> {
        self.evaluate(frames, conditions);
        let values = frames.iter().flat_map(|frame| conditions.iter().map(|&condition| frame.value(condition)));
        values.clone().all(|value| value.lanes() == 1).then(|| values.reduce(|any, own| any | own)).flatten()
    }
}
