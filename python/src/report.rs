//! The account of one compilation.

use std::collections::HashMap;

use primfuse::report::{self, Account, Event, Profile, Section, Stage};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::interrupt::interruptible;

#[pyclass(frozen, module = "primfuse._primfuse")]
pub struct Report(pub report::Report);

#[pymethods]
impl Report {
    fn ir(&self, stage: &str) -> Result<String> {
        let Some(&(stage, _)) = Stage::ALL.iter().find(|(_, name)| *name == stage) else {
            let names = Stage::ALL.map(|(_, name)| name).join(", ");
            return Err(Error::new_err(format!("unknown stage {stage:?}; the stages are {names}")).into());
        };
        interruptible(|| Ok(self.0.ir(stage)?))
    }
}

/// `primfuse._capture.explain.Facts`.
#[derive(FromPyObject)]
pub struct Facts {
    sections: Vec<(String, Py<Report>, HashMap<String, String>)>,
    findings: Vec<String>,
    profile: Option<Measurements>,
}

/// `primfuse._capture.measuring.Profile`.
#[derive(FromPyObject)]
struct Measurements {
    seconds: f64,
    bandwidth: f64,
    events: Vec<(usize, usize, f64, f64, f64)>,
}

/// The facts as text, or as a page.
#[pyfunction]
pub fn account(facts: Facts, as_page: bool) -> Result<String> {
    let sections = facts.sections.iter().map(|(title, report, modules)| Section {
        title: title.clone(),
        report: &report.get().0,
        modules: modules.clone(),
    });
    let profile = facts.profile.map(|Measurements { seconds, bandwidth, events }| {
        let event = |(section, step, start, seconds, runs)| Event { section, step, start, seconds, runs };
        Profile { seconds, bandwidth, events: events.into_iter().map(event).collect() }
    });
    let account = Account { sections: sections.collect(), findings: facts.findings, profile };
    interruptible(|| Ok(if as_page { account.page()? } else { account.to_string() }))
}
