//! Walking a plan.

mod check;
mod launch;
mod simulated;
mod sizes;

use std::ops::Range;
use std::sync::Arc;

use primfuse_dialects::plan::{Buffer, Pointer, SizeId, Slot, SlotId, Step};
use primfuse_dialects::{Device, Plan};
use smallvec::SmallVec;

use self::sizes::{Formulas, Sizes};
use crate::cuda::Stream;
use crate::simulate::Simulation;
use crate::{Argument, DefaultHost, Error, Geometry, Host, Kernel, Refusal, Result};

/// A plan with its code. Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    formulas: Formulas,
    /// One for each entry, or `None` to run in the simulator.
    kernels: Option<Vec<Arc<Kernel>>>,
}

/// How a call ended, short of an error.
#[derive(Debug)]
pub enum Outcome<T> {
    /// The program ran. Its GPU kernels may still be in their stream.
    Done {
        /// What it returned.
        outputs: Vec<T>,
        /// How many GPU launches and CPU regions that took.
        launches: usize,
    },
    /// The program cannot take these inputs, and has left them as they were.
    Refused(Refusal),
}

impl Executable {
    /// Joins a plan with one kernel for each of its entries.
    ///
    /// # Safety
    ///
    /// The kernels run unchecked. Each must have been generated for its entry, and must stay inside the tensors that
    /// the plan gives it, as those that the scheduler makes do.
    pub unsafe fn new(plan: Plan, kernels: Vec<Arc<Kernel>>) -> Result<Self> {
        if kernels.len() != plan.entries.len() {
            return Err(Error::invalid(format!(
                "the plan needs {} kernels, not {}",
                plan.entries.len(),
                kernels.len()
            )));
        }
        Ok(Self { formulas: Formulas::new(&plan)?, plan, kernels: Some(kernels) })
    }

    /// Runs the plan's kernels in the simulator, whichever machine they were scheduled for, on host tensors.
    ///
    /// An access that is out of bounds, misaligned, of unwritten memory or part of a race is an [`Error::Hazard`], and
    /// so is a barrier or exchange that only some of its threads reach.
    pub fn simulated(plan: Plan) -> Result<Self> {
        if let Some(placed) = plan.entries.iter().find(|placed| placed.device != Device::Cpu) {
            return Err(Error::invalid(format!("the simulator needs tensors on the CPU, not on {}", placed.device)));
        }
        Ok(Self { formulas: Formulas::new(&plan)?, plan, kernels: None })
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Runs the program. Unless it is refused, this empties `inputs`, so that each can be freed after its last use.
    pub fn run<H: Host>(&self, host: &mut H, inputs: &mut Vec<H::Object>) -> Result<Outcome<H::Object>, H::Error> {
        let mut frame = Frame::new(self, host);
        if let Err(refusal) = frame.admit(inputs)? {
            return Ok(Outcome::Refused(refusal));
        }
        frame.objects.reserve_exact(self.plan.slots.len());
        frame.objects.extend(inputs.drain(..).map(Some));
        frame.objects.resize(self.plan.slots.len(), None);
        for step in &self.plan.steps {
            if matches!(step, Step::Launch(_) | Step::Call(_)) {
                frame.host.check_interrupt()?;
            }
            frame.step(step)?;
            if self.kernels.is_none() {
                frame.observe(step)?;
            }
        }
        let outputs = self.plan.outputs.iter().map(|&slot| object(&frame.objects, slot).cloned());
        Ok(Outcome::Done { outputs: outputs.collect::<Result<_>>()?, launches: frame.launches })
    }

    /// Runs the program on the [`DefaultHost`], with a refusal as an error.
    pub fn call(&self, inputs: &[Argument]) -> Result<Vec<Argument>> {
        match self.run(&mut DefaultHost::default(), &mut inputs.to_vec())? {
            Outcome::Done { outputs, .. } => Ok(outputs),
            Outcome::Refused(refusal) => Err(refusal.into()),
        }
    }
}

/// The state of one call.
struct Frame<'a, H: Host> {
    executable: &'a Executable,
    plan: &'a Plan,
    host: &'a mut H,
    sizes: Sizes<'a>,
    /// For each slot, the host's object while it is needed.
    objects: Vec<Option<H::Object>>,
    /// For each slot that kernels use, the address of its first element.
    addresses: Vec<u64>,
    streams: SmallVec<[(u8, Stream); 1]>,
    launches: usize,
    simulation: Simulation,
    /// Scratch space for a launch's arguments.
    words: Vec<u64>,
    /// Scratch space for an opaque op's results.
    results: Vec<H::Object>,
}

