//! Runs compiled programs. This crate links neither MLIR nor egg.
//!
//! To run a model that was exported to a `.pfx` file, start at [`saved`]. The rest serves the compiler.
//!
//! An [`Executable`] is a [`Plan`](primfuse_dialects::Plan) with a loaded [`Kernel`] for each of its entries. One
//! call of [`Executable::run`] walks the whole plan. The [`Host`] owns the tensors and runs the opaque ops:
//! [`DefaultHost`] does so with this crate's own [`Tensor`], and PyTorch is another host.
//!
//! Two interpreters serve the tests, and never stand in for generated code: `interpret` is the reference for prims,
//! and `Executable::simulated` runs scheduled kernels with every access checked. They need the feature `interpreters`,
//! which is on by default.

#[cfg(feature = "interpreters")]
mod bits;
mod cpu;
pub mod cuda;
mod default_host;
mod error;
mod execute;
mod host;
#[cfg(feature = "interpreters")]
mod interpret;
mod kernel;
mod matmul;
pub mod saved;
#[cfg(feature = "interpreters")]
mod simulate;
mod tensor;

pub use cpu::NativeCode;
pub use default_host::{Argument, DefaultHost, OpaqueOps, run_library_op};
pub use error::{Error, Refusal, Result};
pub use execute::{Executable, Outcome};
pub use host::{Dims, Geometry, Host, TensorInfo};
#[cfg(feature = "interpreters")]
pub use interpret::interpret;
pub use kernel::Kernel;
pub use primfuse_dialects::{DType, Device};
#[cfg(feature = "interpreters")]
#[doc(hidden)]
pub use simulate::{LaunchCost, Share};
pub use tensor::{Element, Tensor};
