//! The passes by name, in their order, each followed by the verifier.

use std::sync::Once;

use primfuse_dialects::{Error, Function, FunctionKind, Module, OpKind, Result, Stage, Targets};
use primfuse_dialects::{ensure, interrupt, verify};

use crate::decompose::decompose_noting;
use crate::fuse::fuse_with;
use crate::{KeptCall, Lowerings, Refusal, Scheduling, choose_layouts, has_ref, overlap, schedule, simplify};

/// Builds all that the passes otherwise build at its first use: the refs, the rewrite rules, and egg's clock.
pub fn initialize() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        has_ref("aten.add");
        let _ = simplify(&Function::new("empty", FunctionKind::Program), false);
    });
}

/// A rewrite of a whole module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    /// See [`decompose`](crate::decompose()).
    Decompose,
    /// See [`choose_layouts`].
    Layouts,
    /// See [`simplify`].
    Simplify,
    /// See [`fuse`](crate::fuse()).
    Fuse,
    /// The first stage of [`schedule`]: online reductions.
    Online,
    /// Its second: splitting rows into chunks.
    Split,
    /// Its third: choosing a mapping.
    Map,
    /// All that remains of [`schedule`].
    Schedule,
    /// Its last step alone, on kernels: see [`overlap`].
    Overlap,
}

impl Pass {
    /// Every pass, in order.
    pub const EACH: &[Self] = &[
        Self::Decompose,
        Self::Layouts,
        Self::Simplify,
        Self::Fuse,
        Self::Online,
        Self::Split,
        Self::Map,
        Self::Schedule,
        Self::Overlap,
    ];

    /// The fewest passes that make up the whole pipeline.
    pub const ALL: &[Self] = &[Self::Decompose, Self::Layouts, Self::Simplify, Self::Fuse, Self::Schedule];

    /// The name on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Decompose => "decompose",
            Self::Layouts => "layouts",
            Self::Simplify => "simplify",
            Self::Fuse => "fuse",
            Self::Online => "online",
            Self::Split => "split",
            Self::Map => "map",
            Self::Schedule => "schedule",
            Self::Overlap => "overlap",
        }
    }

    /// The passes that can still be applied to `module`, in order.
    pub fn remaining(module: &Module) -> &'static [Self] {
        let mut ops = module.functions.iter().flat_map(|function| &function.body.ops);
        if module.functions.iter().any(|function| matches!(function.kind, FunctionKind::Group { .. })) {
            &[Self::Schedule]
        } else if module.functions.len() > 1 || ops.any(|op| matches!(op.kind, OpKind::Host(_) | OpKind::Kernel(_))) {
            &[]
        } else {
            Self::ALL
        }
    }
}

/// The settings of the passes, and what they have remarked on so far.
pub struct PassManager {
    /// The machines to compile for.
    pub targets: Targets,
    /// The user's own refs.
    pub lowerings: Lowerings,
    /// Whether rewrites may change results.
    pub fast_math: bool,
    /// The positions of the inputs that may not be aligned to 16 bytes.
    pub misaligned_inputs: Vec<usize>,
    /// The positions, in rising order, of the inputs that the program may overwrite.
    pub donated_inputs: Vec<usize>,
    /// Whether to run the verifier after each pass.
    pub verify_each: bool,
    /// The fusions that were refused, and why.
    pub refusals: Vec<Refusal>,
    /// The calls that no ref served, and why.
    pub kept_calls: Vec<KeptCall>,
}

impl PassManager {
    /// Eager's numerics and aligned inputs, with every pass verified.
    pub fn new(targets: Targets) -> Self {
        let (lowerings, fast_math, misaligned_inputs, donated_inputs, refusals, kept_calls) = Default::default();
        Self {
            targets,
            lowerings,
            fast_math,
            misaligned_inputs,
            donated_inputs,
            verify_each: true,
            refusals,
            kept_calls,
        }
    }

    /// Applies one pass.
    pub fn run(&mut self, pass: Pass, module: &Module) -> Result<Module> {
        interrupt::poll();
        let applies = pass > Pass::Fuse || Pass::remaining(module).contains(&pass);
        let verb = if pass == Pass::Layouts { "choose the layouts of" } else { pass.name() };
        ensure!(applies, "cannot {verb} a program that is already fused");
        let can_recompile = !self.lowerings.standalone;
        let scheduled = |wanted| schedule(module, &self.targets, &self.misaligned_inputs, wanted, can_recompile);
        let result = match pass {
            Pass::Decompose => decompose_noting(module.main()?, &self.lowerings, &mut self.kept_calls)?.into(),
            Pass::Layouts => {
                choose_layouts(module.main()?, self.lowerings.convolutions, &self.lowerings.rounded_convolutions)?
                    .into()
            }
            Pass::Simplify => simplify(module.main()?, self.fast_math)?.into(),
            Pass::Fuse => {
                let fused =
                    fuse_with(module.main()?, &self.targets, &self.donated_inputs, self.lowerings.multiplies_in_tf32)?;
                self.refusals.extend(fused.refusals);
                fused.module
            }
            Pass::Online => scheduled(Scheduling::Only(Stage::Online))?,
            Pass::Split => scheduled(Scheduling::Only(Stage::Split))?,
            Pass::Map => scheduled(Scheduling::Only(Stage::Mapped))?,
            Pass::Schedule => scheduled(Scheduling::ToKernels)?,
            Pass::Overlap => overlap(module.clone(), &self.targets)?,
        };
        if self.verify_each {
            verify(&result).map_err(|error| {
                Error::invalid(format!("{} made invalid IR: {}", pass.name(), error.message())).at(error.location())
            })?;
        }
        Ok(result)
    }
}
