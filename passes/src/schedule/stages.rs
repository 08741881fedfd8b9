//! Takes one group through the stages of scheduling, and writes out what the last one made of it.

use primfuse_dialects::{Builder, DType, Expr, Function, FunctionKind, Result, Stage, Target, ensure};

use super::apart::windows_apart;
use super::emit::Callee;
use super::facts::Facts;
use super::hoist::hoist;
use super::jam::with_register_tiles;
use super::job::Job;
use super::mapping::Mapping;
use super::neighbours::with_shared_neighbours;
use super::online::with_online_reductions;
use super::parts::{parts_apart, with_parts_together};
use super::phases::with_phases_together;
use super::relay::{is_relayed, relay_writes, relays};
use super::repeated_terms::without_repeated_terms;
use super::short_rows::with_rows_written_out;
use super::sliding::with_terms_together;
use super::split::Scratch;
use super::tables::tables;
use super::{Scheduling, cpu, emit, gpu, nests, sorts};
use crate::group::{Group, Sites};

/// The functions that one group has become, in the order in which they run.
pub(super) struct Advanced {
    /// Buffers past the group's own are scratch.
    pub functions: Vec<Callee>,
    pub scratch: Vec<(DType, Expr)>,
}

pub(super) fn advance(function: &Function, facts: &Facts, wanted: Scheduling) -> Result<Advanced> {
    let (group, ids) = Group::from_function(function)?;
    let FunctionKind::Group { remaining, stage: reached, .. } = &function.kind else { unreachable!("it is a group") };
    let runs = |stage: Stage| *reached < stage && wanted.includes(stage);
    let mut scratch = Scratch::after(function.body.params.len());
    let jobs = jobs_of(Job { group, remaining: remaining.clone() }, *reached, wanted, facts, &mut scratch)?;

    let definitions = function.definitions();
    let sites = Sites { definitions: &definitions, otherwise: &function.location };
    let header = |kind| Function {
        sizes: function.sizes.clone(),
        location: function.location.clone(),
        ..Function::new(&function.name, kind)
    };
    let mut functions = Vec::new();
    for job in jobs {
        let is_nest = job.group.is_nest();
        let mapping = match facts.target {
            _ if *reached == Stage::Mapped => Some(Mapping::from_function(function, &ids)),
            _ if !runs(Stage::Mapped) => None,
            _ if is_nest => Some(nests::map(&job, facts)?),
            _ if job.group.has_sort() => Some(sorts::map(&job, facts)?),
            Target::Gpu(gpu) => Some(gpu::with_streams(&job, facts, gpu, gpu::map(&job, facts, gpu))),
            Target::Cpu(cpu) => Some(cpu::map(&job, facts, cpu)),
        };
        functions.push(match (wanted, mapping) {
            (Scheduling::Only(stage), mapping) => {
                let builder =
                    Builder::new(&header(job.group.function_kind(job.remaining.clone(), stage.max(*reached))));
                let written = job.group.write_into(&builder, sites);
                mapping.inspect(|mapping| mapping.write_into(&builder, &written));
                Callee { function: builder.finish(&[])?, buffers: written.buffers, sizes: Vec::new() }
            }
            (Scheduling::ToKernels, mapping) => {
                let mapping = mapping.expect("every stage has run");
                ensure!(
                    facts.is_gpu() == (mapping.threads > 1),
                    "@{} is mapped for another machine than {}",
                    function.name,
                    facts.target
                );
                ensure!(is_nest == mapping.nest.is_some(), "a mapping has a `map.nest` if its group is a nest");
                ensure!(
                    !job.group.has_sort() || sorts::holds_rows(&mapping),
                    "a sort needs its row in one sweep with no loop, in equal vectors, and within a warp"
                );
                if let Some(detour) = &mapping.detour {
                    let is_once = mapping.row_trips.is_none() && mapping.sweeps.iter().all(|sweep| sweep.partners.is_empty() || sweep.trips.is_none());
                    ensure!(
                        is_once && job.group.detoured(detour.buffers.clone()).is_some(),
                        "a `map.detour` takes accesses at every point that need no data, and its partners are in no loop"
                    );
                }
                let (blocks, threads, cluster) = (mapping.blocks.clone(), mapping.threads, mapping.team.cluster);
                emit::emit(&header(FunctionKind::Kernel { blocks, threads, cluster }), &job, &mapping, facts, sites)?
            }
        });
    }
    Ok(Advanced { functions, scratch: scratch.buffers })
}

/// The cycles that a fused `group` would take at these `sizes` of its `program`, if they can be estimated.
pub(crate) fn estimated_cycles(group: &Function, sizes: &[Expr], program: &Function, target: &Target) -> Option<f64> {
    // The guards of a trial go to a builder of its own.
    let (members, trial) = ([sizes.to_vec()], Builder::new(program));
    let facts = Facts::new(&group.sizes, &members, &trial, target, Vec::new());
    let job = Some(Job::new(Group::from_function(group).ok()?.0)).filter(|job| !job.group.needs_nest())?;
    let jobs = jobs_of(job, Stage::Fused, Scheduling::ToKernels, &facts, &mut Scratch::after(group.body.params.len()));
    gpu::launch_cycles(&jobs.ok()?, &facts)
}

