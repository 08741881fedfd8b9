//! Tensors as eager PyTorch sees them, with strides, shared storages and updates in place, on top of functional prims.
//!
//! The refs are written against this module, and `decompose` runs them. It knows of neither.

pub(crate) mod layout;
mod lens;
mod memory;
mod sizes;

use std::cell::{Cell, RefCell};

pub(crate) use memory::Tensor;
use primfuse_dialects::{Builder, DType, Device, Error, Function, Result, Value};
use rustc_hash::FxHashMap;
pub(crate) use sizes::{SizeQueries, with_modest_type};

use self::memory::Memory;

/// What the refs of one function share.
pub(crate) struct Context {
    pub builder: Builder,
    /// Whether the program must run without PyTorch.
    pub standalone: bool,
    /// Whether results must not depend on the order in which a GPU's threads run.
    pub deterministic: bool,
    memory: RefCell<Memory>,
    /// The dtype that the program states for the current op's first result. It reveals PyTorch's default dtype.
    pub declared_dtype: Cell<Option<DType>>,
    /// Each device's seed for random numbers, drawn when it is first needed.
    pub seeds: RefCell<FxHashMap<Device, Value>>,
    /// How many random ops there have been. Each has a stream of its own.
    pub random_streams: Cell<u32>,
}

impl Context {
    /// For building a function with the name and sizes of `header`.
    pub fn new(header: &Function) -> Self {
        let (standalone, deterministic, memory, declared_dtype, seeds, random_streams) = Default::default();
        Self { builder: Builder::new(header), standalone, deterministic, memory, declared_dtype, seeds, random_streams }
    }

    /// Keeps the current op opaque in a case that eager refuses or alone defines, unless there is no PyTorch.
    pub fn leave_to_eager_if(&self, applies: bool, reason: &str) -> Result<()> {
        if applies && !self.standalone { Err(Error::unsupported(reason)) } else { Ok(()) }
    }
}
