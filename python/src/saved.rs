//! Writing `.pfx` files, and running them on PyTorch's tensors.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use primfuse::ir::{Device, GpuTarget, Target};
use primfuse::runtime::saved::{self, LoadedProgram};
use primfuse::runtime::{Geometry, Host, Tensor, TensorInfo, cuda};
use primfuse::{ExportOptions, catch_panic};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::fork;
use crate::fx::Graph;
use crate::host::{Object, TorchHost};
use crate::interrupt::interruptible;
use crate::program::Settings;

/// What GPU kernels assume of an input's address.
const ALIGNMENT: u64 = 16;

/// `primfuse._export.export.Module`.
#[derive(FromPyObject)]
pub struct Module<'py> {
    graph: Graph<'py>,
    bodies: Vec<Graph<'py>>,
    weights: Vec<(String, Object<'py>)>,
    maxima: BTreeMap<String, i64>,
    may_be_zero: Vec<String>,
    note: String,
}

/// Compiles `module`, whose weights are on the CPU, into the file at `path`. A target may also be a GPU, as in `cuda:0`.
#[pyfunction]
pub fn export<'py>(
    #[pyo3(from_py_with = fork::extract)] module: Module<'py>,
    targets: Vec<String>,
    #[pyo3(from_py_with = fork::extract)] settings: Settings<'py>,
    path: Object<'py>,
) -> Result<()> {
    let (py, path): (_, PathBuf) = (path.py(), path.extract()?);
    let Module { graph, bodies, weights, maxima, may_be_zero, note } = module;
    let function = interruptible(|| Ok(graph.function()?))?;
    let bodies = interruptible(|| Ok(bodies.iter().map(Graph::function).collect::<PyResult<_>>()?))?;
    let targets = targets.iter().map(|name| target(name)).collect::<Result<_>>()?;
    let mut host = TorchHost::new(py)?;
    let inspected = weights.iter().map(|(name, weight)| {
        let info = host.inspect(weight)?.filter(|info| info.geometry.device == Device::Cpu);
        Ok((name.clone(), info.ok_or_else(|| Error::new_err(format!("the weight `{name}` is not a dense tensor")))?))
    });
    let inspected = inspected.collect::<Result<Vec<_>>>()?;
    let Settings { fast_math, deterministic, .. } = settings;
    let export = || -> primfuse::Result<()> {
        let borrow = |(name, info): (String, TensorInfo)| {
            // SAFETY: `weights` keeps the tensors alive, and they are only read.
            unsafe { Tensor::from_raw(&info.geometry, info.address) }.map(|tensor| (name, tensor))
        };
        let mut options = ExportOptions::default();
        (options.targets, options.maxima, options.note) = (targets, maxima, note);
        (options.bodies, options.may_be_zero) = (bodies, may_be_zero);
        (options.fast_math, options.lowerings.deterministic) = (fast_math, deterministic);
        options.weights = inspected.into_iter().map(borrow).collect::<std::result::Result<_, _>>()?;
        primfuse::export_to_file(&function, &options, path)
    };
    interruptible(|| Ok(py.detach(export)?))
}

fn target(name: &str) -> Result<Target> {
    match name.strip_prefix("cuda:").map(str::parse) {
        Some(Ok(ordinal)) => Ok(Target::Gpu(GpuTarget { has_warp_groups: false, ..cuda::target(ordinal)? })),
        _ => Ok(name.parse().map_err(|known| Error::new_err(format!("unknown target {name:?}: {known}")))?),
    }
}

#[pyclass(frozen, module = "primfuse._primfuse")]
pub struct SavedProgram {
    saved: saved::SavedProgram,
    /// The program on each device that a call has used. One with state is on a single device.
    loaded: Mutex<HashMap<Device, Arc<LoadedProgram>>>,
}

#[pymethods]
impl SavedProgram {
    #[new]
    fn new(py: Python, path: PathBuf) -> Result<Self> {
        Ok(Self { saved: py.detach(|| saved::SavedProgram::open(path))?, loaded: Mutex::default() })
    }

    #[getter]
    fn note(&self) -> &str {
        self.saved.note()
    }

    #[getter]
    fn targets(&self) -> Vec<&str> {
        self.saved.targets().collect()
    }

    #[getter]
    fn has_state(&self) -> bool {
        !self.saved.state().is_empty()
    }

    #[getter]
    fn is_seeded(&self) -> bool {
        self.saved.is_seeded()
    }

