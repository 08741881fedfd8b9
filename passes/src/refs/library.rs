//! Matrix products. They run in a library, so their refs only bring them to the forms `mm`, `addmm` and `bmm`.
//! A product with a vector is a reduction, and fuses.

use primfuse_dialects::{Attr, Call};

use super::prelude::*;
use super::promotion::broadcast_shape;
use super::{arithmetic, reduction, standalone, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        matmul | mv | dot | vdot(self, other) => matmul;
        linear(input, weight, bias = None) => linear;
    }
    // These ops stay opaque. Their rows give a value of the result's type, for programs that do not state it.
    rows! { table, opaque, Contiguous:
        mm | bmm(self, mat2) => stand_in;
        addmm | baddbmm(self, mat1, mat2; beta = 1, alpha = 1) =>
            |_: Ignored, a, b, _: Ignored, _: Ignored| stand_in(a, b);
    }
}

fn stand_in<'b>(a: Tensor<'b>, b: Tensor<'b>) -> Result<Val<'b>> {
    Ok(a.builder().constant(0, product_type(a, b)?))
}

/// The type of the product of two matrices, or of two equal batches of them.
pub(super) fn product_type(a: Tensor, b: Tensor) -> Result<TensorType> {
    let (left, right, rank) = (a.ty(), b.ty(), a.rank());
    let fits = rank >= 2 && b.rank() == rank && a.builder().equal(&left.shape[rank - 1], &right.shape[rank - 2]);
    ensure!(fits, "the shapes {:?} and {:?} cannot be multiplied", left.shape, right.shape);
    ensure!((left.dtype, left.device) == (right.dtype, right.device), "the factors differ in dtype or device");
    Ok(TensorType::new(left.dtype, [&left.shape[..rank - 1], &right.shape[rank - 1..]].concat(), left.device))
}

/// Calls the library's `name` on `operands`, the last two of which are the factors.
fn product<'b>(name: &str, operands: &[Tensor<'b>]) -> Result<Tensor<'b>> {
    let (a, b) = (operands[operands.len() - 2], operands[operands.len() - 1]);
    match operands {
        _ if !a.context.standalone => {}
        [addend, _, _] => {
            let sum = standalone::multiply_add(addend.read(), a, b, 1.0, 1.0)?;
            return Ok(a.context.fresh(sum, Layout::contiguous(&sum.shape())));
        }
        _ => return standalone::multiply(a, b, a.ty().dtype),
    }
    let ty = product_type(a, b)?.contiguous();
    let call = Call::new(name, (0..operands.len()).map(Attr::Operand).collect(), Vec::new());
    let operands: Vec<Val> = operands.iter().map(|operand| operand.in_memory()).collect();
    Ok(a.context.stored(a.builder().op(call, &operands, ty)))
}

/// `x` as a matrix with one row for each of its vectors, and the shape that those had.
fn rows_of(x: Tensor) -> Result<(Tensor, Vec<Expr>)> {
    let mut batch = x.shape();
    let width = batch.pop().ok_or_else(|| Error::invalid("a factor needs at least one dimension"))?;
    Ok((x.reshape(&[Expr::product(&batch), width])?, batch))
}

fn matmul<'b>(a: Tensor<'b>, b: Tensor<'b>) -> Result<Output<'b>> {
    ensure!(a.rank() > 0 && b.rank() > 0, "a factor needs at least one dimension");
    if b.rank() == 1 {
        let fits = a.builder().equal(&a.ty().shape[a.rank() - 1], &b.ty().shape[0]);
        ensure!(fits, "the shapes {:?} and {:?} cannot be multiplied", a.shape(), b.shape());
        let terms = arithmetic::mul(widened(a.read()).into(), widened(b.read()).into());
        return Ok(Output::Fresh(reduction::sum(terms, vec![-1], false, None)?.to(a.ty().dtype)));
    }
    let columns = b.ty().shape[b.rank() - 1].clone();
    if b.rank() == 2 {
        let (rows, batch) = rows_of(a)?;
        return product("aten.mm.default", &[rows, b])?.reshape(&[batch, vec![columns]].concat()).map(Output::Alias);
    }
    let matrix = if a.rank() == 1 { view::unsqueeze(a, 0)? } else { a };
    let batch = broadcast_shape(a.builder(), &matrix.shape()[..matrix.rank() - 2], &b.shape()[..b.rank() - 2]);
    let stacked = |x: Tensor<'b>| {
        let own = &x.shape()[x.rank() - 2..];
        x.expand(&[&batch, own].concat())?.reshape(&[&[Expr::product(&batch)], own].concat())
    };
    let rows = (a.rank() > 1).then(|| a.ty().shape[a.rank() - 2].clone());
    let shape: Vec<Expr> = batch.iter().cloned().chain(rows).chain([columns]).collect();
    product("aten.bmm.default", &[stacked(matrix)?, stacked(b)?])?.reshape(&shape).map(Output::Alias)
}

fn linear<'b>(x: Tensor<'b>, weight: Tensor<'b>, bias: Option<Tensor<'b>>) -> Result<Output<'b>> {
    let weight = view::transpose(weight, 0, -1)?;
    match bias {
        None => matmul(x, weight),
        Some(bias) if weight.rank() == 2 && bias.rank() <= 1 => {
            let (rows, batch) = rows_of(x)?;
            let shape = [&batch, &weight.shape()[1..]].concat();
            product("aten.addmm.default", &[bias, rows, weight])?.reshape(&shape).map(Output::Alias)
        }
        Some(_) => Err(Error::unsupported("its weight is not a matrix, or its bias is not a vector")),
    }
}
