//! The passes that take a program from aten ops to scheduled kernels. None of them does I/O.

mod fuse;
mod group;
mod plan;
mod schedule;

pub use fuse::{Fused, Refusal, fuse};
pub use plan::plan;
pub use schedule::schedule;