impl<'a, H: Host> Frame<'a, H> {
    fn new(executable: &'a Executable, host: &'a mut H) -> Self {
        Self {
            executable,
            plan: &executable.plan,
            host,
            sizes: executable.formulas.start(),
            objects: Vec::new(),
            addresses: vec![0; executable.plan.slots.len()],
            streams: SmallVec::new(),
            launches: 0,
            simulation: Simulation::default(),
            words: Vec::new(),
            results: Vec::new(),
        }
    }

    fn step(&mut self, step: &Step) -> Result<(), H::Error> {
        match *step {
            Step::Allocate(slot) => self.allocate(slot)?,
            Step::View { slot, base, offset } => {
                let geometry = self.geometry(self.buffer(slot)?);
                self.objects[slot] =
                    Some(self.host.view(object(&self.objects, base)?, &geometry, self.sizes[offset])?);
            }
            Step::Size(slot) => {
                let Slot::Size(size) = self.plan.slots[slot] else { return Err(malformed().into()) };
                self.objects[slot] = Some(self.host.size(self.sizes[size])?);
            }
            Step::Launch(ref launch) => self.launch(launch)?,
            Step::Call(index) => self.call(index)?,
            Step::Capture { from, bytes, symbol, ref guards } => {
                let mut bits = [0; 8];
                let element = &mut bits[..bytes];
                // SAFETY: the plan captures one element of a live host tensor.
                unsafe { element.as_mut_ptr().copy_from_nonoverlapping(self.address(from) as *const u8, bytes) };
                self.sizes.bind(symbol, i64::from_le_bytes(bits));
                self.check_guards(guards).map_err(Error::from)?;
            }
            Step::Free(slot) => self.objects[slot] = None,
        }
        Ok(())
    }

    fn allocate(&mut self, slot: SlotId) -> Result<(), H::Error> {
        let buffer = self.buffer(slot)?;
        let (tensor, address) = self.host.allocate(&self.geometry(buffer))?;
        self.addresses[slot] = address;
        self.check_reach(slot, buffer, &tensor)?;
        self.objects[slot] = Some(tensor);
        Ok(())
    }

    fn call(&mut self, index: usize) -> Result<(), H::Error> {
        let call = &self.plan.calls[index];
        let operands = call.operands.iter().map(|&slot| object(&self.objects, slot).cloned());
        let operands: SmallVec<[H::Object; 8]> = operands.collect::<Result<_>>()?;
        let sizes: SmallVec<[i64; 8]> = call.sizes.iter().map(|&(_, size)| self.sizes[size]).collect();
        let mut results = std::mem::take(&mut self.results);
        self.host.call(index, call, &operands, &sizes, &mut results)?;
        call.call.complete_results(&operands, &mut results);
        self.receive(call, &mut results)?;
        self.results = results;
        Ok(())
    }

    fn buffer(&self, slot: SlotId) -> Result<&'a Buffer> {
        if let Slot::Tensor(buffer) = &self.plan.slots[slot] { Ok(buffer) } else { Err(malformed()) }
    }

    fn geometry(&self, buffer: &Buffer) -> Geometry {
        let (shape, strides) = (self.sizes.of(&buffer.shape).collect(), self.sizes.of(&buffer.strides).collect());
        Geometry { dtype: buffer.ty.dtype, device: buffer.ty.device, shape, strides }
    }

    fn address(&self, pointer: Pointer) -> u64 {
        self.addresses[pointer.slot].wrapping_add_signed(self.sizes[pointer.offset])
    }

    /// The addresses that the tensor in `slot` and its views cover.
    fn reach(&self, slot: SlotId, buffer: &Buffer) -> Range<u64> {
        let at = |elements: SizeId| {
            self.addresses[slot]
                .saturating_add_signed(self.sizes[elements].saturating_mul(buffer.ty.dtype.size() as i64))
        };
        at(buffer.reach.start)..at(buffer.reach.end)
    }
}

fn object<T>(objects: &[Option<T>], slot: SlotId) -> Result<&T> {
    objects[slot].as_ref().ok_or_else(malformed)
}

fn malformed() -> Error {
    Error::invalid("the plan is malformed")
}
