//! Products where there is no PyTorch to run them.
//!
//! The runtime's library multiplies bare matrices, and nothing else. Scales and biases become prims, which fuse with
//! their neighbours.

use super::library::{contract, product_type};
use super::prelude::*;
use super::{reduction, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, standalone, Contiguous:
        mm(self, mat2, out_dtype = None) => |a, b, dtype| of_rank(2, a, b, dtype);
        bmm(self, mat2, out_dtype = None) => |a, b, dtype| of_rank(3, a, b, dtype);
        addmm | baddbmm(self, mat1, mat2; beta = 1, alpha = 1) => multiply_add;
    }
}

fn of_rank<'b>(rank: usize, a: Tensor<'b>, b: Tensor<'b>, dtype: Option<DType>) -> Result<Output<'b>> {
    ensure!(a.rank() == rank, "the factors must have {rank} dimensions, not {}", a.rank());
    multiply(a, b, dtype.unwrap_or(a.ty().dtype)).map(Output::New)
}

/// The product of two matrices, or of two equal batches of them, rounded once to `dtype`.
pub(super) fn multiply<'b>(a: Tensor<'b>, b: Tensor<'b>, dtype: DType) -> Result<Tensor<'b>> {
    let ty = product_type(a, b)?;
    ensure!(a.rank() <= 3 && a.shape()[..a.rank() - 2] == b.shape()[..a.rank() - 2], "the batches differ");
    ensure!([ty.dtype, ty.dtype.computed_as()].contains(&dtype), "a product of {} cannot be {dtype}", ty.dtype);
    ensure!(dtype != DType::Bool, "products are not defined on {dtype}");
    if !dtype.is_float() {
        // No library multiplies integers.
        let terms = view::unsqueeze(a, -1)?.read() * view::unsqueeze(b, -3)?.read();
        return Ok(row_major(a, reduction::sum(terms, vec![-2], false, Some(dtype))?));
    }
    if ty.dtype.is_half() && ty.device == Device::Cpu {
        let [a, b] = [a, b].map(|x| row_major(x, widened(x.read())));
        return Ok(row_major(a, multiply(a, b, DType::F32)?.read().to(dtype)));
    }
    let factors = [a, b].map(|x| if has_library_layout(x) { x } else { row_major(x, x.read()) });
    Ok(contract(&factors, [None, None], TensorType { dtype, ..ty }))
}

pub(super) fn row_major<'b>(peer: Tensor<'b>, value: Val<'b>) -> Tensor<'b> {
    peer.context.fresh(value, Layout::contiguous(&value.shape()))
}

/// Whether the rows, or else the columns, are dense and do not overlap.
fn has_library_layout(x: Tensor) -> bool {
    let (shape, strides, last) = (x.shape(), x.layout().strides, x.rank() - 1);
    let runs_along = |inner: usize, outer: usize| {
        (strides[inner] == 1 || shape[inner] == 1)
            && (shape[outer] == 1 || x.builder().at_most(&shape[inner], &strides[outer]))
    };
    runs_along(last, last - 1) || runs_along(last - 1, last)
}

/// `beta * addend + alpha * (a @ b)`.
pub(super) fn multiply_add<'b>(
    addend: Val<'b>,
    a: Tensor<'b>,
    b: Tensor<'b>,
    beta: f64,
    alpha: f64,
) -> Result<Val<'b>> {
    let dtype = a.ty().dtype;
    ensure!(addend.dtype() == dtype, "the addend is {}, but the factors are {dtype}", addend.dtype());
    let scaled = |x: Val<'b>, factor: f64| if factor == 1.0 { x } else { x * factor };
    let product = multiply(a, b, dtype.computed_as())?;
    let sum = scaled(product.read(), alpha);
    let addend = row_major(a, widened(addend)).expand(&product.shape())?.read();
    // A NaN in an addend that is not wanted does not reach the result.
    Ok(if beta == 0.0 { sum } else { sum + scaled(addend, beta) }.to(dtype))
}
