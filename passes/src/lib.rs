//! The passes that take a program from aten ops to scheduled kernels. None of them does I/O.

mod plan;

pub use plan::plan;
