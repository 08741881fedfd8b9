//! What a GPU's schedules cost, counted on a sample of their blocks.
//!
//! The sample runs without tensors, so its time does not depend on their size. Loads give made-up values, and only
//! what decides an address, a mask or a branch is computed.

mod instructions;
mod meter;
mod traffic;

use std::sync::Arc;

use primfuse_dialects::plan::{Invocation, Launch, Slot, SlotId, Step};
use primfuse_dialects::{FunctionKind, GpuTarget, Plan, Target};

pub(super) use self::meter::Meter;
use super::cluster::Cluster;
use super::{Grid, RESERVED_SHARED_BYTES, Simulation, check_grid, hazard, shared_bytes};
use crate::execute::Sizes;
use crate::{Error, Executable, Result};

/// The clusters that are run for one launch. Each of its members has at least one.
const SAMPLES: usize = 8;
/// Large clusters are fewer.
const SAMPLED_THREADS: usize = 4096;
const THREADS_IN_A_MULTIPROCESSOR: usize = 2048;
const BLOCKS_IN_A_MULTIPROCESSOR: usize = 32;
/// A tensor of this size stays in a multiprocessor's cache from one block to the next.
const RESIDENT_BYTES: f64 = 65536.0;

/// Estimates for one launch.
#[derive(Clone, Debug, Default)]
pub struct LaunchCost {
    /// The name of its entry.
    pub name: Arc<str>,
    /// The blocks of all its members.
    pub blocks: f64,
    /// The threads of a block.
    pub threads: usize,
    /// The blocks that threads and shared memory let run at once. Registers may allow fewer.
    pub blocks_in_flight: f64,
    /// Of the largest tensor of each member, the elements that it touches.
    pub elements: f64,
    /// The bytes that it reads, and those that it writes, each once.
    pub needed_bytes: f64,
    /// The sectors that enter or leave a multiprocessor, in bytes.
    pub moved_bytes: f64,
    /// The sectors that each warp's each access to global memory touches, in bytes.
    pub requested_bytes: f64,
    /// Of the lanes in warps' accesses to global memory, those that are masked off or belong to an inactive thread.
    pub idle_lanes: Share,
    /// Of the threads, those that never access global memory.
    pub idle_threads: Share,
    /// Of the cycles that shared memory takes, those that bank conflicts add.
    pub bank_conflicts: Share,
    /// Roughly the instructions of all threads, counting the inactive ones of a warp that runs.
    pub instructions: f64,
}

/// A part of a total.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    part: f64,
    total: f64,
}

impl Share {
    fn add(&mut self, part: usize, total: usize, weight: f64) {
        self.part += part as f64 * weight;
        self.total += total as f64 * weight;
    }

    /// Between 0 and 1.
    pub fn fraction(self) -> f64 {
        if self.total > 0.0 { self.part / self.total } else { 0.0 }
    }
}

impl Executable {
    /// The cost of each launch that is scheduled for a GPU, with each symbol at its hint.
    #[doc(hidden)]
    pub fn costs(&self) -> Result<Vec<LaunchCost>> {
        let plan = self.plan();
        let sizes = Sizes::evaluate(&plan.sizes, &Vec::from_iter(plan.symbols.iter().map(|&(_, hint)| hint)));
        if let Some(size) = sizes.overflow() {
            return Err(Error::invalid(format!("the size {} does not fit in 64 bits", plan.expr(size))));
        }
        let cost = |step: &Step| {
            let Step::Launch(launch) = step else { return None };
            let Target::Gpu(gpu) = &plan.entries[launch.invocations[0].entry].target else { return None };
            Some(Survey { plan, sizes: &sizes, gpu }.launch(launch).map_err(|error| error.at(&launch.location)))
        };
        plan.steps.iter().filter_map(cost).collect()
    }
}

struct Survey<'a> {
    plan: &'a Plan,
    sizes: &'a Sizes<'a>,
    gpu: &'a GpuTarget,
}

