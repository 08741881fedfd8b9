//! Launches in the simulator. It is given the very words that a GPU would be, so their layout is tested too.

use primfuse_dialects::plan::{Launch, SlotId, Step, Task};
use primfuse_dialects::{Device, TableLayout, Target};

use super::Frame;
use crate::simulate::Grid;
use crate::{Host, Result};

impl<H: Host> Frame<'_, H> {
    /// Tells the simulator what a step that has just run did to memory.
    pub(super) fn observe(&mut self, step: &Step) -> Result<()> {
        match *step {
            Step::Allocate(slot) if self.buffer(slot)?.ty.device == Device::Cpu => self.track(slot, true)?,
            Step::Free(slot) | Step::View { base: slot, .. } => self.simulation.forget(slot),
            Step::Call(index) => self.plan.calls[index].operands.iter().for_each(|&slot| self.simulation.forget(slot)),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn launch_simulated(&mut self, launch: &Launch) -> Result<()> {
        for task in &launch.tasks {
            let slots = slots(task);
            slots.iter().try_for_each(|&slot| self.track(slot, false))?;
            self.simulation.watch(&self.plan.entries[task.entry].entry.bodies[task.body], &slots)?;
        }
        let placed = &self.plan.entries[launch.tasks[0].entry];
        let (mut remaining, mut grids) = (&launch.tasks[..], 0);
        let mut tasks = launch.tasks.iter().filter(|task| self.sizes[task.blocks] > 0).collect::<Vec<_>>().into_iter();
        while let Some(total) = self.next_grid(&mut remaining, placed.entry.table)? {
            grids += 1;
            for ((body, blocks, words), task) in
                rows(&self.words, placed.entry.table, total).into_iter().zip(&mut tasks)
            {
                let kernel = &self.plan.entries[task.entry].entry.bodies[body];
                self.simulation.run(&Grid { kernel, target: &placed.target, blocks, words, slots: &slots(task) })?;
            }
        }
        self.launches += if let Target::Cpu(_) = placed.target { grids.min(1) } else { grids };
        self.simulation.end_launch(launch.tasks.iter().flat_map(slots))
    }

    fn track(&mut self, slot: SlotId, fresh: bool) -> Result<()> {
        let buffer = self.buffer(slot)?;
        // SAFETY: the tensor is on the host, its reach has been checked against its storage, and the simulator
        // forgets it when it is freed.
        unsafe { self.simulation.track(slot, self.reach(slot, buffer), buffer.ty.dtype, fresh) }
    }
}

fn slots(task: &Task) -> Vec<SlotId> {
    task.pointers.iter().map(|pointer| pointer.slot).collect()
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
