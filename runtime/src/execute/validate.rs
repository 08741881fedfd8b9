//! Checking that every position in a plan refers to something, so that no lookup of the walk can fail.
//!
//! Whether kernels stay inside the memory that they are given cannot be checked: that is taken on trust.

use primfuse_dialects::plan::{Binding, Launch, Product, Reference, Region, Size, SizeId, Slot, SlotId, Step};
use primfuse_dialects::{Device, Plan, TableLayout};

use crate::matmul::Matmul;

/// Fails with what is wrong.
pub(crate) type Checked = Result<(), &'static str>;

pub(crate) fn require(holds: bool, problem: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(problem) }
}

/// What a plan refers to outside itself.
pub(crate) struct Surroundings {
    pub symbols: usize,
    pub entries: Vec<EntryShape>,
    /// Present if calls are lent memory.
    pub lender: Option<Lender>,
}

/// What a launch must know of its entry.
pub(crate) struct EntryShape {
    pub for_gpu: bool,
    pub table: Option<TableLayout>,
}

/// What each call is lent, beside the outputs and the scratch memory that its plan asks for.
#[derive(Clone, Copy)]
pub(crate) struct Lender {
    pub inputs: usize,
    pub weights: usize,
    pub state: usize,
    pub on_gpu: bool,
}

pub(crate) fn validate(plan: &Plan, surroundings: &Surroundings) -> Checked {
    validate_sizes(&plan.sizes, surroundings.symbols)?;
    let validator = Validator { plan, surroundings };
    let needs_loan = plan.scratch_bytes.is_some() || !plan.output_shapes.is_empty() || !plan.bounds.is_empty();
    require(!needs_loan || surroundings.lender.is_some(), "it needs memory that nothing lends")?;
    validator.sizes(plan.bounds.iter().chain(plan.output_shapes.iter().flatten()).chain(&plan.scratch_bytes))?;
    validator.slots(&plan.outputs)?;
    validator.binding(&plan.binding)?;
    plan.steps.iter().try_for_each(|step| validator.step(step))
}

/// Checks a table over this many symbols.
pub(crate) fn validate_sizes(table: &[Size], symbols: usize) -> Checked {
    let is_known = |(id, &size): (SizeId, &Size)| match size {
        Size::Symbol(symbol) => symbol < symbols,
        _ => size.operands().all(|operand| operand < id),
    };
    require(table.iter().enumerate().all(is_known), "a size depends on one that is not known before it")
}

struct Validator<'a> {
    plan: &'a Plan,
    surroundings: &'a Surroundings,
}

impl Validator<'_> {
    fn step(&self, step: &Step) -> Checked {
        step.clone().references().into_iter().try_for_each(|reference| match reference {
            Reference::Slot(slot) => self.slots([&*slot]),
            Reference::Size(size) => self.sizes([&*size]),
            Reference::Entry(entry) => require(*entry < self.surroundings.entries.len(), "a kernel does not exist"),
            Reference::Pointer(pointer) => self.is_on_gpu(pointer.region).and(self.sizes([&pointer.offset])),
        })?;
        match *step {
            Step::Allocate(_) | Step::View { .. } | Step::Size(_) | Step::Free(_) => Ok(()),
            Step::Launch(ref launch) => self.launch(launch),
            Step::Product(ref product) => self.product(product),
            Step::Body(ref body) => {
                require(self.surroundings.lender.is_some(), "only a standalone plan may have a body")?;
                body.steps.iter().try_for_each(|step| self.step(step))
            }
            Step::Call(index) => {
                let call = self.plan.calls.get(index).ok_or("an opaque op does not exist")?;
                self.slots(call.operands.iter().chain(&call.results))?;
                self.sizes(call.sizes.iter().map(|(_, size)| size))?;
                self.binding(&call.binding)
            }
            Step::Capture { from, bytes, symbol, .. } => {
                require(symbol < self.plan.symbols.len(), "a capture has no symbol")?;
                require(bytes <= size_of::<i64>() && !self.is_on_gpu(from.region)?, "a capture cannot be read")
            }
        }
    }

    fn launch(&self, launch: &Launch) -> Checked {
        let first = launch.invocations.first().ok_or("a launch is empty")?;
        for invocation in &launch.invocations {
            let entry = &self.surroundings.entries[invocation.entry];
            let words = invocation.pointers.len() + invocation.sizes.len();
            require(entry.table.is_none_or(|table| words < table.row_words), "a launch does not fit its table")?;
            require(!entry.for_gpu || invocation.entry == first.entry, "a launch has several kernels")?;
        }
        Ok(())
    }

    fn product(&self, product: &Product) -> Checked {
        let on_gpu = self.is_on_gpu(product.result.region)?;
        let is_supported = Matmul::is_supported(product.dtype, product.result_dtype, on_gpu);
        require(is_supported, "a product has dtypes that its machine cannot multiply")
    }

    fn binding(&self, binding: &Binding) -> Checked {
        for solution in &binding.solutions {
            require(solution.symbol < self.plan.symbols.len(), "a symbol does not exist")?;
            self.slots([&solution.slot])?;
            self.sizes([&solution.scale, &solution.rest])?;
        }
        self.sizes(&binding.guards)
    }

    /// Where `region` lies, if it exists.
    fn is_on_gpu(&self, region: Region) -> Result<bool, &'static str> {
        let on_gpu = match (region, self.surroundings.lender) {
            (Region::Slot(slot), _) => match self.plan.slots.get(slot) {
                Some(Slot::Tensor(buffer)) => Some(buffer.ty.device != Device::Cpu),
                _ => None,
            },
            (_, None) => None,
            (Region::Input(at), Some(lender)) => (at < lender.inputs).then_some(lender.on_gpu),
            (Region::Output(at), Some(lender)) => (at < self.plan.output_shapes.len()).then_some(lender.on_gpu),
            (Region::Weight(at), Some(lender)) => (at < lender.weights).then_some(lender.on_gpu),
            (Region::State(at), Some(lender)) => (at < lender.state).then_some(lender.on_gpu),
            (Region::Scratch, Some(lender)) => self.plan.scratch_bytes.map(|_| lender.on_gpu),
        };
        on_gpu.ok_or("a step uses a tensor that does not exist")
    }

    fn slots<'s>(&self, slots: impl IntoIterator<Item = &'s SlotId>) -> Checked {
        require(slots.into_iter().all(|&slot| slot < self.plan.slots.len()), "a slot does not exist")
    }

    fn sizes<'s>(&self, ids: impl IntoIterator<Item = &'s SizeId>) -> Checked {
        require(ids.into_iter().all(|&id| id < self.plan.sizes.len()), "a size does not exist")
    }
}
