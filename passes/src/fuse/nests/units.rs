//! Joins the nests of one family. They have the same axes, so equal nodes simply coincide.

use primfuse_dialects::Value;
use rustc_hash::FxHashMap;

use super::Outlet;
use crate::fuse::graph::{Graph, UnitId};
use crate::group::nest::MAX_WIDTH;
use crate::group::{Copier, Group, Kind, Node};

/// The units of each family so far.
#[derive(Default)]
pub(in crate::fuse) struct NestUnits(FxHashMap<(Value, bool), Vec<UnitId>>);

impl NestUnits {
    /// Has the new `unit` take over the earlier ones of its family, where it can.
    pub fn join(&mut self, graph: &mut Graph, outlet: &Outlet, unit: UnitId) {
        let family = self.0.entry(outlet.family).or_default();
        for at in (0..family.len()).rev() {
            if let Some(group) = joined(graph, family[at], unit) {
                graph.absorb(family.remove(at), unit);
                graph.set_group(unit, group);
            }
        }
        family.push(unit);
    }
}

fn joined(graph: &Graph, earlier: UnitId, later: UnitId) -> Option<Group> {
    let (first, second) = (graph.group(earlier)?, graph.group(later)?);
    let (mut joined, mut is_local) = (first.clone(), first.axes == second.axes);
    is_local.then_some(())?;
    Copier::new(second, &second.positions()).copy_writes(&mut joined, &mut |_, _, node: &Node| {
        let Kind::Read { buffer, index, guard } = &node.kind else { return None };
        let write = first.writes.iter().find(|write| write.buffer == *buffer)?;
        is_local &= write.index == *index && guard.is_empty();
        Some(write.value)
    });
    let is_ordered = graph.has_indirect_path(earlier, later) || graph.waits_for(earlier, later);
    let accumulated: i64 = joined.as_nest().ok()?.values.iter().map(|value| value.width).sum();
    (is_local && !is_ordered && accumulated <= MAX_WIDTH).then_some(joined)
}
