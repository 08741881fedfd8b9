//! Running a `.pfx` file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use primfuse::ir::{Device, Expr, Function, FunctionKind, Symbol, TensorType};
use primfuse::runtime::cuda::{self, Stream};
use primfuse::runtime::saved::{Extent, FileError, LoadedProgram, MAGIC, PreparedCall, SavedProgram};
use primfuse::runtime::{self, Argument, Tensor};

use super::machine::Machine;
use crate::{Failure, Result};

/// Whether the file is named or starts as a saved program. A pipe is not looked into, which would consume it.
pub(super) fn is_saved(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let mut starts_so = || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC;
    path.extension() == Some("pfx".as_ref()) || (path.is_file() && starts_so())
}

fn in_file(path: &Path, error: runtime::Error) -> Failure {
    match error {
        runtime::Error::File(FileError::Io(_)) | runtime::Error::Cuda(_) => Failure::from(error),
        _ => Failure::in_file(path, error),
    }
}

pub(super) fn open(path: &Path) -> Result<SavedProgram> {
    SavedProgram::open(path).map_err(|error| in_file(path, error))
}

pub(super) fn load(path: &Path, machine: Machine) -> Result<LoadedProgram> {
    let saved = open(path)?;
    let has_code = |for_gpu: bool| saved.targets().any(|target| target.starts_with("sm_") == for_gpu);
    let device = match machine {
        Machine::Auto if has_code(true) && (!has_code(false) || cuda::target(0).is_ok()) => Device::Cuda(0),
        Machine::Auto | Machine::Cpu => Device::Cpu,
        Machine::Cuda => Device::Cuda(0),
        Machine::Sim | Machine::Reference => {
            return Err(Failure::new("the interpreters need the program's IR, which a .pfx file does not hold"));
        }
    };
    // SAFETY: whoever runs a file vouches for it, as for any other program.
    unsafe { saved.load(device) }.map_err(|error| in_file(path, error))
}

/// A function with the program's parameters and no ops, to make inputs for.
pub(super) fn signature(program: &LoadedProgram) -> Function {
    let mut function = Function::new("saved", FunctionKind::Program);
    let dimensions = program.saved().dimensions().iter();
    function.sizes.symbols = dimensions.map(|own| (Symbol::new(&own.name, Some(own.min)), own.example)).collect();
    for input in program.saved().inputs() {
        let shape = input.shape.iter().map(|extent| match *extent {
            Extent::Fixed(extent) => extent.into(),
            Extent::Dynamic { dimension, scale, offset } => {
                Expr::from(function.sizes.symbols[dimension].0.clone()) * scale + offset
            }
        });
        let ty = TensorType::new(input.dtype, shape.collect::<Vec<_>>(), program.device());
        let param = function.new_value(ty.contiguous().into());
        function.body.params.push(param);
        function.param_names.push(input.name.clone());
    }
    function
}

pub(super) fn prepare<'p>(program: &'p LoadedProgram, inputs: &[Argument]) -> Result<PreparedCall<'p>> {
    let types = inputs.iter().map(|input| input.tensor().map(|tensor| (tensor.dtype(), tensor.shape())));
    Ok(program.prepare(&types.collect::<Result<Vec<_>, _>>()?)?)
}

/// Runs `program` on inputs that were made for its [`signature`], and leaves its GPU kernels queued.
pub(super) fn start(program: &LoadedProgram, inputs: &[Argument]) -> Result<Vec<Argument>> {
    let call = prepare(program, inputs)?;
    let outputs = call.outputs().iter().map(Tensor::empty).collect::<Result<Vec<_>, _>>()?;
    let inputs = inputs.iter().map(|input| input.tensor().map(Tensor::address)).collect::<Result<Vec<_>, _>>()?;
    // SAFETY: the tensors are row-major, on the program's device, and freed in the order of the default stream.
    unsafe { call.run(&inputs, &outputs.iter().map(Tensor::address).collect::<Vec<_>>(), Stream::DEFAULT) }?;
    Ok(outputs.into_iter().map(Argument::from).collect())
}
