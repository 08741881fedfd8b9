//! Random programs, for finding miscompilations. Nothing here runs compiled code.
//!
//! A [`Program`] comes from a seed. A driver runs it in two ways on [`Program::inputs`], has [`Program::compare`] judge
//! the two runs, and turns a failure into a test with [`Program::shrink`] and [`Program::lit_test`].

mod compare;
mod facts;
mod generate;
mod inputs;
mod program;
mod shrink;

pub use inputs::fill_with_edge_values;
pub use program::Program;
