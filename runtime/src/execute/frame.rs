//! The state of one call, and the walk over its plan's steps.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use primfuse_dialects::plan::{Body, Buffer, Pointer, Region, SizeId, Slot, SlotId, Step};
use primfuse_dialects::{Device, Plan};
use smallvec::SmallVec;

use super::product::Workspace;
use super::{Sizes, malformed};
use crate::cpu::prefer_huge_pages;
use crate::cuda::{self, Chain, Stream};
use crate::{Error, Geometry, Host, Kernel, Result};

/// The address of each [`Region`] that is lent to a call.
#[derive(Default)]
pub(crate) struct Loan<'a> {
    pub inputs: &'a [u64],
    pub outputs: &'a [u64],
    pub weights: &'a [u64],
    pub state: &'a [u64],
    pub scratch: u64,
    /// Present if that memory is a GPU's.
    pub gpu: Option<GpuLoan>,
    /// If present, launches are added to it instead of being queued.
    pub chain: Option<&'a mut Chain>,
}

/// What a call on a GPU is lent beside its tensors.
#[derive(Clone, Copy)]
pub(crate) struct GpuLoan {
    pub ordinal: u8,
    pub stream: Stream,
    /// The address of [`WORKSPACE_BYTES`](crate::cuda::WORKSPACE_BYTES) for products.
    pub workspace: u64,
}

pub(super) struct Frame<'a, H: Host> {
    pub plan: &'a Plan,
    /// One for each entry.
    pub kernels: &'a [Arc<Kernel>],
    pub host: &'a mut H,
    /// Borrowed if they were all evaluated ahead of the call.
    pub sizes: Cow<'a, Sizes<'a>>,
    pub loan: Loan<'a>,
    /// For each slot, the host's object while it is needed.
    pub objects: Vec<Option<H::Object>>,
    /// For each slot that steps point into, the address of its first element.
    pub addresses: Vec<u64>,
    streams: SmallVec<[(u8, Stream); 1]>,
    pub workspaces: Vec<Workspace<H::Object>>,
    pub launches: usize,
    #[cfg(feature = "interpreters")]
    pub is_simulated: bool,
    #[cfg(feature = "interpreters")]
    pub simulation: crate::simulate::Simulation,
    /// Room for a launch's arguments.
    pub words: Vec<u64>,
    /// Room for an opaque op's results.
    results: Vec<H::Object>,
}

impl<'a, H: Host> Frame<'a, H> {
    pub(super) fn new(plan: &'a Plan, kernels: &'a [Arc<Kernel>], sizes: Cow<'a, Sizes<'a>>, host: &'a mut H) -> Self {
        Self {
            plan,
            kernels,
            host,
            sizes,
            loan: Loan::default(),
            objects: Vec::new(),
            addresses: vec![0; plan.slots.len()],
            streams: SmallVec::new(),
            workspaces: Vec::new(),
            launches: 0,
            #[cfg(feature = "interpreters")]
            is_simulated: false,
            #[cfg(feature = "interpreters")]
            simulation: Default::default(),
            words: Vec::new(),
            results: Vec::new(),
        }
    }

    pub(super) fn walk(&mut self, steps: &[Step]) -> Result<(), H::Error> {
        for step in steps {
            if step.is_work() {
                self.host.check_interrupt()?;
                self.host.begin(step)?;
            }
            #[cfg(feature = "interpreters")]
            if self.is_simulated {
                self.simulate(step)?;
                continue;
            }
            self.step(step)?;
        }
        Ok(())
    }

    pub(super) fn step(&mut self, step: &Step) -> Result<(), H::Error> {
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
            Step::Product(ref product) => self.multiply(product)?,
            Step::Body(ref body) => self.run_body(body)?,
            Step::Call(index) => self.call(index)?,
            Step::Capture { from, bytes, symbol, ref guards } => {
                let mut bits = [0; 8];
                let element = &mut bits[..bytes];
                // SAFETY: the plan captures one element of a live host tensor.
                unsafe { element.as_mut_ptr().copy_from_nonoverlapping(self.address(from) as *const u8, bytes) };
                self.sizes.to_mut().bind(symbol, i64::from_le_bytes(bits));
                self.check_guards(guards).map_err(Error::from)?;
                self.check_overflow()?;
            }
            Step::Free(slot) => self.objects[slot] = None,
        }
        Ok(())
    }

    fn run_body(&mut self, Body { flag, repeats, steps }: &Body) -> Result<(), H::Error> {
        while self.is_set(*flag)? {
            self.walk(steps)?;
            if !repeats {
                break;
            }
            self.host.check_interrupt()?;
        }
        Ok(())
    }

    fn is_set(&self, flag: Pointer) -> Result<bool> {
        // SAFETY: the plan points at a boolean in the lent memory, and the lender vouches for the stream.
        unsafe {
            match self.loan.gpu {
                Some(GpuLoan { ordinal, stream, .. }) => cuda::read_flag(ordinal, self.address(flag), stream),
                None => Ok((self.address(flag) as *const u8).read() != 0),
            }
        }
    }

    pub(super) fn allocate(&mut self, slot: SlotId) -> Result<(), H::Error> {
        let buffer = self.buffer(slot)?;
        let geometry = self.geometry(buffer);
        let (tensor, address) = self.host.allocate(&geometry)?;
        if geometry.device == Device::Cpu {
            prefer_huge_pages(address, (geometry.span() as u64).saturating_mul(geometry.dtype.size() as u64));
        }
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

    pub(super) fn stream(&mut self, ordinal: u8) -> Result<Stream, H::Error> {
        if let Some(gpu) = self.loan.gpu {
            return Ok(gpu.stream);
        }
        if let Some(&(_, stream)) = self.streams.iter().find(|(own, _)| *own == ordinal) {
            return Ok(stream);
        }
        let stream = self.host.stream(ordinal)?;
        self.streams.push((ordinal, stream));
        Ok(stream)
    }

    pub(super) fn buffer(&self, slot: SlotId) -> Result<&'a Buffer> {
        if let Slot::Tensor(buffer) = &self.plan.slots[slot] { Ok(buffer) } else { Err(malformed()) }
    }

    pub(super) fn geometry(&self, buffer: &Buffer) -> Geometry {
        let (shape, strides) = (self.sizes.of(&buffer.shape).collect(), self.sizes.of(&buffer.strides).collect());
        Geometry { dtype: buffer.ty.dtype, device: buffer.ty.device, shape, strides }
    }

    pub(super) fn address(&self, Pointer { region, offset }: Pointer) -> u64 {
        let start = match region {
            Region::Slot(slot) => self.addresses[slot],
            Region::Input(position) => self.loan.inputs[position],
            Region::Output(position) => self.loan.outputs[position],
            Region::Weight(position) => self.loan.weights[position],
            Region::State(position) => self.loan.state[position],
            Region::Scratch => self.loan.scratch,
        };
        start.wrapping_add_signed(self.sizes[offset])
    }

    /// The addresses that the tensor in `slot` and its views cover.
    pub(super) fn reach(&self, slot: SlotId, buffer: &Buffer) -> Range<u64> {
        let at = |elements: SizeId| {
            self.addresses[slot]
                .saturating_add_signed(self.sizes[elements].saturating_mul(buffer.ty.dtype.size() as i64))
        };
        at(buffer.reach.start)..at(buffer.reach.end)
    }
}

pub(super) fn object<T>(objects: &[Option<T>], slot: SlotId) -> Result<&T> {
    objects[slot].as_ref().ok_or_else(malformed)
}
