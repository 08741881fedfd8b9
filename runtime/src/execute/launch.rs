//! The steps that run generated code.

use std::sync::Arc;

use primfuse_dialects::TableLayout;
use primfuse_dialects::plan::{Launch, Task};

use super::{Frame, malformed};
use crate::cpu::run_jobs;
use crate::cuda::{CudaKernel, Stream};
use crate::kernel::Code;
use crate::launch::{self, Arguments, Member};
use crate::{Host, Kernel, Result};

impl<H: Host> Arguments<Task> for Frame<'_, H> {
    fn member(&self, task: &Task) -> Member {
        Member { blocks: self.sizes[task.blocks], body: task.body }
    }

    fn push(&self, task: &Task, words: &mut Vec<u64>) {
        words.extend(task.pointers.iter().map(|&pointer| self.address(pointer)));
        words.extend(self.sizes.of(&task.sizes).map(|size| size as u64));
    }
}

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
        let mut words = std::mem::take(&mut self.words);
        let jobs = launch::jobs(self, &launch.tasks, &mut words, |task| match &kernels[task.entry].0 {
            Code::Native(code) => Ok(code),
            Code::Cuda(_) => Err(malformed()),
        });
        self.words = words;
        let jobs = jobs?;
        if jobs.is_empty() {
            return Ok(());
        }
        self.launches += 1;
        // SAFETY: the code was generated for these tasks, and their tensors have been checked against the plan.
        unsafe { run_jobs(self.host, &jobs, &self.words, self.sizes[launch.elements]) }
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
        let mut words = std::mem::take(&mut self.words);
        let blocks = launch::next_grid(self, remaining, table, &mut words);
        self.words = words;
        blocks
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
