//! One call of a loaded program.

use std::sync::PoisonError;

use primfuse_dialects::{DType, Device, Location};

use super::loaded::{GPU_ALIGNMENT, Memory};
use super::manifest::{Factor, Launch, Pointer, Product, Region, Step, Task, Variant};
use super::{FileError, LoadedProgram, container};
use crate::cpu::run_jobs;
use crate::cuda::{self, Stream};
use crate::kernel::Code;
use crate::launch::{self, Arguments, Member};
use crate::matmul::{self, Matmul};
use crate::{DefaultHost, Error, Geometry, Host, Refusal, Result};

/// What GPU kernels assume of every input and output, in bytes.
const KERNEL_ALIGNMENT: usize = 16;

/// A program with less scratch memory than this is over before another thread could take it up.
const MIN_POOLED_BYTES: usize = 64 << 10;

/// A [`LoadedProgram`] for inputs of given shapes. It may be run any number of times, and by several threads at once.
pub struct PreparedCall<'p> {
    program: &'p LoadedProgram,
    variant: &'p Variant,
    sizes: Vec<i64>,
    outputs: Vec<Geometry>,
}

impl<'p> PreparedCall<'p> {
    pub(super) fn new(program: &'p LoadedProgram, inputs: &[(DType, &[i64])]) -> Result<Self> {
        let manifest = program.manifest();
        let dimensions = manifest.bind(inputs)?;
        let sizes = manifest.evaluate(&dimensions);
        let hold = |ids: &[usize]| ids.iter().all(|&id| sizes[id] >= 0);
        if let Some(broken) = manifest.conditions.iter().find(|condition| !hold(&[condition.size])) {
            return Err(manifest.out_of_range(&broken.text, &dimensions).into());
        }
        let variant = program.build().variants.iter().find(|variant| hold(&variant.guards));
        let variant = variant.ok_or_else(|| manifest.out_of_range("other sizes", &dimensions))?;
        if !hold(&variant.bounds) {
            return Err(Error::invalid("at these sizes, a view lies outside its tensor"));
        }
        if !hold(&[variant.scratch_bytes]) || !variant.outputs.iter().all(|shape| hold(shape)) {
            return Err(FileError::malformed("a buffer has a negative size").into());
        }
        // Now, so that running cannot fail half-way for want of a kernel, and can be captured in a CUDA graph.
        for step in &variant.steps {
            if let Step::Launch(launch) = step {
                launch.tasks.iter().try_for_each(|task| program.kernel(task.kernel).map(drop))?;
            }
        }
        let outputs = manifest.outputs.iter().zip(&variant.outputs).map(|(spec, shape)| {
            let shape: Vec<i64> = shape.iter().map(|&id| sizes[id]).collect();
            Geometry::contiguous(spec.dtype, program.device(), &shape)
        });
        Ok(Self { program, variant, outputs: outputs.collect(), sizes })
    }

    /// The tensors that the caller has to provide for the results.
    pub fn outputs(&self) -> &[Geometry] {
        &self.outputs
    }

    /// How many GPU launches or CPU regions of generated code one run takes. Matrix products are not among them.
    pub fn launches(&self) -> usize {
        self.variant.steps.iter().filter(|step| matches!(step, Step::Launch(_))).count()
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
        let on_cpu = || unsafe { self.run_on(&mut DefaultHost::default(), inputs, outputs, Stream::DEFAULT) };
        match self.program.device() {
            // Threads inside the pool spin between steps, where one outside it would sleep at each.
            Device::Cpu if self.scratch_bytes() >= MIN_POOLED_BYTES => rayon::scope(|_| on_cpu()),
            Device::Cpu => on_cpu(),
            // SAFETY: the caller's promise is the same.
            Device::Cuda(_) => unsafe { self.run_on(&mut DefaultHost::default(), inputs, outputs, stream) },
        }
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
        unsafe { self.run_on(host, inputs, outputs, stream) }
    }

    /// Finds scratch memory and walks the steps, under the conditions of [`run`](Self::run).
    unsafe fn run_on<H: Host>(
        &self,
        host: &mut H,
        inputs: &[u64],
        outputs: &[u64],
        stream: Stream,
    ) -> Result<(), H::Error> {
        self.check_addresses(inputs, outputs)?;
        let (bytes, frame) = (self.scratch_bytes(), |scratch| Frame { call: self, inputs, outputs, scratch });
        match &self.program.memory {
            Memory::Host(spare) => {
                let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
                let reused = spare().pop().filter(|memory| memory.len() >= bytes);
                let mut memory = reused.map_or_else(|| container::pages(bytes), Ok)?;
                // SAFETY: the caller vouches for the addresses, and only this call has the scratch memory.
                let outcome = unsafe { frame(memory.as_mut_ptr() as u64).run_on_cpu(host) };
                spare().push(memory);
                outcome
            }
            Memory::Gpu { ordinal, pool, .. } => {
                let mut outcome = Ok(());
                // SAFETY: the caller vouches for the addresses and the stream, and the scratch memory is this call's.
                let lent = unsafe {
                    pool.lend(bytes + GPU_ALIGNMENT + cuda::WORKSPACE_BYTES, stream, |address| {
                        let workspace = address.next_multiple_of(GPU_ALIGNMENT as u64);
                        let frame = frame(workspace + cuda::WORKSPACE_BYTES as u64);
                        outcome = frame.run_on_gpu(host, *ordinal, stream, workspace);
                        Ok(())
                    })
                };
                outcome.and(lent.map_err(Into::into))
            }
        }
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
        self.sizes[self.variant.scratch_bytes] as usize
    }
}

