//! One call of a loaded program.

use std::sync::{Arc, PoisonError};

use primfuse_dialects::plan::{BUFFER_ALIGNMENT, Step};
use primfuse_dialects::{DType, Device, Plan};

use super::loaded::Memory;
use super::manifest::Variant;
use super::{FileError, LoadedProgram, container};
use crate::cuda::{self, Chain, Stream};
use crate::execute::{GpuLoan, Loan, Sizes, run_standalone};
use crate::{DefaultHost, Dims, Error, Geometry, Host, Kernel, Refusal, Result};

/// What GPU kernels assume of every input and output, in bytes.
const KERNEL_ALIGNMENT: usize = 16;

/// Fewer launches cost no more than a graph does.
const MIN_REPLAYED_LAUNCHES: usize = 8;

/// A [`LoadedProgram`] for inputs of given shapes. It may be run any number of times, and by several threads at once.
pub struct PreparedCall<'p> {
    program: &'p LoadedProgram,
    plan: &'p Plan,
    /// One for each of the plan's entries.
    kernels: Vec<Arc<Kernel>>,
    sizes: Sizes<'static>,
    outputs: Vec<Geometry>,
}

impl<'p> PreparedCall<'p> {
    pub(super) fn new(program: &'p LoadedProgram, inputs: &[(DType, &[i64])]) -> Result<Self> {
        let manifest = program.manifest();
        let dimensions = manifest.bind(inputs)?;
        let conditions = Sizes::evaluate(&manifest.sizes, &dimensions);
        if let Some(broken) = manifest.conditions.iter().find(|condition| conditions[condition.size] < 0) {
            return Err(manifest.out_of_range(&broken.text, &dimensions).into());
        }
        let chosen = program.shared.chooser.choose(&dimensions);
        let chosen = chosen.ok_or_else(|| manifest.out_of_range("other sizes", &dimensions))?;
        let Variant { entries, plan } = &program.build().variants[chosen];
        let sizes = Sizes::evaluate(&plan.sizes, &dimensions);
        if sizes.overflow().is_some() {
            return Err(manifest.out_of_range("sizes that fit in 64 bits", &dimensions).into());
        }
        if sizes.first_negative(&plan.bounds).is_some() {
            return Err(Error::invalid("at these sizes, a view lies outside its tensor"));
        }
        if plan.output_shapes.iter().flatten().chain(&plan.scratch_bytes).any(|&id| sizes[id] < 0) {
            return Err(FileError::malformed("a buffer has a negative size").into());
        }
        // Now, so that running cannot fail half-way for want of a kernel, and can be captured in a CUDA graph.
        let kernels = entries.iter().map(|&entry| program.kernel(entry)).collect::<Result<_>>()?;
        let outputs = manifest.outputs.iter().zip(&plan.output_shapes).map(|(spec, shape)| {
            Geometry::contiguous(spec.dtype, program.device(), &sizes.of(shape).collect::<Dims>())
        });
        Ok(Self { program, plan, kernels, outputs: outputs.collect(), sizes })
    }

    /// The tensors that the caller has to provide for the results.
    pub fn outputs(&self) -> &[Geometry] {
        &self.outputs
    }

    /// How many GPU launches or CPU regions of generated code one run takes. Matrix products are not among them, and
    /// the body of a branch or a loop counts once.
    pub fn launches(&self) -> usize {
        self.plan.steps.iter().map(|step| step.count(|step| matches!(step, Step::Launch(_)))).sum()
    }

