//! Freeing each object as soon as nothing more needs it.

use primfuse_dialects::Plan;
use primfuse_dialects::plan::Step;

/// Inserts a [`Step::Free`] after the last step that mentions each slot, other than the outputs.
pub(super) fn free_after_last_use(plan: &mut Plan) {
    let mut needed_later = vec![false; plan.slots.len()];
    plan.outputs.iter().for_each(|&output| needed_later[output] = true);
    let mut reversed = Vec::new();
    for step in std::mem::take(&mut plan.steps).into_iter().rev() {
        for slot in step.slots(&plan.calls) {
            if !std::mem::replace(&mut needed_later[slot], true) {
                reversed.push(Step::Free(slot));
            }
        }
        reversed.push(step);
    }
    reversed.extend((0..plan.inputs.len()).filter(|&input| !needed_later[input]).map(Step::Free));
    plan.steps = reversed.into_iter().rev().collect();
}
