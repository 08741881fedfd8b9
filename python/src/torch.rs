//! PyTorch's entry points, as `primfuse._torch.entry_points` provides them.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use primfuse::ir::{DType, Device};
use primfuse::runtime::{Dims, Geometry, TensorInfo};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyType};

/// The address of an `at::Tensor`.
type Handle = *const c_void;

/// Reads one property of a tensor, and returns zero on success.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

type Chunk = unsafe extern "C" fn(i64, i64, *mut c_void);

/// Set in a forked process, where OpenMP would wait for its parent's threads.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Keeps kernels on the calling thread from now on.
#[pyfunction]
pub fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Whether any of `values` at these `positions` is a tensor that only PyTorch can read.
#[pyfunction]
pub fn any_is_lazy(values: &Bound<PyList>, positions: Vec<usize>) -> PyResult<bool> {
    let torch = Torch::get(values.py())?;
    Ok(positions.into_iter().any(|position| values.get_item(position).is_ok_and(|value| torch.is_lazy(&value))))
}

pub struct Torch {
    pub module: Py<PyModule>,
    pub empty_cpu: Py<PyAny>,
    pub empty_on_current_gpu: Py<PyAny>,
    pub reinterpret: Py<PyAny>,
    pub current_stream: Py<PyAny>,
    pub exchange_gpu: Py<PyAny>,
    pub restore_gpu: Py<PyAny>,
    pub product_switches: Py<PyAny>,
    /// A module, and its attribute that says whether the profiler is on.
    pub profiler: Py<PyAny>,
    pub profiling_flag: Py<PyString>,
    /// In the order of [`DType::ALL`].
    dtypes: Vec<Py<PyAny>>,
    tensor_class: Py<PyType>,
    handle_offset: usize,
    key_set_offset: usize,
    /// The dispatch keys of a tensor whose elements are not simply what its memory holds.
    lazy_keys: u64,
    layout: Getter<i32>,
    dtype: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    rank: Getter<i64>,
    sizes: Getter<*const i64>,
    strides: Getter<*const i64>,
    offset: Getter<i64>,
    data: Getter<*const c_void>,
    thread_count: unsafe extern "C" fn(*mut u32) -> i32,
    parallel_for: unsafe extern "C" fn(i64, i64, i64, Chunk, *mut c_void) -> i32,
}

