//! Running one program at one stage, and comparing it with the interpreter.

use std::error::Error;
use std::sync::Arc;

use primfuse::codegen;
use primfuse::ir::{CpuTarget, Function, GpuTarget, Module, Target, Targets, Type};
use primfuse::passes::{self, Pass, PassManager};
use primfuse::runtime::{self, Argument, Executable, Kernel, Refusal, interpret, run_library_op};
use primfuse_random_programs::Program;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Compiled = Box<dyn Fn(&[Argument]) -> runtime::Result<Vec<Argument>>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Simplified,
    Cpu,
    Simulator,
}

/// Changes what a pass has made, to show that the search finds a mistake in it.
pub type Tamper = fn(Pass, &mut Module);

/// A compiler, and how far it takes a program.
#[derive(Clone, Copy)]
pub struct Subject(pub Stage, pub Tamper);

impl Subject {
    /// Whether `program` runs as the interpreter runs it, at its own sizes and at others that its guards allow.
    pub fn check(self, program: &Program) -> Result<()> {
        primfuse::catch_panic(|| {
            let function = program.decomposed()?;
            let compiled = self.compile(program.seed(), &function)?;
            let reference: Compiled = Box::new(move |inputs| interpret(&function, inputs, &mut run_library_op));
            for (number, trial) in program.trials().iter().enumerate() {
                match run(&reference, trial).and_then(|expected| Ok((run(&compiled, trial)?, expected))) {
                    Err(runtime::Error::Refused(Refusal::Guard { .. })) if number > 0 => {}
                    runs => runs.map(|(actual, expected)| trial.compare(&actual, &expected))??,
                }
            }
            Ok(())
        })
    }

    /// The smallest program that fails as `program` does, as a lit test.
    pub fn report(self, program: Program) -> String {
        let smallest = program.shrink(|candidate| self.check(candidate).is_err());
        let problem = self.check(&smallest).expect_err("shrinking keeps the failure");
        let device = if self.0 == Stage::Simulator { "sim" } else { "cpu" };
        smallest.lit_test(device, &format!("{:?}, for {:?}: {problem}", self.0, self.target(smallest.seed())))
    }

    fn target(self, seed: u64) -> Target {
        match self.0 {
            Stage::Simulator if seed.is_multiple_of(4) => Target::Gpu(GpuTarget {
                multiprocessors: 2,
                ..GpuTarget::typical(if seed.is_multiple_of(8) { 75 } else { 80 })
            }),
            Stage::Simulator => Target::Gpu(GpuTarget::default()),
            _ => Target::Cpu(CpuTarget { vector_bytes: CpuTarget::host().vector_bytes.min(16 << (seed % 3)) }),
        }
    }

    fn compile(self, seed: u64, function: &Function) -> Result<Compiled> {
        let Self(stage, tamper) = self;
        let is_offset =
            |ty: &Type| ty.as_tensor().and_then(|ty| ty.layout.as_ref()).is_some_and(|layout| layout.offset != 0);
        let params = &function.body.params;
        let misaligned_inputs = (0..params.len()).filter(|&at| is_offset(function.ty(params[at]))).collect();
        let mut manager = PassManager { misaligned_inputs, ..PassManager::new(Targets::all(self.target(seed))) };
        let mut module = Module::from(function.clone());
        for pass in [Pass::Simplify, Pass::Fuse, Pass::Schedule] {
            module = manager.run(pass, &module)?;
            tamper(pass, &mut module);
            if stage == Stage::Simplified {
                let simplified = module.main()?.clone();
                return Ok(Box::new(move |inputs| interpret(&simplified, inputs, &mut run_library_op)));
            }
        }
        let plan = passes::plan(&module, &manager.targets)?;
        let executable = if stage == Stage::Simulator {
            Executable::simulated(plan)?
        } else {
            let mut kernels = Vec::new();
            for placed in &plan.entries {
                kernels.push(Arc::new(Kernel::load(placed, &codegen::compile(&placed.entry, &placed.target)?)?));
            }
            // SAFETY: the kernels are the scheduler's, generated for these entries. Faults are planted only in others.
            unsafe { Executable::new(plan, kernels) }?
        };
        Ok(Box::new(move |inputs| executable.call(inputs)))
    }
}

/// The results, and then the inputs.
fn run(compiled: &Compiled, trial: &Program) -> runtime::Result<Vec<Argument>> {
    let inputs = trial.inputs()?;
    Ok([compiled(&inputs)?, inputs].concat())
}
