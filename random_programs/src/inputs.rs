//! Inputs that make mistakes show: ties, both signs, and in some tensors the ends of each dtype's range.

use fastrand::Rng;
use primfuse_dialects::{Category, Device, Scalar};
use primfuse_runtime::{Argument, Result, Tensor};

use crate::Program;

impl Program {
    /// Fresh arguments, on the CPU. They are the same on every call, and for each parameter whichever others there are.
    pub fn inputs(&self) -> Result<Vec<Argument>> {
        let sizes = self.sizes();
        let mut inputs: Vec<Argument> = sizes.symbols.iter().map(|&(_, hint)| hint.into()).collect();
        for param in &self.params {
            let tensor = Tensor::of_type(&param.ty(Device::Cpu), &sizes)?;
            fill_with_edge_values(&tensor, param.name.trim_start_matches('%'), self.seed)?;
            inputs.push(tensor.into());
        }
        Ok(inputs)
    }
}

/// Overwrites the whole storage of the input `name` as [`Program::inputs`] does.
pub fn fill_with_edge_values(input: &Tensor, name: &str, seed: u64) -> Result<()> {
    let (storage, dtype) = (input.whole_storage(), input.dtype().part());
    let parts = storage.shape()[0] * (input.dtype().size() / dtype.size()) as i64;
    let mut random = Rng::with_seed(name.bytes().fold(seed, |seed, byte| seed.wrapping_mul(257) ^ u64::from(byte)));
    // Coarse floats tie and cancel. Fine ones show a rounding that was dropped or added.
    let (has_extremes, is_fine) = (random.usize(..5) == 0, random.usize(..3) == 0);
    storage.write_scalars((0..parts).map(|_| {
        match (random.usize(..if has_extremes { 100 } else { 96 }), dtype.category()) {
            (96, _) => Scalar::lowest(dtype),
            (97, _) => Scalar::highest(dtype),
            (98, Category::Float) => Scalar::Float(f64::NAN),
            (99, Category::Float) => Scalar::Float(-0.0),
            (_, Category::Bool) => Scalar::Bool(random.bool()),
            (_, Category::Int) => Scalar::Int(random.i64(-20..=20)),
            _ if is_fine => Scalar::Float(4.0 * random.f64() - 2.0),
            (_, Category::Float | Category::Complex) => Scalar::Float(f64::from(random.i32(-32..=32)) / 16.0),
        }
    }))
}
