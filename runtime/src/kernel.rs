//! Generated code, loaded and ready to launch.

use primfuse_dialects::plan::PlacedEntry;
use primfuse_dialects::{Device, Target};

use crate::cpu::NativeCode;
use crate::cuda::{BlockShape, CudaKernel};
use crate::{Error, Result};

/// The code of one entry, in this process or on a GPU. It is unloaded when dropped.
pub struct Kernel(pub(crate) Code);

pub(crate) enum Code {
    Native(NativeCode),
    Cuda(CudaKernel),
}

impl Kernel {
    /// Loads the relocatable object or the PTX that was generated for `placed`. Threads may load at the same time.
    pub fn load(placed: &PlacedEntry, code: &[u8]) -> Result<Self> {
        let name = &placed.entry.name;
        match (&placed.target, placed.device) {
            (Target::Cpu(_), Device::Cpu) => match NativeCode::load(code, name) {
                Ok(native) => Ok(Self(Code::Native(native))),
                Err(reason) => Err(Error::invalid(format!("cannot load the kernel {name}: {reason}"))),
            },
            (Target::Gpu(_), Device::Cuda(ordinal)) => {
                Ok(Self(Code::Cuda(CudaKernel::load(name, BlockShape::of(&placed.entry)?, code, ordinal)?)))
            }
            (_, device) => Err(Error::invalid(format!("the kernel {name} was not compiled to run on {device}"))),
        }
    }
}
