//! Builds an RMS norm from prims, and runs it on a GPU if there is one and otherwise on the CPU.

use primfuse::ir::{Builder, DType, Device, Function, FunctionKind, Reduction, TensorType};
use primfuse::{Options, Program, Tensor};

fn main() -> primfuse::Result<()> {
    let device = if primfuse::runtime::cuda::target(0).is_ok() { Device::Cuda(0) } else { Device::Cpu };

    let builder = Builder::new(&Function::new("rms_norm", FunctionKind::Program));
    let x = builder.param("x", TensorType::new(DType::F32, [2.into(), 4.into()], device).contiguous());
    let scale = ((x * x).reduce(Reduction::Sum, &[1]) / 4.0 + 1e-6).rsqrt();
    let program = Program::compile(builder.finish(&[x * scale.broadcast(&x.shape(), &[0])])?, Options::default())?;

    let input = Tensor::from_slice(&[2, 4], &[1.0f32, -1.0, 1.0, -1.0, 0.0, 0.0, 0.0, 8.0])?;
    let outputs = program.run(&[input.to_device(device)?])?;
    println!("on {device}: {:?}", outputs[0].to_vec::<f32>()?);
    print!("{}", program.explain()?);
    Ok(())
}
