//! One compilation of a program.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use primfuse_dialects::{Device, Function, Plan};
use primfuse_passes::{KeptCall, Served, take_suitable_products, with_fewer_tensors};
use primfuse_runtime::{Executable, Host, Outcome, Refusal, cuda};

use crate::fork::delaying_forks;
use crate::stats::{self, Counter};
use crate::{Engine, Options, Result, cache, dump, pipeline};

/// What a [`Variant`] is compiled for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assumptions {
    /// A typical value for each of the function's symbols. The variant serves all sizes of the same class.
    pub(crate) hints: Vec<i64>,
    /// The positions of the inputs that may not be aligned for vector accesses, in rising order.
    pub(crate) misaligned_inputs: Vec<usize>,
}

/// A program, compiled for one class of sizes and alignments.
pub struct Variant {
    pub(crate) assumptions: Assumptions,
    executable: Executable,
    /// The same, but that the runtime runs the products that it can.
    multiplying: Option<Executable>,
    /// The counter of each opaque op, and how often one call runs that op.
    opaque_ops: Vec<(Arc<Counter>, usize)>,
    kept_calls: Vec<KeptCall>,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Variant {
    pub(crate) fn compile(function: &Function, options: &Options, assumptions: Assumptions) -> Result<Self> {
        let mut function = function.clone();
        function.sizes.symbols.iter_mut().zip(&assumptions.hints).for_each(|((_, hint), value)| *hint = *value);
        let (plan, kept_calls) = match options.engine {
            Engine::Host => (pipeline::plan_for_host(function)?, Vec::new()),
            _ => {
                let stages = pipeline::lower(function, options, &assumptions.misaligned_inputs, dump::dumper())?;
                (stages.plan, stages.kept_calls)
            }
        };
        let mut calls = BTreeMap::new();
        let names = plan.calls.iter().map(|opaque| &*opaque.call.name).filter(|name| !stats::runs_bodies(name));
        names.for_each(|name| *calls.entry(stats::op_label(name)).or_default() += 1);
        let opaque_ops = calls.into_iter().map(|(name, count)| (stats::op_counter(name), count)).collect();
        let (executable, multiplying) = match options.engine {
            // It checks each access against the tensor's own bounds, which a block of temporaries would blur.
            Engine::Simulator => (Executable::simulated(plan)?, None),
            engine => {
                let kernels = cache::kernels(&plan.entries)?;
                let serves = |device| match device {
                    _ if engine == Engine::Host => Served::None,
                    Device::Cpu => options.cpu_products,
                    Device::Cuda(ordinal) if delaying_forks(|| cuda::prepare_blas(ordinal)).is_ok() => Served::All,
                    Device::Cuda(_) => Served::None,
                };
                let load = |plan| -> Result<_> {
                    // SAFETY: the scheduler made the entries, and each kernel was generated from one of the same
                    // structure.
                    Ok(unsafe { Executable::new(with_fewer_tensors(plan)?, kernels.clone()) }?)
                };
                let multiplying = take_suitable_products(&plan, serves)?.map(load).transpose()?;
                (load(plan)?, multiplying)
            }
        };
        Ok(Self { assumptions, executable, multiplying, opaque_ops, kept_calls, attachment: OnceLock::new() })
    }

    /// What a call does.
    pub fn plan(&self) -> &Plan {
        self.executable.plan()
    }

    /// The calls that no ref served, and why.
    #[doc(hidden)]
    pub fn kept_calls(&self) -> &[KeptCall] {
        &self.kept_calls
    }

    /// A place for what a host prepares once for this plan, such as the arguments of its opaque ops.
    pub fn attachment(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.attachment
    }

    /// Runs on `host`. Unless the variant refuses `inputs`, it takes them.
    pub fn run<H: Host>(&self, host: &mut H, inputs: &mut Vec<H::Object>) -> Result<Outcome<H::Object>, H::Error> {
        Ok(self.counted(self.executable.run(host, inputs)?))
    }

    /// Whether [`Variant::run_multiplying`] takes any call from the host.
    #[doc(hidden)]
    pub fn multiplies(&self) -> bool {
        self.multiplying.is_some()
    }

    /// As [`Variant::run`], but the runtime runs the products that it can. They still count as opaque ops.
    #[doc(hidden)]
    pub fn run_multiplying<H: Host>(
        &self,
        host: &mut H,
        inputs: &mut Vec<H::Object>,
    ) -> Result<Outcome<H::Object>, H::Error> {
        match self.multiplying.as_ref().map(|own| own.run(host, inputs)).transpose()? {
            Some(outcome @ (Outcome::Done { .. } | Outcome::Refused(Refusal::Guard { .. }))) => {
                Ok(self.counted(outcome))
            }
            // The host's products take inputs that the runtime cannot read.
            _ => self.run(host, inputs),
        }
    }

    fn counted<T>(&self, outcome: Outcome<T>) -> Outcome<T> {
        if let Outcome::Done { launches, .. } = outcome {
            stats::KERNELS_LAUNCHED.add(launches);
            self.opaque_ops.iter().for_each(|(counter, calls)| counter.add(*calls));
        }
        outcome
    }
}
