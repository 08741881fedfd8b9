//! The choice of slabs for some groups that follow each other, and what their tandem would save.

use std::collections::BTreeMap;

use primfuse_dialects::{Builder, Expr, Function, GpuTarget, Member, Target};
use rustc_hash::FxHashMap;

use super::linked::{Linked, Slabs};
use super::slabs::{slab_elements, within_slabs};
use super::{Leg, Tandem, is_large};
use crate::group::{Access, Group, SECTOR_BYTES};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::Counter;
use crate::schedule::{cpu, gpu};

/// Groups whose buffers are numbered together. Equal runs make the same tandem.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Run<'m> {
    /// Each with the number of each of its buffers.
    pub members: Vec<(&'m Member, Vec<usize>)>,
    /// For each buffer, its alignment and whether nothing else sees it.
    pub buffers: Vec<(i64, bool)>,
    pub target: &'m Target,
}

pub(super) struct Trial<'m, 'r> {
    run: &'r Run<'m>,
    /// It takes the guards of the estimates, which the program does not need.
    program: &'m Builder,
    functions: Vec<&'m Function>,
    /// Their work, over their own symbols.
    jobs: Vec<Job>,
    linked: Linked<'r>,
}

impl<'m, 'r> Trial<'m, 'r> {
    pub fn new(run: &'r Run<'m>, all: &FxHashMap<&str, &'m Function>, program: &'m Builder) -> Option<Self> {
        let functions = Vec::from_iter(run.members.iter().map(|(member, _)| all[&*member.function]));
        let jobs: Vec<Job> =
            functions.iter().map(|own| Some(Job::new(Group::from_function(own).ok()?.0))).collect::<Option<_>>()?;
        let bound = |leg: usize| {
            let symbols = functions[leg].sizes.symbols.iter().map(|(symbol, _)| Expr::from(symbol.clone()));
            let symbols = Vec::from_iter(symbols.zip(run.members[leg].0.sizes.iter().cloned()));
            if symbols.is_empty() { jobs[leg].group.clone() } else { jobs[leg].with_symbols(&symbols).group }
        };
        let linked =
            Linked::new((0..jobs.len()).map(bound).collect(), run.members.iter().map(|(_, own)| &own[..]).collect())?;
        let fits =
            linked.batch.as_ref().is_none_or(|batch| (1..=batch.largest).contains(&program.sizes().hint(&batch.size)));
        fits.then_some(Self { run, program, functions, jobs, linked })
    }

    /// The tandem with the best slabs, if there are any, and the cycles that it saves.
    pub fn fastest(&self) -> Option<(f64, Tandem<'m>)> {
        match self.run.target {
            Target::Gpu(gpu) => self.fastest_on(gpu),
            Target::Cpu(_) => {
                let all = self.linked.slabs_by_size(
                    cpu::tandem::SLAB_BYTES,
                    self.in_largest(cpu::tandem::FEWEST_SLABS),
                    false,
                );
                let (_, slabs) =
                    all.into_iter().min_by_key(|(size, _)| size.abs_diff(cpu::tandem::BEST_BYTES.ilog2()))?;
                let tandem = self.tandem(slabs).filter(|own| own.bytes_on_chip() <= cpu::tandem::MAX_STACK_BYTES)?;
                Some((cpu::tandem::saved_cycles(self.expected(self.linked.linked_bytes().sum())), tandem))
            }
        }
    }

    fn fastest_on(&self, gpu: &GpuTarget) -> Option<(f64, Tandem<'m>)> {
        let fewest = self.in_largest(gpu::tandem::FEWEST_BLOCKS * gpu.multiprocessors as i64);
        let timed =
            self.linked.slabs_by_size(gpu::tandem::SLAB_BYTES, fewest, true).into_values().filter_map(|slabs| {
                let tandem = self.tandem(slabs)?;
                let (cycles, threads) = gpu::tandem::best_block(&tandem, gpu)?;
                Some((cycles, Tandem { threads, ..tandem }))
            });
        // The estimate is too kind to a leg that has had to take another's block.
        let is_forced = |tandem: &Tandem| tandem.legs.iter().any(|leg| leg.facts.block.is_some());
        let (cycles, tandem) = timed
            .min_by(|left, right| is_forced(&left.1).cmp(&is_forced(&right.1)).then(left.0.total_cmp(&right.0)))?;
        let alone = |leg: usize| {
            let sizes = std::slice::from_ref(&self.run.members[leg].0.sizes);
            let facts =
                Facts::new(&self.functions[leg].sizes, sizes, self.program, self.run.target, self.alignments(leg));
            gpu::launch_cycles(&self.jobs[leg..=leg], &facts)
        };
        let apart = (0..self.jobs.len()).map(alone).sum::<Option<f64>>()?;
        Some((gpu::tandem::saved_cycles(&tandem, cycles, apart, gpu), tandem))
    }

