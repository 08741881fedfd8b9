//! From the compiler's and the runtime's errors to the package's exceptions.

use primfuse::ir::{self, Fault};
use primfuse::runtime::{self, Refusal};
use pyo3::prelude::*;

pyo3::import_exception!(primfuse._errors, Error);
pyo3::import_exception!(primfuse._errors, UnsupportedError);
pyo3::import_exception!(primfuse._errors, OutOfRangeError);
pyo3::import_exception!(primfuse._errors, OverlapError);
pyo3::import_exception!(primfuse._errors, FallbackWarning);

pub type Result<T> = std::result::Result<T, Exception>;

/// A Python exception, which `?` also makes from each crate's error.
pub struct Exception(PyErr);

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(Exception(error): Exception) -> Self {
        error
    }
}

impl From<primfuse::Error> for Exception {
    fn from(error: primfuse::Error) -> Self {
        use primfuse::Error::{Program, Runtime};
        let message = error.to_string();
        Self(match error {
            Program(ir::Error::Unsupported(..)) => UnsupportedError::new_err(message),
            Runtime(runtime::Error::Fault(_, Fault::Index)) => OutOfRangeError::new_err(message),
            Runtime(runtime::Error::Refused(Refusal::Overlap { .. })) => OverlapError::new_err(message),
            _ => Error::new_err(message),
        })
    }
}

impl From<runtime::Error> for Exception {
    fn from(error: runtime::Error) -> Self {
        primfuse::Error::from(error).into()
    }
}

impl From<ir::Error> for Exception {
    fn from(error: ir::Error) -> Self {
        primfuse::Error::from(error).into()
    }
}