/// A prepared call with all its addresses.
struct Frame<'a> {
    call: &'a PreparedCall<'a>,
    inputs: &'a [u64],
    outputs: &'a [u64],
    scratch: u64,
}

impl Frame<'_> {
    /// The addresses must be valid for the call.
    unsafe fn run_on_cpu<H: Host>(&self, host: &mut H) -> Result<(), H::Error> {
        let mut words = Vec::new();
        let code = |task: &Task| match self.call.program.kernel(task.kernel)? {
            Code::Native(code) => Ok(code),
            Code::Cuda(_) => Err(wrong_code()),
        };
        self.each_step(host, |host, step| match step {
            Step::Launch(launch) => {
                let jobs = launch::jobs(self, &launch.tasks, &mut words, code)?;
                // SAFETY: whoever loaded the file vouched that its steps stay inside the tensors of such a call.
                let outcome = unsafe { run_jobs(host, &jobs, &words, self.call.sizes[launch.elements]) };
                outcome.map_err(|error| error.at(&self.location(launch)))
            }
            Step::Product(product) => {
                // SAFETY: as for a launch.
                unsafe { matmul::multiply_on_cpu(host, &self.matmul(product)) };
                Ok(())
            }
        })
    }

    /// The addresses, the stream and the workspace must be valid for the call on this GPU.
    unsafe fn run_on_gpu<H: Host>(
        &self,
        host: &mut H,
        ordinal: u8,
        stream: Stream,
        workspace: u64,
    ) -> Result<(), H::Error> {
        let (program, mut words) = (self.call.program, Vec::new());
        self.each_step(host, |_, step| match step {
            Step::Launch(launch) => {
                let (position, mut remaining) = (launch.tasks[0].kernel, &launch.tasks[..]);
                let Code::Cuda(kernel) = program.kernel(position)? else { return Err(wrong_code()) };
                let table = program.build().kernels[position].block_shape().table;
                while let Some(blocks) = launch::next_grid(self, &mut remaining, table, &mut words)? {
                    // SAFETY: whoever loaded the file vouched that its steps stay inside the tensors of such a call.
                    unsafe { kernel.launch(stream, blocks, &mut words) }?;
                }
                Ok(())
            }
            // SAFETY: as for a launch.
            Step::Product(product) => unsafe { cuda::multiply(ordinal, stream, &self.matmul(product), workspace) },
        })
    }

    fn each_step<H: Host>(
        &self,
        host: &mut H,
        mut run: impl FnMut(&mut H, &Step) -> Result<()>,
    ) -> Result<(), H::Error> {
        self.call.variant.steps.iter().try_for_each(|step| {
            host.check_interrupt()?;
            Ok(run(host, step)?)
        })
    }

    fn matmul(&self, product: &Product) -> Matmul {
        let sizes = &self.call.sizes;
        let [left, right] = [&product.left, &product.right].map(|&Factor(pointer, strides)| {
            let [batch_stride, row_stride, column_stride] = strides.map(|id| sizes[id]);
            matmul::Factor { address: self.address(pointer), batch_stride, row_stride, column_stride }
        });
        let [batch, rows, columns, depth] = product.extents.map(|id| sizes[id]);
        let (dtype, result_dtype, result) = (product.dtype, product.result_dtype, self.address(product.result));
        Matmul { dtype, result_dtype, batch, rows, columns, depth, left, right, result }
    }

    fn address(&self, Pointer(region, offset): Pointer) -> u64 {
        let start = match region {
            Region::Input(position) => self.inputs[position],
            Region::Output(position) => self.outputs[position],
            Region::Weight(position) => self.call.program.weights[position],
            Region::Scratch => self.scratch,
        };
        start.wrapping_add_signed(self.call.sizes[offset])
    }

    fn location(&self, launch: &Launch) -> Location {
        let file = launch.location.map(|at| self.call.program.manifest().locations[at].as_str().into());
        Location { file, ..Location::default() }
    }
}

impl Arguments<Task> for Frame<'_> {
    fn member(&self, task: &Task) -> Member {
        Member { blocks: self.call.sizes[task.blocks], body: task.body }
    }

    fn push(&self, task: &Task, words: &mut Vec<u64>) {
        words.extend(task.pointers.iter().map(|&pointer| self.address(pointer)));
        words.extend(task.sizes.iter().map(|&id| self.call.sizes[id] as u64));
    }
}

fn wrong_code() -> Error {
    Error::invalid("a kernel was loaded for another device")
}
