//! `primfuse._primfuse`, the extension module. `primfuse/_primfuse.pyi` lists what Python sees of it.

mod calls;
mod error;
mod fx;
mod host;
mod lowerings;
mod program;
mod reference;
mod report;
mod torch;

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

#[pyfunction]
fn stats() -> (u64, u64, u64, BTreeMap<String, u64>) {
    let stats = primfuse::stats();
    (stats.kernels_compiled, stats.kernels_launched, stats.cache_hits, stats.fallback_ops)
}

#[pyfunction]
fn reset_stats() {
    primfuse::reset_stats();
}

#[pymodule]
fn _primfuse(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add_class::<program::Program>()?;
    module.add_class::<report::Report>()?;
    module.add_class::<lowerings::Node>()?;
    module.add_function(wrap_pyfunction!(stats, module)?)?;
    module.add_function(wrap_pyfunction!(reset_stats, module)?)?;
    // Read now, while the file on disk is surely the one that was loaded.
    module.add("BUILD_ID", primfuse::build_id())?;

    let packages: String = py.import("sysconfig")?.call_method1("get_path", ("platlib",))?.extract()?;
    primfuse::codegen::set_libdevice(packages);
    let after_fork = [("after_in_child", wrap_pyfunction!(torch::note_fork, module)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&after_fork))?;
    Ok(())
}
