//! What Python has to do for this module when the process forks or exits.
//!
//! PyO3 keeps the names of attributes and the types of exceptions in cells, and waits for the GIL while it fills one.
//! A child that is forked at that moment would wait for the cell for ever.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::error::{Error, FallbackWarning, OutOfRangeError, OverlapError, UnsupportedError};
use crate::torch::note_fork;

/// A `threading.RLock` that `os.fork` takes.
static LOCK: OnceLock<Py<PyAny>> = OnceLock::new();

pub fn register_hooks(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    primfuse::prepare_for_forks();
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(wait_for_workers, module)?,))?;
    py.get_type::<Error>();
    py.get_type::<FallbackWarning>();
    py.get_type::<OutOfRangeError>();
    py.get_type::<OverlapError>();
    py.get_type::<UnsupportedError>();

    let (os, lock) = (py.import("os")?, py.import("threading")?.call_method0("RLock")?);
    let (acquire, release) = (lock.getattr("acquire")?, lock.getattr("release")?);
    let locking = [("before", acquire), ("after_in_parent", release.clone()), ("after_in_child", release)];
    os.call_method("register_at_fork", (), Some(&locking.into_py_dict(py)?))?;
    let noting = [("after_in_child", wrap_pyfunction!(note_fork, module)?)];
    os.call_method("register_at_fork", (), Some(&noting.into_py_dict(py)?))?;
    let _ = LOCK.set(lock.unbind());
    Ok(())
}

/// Extracts a struct that derives `FromPyObject`, and so fills such cells, while no thread forks.
pub fn extract<'py, T: FromPyObjectOwned<'py>>(object: &Bound<'py, PyAny>) -> PyResult<T> {
    let call = |method| LOCK.get().map(|lock| lock.call_method0(object.py(), method)).transpose();
    call("acquire")?;
    let extracted = object.extract().map_err(Into::into);
    call("release")?;
    extracted
}

#[pyfunction]
fn wait_for_workers() {
    primfuse::wait_for_workers();
}
