//! Native code: loading it, and sharing a launch's blocks among threads.

mod crew;
mod imports;
mod loader;
mod region;
mod shares;

pub(crate) use crew::parallel;
pub use loader::NativeCode;
pub(crate) use region::{Job, run_jobs};
