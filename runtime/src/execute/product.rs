//! The step that multiplies matrices.

use primfuse_dialects::plan::{BUFFER_ALIGNMENT, Factor, Product};
use primfuse_dialects::{DType, Device};

use super::Frame;
use crate::matmul::{self, Matmul};
use crate::{Geometry, Host, Result, cuda};

/// What PyTorch offers cuBLAS on an H100, so that the library chooses among the same algorithms.
const MAX_HOST_WORKSPACE_BYTES: usize = 32 << 20;

/// The host's memory that cuBLASLt works in on one GPU, during a call that is lent none.
pub(super) struct Workspace<T> {
    ordinal: u8,
    address: u64,
    bytes: usize,
    _owner: T,
}

impl<H: Host> Frame<'_, H> {
    pub(super) fn multiply(&mut self, product: &Product) -> Result<(), H::Error> {
        let [left, right] = [&product.left, &product.right].map(|&Factor { start, strides }| {
            let [batch_stride, row_stride, column_stride] = strides.map(|id| self.sizes[id]);
            matmul::Factor { address: self.address(start), batch_stride, row_stride, column_stride }
        });
        let &Product { dtype, result_dtype, batch, rows, columns, depth, .. } = product;
        let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(|id| self.sizes[id]);
        let (result, bias) = (self.address(product.result), product.bias.map(|bias| self.address(bias)));
        let matmul = Matmul { dtype, result_dtype, batch, rows, columns, depth, left, right, result, bias };
        let device = match product.result.region.slot() {
            Some(slot) => self.buffer(slot)?.ty.device,
            None => self.loan.gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal)),
        };
        match device {
            // SAFETY: whoever supplied the plan vouched that its products stay inside their tensors.
            Device::Cpu => unsafe { matmul::multiply_on_cpu(self.host, &matmul) },
            Device::Cuda(ordinal) => {
                let workspace_bytes = self.loan.gpu.map_or(MAX_HOST_WORKSPACE_BYTES, |_| cuda::WORKSPACE_BYTES);
                let allows_tf32 = dtype == DType::F32 && self.host.allows_tf32();
                let (terms, stream) = (cuda::Terms { ordinal, workspace_bytes, allows_tf32 }, self.stream(ordinal)?);
                // SAFETY: as on the CPU. The stream and the workspace are this call's, on this GPU.
                unsafe { cuda::multiply(&matmul, terms, stream, |bytes| self.workspace(ordinal, bytes)) }?;
            }
        }
        Ok(())
    }

    /// The address of at least so many bytes.
    fn workspace(&mut self, ordinal: u8, bytes: usize) -> Result<u64, H::Error> {
        if let Some(gpu) = self.loan.gpu {
            return Ok(gpu.workspace);
        }
        if let Some(workspace) = self.workspaces.iter().find(|own| own.ordinal == ordinal && own.bytes >= bytes) {
            return Ok(workspace.address);
        }
        self.workspaces.retain(|own| own.ordinal != ordinal);
        let padded = (bytes + BUFFER_ALIGNMENT) as i64;
        let (owner, start) = self.host.allocate(&Geometry::contiguous(DType::U8, Device::Cuda(ordinal), &[padded]))?;
        let address = start.next_multiple_of(BUFFER_ALIGNMENT as u64);
        self.workspaces.push(Workspace { ordinal, address, bytes, _owner: owner });
        Ok(address)
    }
}