impl Torch {
    pub fn get(py: Python) -> PyResult<&'static Self> {
        static TORCH: OnceLock<Torch> = OnceLock::new();
        // Loading runs Python, during which another thread may fork: so it must not happen inside the cell's lock.
        TORCH.get().map_or_else(|| Self::load(py).map(|loaded| TORCH.get_or_init(|| loaded)), Ok)
    }

    fn load(py: Python) -> PyResult<Self> {
        let module = py.import("primfuse._torch.entry_points")?;
        let item = |name: &str| module.getattr(name).map(Bound::unbind);
        let dtype = |dtype: &DType| Ok(module.getattr("DTYPES")?.get_item(dtype.name())?.unbind());
        macro_rules! c_function {
            ($name:literal) => {{
                let address: usize = module.call_method1("c_function", ($name,))?.extract()?;
                // SAFETY: each field has the type that PyTorch's stable C interface declares for its function.
                unsafe { std::mem::transmute_copy(&address) }
            }};
        }
        Ok(Self {
            empty_cpu: item("empty_cpu")?,
            empty_on_current_gpu: item("empty_on_current_gpu")?,
            reinterpret: item("reinterpret")?,
            current_stream: item("current_stream")?,
            exchange_gpu: item("exchange_gpu")?,
            restore_gpu: item("restore_gpu")?,
            product_switches: item("product_switches")?,
            profiler: item("PROFILER")?,
            profiling_flag: module.getattr("PROFILING_FLAG")?.cast_into()?.unbind(),
            dtypes: DType::ALL.iter().map(dtype).collect::<PyResult<_>>()?,
            tensor_class: py.import("torch")?.getattr("Tensor")?.cast_into()?.unbind(),
            handle_offset: module.call_method0("handle_offset")?.extract()?,
            key_set_offset: module.call_method0("key_set_offset")?.extract()?,
            lazy_keys: module.call_method0("lazy_keys")?.extract()?,
            layout: c_function!("aoti_torch_get_layout"),
            dtype: c_function!("aoti_torch_get_dtype"),
            device_type: c_function!("aoti_torch_get_device_type"),
            device_index: c_function!("aoti_torch_get_device_index"),
            rank: c_function!("aoti_torch_get_dim"),
            sizes: c_function!("aoti_torch_get_sizes"),
            strides: c_function!("aoti_torch_get_strides"),
            offset: c_function!("aoti_torch_get_storage_offset"),
            data: c_function!("aoti_torch_get_data_ptr"),
            thread_count: c_function!("torch_get_num_threads"),
            parallel_for: c_function!("torch_parallel_for"),
            module: module.unbind(),
        })
    }

    /// The `torch.dtype` for `dtype`.
    pub fn dtype_object(&self, dtype: DType) -> &Py<PyAny> {
        &self.dtypes[dtype as usize]
    }

    /// Describes `object`, if it is a strided tensor with memory, of a dtype and on a device that primfuse knows.
    pub fn inspect(&self, object: &Bound<PyAny>) -> Option<TensorInfo> {
        // The numbers are those of `c10::Layout` and `c10::DeviceType`.
        if self.is_lazy(object) || self.read(object, self.layout, 0)? != 0 {
            return None;
        }
        let dtype = self.dtype_of(object)?;
        let device = match self.read(object, self.device_type, 0)? {
            0 => Device::Cpu,
            1 => Device::Cuda(self.read(object, self.device_index, 0)?.try_into().ok()?),
            _ => return None,
        };
        let rank = self.read(object, self.rank, 0)? as usize;
        let dims = |getter| {
            let first = self.read(object, getter, ptr::null())?;
            // SAFETY: PyTorch points at one integer for each dimension, inside the tensor, which is alive.
            Some(if rank == 0 { Dims::new() } else { Dims::from_slice(unsafe { slice::from_raw_parts(first, rank) }) })
        };
        let geometry = Geometry { dtype, device, shape: dims(self.sizes)?, strides: dims(self.strides)? };
        let (offset, address) = (self.read(object, self.offset, 0)?, self.address(object)?);
        let has_memory = address > offset as u64 * dtype.size() as u64 || geometry.shape.contains(&0);
        has_memory.then_some(TensorInfo { geometry, offset, address })
    }

    pub fn dtype_of(&self, tensor: &Bound<PyAny>) -> Option<DType> {
        DType::from_c10(self.read(tensor, self.dtype, 0)?.into())
    }

    /// The address of a tensor's first element.
    pub fn address(&self, tensor: &Bound<PyAny>) -> Option<u64> {
        self.read(tensor, self.data, ptr::null()).map(|pointer| pointer as u64)
    }

    /// Whether `object` is a tensor that is negated, batched, all zeros or otherwise more than its memory.
    pub fn is_lazy(&self, object: &Bound<PyAny>) -> bool {
        self.handle(object).is_some_and(|handle| {
            // SAFETY: an `at::Tensor` is a pointer to its `TensorImpl`, which holds its dispatch keys at that offset.
            let keys = unsafe { handle.cast::<*const u64>().read().byte_add(self.key_set_offset).read() };
            keys & self.lazy_keys != 0
        })
    }

    fn handle(&self, object: &Bound<PyAny>) -> Option<Handle> {
        // SAFETY: both are live objects.
        let is_tensor = unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), self.tensor_class.as_ptr().cast()) != 0 };
        is_tensor.then(|| object.as_ptr().wrapping_byte_add(self.handle_offset).cast_const().cast())
    }

    fn read<T>(&self, object: &Bound<PyAny>, getter: Getter<T>, mut value: T) -> Option<T> {
        // SAFETY: an instance of `torch.Tensor` holds an `at::Tensor` at its handle, and `object` keeps it alive.
        let succeeded = unsafe { getter(self.handle(object)?, &mut value) == 0 };
        succeeded.then_some(value)
    }

    /// What `torch.get_num_threads()` returns.
    pub fn threads(&self) -> usize {
        let mut count = 1;
        if !FORKED.load(Ordering::Relaxed) {
            // SAFETY: the pointer is to a live integer.
            unsafe { (self.thread_count)(&mut count) };
        }
        count as usize
    }

    /// Calls `work` on up to `workers` of PyTorch's own threads, which are already awake between library calls.
    pub fn parallel(&self, workers: usize, mut work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn chunk(_begin: i64, _end: i64, context: *mut c_void) {
            // SAFETY: the context is the reference below, which outlives the parallel region.
            unsafe { (*context.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: `chunk` takes this context, and the call returns once every chunk has.
        if unsafe { (self.parallel_for)(0, workers as i64, 1, chunk, (&raw mut work).cast()) } != 0 {
            work();
        }
    }
}
