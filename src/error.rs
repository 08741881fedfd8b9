//! The error type, and the net that keeps a panic from reaching a user.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use primfuse_dialects::interrupt::Interruption;

/// The result of compiling or running.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program did not compile or run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program is malformed, or needs something that primfuse lacks.
    #[error(transparent)]
    Program(#[from] primfuse_dialects::Error),
    /// No code could be generated for a kernel.
    #[error(transparent)]
    Codegen(#[from] primfuse_codegen::Error),
    /// The inputs do not fit the program, or loading or running it failed.
    #[error(transparent)]
    Runtime(#[from] primfuse_runtime::Error),
    /// A bug in primfuse.
    #[error("internal error in primfuse: {0}")]
    Internal(String),
}

thread_local! {
    /// While this thread is inside [`catch_panic`]: what its last panic said.
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `work`, and turns a panic into [`Error::Internal`] without printing it. Other panics print as before, and
/// an [`Interruption`] passes through.
pub fn catch_panic<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let noted = CAUGHT.with_borrow_mut(|caught| caught.as_mut().map(|message| *message = info.to_string()));
            if noted.is_none() || std::env::var_os("RUST_BACKTRACE").is_some() {
                earlier(info);
            }
        }));
    });
    let outer = CAUGHT.replace(Some(String::new()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    let message = CAUGHT.replace(outer).unwrap_or_default();
    match outcome {
        Ok(result) => result,
        Err(payload) if payload.is::<Interruption>() => panic::resume_unwind(payload),
        Err(_) => Err(Error::Internal(message.replace('\n', " ")).into()),
    }
}