impl Survey<'_> {
    fn launch(&self, launch: &Launch) -> Result<LaunchCost> {
        let entry = &self.plan.entries[launch.invocations[0].entry].entry;
        let mut cost = LaunchCost { name: entry.name.clone(), ..LaunchCost::default() };
        for invocation in &launch.invocations {
            cost = self.add_member(cost, invocation, SAMPLES.div_ceil(launch.invocations.len()))?;
        }
        let shared = entry.bodies.iter().map(shared_bytes).max().unwrap_or(0).saturating_add(RESERVED_SHARED_BYTES);
        let resident = (THREADS_IN_A_MULTIPROCESSOR / cost.threads.max(1))
            .min(self.gpu.shared_bytes() / shared)
            .min(BLOCKS_IN_A_MULTIPROCESSOR);
        Ok(LaunchCost { blocks_in_flight: cost.blocks.min((resident * self.gpu.multiprocessors) as f64), ..cost })
    }

    fn add_member(&self, mut cost: LaunchCost, invocation: &Invocation, samples: usize) -> Result<LaunchCost> {
        let placed = &self.plan.entries[invocation.entry];
        let kernel = &placed.entry.bodies[invocation.body];
        let FunctionKind::Kernel { threads, cluster, .. } = kernel.kind else {
            return Err(Error::invalid(format!("@{} is not a kernel", kernel.name)));
        };
        let slots: Vec<SlotId> = invocation.pointers.iter().filter_map(|pointer| pointer.region.slot()).collect();
        let offsets = invocation.pointers.iter().map(|pointer| self.sizes[pointer.offset]);
        let words: Vec<u64> = offsets.chain(self.sizes.of(&invocation.sizes)).map(|word| word as u64).collect();
        let blocks = self.sizes[invocation.blocks].max(0);
        let grid = Grid { kernel, target: &placed.target, blocks, words: &words, slots: &slots };
        check_grid(&grid, threads, cluster).map_err(|problem| hazard(kernel, &kernel.location, problem))?;
        (cost.blocks, cost.threads) = (cost.blocks + blocks as f64, threads);

        let clusters = blocks / cluster as i64;
        let sample = spread(clusters, samples.min(SAMPLED_THREADS.div_ceil(threads * cluster)));
        let mut simulation = Simulation::default();
        let mut machine = Cluster::new(&mut simulation, &grid, threads, cluster)?;
        let weight = clusters as f64 / sample.len().max(1) as f64;
        machine.meter = Some(Meter::new(kernel, cost, threads, cluster, weight));
        for position in sample {
            machine.run(position * cluster as i64)?;
            machine.meter.iter_mut().for_each(Meter::end_cluster);
        }
        let Some(Meter { mut cost, traffic, .. }) = machine.meter else { return Ok(LaunchCost::default()) };

        let mut elements = 0f64;
        for (&(slot, is_write), totals) in traffic.totals() {
            let Slot::Tensor(buffer) = &self.plan.slots[slot] else { continue };
            let element_bytes = buffer.ty.dtype.size() as f64;
            let bytes = (self.sizes[buffer.reach.end] as f64 - self.sizes[buffer.reach.start] as f64) * element_bytes;
            let stays = !is_write && bytes <= RESIDENT_BYTES;
            let needed = totals.used.min(bytes);
            cost.needed_bytes += needed;
            cost.moved_bytes +=
                totals.moved.min(if stays { bytes * self.gpu.multiprocessors as f64 } else { f64::MAX });
            elements = elements.max(needed / element_bytes);
        }
        cost.elements += elements;
        Ok(cost)
    }
}

/// Up to `wanted` positions below `count`. Steps of the golden ratio fall in with no period of a grid.
fn spread(count: i64, wanted: usize) -> Vec<i64> {
    const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
    if count <= wanted as i64 {
        return (0..count).collect();
    }
    (1..=wanted).map(|step| ((step as f64 * GOLDEN_RATIO).fract() * count as f64) as i64).collect()
}
