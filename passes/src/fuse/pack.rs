//! The order of the units, and horizontal fusion: groups that are ready together share a launch.
//!
//! Groups that differ only in their outer extent, their constants and their offsets also share one body.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use primfuse_dialects::{Device, Expr, Target, Targets};

use super::graph::{Graph, UnitId, Work};
use super::outline::{Body, Outlined, Variable, outline, variables};
use super::rebase::{Starts, rebased};
use crate::group::Group;

/// Each further body lengthens the kernel's compilation, and may raise the register count of all.
const MAX_BODIES: usize = 12;

/// The results that a GPU's launch may compute early from inputs alone, such as narrow copies of the next layer's weights.
/// So much stays in the cache until it is used, and adds little to the peak.
const MAX_EARLY_BYTES: i64 = 16 << 20;

pub(super) enum Action {
    Single(UnitId),
    /// The members, and the unit that the first of them came from.
    Launch(Vec<Outlined>, UnitId),
}

struct Candidate {
    group: Group,
    starts: Starts,
    device: Device,
    /// Equal for groups that can share a body.
    family: usize,
}

pub(super) fn order_and_pack(graph: &Graph, targets: &Targets) -> Vec<Action> {
    let candidates = candidates(graph);
    let due = due_units(graph);
    let segment = |unit: UnitId| graph.units[due[unit]].segment;
    let mut waiting: Vec<usize> = graph.units.iter().map(|unit| unit.predecessors.len()).collect();
    let is_ready = |&unit: &UnitId| waiting[unit] == 0 && !matches!(graph.units[unit].work, Work::Merged(_));
    let mut ready: BTreeSet<_> = (0..waiting.len()).filter(is_ready).map(|unit| (due[unit], unit)).collect();
    let mut actions = Vec::new();
    // A group with nothing left to do passes at once, so that it keeps no others from sharing a launch.
    let is_empty = |unit: &UnitId| graph.group(*unit).is_some() && candidates[*unit].is_none();
    let mut empty: Vec<UnitId> = ready.iter().map(|&(_, unit)| unit).filter(is_empty).collect();
    while let Some(first) = empty.pop().or(ready.first().map(|&(_, unit)| unit)) {
        let mut done = vec![first];
        if let Some(leader) = &candidates[first] {
            // Taking groups from beyond the next opaque op keeps their results alive for longer.
            let is_first = |unit: UnitId| graph.units[unit].predecessors.is_empty();
            let is_early = |unit: UnitId| segment(unit) > segment(first);
            let is_worth_it = matches!(targets.of(leader.device), Target::Gpu(_)) && is_first(first);
            let mut room = if is_worth_it { MAX_EARLY_BYTES } else { -1 };
            let nearby = ready.iter().map(|&(_, unit)| unit).take_while(|&unit| {
                let own = candidates[unit].as_ref().filter(|_| is_early(unit) && is_first(unit));
                room = room.saturating_sub(own.map_or(0, |own| written_bytes(graph, &own.group)));
                !is_early(unit) || room >= 0
            });
            let nearby = nearby.filter(|&unit| is_first(unit) || !is_early(unit));
            let mut members: IndexMap<usize, Vec<&Candidate>> = IndexMap::new();
            done.clear();
            for (unit, other) in nearby.filter_map(|unit| Some((unit, candidates[unit].as_ref()?))) {
                let both = |test: fn(&Group) -> bool| test(&leader.group) && test(&other.group);
                let are_alike = both(|group| !group.is_reduction())
                    || both(Group::is_nest)
                    || both(|group| group.has_dots() && !group.is_nest());
                let has_room = members.contains_key(&other.family) || members.len() < MAX_BODIES;
                if other.device == leader.device && (other.family == leader.family || are_alike && has_room) {
                    members.entry(other.family).or_default().push(other);
                    done.push(unit);
                }
            }
            actions.push(Action::Launch(members.values().flat_map(|family| share_a_body(family)).collect(), first));
        } else if matches!(graph.units[first].work, Work::Opaque(_) | Work::Capture(..)) {
            actions.push(Action::Single(first));
        }
        for unit in done {
            ready.remove(&(due[unit], unit));
            for &next in &graph.units[unit].successors {
                waiting[next] -= 1;
                if waiting[next] == 0 {
                    ready.insert((due[next], next));
                    empty.extend(Some(next).filter(is_empty));
                }
            }
        }
    }
    actions
}

/// For each unit, the earliest in the program among itself and those that wait for it.
///
/// A merged group has the number of its latest part. By that alone, all other ready work would go before it.
fn due_units(graph: &Graph) -> Vec<UnitId> {
    let mut due = vec![None; graph.units.len()];
    for unit in 0..due.len() {
        let mut pending = vec![unit];
        while let Some(needed) = pending.pop() {
            if due[needed].is_none() {
                due[needed] = Some(unit);
                pending.extend(&graph.units[needed].predecessors);
            }
        }
    }
    due.into_iter().flatten().collect()
}

fn written_bytes(graph: &Graph, group: &Group) -> i64 {
    let each: usize = group.writes.iter().map(|write| group.nodes[write.value].dtype.size()).sum();
    graph.sizes.hint(&Expr::product(&group.axes)).saturating_mul(each as i64)
}

/// For each unit, its group as it will be launched, if it has anything to do.
fn candidates(graph: &Graph) -> Vec<Option<Candidate>> {
    /// The starts of a family's first group, and whether another's differ.
    type Offsets = (Vec<i64>, bool);
    let mut families: IndexMap<Body, Offsets> = IndexMap::new();
    let mut examine = |work: &Work| {
        let Work::Group(group, device) = work else { return None };
        let group = (!group.writes.is_empty()).then(|| group.normalized(&|size| graph.sizes.hint(size)).coalesced())?;
        let moved = rebased(graph, &group);
        let Outlined { body, buffers, .. } = match &moved {
            Some((moved, starts)) => outline(moved, starts, &variables(moved)),
            None => outline(&group, &Starts::default(), &variables(&group)),
        };
        let starts: Vec<i64> = buffers.into_iter().map(|(_, start)| start).collect();
        let entry = families.entry(body);
        let family = entry.index();
        let (first, differ) = entry.or_insert_with(|| (starts.clone(), false));
        *differ |= *first != starts;
        Some((Candidate { group, starts: Starts::default(), device: *device, family }, moved))
    };
    let examined: Vec<_> = graph.units.iter().map(|unit| examine(&unit.work)).collect();
    let choose = |(own, moved): (Candidate, Option<(Group, Starts)>)| match moved {
        Some((group, starts)) if families[own.family].1 => Candidate { group, starts, ..own },
        _ => own,
    };
    examined.into_iter().map(|own| own.map(choose)).collect()
}

/// Outlines a family with only what differs among its groups as arguments.
fn share_a_body(family: &[&Candidate]) -> Vec<Outlined> {
    let all: Vec<Vec<Variable>> = family.iter().map(|member| variables(&member.group)).collect();
    let differs: Vec<bool> = (0..all[0].len()).map(|at| all.iter().any(|own| own.get(at) != all[0].get(at))).collect();
    let lifted = |own: &[Variable]| {
        own.iter().zip(&differs).filter(|(_, differs)| **differs).map(|(own, _)| own.clone()).collect::<Vec<_>>()
    };
    family.iter().zip(&all).map(|(member, own)| outline(&member.group, &member.starts, &lifted(own))).collect()
}
