//! The account of one compilation.

use primfuse::report::{self, Stage};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::interrupt::interruptible;

#[pyclass(frozen, module = "primfuse._primfuse")]
pub struct Report(pub report::Report);

#[pymethods]
impl Report {
    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn ir(&self, stage: &str) -> Result<String> {
        let Some(&(stage, _)) = Stage::ALL.iter().find(|(_, name)| *name == stage) else {
            let names = Stage::ALL.map(|(_, name)| name).join(", ");
            return Err(Error::new_err(format!("unknown stage {stage:?}; the stages are {names}")).into());
        };
        interruptible(|| Ok(self.0.ir(stage)?))
    }

    #[staticmethod]
    fn page(reports: Vec<(String, Py<Self>)>) -> Result<String> {
        let reports = reports.iter().map(|(title, report)| (title.as_str(), &report.get().0));
        interruptible(|| Ok(report::page(reports)?))
    }
}
