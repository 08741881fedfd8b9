//! Generated code, run on the CPU and read for the GPU. It is one binary because each links all of MLIR.

mod elementwise;
mod gpu;
mod harness;
mod kernels;
mod lines;
mod math;
