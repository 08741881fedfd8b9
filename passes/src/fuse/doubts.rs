//! Decisions that a rule of thumb makes, and often gets wrong for large tensors on a GPU.
//!
//! Whether to store a value or to recompute it under a window depends on the tiles, vectors and cache lines that each form
//! ends up with. So a rule notes its *doubt*, and the program is fused again with that decision made the other way, along
//! with all that look alike, as in a model's layers. The groups that differ are scheduled, and their estimated times decide.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use primfuse_dialects::{Expr, Function, HostOp, Module, OpKind, Result, Target, Targets, Value};

use super::Fused;
use crate::schedule::{cycles_saved_by_tandems, estimated_cycles, is_worth_a_trial};

/// The other way must take at most this share of the time. Estimates of different kernels agree no better.
const CLEARLY: f64 = 0.95;
/// Each trial fuses the whole program, so a long one has fewer.
const MAX_TRIALS: usize = 6;
const MAX_TRIED_OPS: usize = 8000;

/// What the other way is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OtherWay {
    Recompute,
    Store,
    /// Joining a window and a reduction.
    WindowInReduction,
    /// Joining groups that walk memory in different orders.
    OrdersTogether,
    /// Joining groups that read the same tensor a few elements apart.
    NeighboursTogether,
    /// Leaving a roll in a group of its own.
    RollApart,
    /// Reducing a few elements in a group of their own, rather than writing them out.
    ShortReductionApart,
}

/// Decisions that look alike.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Doubt {
    pub way: OtherWay,
    /// Those of the largest tensor that it bears on.
    pub elements: i64,
}

/// The doubts of one attempt at fusion.
#[derive(Default)]
pub(super) struct Doubts {
    overruled: BTreeSet<Doubt>,
    /// Each with the value that it is about, if that is stored.
    noted: RefCell<Vec<(Doubt, Option<Value>)>>,
}

impl Doubts {
    /// Notes a `doubt` if it matters on `target`, and says whether this attempt decides the other way.
    pub fn overrule(&self, doubt: Doubt, stored: Option<Value>, target: &Target) -> bool {
        let matters = is_worth_a_trial(doubt.elements, target);
        self.noted.borrow_mut().extend(matters.then_some((doubt, stored)));
        matters && self.overruled.contains(&doubt)
    }

    /// Forgets those about stored values that merging has kept out of memory after all.
    pub fn settle(&self, is_in_memory: impl Fn(Value) -> bool) {
        self.noted.borrow_mut().retain(|(_, stored)| stored.is_none_or(&is_in_memory));
    }

    /// The one with the most elements at stake that has not been `tried`.
    fn greatest(&self, tried: &BTreeSet<Doubt>) -> Option<Doubt> {
        let mut stakes: BTreeMap<Doubt, f64> = BTreeMap::new();
        for (doubt, _) in self.noted.borrow().iter().filter(|(doubt, _)| !tried.contains(doubt)) {
            *stakes.entry(*doubt).or_default() += doubt.elements as f64;
        }
        stakes.into_iter().rev().max_by(|left, right| left.1.total_cmp(&right.1)).map(|(doubt, _)| doubt)
    }
}

/// What `fuse` makes of a program of so many `ops`, with its greatest doubts resolved the other way where that is clearly faster.
pub(super) fn fastest(ops: usize, targets: &Targets, fuse: impl Fn(&Doubts) -> Result<Fused>) -> Result<Fused> {
    let (mut doubts, mut tried, mut estimates) = (Doubts::default(), BTreeSet::new(), Estimates::new());
    let mut best = fuse(&doubts)?;
    for _ in 0..MAX_TRIALS.min(MAX_TRIED_OPS / ops.max(1)) {
        let Some(doubt) = doubts.greatest(&tried) else { break };
        tried.insert(doubt);
        let other = Doubts { overruled: &doubts.overruled | &BTreeSet::from([doubt]), ..Doubts::default() };
        let fused = fuse(&other)?;
        let modules = [&fused.module, &best.module];
        let Some(cycles @ [own, usual]) = differing_cycles(modules, targets, &mut estimates) else { continue };
        if own < CLEARLY * usual || wins_by_tandems(modules, cycles, targets)? {
            (best, doubts) = (fused, other);
        }
    }
    Ok(best)
}

/// Whether the first module is faster after all, because values that it stores will stay on chip. Only scheduling the whole
/// program shows that, so a long one does without.
fn wins_by_tandems(modules: [&Module; 2], [own, usual]: [f64; 2], targets: &Targets) -> Result<bool> {
    const MAX_GROUPS: usize = 24;
    /// Tandems do not make up for a greater multiple of the time.
    const MAX_HANDICAP: f64 = 1.5;
    /// Their estimates agree with others even less than those do among themselves.
    const VERY_CLEARLY: f64 = 0.88;
    if modules[0].functions.len() > MAX_GROUPS || own > MAX_HANDICAP * usual {
        return Ok(false);
    }
    let lead = VERY_CLEARLY * usual - own + cycles_saved_by_tandems(modules[0], targets)?;
    Ok(lead > 0.0 && lead > cycles_saved_by_tandems(modules[1], targets)?)
}

/// A group's text and its sizes.
type Launched = (String, Vec<Expr>);
type Estimates = BTreeMap<Launched, Option<f64>>;

/// A group at some sizes, and how many more times one module launches it than another.
struct Surplus<'m> {
    group: &'m Function,
    program: &'m Function,
    target: &'m Target,
    launches: i64,
}

/// The time of the groups that only `own` has, and that of those that only `other` has.
fn differing_cycles([own, other]: [&Module; 2], targets: &Targets, estimates: &mut Estimates) -> Option<[f64; 2]> {
    let mut surpluses: BTreeMap<Launched, Surplus> = BTreeMap::new();
    for (module, sign) in [(own, 1), (other, -1)] {
        let program = module.main().ok()?;
        let unnamed = |group: &Function| Function { name: "".into(), ..group.clone() }.to_string();
        let groups = module.functions.iter().filter(|function| function.name != program.name);
        let groups = BTreeMap::from_iter(groups.map(|group| (&group.name, (group, unnamed(group)))));
        for op in &program.body.ops {
            let OpKind::Host(HostOp::Launch { members }) = &op.kind else { continue };
            let target = targets.of(program.ty(*op.operands.first()?).as_tensor()?.device);
            for member in members {
                let (group, text) = groups.get(&member.function)?;
                let entry = surpluses.entry((text.clone(), member.sizes.clone()));
                entry.or_insert(Surplus { group, program, target, launches: 0 }).launches += sign;
            }
        }
    }
    let mut cycles = [0.0; 2];
    for (launched, Surplus { group, program, target, launches }) in surpluses {
        if launches != 0 {
            let estimate = |(_, sizes): &Launched| estimated_cycles(group, sizes, program, target);
            let each = (*estimates.entry(launched).or_insert_with_key(estimate))?;
            cycles[usize::from(launches < 0)] += each * launches.abs() as f64;
        }
    }
    (cycles[1] > 0.0).then_some(cycles)
}
