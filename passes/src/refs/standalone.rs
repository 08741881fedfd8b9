//! Products and attention where there is no PyTorch to run them.
//!
//! The runtime multiplies bare matrices, and nothing else. Scales, biases, masks and the softmax become prims, which
//! fuse with their neighbours.

use primfuse_dialects::{Attr, Call};

use super::activation::safe_softmax;
use super::library::product_type;
use super::prelude::*;
use super::promotion::broadcast_shape;
use super::{reduction, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, standalone, Contiguous:
        mm(self, mat2, out_dtype = None) => |a, b, dtype| of_rank(2, a, b, dtype);
        bmm(self, mat2, out_dtype = None) => |a, b, dtype| of_rank(3, a, b, dtype);
        addmm | baddbmm(self, mat1, mat2; beta = 1, alpha = 1) => multiply_add;
        scaled_dot_product_attention(
            query, key, value, attn_mask = None, dropout_p = 0.0, is_causal = false; scale = None, enable_gqa = false
        ) => attention;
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
    let overload = if dtype == ty.dtype { "default" } else { "dtype" };
    let name = format!("aten.{}.{overload}", if a.rank() == 2 { "mm" } else { "bmm" });
    let args = [Attr::Operand(0), Attr::Operand(1)].into_iter().chain((dtype != ty.dtype).then(|| dtype.into()));
    let call = Call::new(name, args.collect(), Vec::new());
    let operands = [a, b].map(|x| if has_library_layout(x) { x } else { row_major(x, x.read()) }.in_memory());
    Ok(a.context.stored(a.builder().op(call, &operands, TensorType { dtype, ..ty }.contiguous())))
}

fn row_major<'b>(peer: Tensor<'b>, value: Val<'b>) -> Tensor<'b> {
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

fn attention<'b>(
    query: Tensor<'b>,
    key: Tensor<'b>,
    value: Tensor<'b>,
    mask: Option<Tensor<'b>>,
    dropout: f64,
    is_causal: bool,
    scale: Option<f64>,
    shares_heads: bool,
) -> Result<Output<'b>> {
    if dropout != 0.0 {
        return Err(Error::unsupported("its dropout needs PyTorch's random numbers"));
    }
    let least_rank = if shares_heads { 3 } else { 2 };
    ensure!([query, key, value].iter().all(|x| x.rank() >= least_rank), "attention needs {least_rank} dimensions");
    let (builder, dtype) = (query.builder(), query.ty().dtype);
    let [key, value] = [key, value].map(|x| if shares_heads { repeat_heads(x, &extent(query, 3)) } else { Ok(x) });
    let inputs = [query, key?, value?];
    let batch = inputs.iter().fold(Vec::new(), |joint, x| broadcast_shape(builder, &joint, &x.shape()[..x.rank() - 2]));
    let unstacked = |x: Tensor<'b>| [&batch, &x.shape()[x.rank() - 2..]].concat();
    let stacked =
        |x: Tensor<'b>| x.expand(&unstacked(x))?.reshape(&[Expr::product(&batch), extent(x, 2), extent(x, 1)]);
    let [query, key, value] = inputs.map(stacked);
    let (query, key, value) = (query?, key?, value?);

    // The scores keep 32 bits, as they do in PyTorch's fused kernels.
    let scores = multiply(query, view::transpose(key, -2, -1)?, dtype.computed_as())?;
    let scale = scale.unwrap_or_else(|| (builder.pin(&extent(query, 1)) as f64).sqrt().recip());
    let (shape, device) = (unstacked(scores), scores.ty().device);
    let mut logits = scores.reshape(&shape)?.read() * scale;
    if let Some(mask) = mask {
        logits = match mask.expand(&shape)?.read() {
            kept if kept.dtype() == DType::Bool => kept.select(logits, f64::NEG_INFINITY),
            bias => logits + bias.to(logits.dtype()),
        };
    }
    if is_causal {
        let [row, column] = [2, 1].map(|from_end| builder.iota(&shape, shape.len() - from_end, device));
        logits = row.ge(column).select(logits, f64::NEG_INFINITY);
    }
    let weights = row_major(scores, safe_softmax(logits, -1, None)?.to(dtype)).reshape(&scores.shape())?;
    let mixed = multiply(weights, value, dtype)?;
    Ok(Output::Fresh(mixed.reshape(&unstacked(mixed))?.read()))
}

/// The extent of the dimension that is `from_end` from the end, counting the last as 1.
fn extent(x: Tensor, from_end: usize) -> Expr {
    x.ty().shape[x.rank() - from_end].clone()
}

/// `x` with each head repeated, so that it has `heads`.
fn repeat_heads<'b>(x: Tensor<'b>, heads: &Expr) -> Result<Tensor<'b>> {
    let (mut grouped, mut repeated, dim) = (x.shape(), x.shape(), x.rank() - 3);
    ensure!(x.builder().hint(&grouped[dim]) > 0, "there are no heads to share");
    grouped.insert(dim + 1, heads.floor_div(&grouped[dim]));
    repeated[dim] = heads.clone();
    view::unsqueeze(x, -3)?.expand(&grouped)?.reshape(&repeated)
}