/// What a `job` that has `reached` a stage becomes in those before its mapping.
fn jobs_of(mut job: Job, reached: Stage, wanted: Scheduling, facts: &Facts, scratch: &mut Scratch) -> Result<Vec<Job>> {
    let runs = |stage: Stage| reached < stage && wanted.includes(stage);
    let is_nest = job.group.needs_nest();
    if is_nest {
        job.group.as_nest()?;
    }
    if reached == Stage::Fused {
        job = without_repeated_terms(&job).unwrap_or(job);
        job = if facts.is_gpu() { gpu::aligned(job, facts) } else { job };
    }
    if runs(Stage::Online)
        && (is_nest || if facts.is_gpu() { gpu::outgrows_a_block(&job, facts) } else { cpu::is_long(&job, facts) })
    {
        job.group = with_online_reductions(&job.group);
    }
    Ok(match runs(Stage::Split) {
        false => vec![job],
        true if job.group.has_sort() => vec![job],
        true if is_nest => split_nest(job, facts, scratch),
        true => {
            let parts = parts_apart(&job, facts).filter(|_| with_parts_together(&job, facts).is_none());
            parts.unwrap_or_else(|| vec![job]).into_iter().flat_map(|job| split(job, facts, scratch)).collect()
        }
    })
}

/// The jobs that do the work of `job`, each as one kernel, in the order in which they run.
fn split(job: Job, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
    if let Some(tiles) = gpu::with_tiles_of_sums(&job, facts) {
        return vec![tiles];
    }
    let job = with_rows_written_out(&job, facts).unwrap_or(job);
    let job = with_phases_together(&job, facts).unwrap_or(job);
    if let Some(jobs) = gpu::crossing::in_crossed_chunks(&job, facts, scratch) {
        return jobs;
    }
    // The cache may serve an access that runs across a reduction better than a copy does.
    let mut unrelayed = scratch.clone();
    let direct = (job.is_worth_a_trial(facts) && is_relayed(&job, facts))
        .then(|| in_kernels(job.clone(), facts, &mut unrelayed));
    let relays = relays(&job, facts);
    let (before, mut job) = hoist(job, &relays, facts, scratch);
    let after = relay_writes(&mut job, facts, scratch);
    if !(before.is_empty() && after.is_empty()) {
        // The accesses that ran across no longer have a say in the order of the axes.
        job.group = job.group.normalized(&|size| facts.hint(size)).coalesced();
    }
    let jobs = Vec::from_iter(before.into_iter().chain(in_kernels(job, facts, scratch)).chain(after));
    let Some(direct) = direct.filter(|direct| gpu::wins_a_trial(direct, &jobs, facts)) else { return jobs };
    *scratch = unrelayed;
    direct
}

/// The same, once it is settled which accesses go through copies.
fn in_kernels(mut job: Job, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
    let mut jobs = Vec::new();
    if let Some([windows, rest]) = windows_apart(&job, facts, scratch) {
        let (fillers, windows) = with_tables(in_tiles(windows, facts), facts, scratch);
        jobs.extend(fillers.into_iter().chain([windows]));
        job = rest;
    }
    let (fillers, job) = with_tables(in_tiles(job, facts), facts, scratch);
    let parts = match facts.target {
        Target::Gpu(gpu) => gpu::split_up(&job, facts, gpu, scratch),
        Target::Cpu(_) => cpu::split_up(&job, facts, scratch),
    };
    let jobs = jobs.into_iter().chain(fillers).chain(parts.unwrap_or_else(|| vec![job]));
    jobs.map(|job| cpu::with_long_parts(&job, facts).unwrap_or(job)).collect()
}

fn split_nest(job: Job, facts: &Facts, scratch: &mut Scratch) -> Vec<Job> {
    let job = nests::with_batches_as_rows(&job, facts).unwrap_or(job);
    nests::split_up(&job, facts, scratch).unwrap_or_else(|| vec![job])
}

/// The job with several of its points at each point, where they have work in common or hide each other's latency.
fn in_tiles(job: Job, facts: &Facts) -> Job {
    if facts.is_gpu() && gpu::tiles::product_of(&job, facts).is_some() {
        return job;
    }
    let job = with_parts_together(&job, facts).unwrap_or(job);
    let tilings = [cpu::with_panel_tiles, with_register_tiles, with_terms_together, with_shared_neighbours];
    let job = tilings.iter().find_map(|tiled| tiled(&job, facts)).unwrap_or(job);
    cpu::with_lines_together(&job, facts).or_else(|| cpu::with_rows_together(&job, facts)).unwrap_or(job)
}

/// The jobs that fill the tables of `job`, and the rest of it.
fn with_tables(job: Job, facts: &Facts, scratch: &mut Scratch) -> (Vec<Job>, Job) {
    let tables = tables(&job, facts);
    hoist(job, &tables, facts, scratch)
}
