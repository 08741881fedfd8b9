//! Native code: loading it, sharing a launch's blocks among threads, and the pages that it writes to.

mod crew;
mod imports;
mod loader;
mod pages;
mod region;
mod shares;

pub(crate) use crew::parallel;
pub use loader::NativeCode;
pub(crate) use pages::prefer_huge_pages;
pub(crate) use region::{Job, run_jobs};
