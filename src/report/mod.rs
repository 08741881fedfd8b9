//! What became of a program: its kernels, the ops left to the host, the fusions refused, and the IR of each stage.

mod graph;
mod html;

use std::fmt;

use self::graph::{Node, Work};
pub use self::html::page;
use crate::pipeline::{self, Stages};
use crate::{Program, Result, catch_panic};

/// A form that a program passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// PyTorch's ops.
    Aten,
    /// Prims, simplified.
    Prims,
    /// Fusion groups and their launches.
    Fused,
    /// Scheduled kernels and their launches.
    Kernel,
    /// The MLIR of each kernel.
    Mlir,
}

impl Stage {
    /// Every stage in order, with its name.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Aten, "aten"),
        (Self::Prims, "prims"),
        (Self::Fused, "fused"),
        (Self::Kernel, "kernel"),
        (Self::Mlir, "mlir"),
    ];
}

/// An account of one compilation. It prints as text, and [`page`] draws it.
pub struct Report {
    stages: Stages,
    nodes: Vec<Node>,
}

impl Program {
    /// Takes the program through every pass, for its own hints, without generating code.
    pub fn explain(&self) -> Result<Report> {
        catch_panic(|| {
            let stages = pipeline::lower(self.function().clone(), self.options(), &[], |_, _| {})?;
            Ok(Report { nodes: graph::nodes(&stages)?, stages })
        })
    }
}

impl Report {
    /// The text of one stage.
    pub fn ir(&self, stage: Stage) -> Result<String> {
        Ok(match stage {
            Stage::Aten => self.stages.aten.to_string(),
            Stage::Prims => self.stages.prims.to_string(),
            Stage::Fused => self.stages.fused.to_string(),
            Stage::Kernel => self.stages.scheduled.to_string(),
            Stage::Mlir => crate::cache::mlir(&self.stages.plan.entries)?.join("// -----\n"),
        })
    }

    fn summary(&self) -> String {
        let count = |is_counted: fn(&Work) -> bool| self.nodes.iter().filter(|node| is_counted(&node.work)).count();
        let counts = [
            ("launches", count(|work| matches!(work, Work::Launch { .. }))),
            ("distinct kernels", self.stages.plan.entries.len()),
            ("ops left to PyTorch", count(|work| matches!(work, Work::Opaque { .. }))),
            ("fusions refused", self.stages.refusals.len()),
        ];
        counts.map(|(what, count)| format!("{what}: {count}")).join(", ")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.summary())?;
        for (number, node) in (1..).zip(&self.nodes) {
            writeln!(f, "{number:>4}. {}", node.title())?;
            node.details().iter().try_for_each(|(label, text)| writeln!(f, "        {label:<9}{text}"))?;
        }
        let mut refusals = self.stages.refusals.iter();
        refusals.try_for_each(|refusal| writeln!(f, "not fused at {}: {}", refusal.location, refusal.reason))
    }
}