    fn __str__(&self) -> String {
        self.saved.to_string()
    }

    fn reset(&self, py: Python) -> Result<()> {
        let loaded = self.loaded().clone();
        Ok(py.detach(|| loaded.values().try_for_each(|program| program.reset()))?)
    }

    fn fork(&self, py: Python) -> Result<Self> {
        let loaded = self.loaded().clone();
        let fork = |(&device, program): (&Device, &Arc<LoadedProgram>)| program.fork().map(|own| (device, own.into()));
        let forks = py.detach(|| loaded.iter().map(fork).collect::<std::result::Result<_, _>>())?;
        Ok(Self { saved: self.saved.clone(), loaded: Mutex::new(forks) })
    }

    /// Runs on the device of the inputs, with PyTorch's allocator for the outputs, and its threads or current stream.
    fn run<'py>(&self, py: Python<'py>, mut inputs: Vec<Object<'py>>) -> Result<Vec<Object<'py>>> {
        catch_panic(|| {
            let (mut host, mut infos) = (TorchHost::new(py)?, Vec::new());
            for (position, input) in inputs.iter_mut().enumerate() {
                infos.push(self.conform(&mut host, position, input)?);
            }
            let program = self.on(self.device_of(&infos)?)?;
            let types: Vec<_> = infos.iter().map(|info| (info.geometry.dtype, &info.geometry.shape[..])).collect();
            let call = program.prepare(&types)?;
            let outputs = call.outputs().iter().map(|geometry| host.allocate(geometry));
            let (outputs, output_addresses): (Vec<_>, Vec<_>) = outputs.collect::<Result<_>>()?;
            let input_addresses: Vec<u64> = infos.iter().map(|info| info.address).collect();
            // SAFETY: the tensors are row-major and on the program's device, the outputs are new, and PyTorch reuses
            // device memory only in the order of the current stream.
            unsafe { call.run_in(&mut host, &input_addresses, &output_addresses) }?;
            primfuse::count_launches(call.launches());
            Ok(outputs)
        })
    }
}

impl SavedProgram {
    /// Describes `input`, after replacing it with a copy unless it is row-major and aligned.
    fn conform<'py>(
        &self,
        host: &mut TorchHost<'py, '_>,
        position: usize,
        input: &mut Object<'py>,
    ) -> Result<TensorInfo> {
        let Some(info) = host.inspect(input)? else {
            let name = self.saved.inputs().get(position).map_or(position.to_string(), |spec| spec.name.clone());
            return Err(Error::new_err(format!("input `{name}` must be a dense tensor on the CPU or a GPU")).into());
        };
        let geometry = Geometry::contiguous(info.geometry.dtype, info.geometry.device, &info.geometry.shape);
        if geometry == info.geometry && (geometry.device == Device::Cpu || info.address.is_multiple_of(ALIGNMENT)) {
            return Ok(info);
        }
        let (copy, address) = host.allocate(&geometry)?;
        host.copy(&copy, input)?;
        *input = copy;
        Ok(TensorInfo { geometry, offset: 0, address })
    }

    fn device_of(&self, inputs: &[TensorInfo]) -> Result<Device> {
        let mut devices = inputs.iter().map(|info| info.geometry.device);
        let only_gpus = || self.saved.targets().all(|target| target.starts_with("sm_"));
        let first = devices.next().unwrap_or_else(|| if only_gpus() { Device::Cuda(0) } else { Device::Cpu });
        match devices.find(|&other| other != first) {
            Some(other) => {
                Err(Error::new_err(format!("the inputs must be on one device, not {first} and {other}")).into())
            }
            None => Ok(first),
        }
    }

    fn loaded(&self) -> MutexGuard<'_, HashMap<Device, Arc<LoadedProgram>>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn on(&self, device: Device) -> Result<Arc<LoadedProgram>> {
        let mut loaded = self.loaded();
        if let Some(program) = loaded.get(&device) {
            return Ok(program.clone());
        }
        if let Some(home) = loaded.keys().next().filter(|_| self.has_state()) {
            let advice = "load the file again for another device";
            return Err(Error::new_err(format!("the program's state is on {home}, not {device}: {advice}")).into());
        }
        // SAFETY: `primfuse.load` tells its callers to trust a file as they would a shared library.
        let program = Arc::new(unsafe { self.saved.load(device) }?);
        Ok(loaded.entry(device).or_insert(program).clone())
    }
}