    /// A `count` of the expected batch, as the largest one has it.
    fn in_largest(&self, count: i64) -> i64 {
        self.linked.batch.as_ref().map_or(count, |batch| count * batch.largest / self.program.sizes().hint(&batch.size))
    }

    /// The reverse.
    fn expected(&self, count: i64) -> i64 {
        self.linked.batch.as_ref().map_or(count, |batch| count / batch.largest * self.program.sizes().hint(&batch.size))
    }

    fn alignments(&self, leg: usize) -> Vec<i64> {
        self.run.members[leg].1.iter().map(|&buffer| self.run.buffers[buffer].0).collect()
    }

    fn tandem(&self, Slabs { count: [slabs, slices], groups, digits }: Slabs) -> Option<Tandem<'m>> {
        let private = self.linked.links.iter().filter(|(link, _)| self.run.buffers[**link].1);
        let on_chip: BTreeMap<_, _> = private
            .map(|(&link, &(dtype, elements))| (link, (dtype, slab_elements(elements, &digits[&link]))))
            .collect();
        let leg = |(leg, group): (usize, &Group)| {
            let moved = self.linked.links_of(leg).filter(|(_, link)| on_chip.contains_key(link));
            let moved = BTreeMap::from_iter(moved.map(|(own, link)| (own, &digits[&link][..])));
            let job = Job::new(within_slabs(group, &moved)?.coalesced());
            let mut facts = Facts::without_symbols(self.program, self.run.target, self.alignments(leg));
            (facts.slabs, facts.on_chip) = ([self.expected(slabs), slices], moved.into_keys().collect());
            (!is_large(self.functions[leg], self.run.target) || !is_cut_too_fine(&job, &facts)).then_some(())?;
            let mapping = match self.run.target {
                Target::Gpu(gpu) => gpu::map(&job, &facts, gpu),
                Target::Cpu(cpu) => cpu::map(&job, &facts, cpu),
            };
            Some(Leg { function: self.functions[leg], job, mapping, buffers: self.run.members[leg].1.clone(), facts })
        };
        let mut legs: Vec<Leg> = groups.iter().enumerate().map(leg).collect::<Option<_>>()?;
        if let Target::Gpu(gpu) = self.run.target {
            gpu::tandem::agree_on_a_block(&mut legs, gpu);
        }
        Some(Tandem { legs, slabs, slices, batch: self.linked.batch.clone(), threads: 1, on_chip })
    }
}

/// Whether a large access in memory finds the next slab within a few bytes, as one that transposes across the slabs does.
fn is_cut_too_fine(job: &Job, facts: &Facts) -> bool {
    // A CPU's thread takes the next slab too, and finds what it has read in its cache.
    let fewest_bytes = |access: &Access| match (facts.is_gpu(), access.is_write) {
        (true, _) => SECTOR_BYTES,
        (false, true) => SECTOR_BYTES / 2,
        (false, false) => 0,
    };
    let is_near = |access: &Access, counter: Counter| {
        let at = |place: i64| access.index.evaluate(&|atom| Some(if counter.is(atom) { place } else { 0 }));
        let step = at(1).zip(at(0)).map_or(0, |(next, first)| (next - first).abs());
        (1..fewest_bytes(access)).contains(&(step * access.dtype.size() as i64))
    };
    let mut in_memory = job.main_accesses(facts).into_iter().filter(|own| !facts.on_chip.contains(&own.buffer));
    in_memory.any(|access| [Counter::Slab, Counter::Slice].into_iter().any(|counter| is_near(&access, counter)))
}
