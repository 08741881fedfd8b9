//! Choosing among the mappings of a job, by their estimated times.

use primfuse_dialects::GpuTarget;

use super::estimate::{Estimate, Estimator};
use crate::schedule::facts::Facts;
use crate::schedule::job::Job;
use crate::schedule::mapping::Mapping;

/// A guess replaces the usual choice only if it is clearly better.
const CLEARLY: f64 = 0.96;

/// The `usual` mapping, or one of the `others` that is clearly faster.
pub(super) fn fastest(
    job: &Job,
    facts: &Facts,
    gpu: &GpuTarget,
    usual: Mapping,
    others: impl IntoIterator<Item = Mapping>,
) -> Mapping {
    let estimator = Estimator::new(job, facts, gpu);
    choose(usual, others, estimator.memory_cycles, |mapping| estimator.estimate(mapping).cycles)
}

/// The same for a transposition, whose short runs slow memory down even where no other resource is busy. These weights are
/// fitted to an H100's times for 128 kernels.
pub(super) fn fastest_transposition(
    job: &Job,
    facts: &Facts,
    gpu: &GpuTarget,
    usual: Mapping,
    others: impl IntoIterator<Item = Mapping>,
) -> Mapping {
    /// What each sector adds if a warp writes a part of it, or writes it again.
    const PARTIAL_CYCLES: f64 = 4.0;
    const REPEATED_CYCLES: f64 = 1.0;
    /// A box has longer runs than one of its warps shows.
    const BOX_SHARE: f64 = 0.89;
    /// Shorter kernels do not wait for memory's bandwidth.
    const FEWEST_CYCLES: f64 = 8e3;
    let estimator = Estimator::new(job, facts, gpu);
    choose(usual, others, estimator.memory_cycles, |mapping| {
        let Estimate { cycles, partial_sectors, repeated_sectors, .. } = estimator.estimate(mapping);
        match mapping.detour {
            _ if estimator.memory_cycles < FEWEST_CYCLES => cycles,
            Some(_) => BOX_SHARE * cycles,
            None => cycles + PARTIAL_CYCLES * partial_sectors + REPEATED_CYCLES * repeated_sectors,
        }
    })
}

/// No mapping takes fewer than the `least` cycles.
fn choose(
    usual: Mapping,
    others: impl IntoIterator<Item = Mapping>,
    least: f64,
    cycles: impl Fn(&Mapping) -> f64,
) -> Mapping {
    let to_beat = CLEARLY * cycles(&usual);
    if to_beat <= least {
        return usual;
    }
    let timed = others.into_iter().map(|mapping| (cycles(&mapping), mapping));
    let best = timed.filter(|(cycles, _)| *cycles < to_beat).min_by(|left, right| left.0.total_cmp(&right.0));
    best.map_or(usual, |(_, mapping)| mapping)
}
