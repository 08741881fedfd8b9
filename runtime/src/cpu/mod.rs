//! Native code: loading it, and sharing a launch's blocks among threads.

mod imports;
mod loader;
mod region;
mod shares;

pub use loader::NativeCode;
pub(crate) use region::{Job, run_jobs};
