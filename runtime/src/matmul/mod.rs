//! Matrix products that are not generated: in tiles on the CPU, and by cuBLASLt on a GPU.
//!
//! Only the product and a bias are done here. Scaling and conversions fuse into the kernels around it.

mod cpu;

use primfuse_dialects::{DType, Device};

pub(crate) use self::cpu::multiply as multiply_on_cpu;
use crate::cuda::{self, DeviceMemory, Stream};
use crate::{DefaultHost, Error, Geometry, Result, Tensor};

/// A batch of matrices in memory. Strides are in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    pub address: u64,
    pub batch_stride: i64,
    pub row_stride: i64,
    pub column_stride: i64,
}

/// `batch` products of a `rows` by `depth` matrix with a `depth` by `columns` one. Nothing here is negative.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matmul {
    pub dtype: DType,
    pub result_dtype: DType,
    pub batch: i64,
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
    pub left: Factor,
    pub right: Factor,
    /// The address of the results, which are row-major with no gaps.
    pub result: u64,
    /// The address of one element for each column, which is added to every row. Then `depth` is not zero.
    pub bias: Option<u64>,
}

impl Matmul {
    /// Whether a library multiplies factors of `dtype` into `result_dtype`, on a GPU or else on the CPU.
    pub(crate) fn is_supported(dtype: DType, result_dtype: DType, on_gpu: bool) -> bool {
        let is_float = matches!(dtype, DType::F32 | DType::F64) || (on_gpu && dtype.is_half());
        is_float && [dtype, dtype.computed_as()].contains(&result_dtype)
    }

    pub(crate) fn result_bytes(&self) -> usize {
        (self.batch * self.rows * self.columns) as usize * self.result_dtype.size()
    }
}

/// The product of two matrices, or of two equal batches of them. On a GPU it is queued on the default stream.
pub(crate) fn multiply_tensors(left: &Tensor, right: &Tensor, result_dtype: Option<DType>) -> Result<Tensor> {
    let (dtype, device, result_dtype) = (left.dtype(), left.device(), result_dtype.unwrap_or(left.dtype()));
    let refusal = || Error::invalid(format!("cannot multiply {left:?} by {right:?} into {result_dtype}"));
    let (batch, rows, depth, columns) = match (left.shape(), right.shape()) {
        (&[rows, depth], &[inner, columns]) if depth == inner => (None, rows, depth, columns),
        (&[batch, rows, depth], &[others, inner, columns]) if (batch, depth) == (others, inner) => {
            (Some(batch), rows, depth, columns)
        }
        _ => return Err(refusal()),
    };
    if !Matmul::is_supported(dtype, result_dtype, true) || (right.dtype(), right.device()) != (dtype, device) {
        return Err(refusal());
    }
    if !Matmul::is_supported(dtype, result_dtype, device != Device::Cpu) {
        // Compiled programs widen their factors themselves. This serves the interpreter, given a GPU's program.
        let wide = multiply_tensors(&converted(left, DType::F32)?, &converted(right, DType::F32)?, None)?;
        return converted(&wide, result_dtype);
    }
    let shape: Vec<i64> = batch.into_iter().chain([rows, columns]).collect();
    let product = Tensor::empty(&Geometry::contiguous(result_dtype, device, &shape))?;
    let [left, right] = [left, right].map(|tensor| {
        let stride = |from_last: usize| tensor.strides().iter().rev().nth(from_last).copied().unwrap_or(0);
        Factor { address: tensor.address(), batch_stride: stride(2), row_stride: stride(1), column_stride: stride(0) }
    });
    let (batch, result) = (batch.unwrap_or(1), product.address());
    let matmul = Matmul { dtype, result_dtype, batch, rows, columns, depth, left, right, result, bias: None };
    match device {
        // SAFETY: the shapes and strides are those of three live tensors, and the result is new.
        Device::Cpu => unsafe { multiply_on_cpu(&mut DefaultHost::default(), &matmul) },
        Device::Cuda(ordinal) => {
            let workspace = DeviceMemory::allocate(ordinal, cuda::WORKSPACE_BYTES)?;
            let terms = cuda::Terms { ordinal, workspace_bytes: cuda::WORKSPACE_BYTES, allows_tf32: false };
            // SAFETY: as on the CPU. All of this memory is freed in the order of the default stream.
            unsafe { cuda::multiply(&matmul, terms, Stream::DEFAULT, |_| Ok::<_, Error>(workspace.address)) }?;
        }
    }
    Ok(product)
}

fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let copy = Tensor::empty(&Geometry::contiguous(dtype, tensor.device(), tensor.shape()))?;
    copy.write_scalars(tensor.to_scalars()?).map(|()| copy)
}
