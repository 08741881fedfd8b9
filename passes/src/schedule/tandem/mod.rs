//! Kernels that run in *tandem*: a block does one slab of each in turn, such as a few planes of an image.
//!
//! Merging joins groups whose points need only their own values. Where a point needs its neighbours', as under a window or
//! in the next pass of a resize, the value goes through memory. If it falls into slabs that need nothing of each other, it can
//! stay in a block's own memory instead. What others need too is read back from the cache.
//!
//! `runs` finds the candidates. `linked` lists the ways to cut them, which `slabs` proves right, and `trial` chooses one.

mod batch;
mod linked;
mod runs;
mod slabs;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use indexmap::IndexSet;
use primfuse_dialects::{Builder, DType, Expr, Function, FunctionKind, GroupOp, Location, Module, OpKind};
use primfuse_dialects::{Sizes, Stage, Symbol, Target, Targets, Value};
use rustc_hash::FxHashMap;

use self::batch::Batch;
use self::runs::Uses;
use self::trial::{Run, Trial};
use super::alignments::Alignments;
use super::cpu;
use super::facts::Facts;
use super::gpu::is_worth_a_trial;
use super::job::Job;
use super::mapping::Mapping;

/// What stands between the names of a tandem's groups in that of its kernel.
pub const TANDEM_JOINT: &str = "_then_";
/// Each further kernel adds to the code, and may raise the registers of all.
pub(super) const MAX_LEGS: usize = 4;

/// One group's part in a tandem.
pub(super) struct Leg<'m> {
    pub function: &'m Function,
    /// Its work on one slab, and the mapping of that as if it had blocks of its own.
    pub job: Job,
    pub mapping: Mapping,
    /// The tandem's number for each of its buffers.
    pub buffers: Vec<usize>,
    pub facts: Facts<'m>,
}

impl Leg<'_> {
    /// Those of all the blocks of its mapping.
    pub fn threads(&self) -> i64 {
        self.facts.hint(&self.mapping.blocks) * self.mapping.threads as i64
    }
}

pub(super) struct Tandem<'m> {
    pub legs: Vec<Leg<'m>>,
    /// The extents of the counters `slab` and `slice`. Each pair has a block.
    pub slabs: i64,
    pub slices: i64,
    /// If its size is symbolic, the slabs are those of the largest.
    pub batch: Option<Batch>,
    pub threads: i64,
    /// The buffers that exist only in a block's own memory, with the elements of a slab.
    pub on_chip: BTreeMap<usize, (DType, i64)>,
}

impl Tandem<'_> {
    /// Its kernel without a body, named after the `groups`. The size of a symbolic batch is its only symbol.
    pub fn header(&self, groups: &[&str], location: Location) -> Function {
        let (mut slabs, mut sizes) = (Expr::from(self.slabs), Sizes::default());
        if let Some(batch) = &self.batch {
            let samples = Symbol::new("n0", Some(0));
            slabs = Expr::from(samples.clone()) * (self.slabs / batch.largest);
            sizes.symbols.push((samples, 0));
        }
        let kind = FunctionKind::Kernel { blocks: slabs * self.slices, threads: self.threads as usize, cluster: 1 };
        Function { sizes, location, ..Function::new(&groups.join(TANDEM_JOINT), kind) }
    }

    pub fn bytes_on_chip(&self) -> i64 {
        self.on_chip.values().map(|(dtype, elements)| dtype.size() as i64 * elements).sum()
    }
}

/// A tandem in its program.
pub(super) struct Placed<'m> {
    pub tandem: Rc<Tandem<'m>>,
    /// The members that it replaces, by their launch's position and their own. It runs just before the last one's launch.
    pub places: Vec<(usize, usize)>,
    pub operands: Vec<Value>,
    pub saved_cycles: f64,
}

/// Whether some group of `module` is large enough for a tandem.
pub(super) fn may_pay(module: &Module, targets: &Targets) -> bool {
    [&targets.cpu, &targets.cuda].into_iter().any(|target| module.functions.iter().any(|group| is_large(group, target)))
}

