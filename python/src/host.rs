//! PyTorch as the runtime's host: its tensors, allocator, streams, threads and operators.

use std::ops::Range;

use primfuse::Variant;
use primfuse::ir::Device;
use primfuse::ir::plan::{OpaqueCall, Slot, Step};
use primfuse::runtime::cuda::Stream;
use primfuse::runtime::{Geometry, Host, Outcome, TensorInfo};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::calls::{PreparedCall, push_leaves};
use crate::error::{Error, Exception, Result};
use crate::ranges::Ranges;
use crate::torch::Torch;

pub type Object<'py> = Bound<'py, PyAny>;

/// The host of one call.
pub struct TorchHost<'py, 'v> {
    py: Python<'py>,
    torch: &'static Torch,
    calls: &'v [PreparedCall],
    slots: &'v [Slot],
    ranges: Option<Ranges<'py, 'v>>,
    allows_tf32: bool,
    /// The GPU that allocations have made current, and the one that was current before them.
    gpus: Option<(u8, i64)>,
}

impl<'py> TorchHost<'py, '_> {
    /// A host that has no opaque ops.
    pub fn new(py: Python<'py>) -> Result<Self> {
        Ok(Self { py, torch: Torch::get(py)?, calls: &[], slots: &[], ranges: None, allows_tf32: false, gpus: None })
    }

    /// Runs a variant of `program`.
    pub fn run(
        program: &Object<'py>,
        variant: &Variant,
        inputs: &mut Vec<Object<'py>>,
    ) -> Result<Outcome<Object<'py>>> {
        let py = program.py();
        // Preparing runs Python, which may switch threads: so it must not happen inside the cell's lock.
        if variant.attachment().get().is_none() {
            let calls = variant.plan().calls.iter().map(|opaque| PreparedCall::new(py, &opaque.call, &opaque.sizes));
            let _ = variant.attachment().set(Box::new(calls.collect::<PyResult<Vec<_>>>()?));
        }
        let calls = variant.attachment().get().and_then(|calls| calls.downcast_ref::<Vec<PreparedCall>>());
        let mut host = TorchHost::new(py)?;
        host.calls = calls.map_or(&[], Vec::as_slice);
        (host.slots, host.ranges) = (&variant.plan().slots, Ranges::of(program, variant.plan())?);
        if variant.multiplies() {
            let are_usual;
            (are_usual, host.allows_tf32) = host.torch.product_switches.bind(py).call0()?.extract()?;
            if are_usual {
                return variant.run_multiplying(&mut host, inputs);
            }
        }
        variant.run(&mut host, inputs)
    }

    fn select_gpu(&mut self, ordinal: u8) -> PyResult<()> {
        if self.gpus.is_none_or(|(current, _)| current != ordinal) {
            let previous = self.torch.exchange_gpu.bind(self.py).call1((ordinal,))?.extract()?;
            self.gpus = Some((ordinal, self.gpus.map_or(previous, |(_, original)| original)));
        }
        Ok(())
    }

    fn shape_and_strides(&self, geometry: &Geometry) -> PyResult<(Bound<'py, PyTuple>, Bound<'py, PyTuple>)> {
        Ok((PyTuple::new(self.py, &geometry.shape)?, PyTuple::new(self.py, &geometry.strides)?))
    }
}

impl Drop for TorchHost<'_, '_> {
    fn drop(&mut self) {
        if let Some((current, original)) = self.gpus
            && original != i64::from(current)
            && let Err(error) = self.torch.restore_gpu.bind(self.py).call1((original,))
        {
            error.write_unraisable(self.py, None);
        }
    }
}

// SAFETY: PyTorch keeps a tensor's elements inside its storage, the object keeps that storage alive, and its allocator
// reuses device memory only in the order of the current stream.
unsafe impl<'py> Host for TorchHost<'py, '_> {
    type Object = Object<'py>;
    type Error = Exception;

    fn inspect(&mut self, object: &Object<'py>) -> Result<Option<TensorInfo>> {
        Ok(self.torch.inspect(object))
    }

    fn storage(&mut self, tensor: &Object<'py>) -> Result<Range<u64>> {
        let storage = tensor.call_method0("untyped_storage")?;
        let start: u64 = storage.call_method0("data_ptr")?.extract()?;
        Ok(start..start + storage.call_method0("nbytes")?.extract::<u64>()?)
    }

    fn as_size(&mut self, object: &Object<'py>) -> Option<i64> {
        object.extract().ok()
    }

    fn size(&mut self, value: i64) -> Result<Object<'py>> {
        Ok(value.into_bound_py_any(self.py)?)
    }

    fn allocate(&mut self, geometry: &Geometry) -> Result<(Object<'py>, u64)> {
        let empty = match geometry.device {
            Device::Cpu => &self.torch.empty_cpu,
            Device::Cuda(ordinal) => {
                self.select_gpu(ordinal)?;
                &self.torch.empty_on_current_gpu
            }
        };
        let (shape, strides) = self.shape_and_strides(geometry)?;
        let tensor = empty.bind(self.py).call1((shape, strides, self.torch.dtype_object(geometry.dtype)))?;
        let address = self.torch.address(&tensor).ok_or_else(|| Error::new_err("a new tensor has no memory"))?;
        Ok((tensor, address))
    }

    fn view(&mut self, base: &Object<'py>, geometry: &Geometry, offset: i64) -> Result<Object<'py>> {
        let (shape, strides) = self.shape_and_strides(geometry)?;
        if self.torch.dtype_of(base) != Some(geometry.dtype) {
            let arguments = (base, self.torch.dtype_object(geometry.dtype), shape, strides, offset);
            return Ok(self.torch.module.bind(self.py).call_method1("view_as_dtype", arguments)?);
        }
        Ok(self.torch.reinterpret.bind(self.py).call1((base, shape, strides, offset))?)
    }

    fn copy(&mut self, target: &Object<'py>, source: &Object<'py>) -> Result<()> {
        self.torch.module.bind(self.py).call_method1("copy", (target, source))?;
        Ok(())
    }

    fn call(
        &mut self,
        index: usize,
        call: &OpaqueCall,
        operands: &[Object<'py>],
        sizes: &[i64],
        results: &mut Vec<Object<'py>>,
    ) -> Result<()> {
        let returned = self.calls[index].run(self.py, operands, sizes)?;
        if !call.results.is_empty() {
            push_leaves(returned, results);
        }
        // Tracing does not foresee every result that a library leaves conjugated.
        for (result, &slot) in results.iter_mut().zip(&call.results) {
            let is_complex = matches!(self.slots.get(slot), Some(Slot::Tensor(own)) if own.ty.dtype.is_complex());
            if is_complex && self.torch.is_lazy(result) {
                *result = result.call_method0("resolve_conj")?;
            }
        }
        Ok(())
    }

    fn stream(&mut self, ordinal: u8) -> Result<Stream> {
        let handle: usize = self.torch.current_stream.bind(self.py).call1((ordinal,))?.extract()?;
        Ok(Stream(handle as *mut _))
    }

    fn threads(&mut self) -> usize {
        self.torch.threads()
    }

    fn parallel(&mut self, workers: usize, work: &(dyn Fn() + Sync)) {
        let torch = self.torch;
        self.py.detach(|| torch.parallel(workers, work));
    }

    fn check_interrupt(&mut self) -> Result<()> {
        Ok(self.py.check_signals()?)
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        Ok(self.ranges.as_mut().map_or(Ok(()), |ranges| ranges.begin(step))?)
    }

    fn allows_tf32(&mut self) -> bool {
        self.allows_tf32
    }
}
