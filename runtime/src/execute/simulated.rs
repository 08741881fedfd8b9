//! Launches in the simulator. It is given the very words that a GPU would be, so their layout is tested too.

use primfuse_dialects::plan::{Invocation, Launch, SlotId, Step};
use primfuse_dialects::{Device, Plan, TableLayout, Target};

use super::{Executable, Frame};
use crate::simulate::{Grid, written_slots};
use crate::{Error, Host, Result};

impl Executable {
    /// Runs the plan's kernels in the simulator, whichever machine they were scheduled for, on host tensors.
    ///
    /// An access that is out of bounds, misaligned, of unwritten memory or part of a race is an [`Error::Hazard`], and
    /// so is a barrier, exchange or `mma` that only some of its threads reach.
    pub fn simulated(plan: Plan) -> Result<Self> {
        if let Some(placed) = plan.entries.iter().find(|placed| placed.device != Device::Cpu) {
            return Err(Error::invalid(format!("the simulator needs tensors on the CPU, not on {}", placed.device)));
        }
        Ok(Self { is_simulated: true, ..Self::without_kernels(plan)? })
    }
}

impl<H: Host> Frame<'_, H> {
    /// Runs a launch in the simulator. Any other step runs as usual, and the simulator is told what it did to memory.
    pub(super) fn simulate(&mut self, step: &Step) -> Result<(), H::Error> {
        if let Step::Launch(launch) = step {
            return Ok(self.launch_simulated(launch).map_err(|error| error.at(&launch.location))?);
        }
        self.step(step)?;
        if let Step::Product(_) | Step::Call(_) = step {
            self.simulation.unfinished = None;
        }
        match *step {
            Step::Allocate(slot) if self.buffer(slot)?.ty.device == Device::Cpu => self.track(slot, true)?,
            Step::Free(slot) | Step::View { base: slot, .. } => self.simulation.forget(slot),
            Step::Product(ref product) => {
                product.result.region.slot().into_iter().for_each(|slot| self.simulation.forget(slot));
            }
            Step::Call(index) => self.plan.calls[index].operands.iter().for_each(|&slot| self.simulation.forget(slot)),
            _ => {}
        }
        Ok(())
    }

    fn launch_simulated(&mut self, launch: &Launch) -> Result<()> {
        for invocation in &launch.invocations {
            let slots = slots(invocation);
            slots.iter().try_for_each(|&slot| self.track(slot, false))?;
            self.simulation.watch(&self.plan.entries[invocation.entry].entry.bodies[invocation.body], &slots)?;
        }
        let placed = &self.plan.entries[launch.invocations[0].entry];
        let (mut remaining, mut grids) = (&launch.invocations[..], 0);
        let mut invocations = launch
            .invocations
            .iter()
            .filter(|invocation| self.sizes[invocation.blocks] > 0)
            .collect::<Vec<_>>()
            .into_iter();
        while let Some(total) = self.next_grid(&mut remaining, placed.entry.table)? {
            grids += 1;
            let mut written = Vec::new();
            for ((body, blocks, words), invocation) in
                rows(&self.words, placed.entry.table, total).into_iter().zip(&mut invocations)
            {
                let kernel = &self.plan.entries[invocation.entry].entry.bodies[body];
                let slots = slots(invocation);
                self.simulation.run(&Grid { kernel, target: &placed.target, blocks, words, slots: &slots })?;
                written.extend(written_slots(kernel, &slots));
            }
            self.simulation.unfinished = Some(written);
        }
        self.launches += if let Target::Cpu(_) = placed.target { grids.min(1) } else { grids };
        self.simulation.end_launch(launch.invocations.iter().flat_map(slots))
    }

    fn track(&mut self, slot: SlotId, fresh: bool) -> Result<()> {
        let buffer = self.buffer(slot)?;
        // SAFETY: the tensor is on the host, its reach has been checked against its storage, and the simulator
        // forgets it when it is freed.
        unsafe { self.simulation.track(slot, self.reach(slot, buffer), buffer.ty.dtype.part(), fresh) }
    }
}

/// The slot that each pointer points into. An executable is lent no memory, so each has one.
fn slots(invocation: &Invocation) -> Vec<SlotId> {
    invocation.pointers.iter().filter_map(|pointer| pointer.region.slot()).collect()
}

/// The body, number of blocks and arguments of each member of a grid of `total` blocks.
fn rows(words: &[u64], table: Option<TableLayout>, total: u32) -> Vec<(usize, i64, &[u64])> {
    let Some(table) = table else { return vec![(0, total.into(), words)] };
    let starts = words.chunks(table.row_words).map(|row| (row[0] as u32).min(total));
    let blocks =
        starts.clone().zip(starts.skip(1).chain([total])).map(|(start, end)| i64::from(end) - i64::from(start));
    let rows = words.chunks(table.row_words).zip(blocks).filter(|&(_, blocks)| blocks > 0);
    rows.map(|(row, blocks)| ((row[0] >> 32) as usize, blocks, &row[1..])).collect()
}
