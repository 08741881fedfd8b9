//! The step that runs generated code.

use primfuse_dialects::plan::Launch;

use super::Frame;
use crate::cpu::run_jobs;
use crate::cuda::{CudaKernel, Stream};
use crate::kernel::Code;
use crate::{Host, Result};

impl<H: Host> Frame<'_, H> {
    pub(super) fn launch(&mut self, launch: &Launch) -> Result<(), H::Error> {
        let launched = match &self.kernels[launch.invocations[0].entry].0 {
            Code::Native(_) => self.launch_native(launch),
            Code::Cuda(kernel) => {
                let stream = self.stream(kernel.ordinal)?;
                self.launch_cuda(launch, kernel, stream)
            }
        };
        Ok(launched.map_err(|error| error.at(&launch.location))?)
    }

    fn launch_native(&mut self, launch: &Launch) -> Result<()> {
        let jobs = self.jobs(&launch.invocations)?;
        if jobs.is_empty() {
            return Ok(());
        }
        self.launches += 1;
        // SAFETY: the code was generated for these invocations, and their tensors have been checked against the plan.
        unsafe { run_jobs(self.host, &jobs, &self.words, self.sizes[launch.elements]) }
    }

    fn launch_cuda(&mut self, launch: &Launch, kernel: &CudaKernel, stream: Stream) -> Result<()> {
        let mut remaining = &launch.invocations[..];
        while let Some(blocks) = self.next_grid(&mut remaining, kernel.table())? {
            self.launches += 1;
            // SAFETY: the code was generated for these invocations, their tensors have been checked against the plan,
            // and the host or the lender vouches for the stream.
            unsafe {
                match &mut self.loan.chain {
                    Some(chain) => chain.add(kernel, blocks, &mut self.words),
                    None => kernel.launch(stream, blocks, &mut self.words),
                }
            }?;
        }
        Ok(())
    }
}
