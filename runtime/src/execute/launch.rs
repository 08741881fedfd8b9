//! Marshalling a launch's arguments as [`Entry`](primfuse_dialects::Entry) lays them out.

use std::sync::Arc;

use primfuse_dialects::plan::{Launch, Task};
use primfuse_dialects::{Fault, TableLayout};
use smallvec::SmallVec;

use super::{Frame, malformed};
use crate::cpu::{Job, run_jobs};
use crate::cuda::{CudaKernel, Stream};
use crate::kernel::Code;
use crate::{Error, Host, Kernel, Result};

/// The most blocks in a grid. It is also the first block of a table's unused rows, which no block reaches.
const MAX_BLOCKS: i64 = i32::MAX as i64;

impl<H: Host> Frame<'_, H> {
    pub(super) fn launch(&mut self, launch: &Launch) -> Result<(), H::Error> {
        let entry = launch.tasks.first().ok_or_else(malformed)?.entry;
        let launched = match self.executable.kernels.as_deref().map(|kernels| (&kernels[entry].0, kernels)) {
            None => self.launch_simulated(launch),
            Some((Code::Native(_), kernels)) => self.launch_native(launch, kernels),
            Some((Code::Cuda(kernel), _)) => {
                let stream = self.stream(kernel.ordinal)?;
                self.launch_cuda(launch, kernel, self.plan.entries[entry].entry.table, stream)
            }
        };
        Ok(launched.map_err(|error| error.at(&launch.location))?)
    }

    fn launch_native(&mut self, launch: &Launch, kernels: &[Arc<Kernel>]) -> Result<()> {
        let mut jobs = SmallVec::<[Job; 2]>::with_capacity(launch.tasks.len());
        self.words.clear();
        for task in &launch.tasks {
            let Code::Native(code) = &kernels[task.entry].0 else { return Err(malformed()) };
            let (first_word, first_block) = (self.words.len(), jobs.last().map_or(0, |job| job.blocks.end));
            let blocks = first_block..first_block + self.sizes[task.blocks];
            if !blocks.is_empty() {
                self.push_arguments(task);
                jobs.push(Job { code, words: first_word..self.words.len(), blocks });
            }
        }
        if jobs.is_empty() {
            return Ok(());
        }
        self.launches += 1;
        // SAFETY: the code was generated for these tasks, and their tensors have been checked against the plan.
        let faults = unsafe { run_jobs(self.host, &jobs, &self.words, self.sizes[launch.elements]) };
        match Fault::ALL.iter().find(|fault| faults & fault.bit() != 0) {
            Some(&fault) => Err(Error::Fault(launch.location.clone(), fault)),
            None => Ok(()),
        }
    }

    fn launch_cuda(
        &mut self,
        launch: &Launch,
        kernel: &CudaKernel,
        table: Option<TableLayout>,
        stream: Stream,
    ) -> Result<()> {
        let mut remaining = &launch.tasks[..];
        while let Some(blocks) = self.next_grid(&mut remaining, table)? {
            self.launches += 1;
            // SAFETY: the code was generated for these tasks, their tensors have been checked against the plan, and
            // the host vouches for the stream.
            unsafe { kernel.launch(stream, blocks, &mut self.words) }?;
        }
        Ok(())
    }

    /// Takes as many tasks as one GPU launch serves, leaves its arguments in `words`, and returns its blocks.
    pub(super) fn next_grid(&mut self, remaining: &mut &[Task], table: Option<TableLayout>) -> Result<Option<u32>> {
        let (mut rows, mut total) = (0, 0);
        self.words.clear();
        while let Some((task, later)) = remaining.split_first() {
            let blocks = self.sizes[task.blocks];
            if blocks > MAX_BLOCKS {
                return Err(Error::invalid(format!("a kernel needs {blocks} blocks, more than a GPU can launch")));
            }
            if rows == table.map_or(1, |table| table.capacity) || total + blocks > MAX_BLOCKS {
                break;
            }
            *remaining = later;
            if blocks <= 0 {
                continue;
            }
            if let Some(table) = table {
                self.words.resize(rows * table.row_words, 0);
                self.words.push(total as u64 | (task.body as u64) << 32);
            }
            self.push_arguments(task);
            (rows, total) = (rows + 1, total + blocks);
        }
        if let Some(table) = table {
            self.words.resize(table.capacity * table.row_words, 0);
            self.words.chunks_mut(table.row_words).skip(rows).for_each(|unused| unused[0] = MAX_BLOCKS as u64);
        }
        Ok((rows > 0).then_some(total as u32))
    }

    fn push_arguments(&mut self, task: &Task) {
        self.words.reserve(task.pointers.len() + task.sizes.len());
        for &pointer in &task.pointers {
            self.words.push(self.address(pointer));
        }
        self.words.extend(self.sizes.of(&task.sizes).map(|size| size as u64));
    }

    fn stream(&mut self, ordinal: u8) -> Result<Stream, H::Error> {
        if let Some(&(_, stream)) = self.streams.iter().find(|(own, _)| *own == ordinal) {
            return Ok(stream);
        }
        let stream = self.host.stream(ordinal)?;
        self.streams.push((ordinal, stream));
        Ok(stream)
    }
}
