//! Matrix products on a GPU, through cuBLASLt.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as Preference;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t as LayoutAttribute;
use cudarc::cublaslt::sys::{self, cudaDataType};
use cudarc::driver::result;
use primfuse_dialects::DType;

use super::Stream;
use super::blas_library::{Blas, Status};
use super::context::{Context, Describe, outside_capture};
use crate::matmul::{Factor, Matmul};
use crate::{Error, Result};

/// The memory that a product may use for partial sums.
pub(crate) const WORKSPACE_BYTES: usize = 4 << 20;

/// Many of the library's kernels take the batch as a dimension of their grid that ends at 65,535.
const MAX_BATCH: i64 = 1 << 15;

/// The library, with its handle for one GPU. Any number of threads and streams may share a handle.
#[derive(Clone, Copy)]
struct Handle(&'static Blas, sys::cublasLtHandle_t);

// SAFETY: cuBLASLt keeps no state for a call in its handle.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    fn of(ordinal: u8) -> Result<Self> {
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

/// Opens the library for a GPU, so that its absence shows before anything runs.
pub(crate) fn prepare_blas(ordinal: u8) -> Result<()> {
    Handle::of(ordinal).map(drop)
}

/// Queues `matmul` on `stream`. Sums have at least 32 bits, and `f32` factors are not rounded to TF32.
///
/// # Safety
///
/// Its addresses must be valid on this GPU for its shapes and strides, `workspace` must be a multiple of 256 with
/// [`WORKSPACE_BYTES`] behind it, and `stream` must belong to this GPU.
pub(crate) unsafe fn multiply(ordinal: u8, stream: Stream, matmul: &Matmul, workspace: u64) -> Result<()> {
    if matmul.result_bytes() == 0 {
        return Ok(());
    }
    let handle = Handle::of(ordinal)?;
    let _current = Context::of(ordinal)?.enter()?;
    if matmul.depth == 0 {
        // SAFETY: the caller vouches for the result and the stream.
        let cleared = unsafe { result::memset_d8_async(matmul.result, 0, matmul.result_bytes(), stream.0.cast()) };
        return cleared.describe("multiplying matrices");
    }
    let Matmul { rows, columns, depth, .. } = *matmul;
    let result = Factor { address: matmul.result, batch_stride: rows * columns, row_stride: columns, column_stride: 1 };
    // The library's matrices are column-major, so it computes the transpose: right' times left'.
    let matrices = [
        Stored::transpose_of(matmul.right, matmul.dtype, depth, columns)?,
        Stored::transpose_of(matmul.left, matmul.dtype, rows, depth)?,
        Stored::transpose_of(result, matmul.result_dtype, rows, columns)?,
    ];
    (0..matmul.batch).step_by(MAX_BATCH as usize).try_for_each(|first| {
        let (part, count) = (matrices.map(|matrix| matrix.skip(first)), MAX_BATCH.min(matmul.batch - first));
        // SAFETY: these members lie inside the batch, for which the caller vouches.
        unsafe { multiply_stored(handle, stream, part, count as i32, workspace) }
    })
}

/// A batch of column-major matrices, as the library describes them.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stored {
    dtype: DType,
    address: u64,
    rows: i64,
    columns: i64,
    column_stride: i64,
    batch_stride: i64,
    /// Whether the product takes the transpose of what is stored.
    transposed: bool,
}

impl Stored {
    fn transpose_of(factor: Factor, dtype: DType, rows: i64, columns: i64) -> Result<Self> {
        let Factor { address, batch_stride, row_stride, column_stride } = factor;
        // The stride of an extent of 1 is arbitrary, but the library checks it all the same.
        let along = |(length, step): (i64, i64), (lines, line_stride): (i64, i64), transposed| {
            let column_stride = if lines == 1 { length } else { line_stride };
            let stored = Self { dtype, address, rows: length, columns: lines, column_stride, batch_stride, transposed };
            ((step == 1 || length == 1) && column_stride >= length).then_some(stored)
        };
        let (down, across) = ((rows, row_stride), (columns, column_stride));
        along(across, down, false).or(along(down, across, true)).ok_or_else(|| {
            Error::invalid(format!("cuBLASLt cannot take a matrix with the strides [{row_stride}, {column_stride}]"))
        })
    }

    /// The batch without its first members.
    fn skip(self, members: i64) -> Self {
        Self { address: self.address + (members * self.batch_stride) as u64 * self.dtype.size() as u64, ..self }
    }

