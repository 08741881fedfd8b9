//! The passes in their order, from an aten function to a plan.

use primfuse_dialects::{CpuTarget, Device, Function, GpuTarget, Module, Plan, Target, Targets, verify};
use primfuse_passes as passes;

use crate::{Engine, Options, Result};

/// The architecture that the simulator's schedules are made for: the one with the most features.
const SIMULATED_SM: u32 = 90;

/// A program after each pass.
pub(crate) struct Stages {
    pub aten: Module,
    pub prims: Module,
    pub fused: passes::Fused,
    pub scheduled: Module,
    pub plan: Plan,
}

/// Runs every pass. `inspect` sees the module before each, with the name of the stage, even if that pass then fails.
pub(crate) fn lower(
    function: Function,
    options: &Options,
    misaligned_inputs: &[usize],
    mut inspect: impl FnMut(&str, &Module),
) -> Result<Stages> {
    let mut checkpoint = |stage: &str, module: &Module| {
        inspect(stage, module);
        if cfg!(debug_assertions) { verify(module) } else { Ok(()) }
    };
    let targets = targets(&function, options.engine)?;
    let aten = Module::from(function);
    checkpoint("aten", &aten)?;
    let decomposed = Module::from(passes::decompose(aten.main()?, &options.lowerings)?);
    checkpoint("prims", &decomposed)?;
    let prims = Module::from(passes::simplify(decomposed.main()?, options.fast_math)?);
    checkpoint("simplified", &prims)?;
    let fused = passes::fuse(prims.main()?)?;
    checkpoint("fused", &fused.module)?;
    let scheduled = passes::schedule(&fused.module, &targets, misaligned_inputs)?;
    checkpoint("scheduled", &scheduled)?;
    let plan = passes::plan(&scheduled, &targets)?;
    Ok(Stages { aten, prims, fused, scheduled, plan })
}

/// The plan that has the host run each op of `function`.
pub(crate) fn plan_for_host(function: Function) -> Result<Plan> {
    Ok(passes::plan(&function.into(), &Targets::all(Target::Cpu(CpuTarget::host())))?)
}

fn targets(function: &Function, engine: Engine) -> Result<Targets> {
    let simulated = GpuTarget::typical(SIMULATED_SM);
    let ordinal = function.types.iter().find_map(|ty| match ty.as_tensor()?.device {
        Device::Cuda(ordinal) => Some(ordinal),
        Device::Cpu => None,
    });
    let gpu = ordinal.map(primfuse_runtime::cuda::target).transpose()?;
    let cpu = if engine == Engine::Simulator { Target::Gpu(simulated.clone()) } else { Target::Cpu(CpuTarget::host()) };
    Ok(Targets { cpu, cuda: Target::Gpu(gpu.unwrap_or(simulated)) })
}
