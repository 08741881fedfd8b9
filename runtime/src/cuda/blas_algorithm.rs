//! One of cuBLASLt's algorithms, with the descriptors that it was chosen for.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::cublasComputeType_t as Compute;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t as Attribute;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as Preference;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t as LayoutAttribute;
use cudarc::cublaslt::sys::{self, cudaDataType};
use primfuse_dialects::DType;

use super::blas_library::{Blas, Status};
use super::context::{Context, outside_capture};
use super::{Stream, Terms};
use crate::{Error, Result};

/// The library, with its handle for one GPU. Any number of threads and streams may share a handle.
#[derive(Clone, Copy)]
pub(super) struct Handle(&'static Blas, sys::cublasLtHandle_t);

// SAFETY: cuBLASLt keeps no state for a call in its handle.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    pub fn of(ordinal: u8) -> Result<Self> {
        static HANDLES: [OnceLock<Result<Handle>>; 256] = [const { OnceLock::new() }; 256];
        let create = || {
            let _current = Context::of(ordinal)?.enter()?;
            let (blas, mut handle) = (Blas::get()?, null_mut());
            // SAFETY: the pointer is to a live handle, and the GPU's context is current.
            blas.check(outside_capture(|| unsafe { (blas.create)(&mut handle) }))?;
            Ok(Self(blas, handle))
        };
        HANDLES[usize::from(ordinal)].get_or_init(create).clone()
    }
}

/// A batch of column-major matrices, as the library describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Matrices {
    pub dtype: DType,
    pub rows: i64,
    pub columns: i64,
    pub column_stride: i64,
    pub batch_stride: i64,
    /// Whether the product takes the transpose of what is stored.
    pub transposed: bool,
}

impl Matrices {
    fn layout(&self, blas: &Blas, count: i32) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let (dtype, rows, columns) = (data_type(self.dtype), self.rows as u64, self.columns as u64);
        // SAFETY: the functions belong together, and each value has the type that its attribute is documented with.
        unsafe {
            let create = |layout| (blas.create_layout)(layout, dtype, rows, columns, self.column_stride);
            let layout = Owned::new(blas, create, blas.destroy_layout)?;
            if count > 1 {
                let stride = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                blas.check(layout.set(blas.set_layout, LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count))?;
                blas.check(layout.set(blas.set_layout, stride, self.batch_stride))?;
            }
            Ok(layout)
        }
    }
}

/// `c = a * b + bias` for `count` members, wherever they lie.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    /// `a`, `b` and `c`.
    pub matrices: [Matrices; 3],
    pub count: i32,
    /// What divides the address of every member of each, up to the most that the library asks about.
    pub alignments: [u32; 3],
    pub has_bias: bool,
    pub terms: Terms,
}

/// Where the tensors of a [`Problem`] lie in one run.
pub(super) struct Addresses {
    pub matrices: [u64; 3],
    pub bias: Option<u64>,
    pub workspace: u64,
}

pub(super) struct Algorithm {
    handle: Handle,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
    is_double: bool,
}

