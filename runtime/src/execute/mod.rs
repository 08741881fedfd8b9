//! Running a plan: on a host's objects, through an [`Executable`], or in memory that the caller lends.

mod arguments;
mod check;
mod frame;
mod launch;
mod product;
#[cfg(feature = "interpreters")]
mod simulated;
mod sizes;
pub(crate) mod validate;

use std::borrow::Cow;
use std::sync::Arc;

use primfuse_dialects::plan::Step;
use primfuse_dialects::{Plan, Target};

use self::frame::{Frame, object};
pub(crate) use self::frame::{GpuLoan, Loan};
use self::sizes::Evaluator;
pub(crate) use self::sizes::Sizes;
use self::validate::{EntryShape, Surroundings, validate};
use crate::{Argument, DefaultHost, Error, Host, Kernel, Refusal, Result};

/// A plan with its code. Any number of threads may run it at once.
pub struct Executable {
    plan: Plan,
    evaluator: Evaluator,
    /// The guards on the inputs, spelt out ahead: a call that another variant serves fails one on its way there.
    guard_texts: Vec<String>,
    /// One for each entry, unless they are simulated.
    kernels: Vec<Arc<Kernel>>,
    #[cfg(feature = "interpreters")]
    is_simulated: bool,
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
    /// the plan gives it, as those that the scheduler makes do. So must the plan's products.
    pub unsafe fn new(plan: Plan, kernels: Vec<Arc<Kernel>>) -> Result<Self> {
        if kernels.len() != plan.entries.len() {
            return Err(Error::invalid(format!(
                "the plan needs {} kernels, not {}",
                plan.entries.len(),
                kernels.len()
            )));
        }
        Ok(Self { kernels, ..Self::without_kernels(plan)? })
    }

    fn without_kernels(plan: Plan) -> Result<Self> {
        let entries = plan.entries.iter();
        let entries = entries
            .map(|placed| EntryShape { for_gpu: matches!(placed.target, Target::Gpu(_)), table: placed.entry.table });
        let surroundings = Surroundings { symbols: plan.symbols.len(), entries: entries.collect(), lender: None };
        validate(&plan, &surroundings).map_err(|problem| Error::invalid(format!("{}: {problem}", malformed())))?;
        let hints = plan.symbols.iter().map(|&(_, hint)| hint).collect();
        let unbound = |at: usize| Error::invalid(format!("nothing determines the size {}", plan.symbols[at].0.name));
        Ok(Self {
            evaluator: Evaluator::new(&plan.sizes, hints, &binding_order(&plan)).map_err(unbound)?,
            guard_texts: plan.binding.guards.iter().map(|&guard| plan.expr(guard).to_string()).collect(),
            plan,
            kernels: Vec::new(),
            #[cfg(feature = "interpreters")]
            is_simulated: false,
        })
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Runs the program. Unless it is refused, this empties `inputs`, so that each can be freed after its last use.
    pub fn run<H: Host>(&self, host: &mut H, inputs: &mut Vec<H::Object>) -> Result<Outcome<H::Object>, H::Error> {
        let mut frame = Frame::new(&self.plan, &self.kernels, Cow::Owned(self.evaluator.start()), host);
        #[cfg(feature = "interpreters")]
        {
            frame.is_simulated = self.is_simulated;
        }
        if let Err(refusal) = frame.admit(inputs, &self.guard_texts)? {
            return Ok(Outcome::Refused(refusal));
        }
        frame.objects.reserve_exact(self.plan.slots.len());
        frame.objects.extend(inputs.drain(..).map(Some));
        frame.objects.resize(self.plan.slots.len(), None);
        frame.walk(&self.plan.steps)?;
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

/// Runs a standalone plan, whose `sizes` have all been evaluated and checked.
///
/// # Safety
///
/// The plan must be valid, and `kernels` and `loan` what it was validated for. Its steps must stay inside the memory
/// of `loan` at these sizes.
pub(crate) unsafe fn run_standalone<H: Host>(
    plan: &Plan,
    kernels: &[Arc<Kernel>],
    sizes: &Sizes,
    loan: Loan,
    host: &mut H,
) -> Result<(), H::Error> {
    let mut frame = Frame::new(plan, kernels, Cow::Borrowed(sizes), host);
    frame.loan = loan;
    frame.walk(&plan.steps)
}

/// The symbols, in the order in which a call learns their values.
fn binding_order(plan: &Plan) -> Vec<usize> {
    let mut order: Vec<usize> = plan.binding.solutions.iter().map(|solution| solution.symbol).collect();
    for step in &plan.steps {
        match step {
            Step::Call(index) => order.extend(plan.calls[*index].binding.solutions.iter().map(|found| found.symbol)),
            Step::Capture { symbol, .. } => order.push(*symbol),
            _ => {}
        }
    }
    order
}

fn malformed() -> Error {
    Error::invalid("the plan is malformed")
}
