//! What the runtime needs from the framework around it.

use std::fmt;
use std::ops::Range;

use primfuse_dialects::plan::{OpaqueCall, Step};
use primfuse_dialects::{DType, Device};
use smallvec::SmallVec;

use crate::Error;
use crate::cuda::Stream;

/// One integer for each dimension.
pub type Dims = SmallVec<[i64; 6]>;

/// A tensor's type, with every size known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The element type.
    pub dtype: DType,
    /// Where it lives.
    pub device: Device,
    /// The extent of each dimension.
    pub shape: Dims,
    /// In elements; never negative.
    pub strides: Dims,
}

impl Geometry {
    /// Row-major, with no gaps.
    pub fn contiguous(dtype: DType, device: Device, shape: &[i64]) -> Self {
        let mut strides = Dims::from_elem(1, shape.len());
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
        }
        Self { dtype, device, shape: shape.into(), strides }
    }

    /// The number of elements.
    pub fn numel(&self) -> i64 {
        self.shape.iter().fold(1, |product, &extent| product.saturating_mul(extent))
    }

    /// The number of elements from the first to just past the last; zero if there are none.
    pub fn span(&self) -> i64 {
        let steps = self.shape.iter().zip(&self.strides).map(|(extent, &stride)| (extent - 1).saturating_mul(stride));
        if self.shape.contains(&0) { 0 } else { steps.fold(1, i64::saturating_add) }
    }
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "tensor<")?;
        self.shape.iter().try_for_each(|extent| write!(f, "{extent}x"))?;
        write!(f, "{}", self.dtype)?;
        if self.device != Device::Cpu {
            write!(f, ", {}", self.device)?;
        }
        if *self == Self::contiguous(self.dtype, self.device, &self.shape) {
            write!(f, ", contiguous>")
        } else {
            write!(f, ", strides {:?}>", self.strides)
        }
    }
}

/// What the runtime reads from one of the host's tensors.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// Its dtype, device, shape and strides.
    pub geometry: Geometry,
    /// The position of its first element in its storage.
    pub offset: i64,
    /// The address of its first element.
    pub address: u64,
}

/// The owner of the tensors, the threads and the opaque ops.
///
/// # Safety
///
/// Kernels read and write the addresses that a host reports. Each must be valid for the geometry reported with it,
/// or asked for, while the object lives, and on a GPU until the work queued by then on [`Host::stream`] is done.
pub unsafe trait Host {
    /// A handle on a tensor, an integer or anything else that a program passes around.
    type Object: Clone;
    /// What the host's own operations fail with.
    type Error: From<Error>;

    /// Describes `object`, or returns `None` if it is not a strided tensor of a dtype and device that primfuse knows.
    fn inspect(&mut self, object: &Self::Object) -> Result<Option<TensorInfo>, Self::Error>;

    /// The addresses of a tensor's whole storage. Asked only if a view of it may lie outside the tensor itself.
    fn storage(&mut self, tensor: &Self::Object) -> Result<Range<u64>, Self::Error>;

    /// The value of `object`, if it is an integer.
    fn as_size(&mut self, object: &Self::Object) -> Option<i64>;

    /// The object for an integer.
    fn size(&mut self, value: i64) -> Result<Self::Object, Self::Error>;

    /// A tensor in fresh storage that covers its whole span, and its address, which is a multiple of 16.
    fn allocate(&mut self, geometry: &Geometry) -> Result<(Self::Object, u64), Self::Error>;

    /// A view of the storage of `base`, whose first element lies `offset` elements after that of `base`. If their
    /// dtypes differ, those are elements of the narrower.
    fn view(&mut self, base: &Self::Object, geometry: &Geometry, offset: i64) -> Result<Self::Object, Self::Error>;

    /// Copies `source` into `target`, which has its dtype, device and shape. This brings the result of an opaque op
    /// to the strides and alignment that kernels were compiled for.
    fn copy(&mut self, target: &Self::Object, source: &Self::Object) -> Result<(), Self::Error>;

    /// Runs `call`, which is number `index` of the plan's, and appends the leaves of what it returns to `results`.
    /// `sizes` holds the values of [`OpaqueCall::sizes`].
    fn call(
        &mut self,
        index: usize,
        call: &OpaqueCall,
        operands: &[Self::Object],
        sizes: &[i64],
        results: &mut Vec<Self::Object>,
    ) -> Result<(), Self::Error>;

    /// The stream to launch on, in the primary context of the GPU with this ordinal. Asked once a call.
    fn stream(&mut self, ordinal: u8) -> Result<Stream, Self::Error>;

    /// How many CPU threads a kernel may use.
    fn threads(&mut self) -> usize;

    /// Calls `work` on up to `workers` threads at once, at least one, and returns when all those calls have.
    /// The calls share out the blocks among themselves.
    fn parallel(&mut self, workers: usize, work: &(dyn Fn() + Sync));

    /// Asked before each launch, matrix product and opaque op. An error ends the call there, as on Ctrl-C.
    fn check_interrupt(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Told which of those is about to run, for a profiler. The one before it is then done, or queued on its GPU.
    fn begin(&mut self, _step: &Step) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Whether the runtime's products on a GPU may round `f32` factors to TF32.
    fn allows_tf32(&mut self) -> bool {
        false
    }
}