impl Algorithm {
    /// The library's first choice, so the same for the same problem. `bias` is the address of any that suits it.
    pub fn choose(problem: &Problem, bias: Option<u64>) -> Result<Self> {
        let &Problem { matrices: [a, b, c], count, alignments, terms, .. } = problem;
        let handle @ Handle(blas, _) = Handle::of(terms.ordinal)?;
        let _current = Context::of(terms.ordinal)?.enter()?;
        let (compute, scale) = match a.dtype {
            DType::F64 => (Compute::CUBLAS_COMPUTE_64F, cudaDataType::CUDA_R_64F),
            _ if terms.allows_tf32 => (Compute::CUBLAS_COMPUTE_32F_FAST_TF32, cudaDataType::CUDA_R_32F),
            _ => (Compute::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F),
        };
        let layouts = [a.layout(blas, count)?, b.layout(blas, count)?, c.layout(blas, count)?];
        let [a_layout, b_layout, c_layout] = layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the descriptors are alive, each value has the type that its attribute is documented with, and the
        // library fills in the choice that it counts.
        unsafe {
            let create = |operation| (blas.create_operation)(operation, compute, scale);
            let operation = Owned::new(blas, create, blas.destroy_operation)?;
            for (attribute, matrix) in
                [(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, a), (Attribute::CUBLASLT_MATMUL_DESC_TRANSB, b)]
            {
                // `CUBLAS_OP_N` is 0, and `CUBLAS_OP_T` is 1.
                blas.check(operation.set(blas.set_operation, attribute, i32::from(matrix.transposed)))?;
            }
            if let Some(bias) = bias {
                let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
                blas.check(operation.set(blas.set_operation, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue))?;
                blas.check(operation.set(blas.set_operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias))?;
            }
            let create = |preference| (blas.create_preference)(preference);
            let preference = Owned::new(blas, create, blas.destroy_preference)?;
            let limit = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            blas.check(preference.set(blas.set_preference, limit, terms.workspace_bytes as u64))?;
            // The other schemes for joining a split product keep its partial sums in the result's dtype.
            let in_compute_type = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            for (attribute, value) in [
                (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_compute_type),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments[0]),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments[1]),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments[2]),
                (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments[2]),
            ] {
                blas.check(preference.set(blas.set_preference, attribute, value))?;
            }
            let (mut choice, mut found) = (MaybeUninit::zeroed(), 0);
            #[rustfmt::skip]
            blas.check(outside_capture(|| (blas.choose_algorithm)(
                handle.1, operation.0, a_layout, b_layout, c_layout, c_layout, preference.0, 1, choice.as_mut_ptr(),
                &mut found,
            )))?;
            if found == 0 {
                return Err(Error::Cuda(format!("cuBLASLt has no algorithm to multiply {a:?} by {b:?}")));
            }
            Ok(Self { handle, operation, layouts, choice: choice.assume_init(), is_double: a.dtype == DType::F64 })
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    /// Queues the product on `stream`.
    ///
    /// # Safety
    ///
    /// The addresses must be valid for the problem, and aligned as it says. Its GPU's context must be current.
    pub unsafe fn run(&self, addresses: Addresses, stream: Stream) -> Result<()> {
        let (Handle(blas, handle), operation) = (self.handle, &self.operation);
        let one: *const c_void =
            if self.is_double { std::ptr::from_ref(&1f64).cast() } else { std::ptr::from_ref(&1f32).cast() };
        // These bits are zero in either width.
        let zero = std::ptr::from_ref(&0f64).cast();
        let [a_layout, b_layout, c_layout] = self.layouts.each_ref().map(|layout| layout.0);
        let [a, b, c] = addresses.matrices.map(|address| address as *mut c_void);
        // SAFETY: the descriptors are alive and this thread's own, and the caller vouches for the rest.
        unsafe {
            if let Some(bias) = addresses.bias {
                blas.check(operation.set(blas.set_operation, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias))?;
            }
            #[rustfmt::skip]
            let status = (blas.matmul)(
                handle, operation.0, one, a, a_layout, b, b_layout, zero, c, c_layout, c, c_layout,
                &raw const self.choice.algo, addresses.workspace as *mut c_void, self.workspace_bytes(), stream.0,
            );
            blas.check(status)
        }
    }
}

fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F64 => cudaDataType::CUDA_R_64F,
        _ => cudaDataType::CUDA_R_32F,
    }
}

type Destroy<T> = unsafe extern "C" fn(*mut T) -> Status;
type Set<T, A> = unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> Status;

/// One of the library's descriptors, with the function that frees it.
struct Owned<T>(*mut T, Destroy<T>);

impl<T> Owned<T> {
    /// `destroy` must free what `create` stores.
    unsafe fn new(blas: &Blas, create: impl FnOnce(*mut *mut T) -> Status, destroy: Destroy<T>) -> Result<Self> {
        let mut descriptor = null_mut();
        blas.check(create(&raw mut descriptor))?;
        Ok(Self(descriptor, destroy))
    }

    /// `V` must be the attribute's type.
    unsafe fn set<A, V>(&self, set: Set<T, A>, attribute: A, value: V) -> Status {
        // SAFETY: the descriptor is alive, and the library copies the value.
        unsafe { set(self.0, attribute, (&raw const value).cast(), size_of::<V>()) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the descriptor's only owner, and queued products no longer need it.
        unsafe { (self.1)(self.0) };
    }
}
