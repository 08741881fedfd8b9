//! Plans, the interpreter and the simulator, all driven from IR text.

mod execute;
mod interpret;
mod matmul;
mod saved;
mod simulate;
mod tensor;

use primfuse_dialects::{GpuTarget, Target, Targets, parse};
use primfuse_runtime::{Argument, Element, Executable, Tensor};

fn simulated_on(target: Target, text: &str) -> Executable {
    let module = parse(text, "test.mlir").unwrap_or_else(|error| panic!("{error}"));
    Executable::simulated(primfuse_passes::plan(&module, &Targets::all(target)).unwrap()).unwrap()
}

fn simulated(text: &str) -> Executable {
    simulated_on(Target::Gpu(GpuTarget::typical(90)), text)
}

fn tensor<T: Element>(shape: &[i64], elements: &[T]) -> Argument {
    Tensor::from_slice(shape, elements).unwrap().into()
}

/// The `i32` tensor of 0, 1, 2 and so on.
fn counting(length: i32) -> Tensor {
    Tensor::from_slice(&[length.into()], &Vec::from_iter(0..length)).unwrap()
}

fn elements<T: Element>(argument: &Argument) -> Vec<T> {
    argument.tensor().unwrap().to_vec().unwrap()
}
