//! A saved program on one device.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::MmapMut;
use primfuse_dialects::plan::{BUFFER_ALIGNMENT, Step};
use primfuse_dialects::{DType, Device};

use super::builds::best_build;
use super::manifest::{Build, Manifest};
use super::state::State;
use super::variants::Chooser;
use super::{FileError, PreparedCall, SavedProgram};
use crate::cpu::NativeCode;
use crate::cuda::{self, CudaKernel, DeviceMemory, Pool, Replays, Stream};
use crate::kernel::Code;
use crate::{Element, Error, Geometry, Kernel, Result, Tensor};

/// A row-major input that borrows its elements.
#[derive(Clone, Copy, Debug)]
pub struct HostSlice<'a> {
    dtype: DType,
    shape: &'a [i64],
    address: u64,
    elements: PhantomData<&'a [u8]>,
}

impl<'a> HostSlice<'a> {
    /// Fails unless there are as many `elements` as `shape` holds.
    pub fn new<T: Element>(shape: &'a [i64], elements: &'a [T]) -> Result<Self> {
        const { assert!(size_of::<T>() == T::DTYPE.size() && align_of::<T>() == size_of::<T>()) };
        let numel = Geometry::contiguous(T::DTYPE, Device::Cpu, shape).numel();
        if shape.iter().any(|&extent| extent < 0) || numel != elements.len() as i64 {
            return Err(Error::invalid(format!("{} elements do not have the shape {shape:?}", elements.len())));
        }
        Ok(Self {
            dtype: T::DTYPE,
            shape,
            address: elements.as_ptr().expose_provenance() as u64,
            elements: PhantomData,
        })
    }
}

/// A saved program, ready to run on one device. Any number of threads may call it at once.
///
/// If it has [state](SavedProgram::state), each call advances that, and calls take turns.
pub struct LoadedProgram {
    pub(super) state: Option<State>,
    pub(super) shared: Arc<Shared>,
}

/// What a program has in common with its forks.
pub(super) struct Shared {
    saved: SavedProgram,
    /// A position in the manifest's builds.
    build: usize,
    pub(super) chooser: Chooser,
    /// The address of each weight on the device.
    pub(super) weights: Vec<u64>,
    /// Dropped before the kernels, as it waits for the calls that run them.
    pub(super) memory: Memory,
    /// Each is loaded when a call first needs it: most belong to other sizes, and a GPU's driver has to compile them.
    kernels: Vec<OnceLock<Result<Arc<Kernel>>>>,
}

/// Where calls get their scratch memory.
pub(super) enum Memory {
    /// What finished calls have left for later ones.
    Host(Mutex<Vec<MmapMut>>),
    Gpu {
        ordinal: u8,
        /// Dropped before the weights, as it waits for the calls that read them.
        pool: Pool,
        replays: Replays,
        _weights: DeviceMemory,
    },
}

impl SavedProgram {
    /// Takes the best code that `device` can run, and brings the weights there.
    ///
    /// # Safety
    ///
    /// A `.pfx` file holds machine code, which runs unchecked. Trust it as you would a shared library: the checksum
    /// finds damage, but does not say who wrote the file.
    pub unsafe fn load(&self, device: Device) -> Result<LoadedProgram> {
        let position = best_build(&self.0.manifest.builds, device)?;
        let build = &self.0.manifest.builds[position];
        let (weights, memory) = match device {
            Device::Cpu => {
                let addresses = self.0.weights.iter().map(|bytes| self.0.file.as_ptr() as u64 + bytes.start as u64);
                (addresses.collect(), Memory::Host(Mutex::default()))
            }
            Device::Cuda(ordinal) => {
                let mut steps = build.variants.iter().flat_map(|own| &own.plan.steps);
                if steps.any(|step| step.count(|step| matches!(step, Step::Product(_))) > 0) {
                    cuda::prepare_blas(ordinal)?;
                }
                let (addresses, weights) = self.upload_weights(ordinal)?;
                let (pool, replays) = (Pool::new(ordinal)?, Replays::default());
                (addresses, Memory::Gpu { ordinal, pool, replays, _weights: weights })
            }
        };
        let kernels = build.entries.iter().map(|_| OnceLock::new()).collect();
        let chooser = Chooser::new(&build.variants);
        let shared = Arc::new(Shared { saved: self.clone(), build: position, chooser, kernels, weights, memory });
        Ok(LoadedProgram { state: State::new(self, device)?, shared })
    }

