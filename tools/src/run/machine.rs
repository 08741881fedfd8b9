//! Compiling a program for whatever runs it.

use std::sync::Arc;

use clap::ValueEnum;
use primfuse::codegen;
use primfuse::ir::plan::{PlacedEntry, Step};
use primfuse::ir::{CpuTarget, Device, Function, GpuTarget, Module, Target, Targets, Type};
use primfuse::passes::{self, Pass, PassManager};
use primfuse::runtime::saved::LoadedProgram;
use primfuse::runtime::{Argument, Executable, Kernel, LaunchCost, cuda, interpret, run_library_op};
use rayon::prelude::*;

use super::{inputs, saved};
use crate::Result;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Machine {
    /// The GPU if there is one, and otherwise the CPU
    Auto,
    /// Generated code on the GPU
    Cuda,
    /// Generated code on the CPU
    Cpu,
    /// The GPU's schedules in the simulator
    Sim,
    /// The prims interpreter
    Reference,
}

/// A program that is ready to be called.
pub(super) struct Runner {
    program: Function,
    code: Code,
}

enum Code {
    Interpreted,
    Compiled(Box<Executable>),
    Saved(LoadedProgram),
}

impl Runner {
    /// `module` is decomposed, or further on.
    pub(super) fn new(machine: Machine, mut module: Module) -> Result<Self> {
        let on_gpu = machine == Machine::Cuda || (machine == Machine::Auto && cuda::target(0).is_ok());
        let ordinal = gpu_of(module.main()?);
        if !on_gpu || ordinal.is_none() {
            move_to(module.main_mut()?, if on_gpu { Device::Cuda(0) } else { Device::Cpu });
        }
        let program = module.main()?.clone();
        let cpu = Target::Cpu(CpuTarget::host());
        let targets = match machine {
            Machine::Reference => return Ok(Self { program, code: Code::Interpreted }),
            Machine::Sim => Targets::all(Target::Gpu(GpuTarget::default())),
            _ if on_gpu => Targets { cpu, cuda: Target::Gpu(cuda::target(ordinal.unwrap_or(0))?) },
            _ => Targets::all(cpu),
        };
        let mut manager = PassManager { misaligned_inputs: inputs::misaligned(&program), ..PassManager::new(targets) };
        for &pass in Pass::remaining(&module).iter().filter(|&&pass| pass != Pass::Decompose) {
            module = manager.run(pass, &module)?;
        }
        let plan = passes::plan(&module, &manager.targets)?;
        let executable = if machine == Machine::Sim {
            Executable::simulated(plan)?
        } else {
            let kernels = plan.entries.par_iter().map(load).collect::<Result<_>>()?;
            // SAFETY: each kernel was generated for its entry. Whoever runs kernels of their own vouches for them, as
            // for any other program.
            unsafe { Executable::new(plan, kernels) }?
        };
        Ok(Self { program, code: Code::Compiled(executable.into()) })
    }

    /// `signature` has the parameters of `program`.
    pub(super) fn saved(signature: Function, program: LoadedProgram) -> Self {
        Self { program: signature, code: Code::Saved(program) }
    }

    /// How many launches a call takes, if it runs kernels.
    pub(super) fn launches(&self, inputs: &[Argument]) -> Result<Option<usize>> {
        let is_launch = |step: &&Step| matches!(step, Step::Launch(_));
        Ok(match &self.code {
            Code::Interpreted => None,
            Code::Compiled(executable) => Some(executable.plan().steps.iter().filter(is_launch).count()),
            Code::Saved(program) => Some(saved::prepare(program, inputs)?.launches()),
        })
    }

    /// What the simulator counts for each launch that is scheduled for a GPU.
    pub(super) fn costs(&self) -> Result<Vec<LaunchCost>> {
        Ok(if let Code::Compiled(executable) = &self.code { executable.costs()? } else { Vec::new() })
    }

    /// Copies of `inputs`, each on its parameter's device.
    pub(super) fn place(&self, inputs: &[Argument]) -> Result<Vec<Argument>> {
        let place = |(input, &param): (&Argument, _)| match (input, self.program.ty(param)) {
            (Argument::Tensor(tensor), Type::Tensor(ty)) => Ok(tensor.to_device(ty.device)?.into()),
            _ => Ok(input.clone()),
        };
        inputs.iter().zip(&self.program.body.params).map(place).collect()
    }

    /// Runs the program to its end.
    pub(super) fn call(&self, inputs: &[Argument]) -> Result<Vec<Argument>> {
        let outputs = self.start(inputs)?;
        self.wait().map(|()| outputs)
    }

    /// Runs the program, but leaves its GPU kernels queued.
    pub(super) fn start(&self, inputs: &[Argument]) -> Result<Vec<Argument>> {
        Ok(match &self.code {
            Code::Compiled(executable) => executable.call(inputs)?,
            Code::Saved(program) => saved::start(program, inputs)?,
            Code::Interpreted => interpret(&self.program, inputs, &mut run_library_op)?,
        })
    }

    pub(super) fn wait(&self) -> Result<()> {
        Ok(gpu_of(&self.program).map_or(Ok(()), cuda::synchronize)?)
    }
}

fn load(placed: &PlacedEntry) -> Result<Arc<Kernel>> {
    Ok(Kernel::load(placed, &codegen::compile(&placed.entry, &placed.target)?)?.into())
}

fn gpu_of(program: &Function) -> Option<u8> {
    let mut devices = program.types.iter().filter_map(Type::as_tensor).map(|tensor| tensor.device);
    devices.find_map(|device| if let Device::Cuda(ordinal) = device { Some(ordinal) } else { None })
}

fn move_to(program: &mut Function, device: Device) {
    for ty in &mut program.types {
        if let Type::Tensor(tensor) = ty {
            Arc::make_mut(tensor).device = device;
        }
    }
}
