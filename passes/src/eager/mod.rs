//! Tensors as eager PyTorch sees them, with strides, shared storages and updates in place, on top of functional prims.
//!
//! The refs are written against this module, and `decompose` runs them. It knows of neither.

pub(crate) mod layout;
mod lens;
mod memory;
mod patches;
mod sizes;

use std::cell::{Cell, RefCell};

pub(crate) use memory::Tensor;
use primfuse_dialects::{Builder, Device, Error, Function, Result, Type, Value};
use rustc_hash::FxHashMap;
pub(crate) use sizes::{SizeQueries, with_modest_type};

use self::memory::Memory;
use self::patches::Patches;

/// PyTorch's switches for convolutions. They decide which bias and which layout are the faster, and no result.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConvolutionLibrary {
    /// Whether PyTorch's own kernels stand in for cuDNN.
    pub is_disabled: bool,
    /// Whether cuDNN may round `f32` to TF32, for the tensor cores.
    pub allows_tf32: bool,
    /// Whether CPU tensors are treated as a GPU's, so that the simulator runs what a GPU would.
    pub is_simulated: bool,
}

impl ConvolutionLibrary {
    pub(crate) fn is_cudnn(self, device: Device) -> bool {
        !self.is_disabled && (device != Device::Cpu || self.is_simulated)
    }
}

/// What the refs of one function share.
pub(crate) struct Context {
    pub builder: Builder,
    /// Whether the program must run without PyTorch.
    pub standalone: bool,
    /// Whether results must not depend on the order in which a GPU's threads run.
    pub deterministic: bool,
    /// Whether PyTorch is to draw all random numbers.
    pub eager_random: bool,
    /// Which of the CPU's large products the runtime will take from PyTorch.
    pub cpu_products: crate::Served,
    pub convolutions: ConvolutionLibrary,
    memory: RefCell<Memory>,
    patches: RefCell<Patches>,
    /// The types that the program states for the current op's results. They reveal PyTorch's default dtype.
    pub declared_types: RefCell<Vec<Type>>,
    /// Whether each of those results has a user. Empty if that is not known.
    pub used_results: RefCell<Vec<bool>>,
    /// Each device's seed for random numbers, drawn when it is first needed.
    pub seeds: RefCell<FxHashMap<Device, Value>>,
    /// How many random ops there have been. Each has a stream of its own.
    pub random_streams: Cell<u32>,
}

impl Context {
    /// For building a function with the name and sizes of `header`.
    pub fn new(header: &Function) -> Self {
        let (standalone, deterministic, convolutions, memory, patches, declared_types, seeds, random_streams) =
            Default::default();
        Self {
            builder: Builder::new(header),
            standalone,
            deterministic,
            eager_random: false,
            cpu_products: crate::Served::None,
            convolutions,
            memory,
            patches,
            declared_types,
            used_results: RefCell::default(),
            seeds,
            random_streams,
        }
    }

    /// Whether tensors on `device` get a GPU's kernels, if only in the simulator.
    pub fn is_gpu(&self, device: Device) -> bool {
        device != Device::Cpu || self.convolutions.is_simulated
    }

    /// Keeps the current op opaque in a case that eager refuses or alone defines, unless there is no PyTorch.
    pub fn leave_to_eager_if(&self, applies: bool, reason: &str) -> Result<()> {
        if applies && !self.standalone { Err(Error::unsupported(reason)) } else { Ok(()) }
    }
}
