//! Joining a group that rolls its producer's result, as a roll's gradient does after a norm's.
//!
//! A consumer that writes `y[i]` from `t[(i + 3) % n]` needs another point's element. With its points numbered from elsewhere it
//! writes `y[(i + n - 3) % n]` from `t[i]`, and needs its own.

use std::collections::BTreeSet;

use primfuse_dialects::{Atom, Binary};

use super::folding::only_stores;
use crate::group::{BufferId, Group, Kind};

/// `consumer` with the rolls moved out of its reads of the `written` buffers, if those have any.
pub(super) fn rolled_back(consumer: &Group, written: &BTreeSet<BufferId>) -> Option<Group> {
    (!consumer.is_ordered() && only_stores(consumer)).then_some(())?;
    let own = consumer.positions();
    let mut positions = own.clone();
    for node in &consumer.nodes {
        let Kind::Read { buffer, index, .. } = &node.kind else { continue };
        index.visit(&mut |atom| {
            let Atom::Binary(Binary::Mod, dividend, extent) = atom else { return };
            let rolls = |&axis: &usize| consumer.axes[axis] == *extent && !(dividend - &own[axis]).has_vars();
            if let Some(axis) = (0..own.len()).find(rolls).filter(|_| written.contains(buffer)) {
                positions[axis] = (&own[axis] + (&own[axis] - dividend).modulo(extent)).modulo(extent);
            }
        });
    }
    let empty = || Group::new(consumer.parallel_axes(), consumer.reduced_axes());
    (positions != own).then(|| consumer.remapped(empty(), &positions))
}
