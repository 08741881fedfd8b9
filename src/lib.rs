//! A tensor fusion compiler: build or parse a graph of PyTorch's ops, compile it, and run it on the CPU or a GPU.
//!
//! ```
//! use primfuse::{Options, Program, Tensor};
//!
//! let text = "
//!     func @scaled_relu[n = 2](%x: tensor<(n)x2xf32, contiguous>, %scale: tensor<2xf32, contiguous>) {
//!       %0 = aten.mul(%x, %scale) : ?
//!       %1 = aten.relu(%0) : ?
//!       return %1
//!     }";
//! let program = Program::compile(primfuse::parse(text, "scaled_relu.mlir")?, Options::default())?;
//!
//! let x = Tensor::from_slice(&[3, 2], &[1.0f32, -2.0, 3.0, 4.0, -5.0, 6.0])?;
//! let scale = Tensor::from_slice(&[2], &[10.0f32, 0.5])?;
//! let outputs = program.run(&[x, scale])?;
//! assert_eq!(outputs[0].to_vec::<f32>()?, [10.0, 0.0, 30.0, 2.0, 0.0, 3.0]);
//! # Ok::<(), primfuse::Error>(())
//! ```
//!
//! [`ir::Builder`] makes a function without text. Types name their device, and [`Tensor::to_device`] moves data.
//! [`export`] compiles ahead of time, for the runtime crate alone to run.

mod cache;
mod dump;
mod error;
mod export;
mod fork;
mod options;
mod pipeline;
mod program;
pub mod report;
mod stats;
mod variant;

#[doc(hidden)]
pub use cache::{KeptKernel, build_id, keep_kernels, kept_kernels};
#[doc(hidden)]
pub use error::catch_panic;
pub use error::{Error, Result};
pub use export::{ExportOptions, export, export_to_file};
#[doc(hidden)]
pub use fork::{prepare_for_forks, wait_for_workers};
pub use options::{Engine, Options};
#[doc(hidden)]
pub use primfuse_codegen as codegen;
pub use primfuse_dialects as ir;
#[doc(hidden)]
pub use primfuse_passes as passes;
pub use primfuse_passes::Lowerings;
pub use primfuse_runtime::{self as runtime, Tensor};
pub use program::{Dispatch, Program};
pub use stats::{Stats, reset_stats, stats};
#[doc(hidden)]
pub use stats::{count_launches, count_opaque_call, is_library_work, op_label, runs_bodies};
pub use variant::{Assumptions, Variant};

/// Reads a function from the IR's text, or from TorchScript IR. `file` names the text in errors.
pub fn parse(text: &str, file: &str) -> Result<ir::Function> {
    Ok(passes::read(text, file)?.main()?.clone())
}
