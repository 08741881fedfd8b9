//! The passes in their order, from an aten function to a plan.

use primfuse_dialects::{CpuTarget, Device, Function, GpuTarget, Module, Plan, Target, Targets};
use primfuse_passes::{KeptCall, Pass, PassManager, Refusal, plan};

use crate::fork::delaying_forks;
use crate::{Engine, Options, Result};

/// A program at each stage.
pub(crate) struct Stages {
    pub aten: Module,
    pub prims: Module,
    pub kept_calls: Vec<KeptCall>,
    pub fused: Module,
    pub refusals: Vec<Refusal>,
    pub scheduled: Module,
    pub plan: Plan,
}

/// Runs every pass. `inspect` sees each stage under its name as soon as it exists, even if a later pass fails.
pub(crate) fn lower(
    function: Function,
    options: &Options,
    misaligned_inputs: &[usize],
    inspect: impl FnMut(&str, &Module),
) -> Result<Stages> {
    let targets = delaying_forks(|| targets(&function, options.engine))?;
    lower_for(function, options, targets, misaligned_inputs, inspect)
}

/// As [`lower`], for machines that need not be present.
pub(crate) fn lower_for(
    function: Function,
    options: &Options,
    targets: Targets,
    misaligned_inputs: &[usize],
    mut inspect: impl FnMut(&str, &Module),
) -> Result<Stages> {
    delaying_forks(primfuse_passes::initialize);
    let mut manager = PassManager {
        lowerings: options.lowerings.clone(),
        fast_math: options.fast_math,
        misaligned_inputs: misaligned_inputs.into(),
        donated_inputs: options.donated_inputs.iter().copied().collect(),
        verify_each: cfg!(debug_assertions),
        ..PassManager::new(targets)
    };
    let aten = Module::from(function);
    inspect("aten", &aten);
    let decomposed = manager.run(Pass::Decompose, &aten)?;
    let mut run = |pass, module: &Module, stage| manager.run(pass, module).inspect(|result| inspect(stage, result));
    let laid_out = run(Pass::Layouts, &decomposed, "prims")?;
    let prims = run(Pass::Simplify, &laid_out, "simplified")?;
    let fused = run(Pass::Fuse, &prims, "fused")?;
    let scheduled = run(Pass::Schedule, &fused, "scheduled")?;
    let plan = plan(&scheduled, &manager.targets)?;
    Ok(Stages { aten, prims, kept_calls: manager.kept_calls, fused, refusals: manager.refusals, scheduled, plan })
}

/// The plan that has the host run each op of `function`.
pub(crate) fn plan_for_host(function: Function) -> Result<Plan> {
    Ok(plan(&function.into(), &Targets::all(Target::Cpu(CpuTarget::host())))?)
}

fn targets(function: &Function, engine: Engine) -> Result<Targets> {
    let ordinal = function.types.iter().find_map(|ty| match ty.as_tensor()?.device {
        Device::Cuda(ordinal) => Some(ordinal),
        Device::Cpu => None,
    });
    let gpu = ordinal.map(primfuse_runtime::cuda::target).transpose()?;
    let absent = GpuTarget::default().as_allowed();
    let cpu = if engine == Engine::Simulator { Target::Gpu(absent.clone()) } else { Target::Cpu(CpuTarget::host()) };
    Ok(Targets { cpu, cuda: Target::Gpu(gpu.unwrap_or(absent)) })
}