    /// What divides the address of every one of `count` matrices, up to the most that the library asks about.
    fn alignment(&self, count: i32) -> u32 {
        let step = if count > 1 { self.batch_stride as u64 * self.dtype.size() as u64 } else { 0 };
        1 << (self.address | step | 256).trailing_zeros()
    }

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

/// Queues `c = a * b` for `count` members, under the conditions of [`multiply`], in the GPU's context.
unsafe fn multiply_stored(
    handle: Handle,
    stream: Stream,
    matrices: [Stored; 3],
    count: i32,
    workspace: u64,
) -> Result<()> {
    let (Handle(blas, handle), [a, b, c]) = (handle, matrices);
    let (compute, scale, one): (_, _, *const c_void) = match a.dtype {
        DType::F64 => (CUBLAS_COMPUTE_64F, cudaDataType::CUDA_R_64F, std::ptr::from_ref(&1f64).cast()),
        _ => (CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F, std::ptr::from_ref(&1f32).cast()),
    };
    // These bits are zero in either width.
    let zero = std::ptr::from_ref(&0f64).cast();
    let layouts = [a.layout(blas, count)?, b.layout(blas, count)?, c.layout(blas, count)?];
    let [a_layout, b_layout, c_layout] = layouts.each_ref().map(|layout| layout.0);
    // SAFETY: the descriptors live to the end, each value has the type that its attribute is documented with, the
    // library fills in the choice that it counts, and the caller vouches for the memory and the stream.
    unsafe {
        let create = |operation| (blas.create_operation)(operation, compute, scale);
        let operation = Owned::new(blas, create, blas.destroy_operation)?;
        for (attribute, matrix) in [(CUBLASLT_MATMUL_DESC_TRANSA, a), (CUBLASLT_MATMUL_DESC_TRANSB, b)] {
            // `CUBLAS_OP_N` is 0, and `CUBLAS_OP_T` is 1.
            blas.check(operation.set(blas.set_operation, attribute, i32::from(matrix.transposed)))?;
        }
        let preference = Owned::new(blas, |preference| (blas.create_preference)(preference), blas.destroy_preference)?;
        let limit = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        blas.check(preference.set(blas.set_preference, limit, WORKSPACE_BYTES as u64))?;
        // The other schemes for joining a split product keep its partial sums in the result's dtype.
        let schemes = Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
        let in_compute_type = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        blas.check(preference.set(blas.set_preference, schemes, in_compute_type))?;
        for (attribute, matrix) in [
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
        ] {
            blas.check(preference.set(blas.set_preference, attribute, matrix.alignment(count)))?;
        }
        let (mut choice, mut found) = (MaybeUninit::<sys::cublasLtMatmulHeuristicResult_t>::zeroed(), 0);
        let choice = choice.as_mut_ptr();
        #[rustfmt::skip]
        blas.check((blas.choose_algorithm)(
            handle, operation.0, a_layout, b_layout, c_layout, c_layout, preference.0, 1, choice, &mut found,
        ))?;
        if found == 0 {
            return Err(Error::Cuda(format!("cuBLASLt has no algorithm to multiply {a:?} by {b:?}")));
        }
        let [a, b, c, workspace] = [a.address, b.address, c.address, workspace].map(|address| address as *mut c_void);
        #[rustfmt::skip]
        let status = (blas.matmul)(
            handle, operation.0, one, a, a_layout, b, b_layout, zero, c, c_layout, c, c_layout,
            &raw const (*choice).algo, workspace, WORKSPACE_BYTES, stream.0,
        );
        blas.check(status)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_described_is_the_transpose_of_the_factor() {
        let layouts = [([3, 5], [5, 1]), ([3, 5], [1, 4]), ([1, 5], [0, 1]), ([1, 5], [9, 2]), ([3, 1], [7, 0])];
        for ([rows, columns], [row_stride, column_stride]) in layouts {
            let factor = Factor { address: 0, batch_stride: 0, row_stride, column_stride };
            let stored = Stored::transpose_of(factor, DType::F32, rows, columns).unwrap();
            assert!(stored.column_stride >= stored.rows && stored.rows * stored.columns == rows * columns);
            for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                let (down, across) = if stored.transposed { (row, column) } else { (column, row) };
                assert!(down < stored.rows && across < stored.columns);
                assert_eq!(down + across * stored.column_stride, row * row_stride + column * column_stride);
            }
        }
    }
}
