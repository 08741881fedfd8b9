//! The block of a tandem, and the time that it would take. The limits are fitted to an H100's times for 100 runs of groups.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use primfuse_dialects::GpuTarget;

use super::estimate::{Demand, Estimator, memory_cycles_of, together, touched_bytes};
use super::{BLOCK, LAUNCH_CYCLES, SMALL_BLOCK, WARP, ceil_div, map};
use crate::schedule::tandem::{Leg, Tandem};

/// While one block waits at a barrier or for its loads, only others keep the multiprocessor busy.
pub(crate) const FEWEST_BLOCKS: i64 = 4;
/// What the largest tensor has of each slab. With less, a block is mostly barriers, and with more the cache loses
/// what one leg has read before the next does.
pub(crate) const SLAB_BYTES: RangeInclusive<i64> = 2 << 10..=64 << 10;
/// Groups of which memory takes a smaller share of the time gain less than they lose in registers.
const MIN_MEMORY_SHARE: f64 = 0.2;
/// A tandem's estimate is about this much higher than that of groups which take as long.
const PESSIMISM: f64 = 1.2;

/// Threads that meet at barriers need a block of their own size. Others can take any part of theirs.
fn meeting_threads(legs: &[Leg]) -> BTreeSet<i64> {
    legs.iter().filter(|leg| leg.mapping.has_barriers()).map(|leg| leg.mapping.threads as i64).collect()
}

/// Maps the `legs` again for the usual block, if their barriers ask for several.
pub(crate) fn agree_on_a_block(legs: &mut [Leg], gpu: &GpuTarget) {
    if meeting_threads(legs).len() > 1 {
        for leg in legs.iter_mut().filter(|leg| leg.mapping.has_barriers() && leg.mapping.threads as i64 != BLOCK) {
            leg.facts.block = Some(BLOCK);
            leg.mapping = map(&leg.job, &leg.facts, gpu);
        }
    }
}

/// The fewest cycles of `tandem`, and the threads of a block that give them.
pub(crate) fn best_block(tandem: &Tandem, gpu: &GpuTarget) -> Option<(f64, i64)> {
    let legs = &tandem.legs;
    let shared_bytes = tandem.bytes_on_chip() + legs.iter().map(|leg| leg.mapping.shared_bytes(&leg.job)).sum::<i64>();
    let meeting = meeting_threads(legs);
    let has_no_clusters = legs.iter().all(|leg| leg.mapping.team.cluster == 1);
    (has_no_clusters && meeting.len() <= 1 && shared_bytes <= gpu.shared_bytes() as i64 / FEWEST_BLOCKS)
        .then_some(())?;

    let demands = Vec::from_iter(legs.iter().map(|leg| Estimator::new(&leg.job, &leg.facts, gpu).demand(&leg.mapping)));
    let (memory, blocks) =
        (memory_cycles(tandem, gpu), ceil_div(legs[0].facts.copies(), gpu.multiprocessors as i64) as f64);
    let cycles = |threads: i64| {
        let (mut busy, mut life, mut resident) = ([0.0; 3], 0.0, f64::MAX);
        for (leg, demand) in legs.iter().zip(&demands) {
            let warps = blocks * (leg.threads() / WARP) as f64;
            busy.iter_mut().zip(demand.busy).for_each(|(sum, own)| *sum += warps * own);
            life += ceil_div(leg.threads(), threads) as f64 * demand.life(0.0);
            let own = Demand { shared_bytes: shared_bytes as f64, ..*demand }.resident_warps(threads, gpu);
            resident = (own / (threads / WARP) as f64).floor().max(1.0).min(resident);
        }
        let ([instructions, wavefronts, sectors], waves) = (busy, (blocks / resident).max(1.0));
        LAUNCH_CYCLES + together([memory, instructions, wavefronts, sectors, waves * life]) + life
    };
    let sizes = if meeting.is_empty() { BTreeSet::from([SMALL_BLOCK, BLOCK]) } else { meeting };
    sizes.into_iter().map(|threads| (cycles(threads), threads)).min_by(|left, right| left.0.total_cmp(&right.0))
}

/// What a `tandem` of so many `cycles` saves over its groups, which take the cycles `apart`.
pub(crate) fn saved_cycles(tandem: &Tandem, cycles: f64, apart: f64, gpu: &GpuTarget) -> f64 {
    if memory_cycles(tandem, gpu) < MIN_MEMORY_SHARE * apart { 0.0 } else { apart - cycles / PESSIMISM }
}

/// What an earlier leg has touched comes from the cache.
fn memory_cycles(tandem: &Tandem, gpu: &GpuTarget) -> f64 {
    let mut bytes: BTreeMap<(usize, bool), f64> = BTreeMap::new();
    for leg in &tandem.legs {
        for ((own, is_write), moved) in touched_bytes(&leg.job, &leg.facts) {
            if is_write || !bytes.contains_key(&(leg.buffers[own], true)) {
                let most = bytes.entry((leg.buffers[own], is_write)).or_default();
                *most = moved.max(*most);
            }
        }
    }
    memory_cycles_of(bytes.values().sum(), gpu)
}
