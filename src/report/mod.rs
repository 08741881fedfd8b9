//! What became of a program: its kernels, the ops left to the host, the fusions refused, and the IR of each stage.

mod account;
mod graph;
mod html;
mod text;
mod traffic;

use std::fmt;

use primfuse_passes::Refusal;

pub use self::account::{Account, Event, Profile, Section};
use self::graph::{Node, Work, line};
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

/// An account of one compilation. It prints as text. An [`Account`] joins several, with their times.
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
            ("library calls", count(|work| matches!(work, Work::Library { .. }))),
            ("ops left to PyTorch", count(|work| matches!(work, Work::Opaque { .. }))),
            ("fusions refused", self.stages.refusals.len()),
        ];
        counts.map(|(what, count)| format!("{what}: {count}")).join(", ")
    }

    /// Each refused fusion, with those of repeated layers as one.
    fn refusals(&self) -> Vec<String> {
        let spell = |refusal: &Refusal| {
            let [producer, between] =
                [(" with ", &refusal.producer), (", at ", &refusal.between)].map(|(word, place)| {
                    place
                        .iter()
                        .filter(|own| own.is_known())
                        .map(|own| format!("{word}{}", line(own)))
                        .collect::<String>()
                });
            (format!("not fused at {}{producer}: {}{between}", line(&refusal.location), refusal.reason), ())
        };
        let folded = account::fold(self.stages.refusals.iter().map(spell));
        folded.into_iter().map(|(text, members)| text + &account::times(members.len())).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let section = Section { title: String::new(), report: self, modules: Default::default() };
        Account { sections: vec![section], findings: Vec::new(), profile: None }.fmt(f)
    }
}
