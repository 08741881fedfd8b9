//! Running Python's signal handlers while the compiler works, and raising what they raise.

use primfuse::catch_panic;
use primfuse::ir::interrupt::{self, Interruption};
use pyo3::prelude::*;

use crate::error::Result;

/// Runs `work`, unless a signal handler raises meanwhile, as that of Ctrl-C does. A panic becomes an error too.
pub fn interruptible<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let check_signals = || Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())).map_err(interruption);
    catch_panic(|| {
        interrupt::watching(check_signals, work).unwrap_or_else(|Interruption(reason)| {
            Err((*reason.downcast::<PyErr>().expect("only exceptions interrupt this module's work")).into())
        })
    })
}

/// Leaves the work of the innermost [`interruptible`], which then raises `exception`.
pub fn stop(exception: PyErr) -> ! {
    interrupt::stop(interruption(exception))
}

fn interruption(exception: PyErr) -> Interruption {
    Interruption(Box::new(exception))
}