    fn upload_weights(&self, ordinal: u8) -> Result<(Vec<u64>, DeviceMemory)> {
        let padded = self.0.weights.iter().map(|bytes| bytes.len().next_multiple_of(BUFFER_ALIGNMENT));
        let memory = DeviceMemory::allocate(ordinal, padded.clone().sum::<usize>() + BUFFER_ALIGNMENT)?;
        let (mut addresses, mut address) = (Vec::new(), memory.address.next_multiple_of(BUFFER_ALIGNMENT as u64));
        for (bytes, padded) in self.0.weights.iter().zip(padded) {
            if !bytes.is_empty() {
                // SAFETY: the allocation has room for every weight.
                unsafe { cuda::upload(ordinal, address, &self.0.file[bytes.clone()]) }?;
            }
            addresses.push(address);
            address += padded as u64;
        }
        // Calls may come on streams that do not wait for the default one.
        cuda::finish_uploads(ordinal)?;
        Ok((addresses, memory))
    }
}

impl LoadedProgram {
    /// The file that it was loaded from.
    pub fn saved(&self) -> &SavedProgram {
        &self.shared.saved
    }

    /// Returns the state to what was exported, once the calls so far are done.
    pub fn reset(&self) -> Result<()> {
        self.state.as_ref().map_or(Ok(()), |state| state.reset(self.saved()))
    }

    /// A program with the same code and weights, and a copy of the state that the calls so far have left.
    pub fn fork(&self) -> Result<Self> {
        let state = self.state.as_ref().map(|state| state.duplicate(self.saved(), self.device())).transpose()?;
        Ok(Self { state, shared: self.shared.clone() })
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        if let Memory::Gpu { ordinal, .. } = self.shared.memory { Device::Cuda(ordinal) } else { Device::Cpu }
    }

    /// Runs the program, and returns its outputs in host memory.
    ///
    /// The CPU reads the inputs where they lie, on rayon's current pool. A GPU gets copies, on its default stream.
    pub fn run(&self, inputs: &[HostSlice]) -> Result<Vec<Tensor>> {
        let call = self.prepare(&inputs.iter().map(|input| (input.dtype, input.shape)).collect::<Vec<_>>())?;
        let place = |input: &HostSlice| {
            let geometry = Geometry::contiguous(input.dtype, Device::Cpu, input.shape);
            // SAFETY: the slice has this geometry, outlives the tensor, and is only read.
            let tensor = unsafe { Tensor::from_raw(&geometry, input.address) }?;
            moved(tensor, self.device())
        };
        let inputs = inputs.iter().map(place).collect::<Result<Vec<_>>>()?;
        let outputs = call.outputs().iter().map(Tensor::empty).collect::<Result<Vec<_>>>()?;
        let addresses = |tensors: &[Tensor]| tensors.iter().map(Tensor::address).collect::<Vec<_>>();
        // SAFETY: the tensors have the call's shapes and device, and are freed in the order of the default stream.
        unsafe { call.run(&addresses(&inputs), &addresses(&outputs), Stream::DEFAULT) }?;
        outputs.into_iter().map(|output| moved(output, Device::Cpu)).collect()
    }

    /// Checks the dtype and shape of each input, and works out everything that depends on them.
    pub fn prepare(&self, inputs: &[(DType, &[i64])]) -> Result<PreparedCall<'_>> {
        PreparedCall::new(self, inputs)
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.saved().0.manifest
    }

    pub(super) fn build(&self) -> &Build {
        &self.manifest().builds[self.shared.build]
    }

    /// The kernel of the build's entry at `position`.
    pub(super) fn kernel(&self, position: usize) -> Result<Arc<Kernel>> {
        let load = || {
            let entry = &self.build().entries[position];
            let code = &self.saved().0.file[self.saved().0.code.clone()][entry.code.clone()];
            Ok(Arc::new(Kernel(match self.device() {
                Device::Cpu => Code::Native(NativeCode::load(code, &entry.name).map_err(FileError::malformed)?),
                Device::Cuda(ordinal) => Code::Cuda(CudaKernel::load(&entry.name, entry.block_shape(), code, ordinal)?),
            })))
        };
        self.shared.kernels[position].get_or_init(load).clone()
    }
}

impl std::fmt::Debug for LoadedProgram {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (target, device) = (&self.build().target, self.device());
        f.debug_struct("LoadedProgram").field("target", target).field("device", &device).finish_non_exhaustive()
    }
}

fn moved(tensor: Tensor, device: Device) -> Result<Tensor> {
    if tensor.device() == device { Ok(tensor) } else { tensor.to_device(device) }
}
