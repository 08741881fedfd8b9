//! Terms that are chains of multiply-adds from `-0.0`. They go on from their running sum instead, which saves an addition
//! and a register. The long sums of a team keep their chains apart, which rounds less.

use primfuse_dialects::{Reduction, ScalarOp};

use super::reducers::State;
use super::{Emitter, Frame};
use crate::group::{NodeId, Reducer};
use crate::schedule::job::Pass;

impl<'b> Emitter<'_, 'b> {
    /// Adds the terms at a thread's one point to the `states`, if all the work of `pass` is such chains.
    pub(super) fn continue_chains(&self, pass: &Pass, frames: &mut [Frame<'_, 'b>], states: &mut [State<'b>]) -> bool {
        let is_alone =
            matches!(frames, [only] if only.point.mask.is_empty() && only.point.lanes == self.mapping.row.lanes);
        let Some(starts) = (self.is_gpu && self.mapping.team.size == 1 && is_alone && pass.writes.is_empty())
            .then(|| self.starts(pass))
            .flatten()
        else {
            return false;
        };
        // Nothing may have needed them yet.
        if starts.iter().any(|&start| frames[0].values[start].is_some()) {
            return false;
        }
        let factors = |start: NodeId| [0, 1].map(|side| self.group.nodes[start].operands[side]);
        self.evaluate(frames, &Vec::from_iter(starts.iter().flat_map(|&start| factors(start))));
        for (&start, state) in starts.iter().zip(&*states) {
            let [left, right] = factors(start).map(|factor| frames[0].value(factor));
            self.attribute_to(start);
            frames[0].values[start] = Some(left.fma(right, state[0]));
        }
        self.evaluate(frames, &pass.roots());
        pass.accumulators.iter().zip(states).for_each(|(sum, state)| state[0] = frames[0].value(sum.operands[0]));
        true
    }

    /// The first link of each sum's chain. No link may have another user, which would see the running sum.
    fn starts(&self, pass: &Pass) -> Option<Vec<NodeId>> {
        let (nodes, mut users) = (&self.group.nodes, vec![0; self.group.nodes.len()]);
        let inputs = nodes.iter().map(|node| node.inputs()).chain(self.group.writes.iter().map(|write| write.inputs()));
        inputs.flatten().for_each(|input| users[input] += 1);
        let start = |mut link: NodeId| loop {
            (nodes[link].is_map(ScalarOp::Fma) && users[link] == 1 && self.timings[link].varies).then_some(())?;
            if self.group.is_unrounded_product(link) {
                return Some(link);
            }
            link = nodes[link].operands[2];
        };
        let is_sum = |reducer| reducer == Reducer::Plain(Reduction::Sum);
        pass.accumulators.iter().map(|sum| start(sum.operands[0]).filter(|_| is_sum(sum.reducer))).collect()
    }
}
