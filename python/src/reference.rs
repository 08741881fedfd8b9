//! Running prims in the interpreter, on PyTorch's tensors.

use std::collections::HashMap;
use std::rc::Rc;

use primfuse::Tensor;
use primfuse::ir::{Call, Function, Location};
use primfuse::runtime::{self, Argument, Geometry, Host};
use pyo3::prelude::*;

use crate::calls::{PreparedCall, push_leaves};
use crate::error::{Error, Result};
use crate::host::{Object, TorchHost};

/// Interprets a function of prims, and has PyTorch run its opaque ops.
pub fn interpret<'py>(py: Python<'py>, function: &Function, inputs: &[Object<'py>]) -> Result<Vec<Object<'py>>> {
    let mut bridge = Bridge::new(py)?;
    let arguments = inputs.iter().map(|input| bridge.argument(input)).collect::<Result<Vec<_>>>()?;
    // The interpreter passes on only its own errors, so PyTorch's waits here.
    let mut raised = None;
    let outputs = runtime::interpret(function, &arguments, &mut |call, operands| {
        bridge.call(call, operands).map_err(|exception| {
            raised = Some(exception);
            runtime::Error::Opaque(Location::default(), "PyTorch raised an exception".into())
        })
    });
    let outputs = raised.map_or_else(|| Ok(outputs?), Err)?;
    outputs.iter().map(|output| bridge.object(output)).collect()
}

/// Carries values between the two kinds of tensor, keeping what aliases what.
pub struct Bridge<'py> {
    py: Python<'py>,
    host: TorchHost<'py, 'static>,
    /// By the address of a storage: PyTorch's tensor in it, or in its copy, and the interpreter's same tensor.
    storages: HashMap<u64, (Object<'py>, Tensor)>,
}

impl<'py> Bridge<'py> {
    pub fn new(py: Python<'py>) -> Result<Self> {
        Ok(Self { py, host: TorchHost::new(py)?, storages: HashMap::new() })
    }

    fn call(&mut self, call: &Call, operands: &[Argument]) -> Result<Vec<Argument>> {
        let operands = operands.iter().map(|operand| self.object(operand)).collect::<Result<Vec<_>>>()?;
        let mut leaves = Vec::new();
        primfuse::count_opaque_call(&call.name);
        let returned = PreparedCall::new(self.py, call, &[])?.run(self.py, &operands, &[])?;
        if !returned.is_none() {
            push_leaves(returned, &mut leaves);
        }
        leaves.iter().map(|leaf| self.argument(leaf)).collect()
    }

    /// A tensor borrows the object's memory, and must not outlive the bridge.
    pub fn argument(&mut self, object: &Object<'py>) -> Result<Argument> {
        let Some(info) = self.host.inspect(object)? else {
            let size = object.cast_exact::<pyo3::types::PyInt>().ok().and_then(|size| size.extract().ok());
            return Ok(size.map_or_else(|| Argument::Object(Rc::new(object.clone().unbind())), Argument::Size));
        };
        let storage = self.host.storage(object)?;
        let Geometry { dtype, device, .. } = info.geometry;
        let whole =
            Geometry::contiguous(dtype, device, &[((storage.end - storage.start) / dtype.size() as u64) as i64]);
        // SAFETY: this is the tensor's storage, which `storages` keeps alive for as long as the interpreter runs.
        let whole = unsafe { Tensor::from_raw(&whole, storage.start) }?;
        let tensor = whole.as_strided(&info.geometry.shape, &info.geometry.strides, info.offset)?;
        if !storage.is_empty() {
            self.storages.entry(storage.start).or_insert((object.clone(), tensor.clone()));
        }
        Ok(tensor.into())
    }

    pub fn object(&mut self, argument: &Argument) -> Result<Object<'py>> {
        let tensor = match argument {
            Argument::Tensor(tensor) => tensor,
            Argument::Size(size) => return self.host.size(*size),
            Argument::Object(object) => {
                let object = object.downcast_ref::<Py<PyAny>>().ok_or_else(|| Error::new_err("not a Python object"))?;
                return Ok(object.bind(self.py).clone());
            }
        };
        let storage = tensor.storage();
        if storage.is_empty() {
            return Ok(self.host.allocate(tensor.geometry())?.0);
        }
        if !self.storages.contains_key(&storage.start) {
            let whole = tensor.whole_storage();
            let (copy, address) = self.host.allocate(whole.geometry())?;
            // SAFETY: the memory has just been allocated for this geometry, and `copy` outlives the statement.
            unsafe { Tensor::from_raw(whole.geometry(), address) }?.copy_from(&whole)?;
            self.storages.insert(storage.start, (copy, whole));
        }
        let (base, same) = &self.storages[&storage.start];
        let [own, other] = [tensor, same].map(|tensor| tensor.dtype().size() as i64);
        self.host.view(base, tensor.geometry(), (tensor.offset() * own - same.offset() * other) / own.min(other))
    }
}