/// Whether `group` takes long enough for a trial.
fn is_large(group: &Function, target: &Target) -> bool {
    let FunctionKind::Group { parallel, reduced, .. } = &group.kind else { return false };
    // A point of a tile does the work of many.
    let writes = group.body.ops.iter().filter(|op| matches!(op.kind, OpKind::Group(GroupOp::Write { .. }))).count();
    let points = group.sizes.hint(&(Expr::product(parallel) * Expr::product(reduced))).saturating_mul(writes as i64);
    match target {
        Target::Gpu(_) => is_worth_a_trial(points, target),
        Target::Cpu(_) => points >= cpu::tandem::MIN_POINTS,
    }
}

/// The tandems of a `program` whose groups are split, where they are faster than those groups. They are in
/// the order in which they must run. One over a symbolic batch needs a guard, and so a program that `can_recompile`.
pub(super) fn find<'m>(
    program: &'m Function,
    functions: &FxHashMap<&str, &'m Function>,
    trials: &'m Builder,
    targets: &'m Targets,
    alignments: &Alignments,
    can_recompile: bool,
) -> Vec<Placed<'m>> {
    let uses = Uses::new(program, functions);
    let device = |step: usize| Some(program.ty(*uses.steps[step].operands.first()?).as_tensor()?.device);
    let (mut found, mut taken, mut known) = (Vec::new(), BTreeSet::new(), FxHashMap::default());
    for first in 0..uses.steps.len() {
        let Some(target) = device(first).map(|device| targets.of(device)) else { continue };
        let suits = |&step: &usize| {
            let group = uses.steps[step].group;
            matches!(group.kind, FunctionKind::Group { remaining: None, stage: Stage::Split, .. })
                && device(step) == device(first)
                && !taken.contains(&step)
        };
        let is_large = |&step: &usize| is_large(uses.steps[step].group, target);
        let (mut steps, mut best, mut most_saved) =
            (Vec::from_iter(Some(first).filter(suits).filter(is_large)), None, 0.0);
        while let Some(next) = uses.next_after(&steps).filter(suits).filter(|_| steps.len() < MAX_LEGS) {
            steps.push(next);
            // A small group, such as one that joins the sums of a few channels, is only worth it as a way to a large one.
            if !is_large(&next) {
                continue;
            }
            let Some((run, operands)) = numbered(&uses, &steps, target, alignments) else { break };
            let outcome = known.entry(run).or_insert_with_key(|run| {
                let (saved, tandem) = Trial::new(run, functions, trials)?.fastest()?;
                (can_recompile || tandem.batch.is_none()).then(|| (saved, Rc::new(tandem)))
            });
            let Some((saved, tandem)) = outcome.clone() else { break };
            if saved > most_saved {
                (best, most_saved) = (Some((tandem, steps.clone(), operands)), saved);
            }
        }
        if let Some((tandem, steps, operands)) = best {
            let places = steps.iter().map(|&step| uses.steps[step].place).collect();
            found.push(Placed { tandem, places, operands, saved_cycles: most_saved });
            taken.extend(steps);
        }
    }
    found.sort_by_key(|placed| placed.places.last().copied());
    found
}

/// The `steps` as a run, and the value of each of its buffers.
fn numbered<'m>(
    uses: &Uses<'m>,
    steps: &[usize],
    target: &'m Target,
    alignments: &Alignments,
) -> Option<(Run<'m>, Vec<Value>)> {
    let own = || steps.iter().map(|&step| &uses.steps[step]);
    let operands: IndexSet<Value> = own().flat_map(|step| step.operands).copied().collect();
    // The proofs compare addresses, and could not tell where two views meet.
    let storages: BTreeSet<Value> = operands.iter().map(|&operand| uses.storage(operand)).collect();
    let numbers = |values: &[Value]| values.iter().filter_map(|value| operands.get_index_of(value)).collect();
    let run = Run {
        members: own().map(|step| (step.member, numbers(step.operands))).collect(),
        buffers: operands.iter().map(|&operand| (alignments.of(operand), uses.is_private(operand, steps))).collect(),
        target,
    };
    (storages.len() == operands.len()).then(|| (run, Vec::from_iter(operands)))
}