    /// Runs on the tensors at these addresses.
    ///
    /// On a GPU, this queues the work on `stream` and returns, and each address must be a multiple of 16. The CPU
    /// ignores `stream`, and uses rayon's current pool.
    ///
    /// # Safety
    ///
    /// Each address must be that of a row-major tensor of the prepared dtype and shape on the program's device, which
    /// stays valid until the work is done. An output must overlap nothing else. `stream` must belong to the GPU's
    /// primary context.
    pub unsafe fn run(&self, inputs: &[u64], outputs: &[u64], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.in_turn(stream, || self.walk(&mut DefaultHost::default(), inputs, outputs, stream)) }
    }

    /// As [`run`](Self::run), with the threads or the current stream of another framework.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub unsafe fn run_in<H: Host>(&self, host: &mut H, inputs: &[u64], outputs: &[u64]) -> Result<(), H::Error> {
        let stream = match self.program.device() {
            Device::Cpu => Stream::DEFAULT,
            Device::Cuda(ordinal) => host.stream(ordinal)?,
        };
        // SAFETY: the caller vouches for the addresses, and the host for its stream.
        unsafe { self.in_turn(stream, || self.walk(host, inputs, outputs, stream)) }
    }

    /// Runs `call` once the state is its own. On a GPU, `stream` must be the one that it queues its work on.
    unsafe fn in_turn<E: From<Error>>(&self, stream: Stream, call: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        match &self.program.state {
            // SAFETY: the caller vouches for the stream.
            Some(state) => unsafe { state.in_turn(stream, call) }?,
            None => call(),
        }
    }

    /// Finds scratch memory and walks the steps, under the conditions of [`run`](Self::run).
    unsafe fn walk<H: Host>(
        &self,
        host: &mut H,
        inputs: &[u64],
        outputs: &[u64],
        stream: Stream,
    ) -> Result<(), H::Error> {
        self.check_addresses(inputs, outputs)?;
        let (bytes, shared) = (self.scratch_bytes(), &self.program.shared);
        let state = self.program.state.as_ref().map_or(&[][..], |state| &state.addresses);
        let loan = |scratch, gpu| Loan { inputs, outputs, weights: &shared.weights, state, scratch, gpu, chain: None };
        // SAFETY: the caller vouches for the addresses and the stream, and only this call has the scratch memory.
        let mut walk = |scratch, gpu| unsafe { self.run_steps(loan(scratch, gpu), host) };
        match &shared.memory {
            Memory::Host(spare) => {
                let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
                let reused = spare().pop().filter(|memory| memory.len() >= bytes);
                let mut memory = reused.map_or_else(|| container::pages(bytes), Ok)?;
                let outcome = walk(memory.as_mut_ptr() as u64, None);
                spare().push(memory);
                outcome
            }
            Memory::Gpu { ordinal, pool, replays, .. } => {
                let mut outcome = Ok(());
                // SAFETY: the caller vouches for the stream, and the key has all that the launches depend on.
                let lent = unsafe {
                    pool.lend(bytes + BUFFER_ALIGNMENT + cuda::WORKSPACE_BYTES, stream, |address| {
                        let workspace = address.next_multiple_of(BUFFER_ALIGNMENT as u64);
                        let gpu = Some(GpuLoan { ordinal: *ordinal, stream, workspace });
                        let scratch = workspace + cuda::WORKSPACE_BYTES as u64;
                        let record = |chain: &mut Chain| {
                            let loan = Loan { chain: Some(chain), ..loan(scratch, gpu) };
                            self.run_steps(loan, &mut DefaultHost::default()).ok()
                        };
                        let key = self.replay_key(&[inputs, outputs, state, &[scratch]]);
                        let replayed = key.map_or(Ok(false), |key| replays.replay(key, (*ordinal, stream), record));
                        outcome = match replayed {
                            Ok(false) => walk(scratch, gpu),
                            done => done.map(drop).map_err(Into::into),
                        };
                    })
                };
                outcome.and(lent.map_err(Into::into))
            }
        }
    }

    /// `loan` must have this call's memory.
    unsafe fn run_steps<H: Host>(&self, loan: Loan, host: &mut H) -> Result<(), H::Error> {
        // SAFETY: the plan was validated when it was read, and whoever loaded it vouched for its steps.
        unsafe { run_standalone(self.plan, &self.kernels, &self.sizes, loan, host) }
    }

    /// What tells this call from others, if it is nothing but several launches.
    fn replay_key(&self, addresses: &[&[u64]]) -> Option<Vec<u64>> {
        let steps = &self.plan.steps;
        let suits = steps.len() >= MIN_REPLAYED_LAUNCHES && steps.iter().all(|step| matches!(step, Step::Launch(_)));
        // The sizes choose the plan.
        suits.then(|| self.sizes.symbols.iter().map(|&size| size as u64).chain(addresses.concat()).collect())
    }

    fn check_addresses(&self, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        let manifest = self.program.manifest();
        if inputs.len() != manifest.inputs.len() {
            return Err(Refusal::Count { expected: manifest.inputs.len(), found: inputs.len() }.into());
        }
        if outputs.len() != self.outputs.len() {
            return Err(Error::invalid(format!(
                "the program has {} outputs, not {}",
                self.outputs.len(),
                outputs.len()
            )));
        }
        let check = |address: u64, dtype: DType, name: &dyn Fn() -> String| {
            let alignment = if self.program.device() == Device::Cpu { dtype.size() } else { KERNEL_ALIGNMENT };
            let misaligned = || Error::invalid(format!("{} must be aligned to {alignment} bytes", name()));
            if address.is_multiple_of(alignment as u64) { Ok(()) } else { Err(misaligned()) }
        };
        for (&address, spec) in inputs.iter().zip(&manifest.inputs) {
            check(address, spec.dtype, &|| format!("input `{}`", spec.name))?;
        }
        let mut outputs = outputs.iter().zip(&self.outputs).enumerate();
        outputs.try_for_each(|(at, (&address, output))| check(address, output.dtype, &|| format!("output {at}")))
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes.map_or(0, |id| self.sizes[id] as usize)
    }
}
