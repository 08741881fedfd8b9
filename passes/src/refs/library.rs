//! Matrix products. Their refs bring them to `prims.contract`, in memory as eager would give them to a library.
//! A product with a vector is a reduction.

use primfuse_dialects::Prim;

use super::prelude::*;
use super::promotion::broadcast_shape;
use super::{arithmetic, reduction, standalone, view};

pub(super) fn register(table: &mut Table) {
    rows! { table, aten, Contiguous:
        matmul | mv | dot | vdot(self, other) => matmul;
        linear(input, weight, bias = None) => linear;
        mm(self, mat2) => |a, b| of_rank(2, &[a, b], [None, None]);
        bmm(self, mat2) => |a, b| of_rank(3, &[a, b], [None, None]);
        addmm(self, mat1, mat2; beta = 1, alpha = 1) => |c, a, b, beta, alpha| of_rank(2, &[a, b, c], scales(alpha, beta));
        baddbmm(self, batch1, batch2; beta = 1, alpha = 1) =>
            |c, a, b, beta, alpha| of_rank(3, &[a, b, c], scales(alpha, beta));
        addbmm(self, batch1, batch2; beta = 1, alpha = 1) => |c, a, b, beta, alpha| summed_batch(c, a, b, scales(alpha, beta));
        _trilinear(i1, i2, i3, expand1, expand2, expand3, sumdim, unroll_dim = 1) =>
            |a, b, c, of_a, of_b, of_c, dims, _: Ignored| trilinear([(a, of_a), (b, of_b), (c, of_c)], dims);
        _int_mm(self, mat2) => integer_product;
        _weight_int8pack_mm(self, mat2, scales) => scaled_product;
    }
    // Products of integers stay opaque. These rows give a value of the result's type, for programs that do not state it.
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

fn scales(alpha: f64, beta: f64) -> [Option<Scalar>; 2] {
    [alpha, beta].map(|scale| (scale != 1.0).then_some(Scalar::Float(scale)))
}

/// The product of the first two `operands`, with `alpha` and `beta` for it and the third.
pub(super) fn contract<'b>(operands: &[Tensor<'b>], [alpha, beta]: [Option<Scalar>; 2], ty: TensorType) -> Tensor<'b> {
    let (context, mut vals) = (operands[0].context, Vec::new());
    // An addend is an op's first argument, and is put in memory first.
    let addend = operands.get(2).map(|addend| addend.in_memory());
    vals.extend(operands[..2].iter().map(|factor| factor.for_library()).chain(addend));
    context.stored(context.builder.op(Prim::Contract { alpha, beta }, &vals, ty.contiguous()))
}

fn of_rank<'b>(rank: usize, operands: &[Tensor<'b>], scales: [Option<Scalar>; 2]) -> Result<Output<'b>> {
    let (a, b) = (operands[0], operands[1]);
    ensure!(a.rank() == rank, "the factors must have {rank} dimensions, not {}", a.rank());
    let is_plain = a.ty().dtype.is_float() && operands.iter().all(|operand| operand.ty().dtype == a.ty().dtype);
    a.context.leave_to_eager_if(!is_plain, "it is not a product of floats of one dtype")?;
    Ok(Output::New(contract(operands, scales, product_type(a, b)?)))
}

/// The sum of a batch of products is one product, of the factors laid side by side.
fn summed_batch<'b>(c: Tensor<'b>, a: Tensor<'b>, b: Tensor<'b>, scales: [Option<Scalar>; 2]) -> Result<Output<'b>> {
    let fits = a.rank() == 3 && b.rank() == 3 && a.builder().equal(&a.shape()[0], &b.shape()[0]);
    ensure!(fits, "the factors must be equal batches of matrices");
    let depth = &a.shape()[0] * &a.shape()[2];
    let left = view::transpose(a, 0, 1)?.reshape(&[a.shape()[1].clone(), depth])?;
    of_rank(2, &[left, b.reshape(&[&b.shape()[0] * &b.shape()[1], b.shape()[2].clone()])?, c], scales)
}

/// The sum over `dims` of the product of three factors, each with new dimensions of one element where its list says.
fn trilinear<'b>(factors: [(Val<'b>, Vec<i64>); 3], dims: Vec<i64>) -> Result<Val<'b>> {
    /// Beyond so many terms, eager's two products in turn are the faster.
    const MAX_TERMS: i64 = 1 << 20;
    let (dtype, builder) = (factors[0].0.dtype(), factors[0].0.builder);
    if !dtype.is_float() || dims.is_empty() || factors.iter().any(|(x, _)| x.dtype() != dtype) {
        return Err(Error::unsupported("it is not a sum of products of floats of one dtype"));
    }
    let expanded = factors.map(|(x, new)| {
        let (rank, mut own) = ((x.rank() + new.len()) as i64, x.shape().into_iter());
        let is_new = |dim: i64| new.contains(&dim) || new.contains(&(dim - rank));
        let shape = (0..rank).map(|dim| if is_new(dim) { Expr::ONE } else { own.next().unwrap_or(Expr::ONE) });
        widened(x).reshape(&shape.collect::<Vec<_>>())
    });
    let joined = builder.broadcast_together(&expanded);
    if !builder.at_most(&joined[0].tensor().numel(), &MAX_TERMS.into()) {
        return Err(Error::unsupported("the library's products are the faster"));
    }
    Ok(reduction::sum(joined[0] * joined[1] * joined[2], dims, false, None)?.to(dtype))
}

fn integer_product<'b>(a: Tensor<'b>, b: Tensor<'b>) -> Result<Output<'b>> {
    /// On a GPU, eager takes only more rows than this, and other sides that are multiples of the second.
    const GPU_SIDES: [i64; 2] = [16, 8];
    let (ty, builder) = (product_type(a, b)?, a.builder());
    ensure!(a.rank() == 2, "the factors must have 2 dimensions, not {}", a.rank());
    let gpu_takes = || {
        !builder.at_most(&ty.shape[0], &GPU_SIDES[0].into())
            && b.shape().iter().all(|side| builder.equal(&side.modulo(GPU_SIDES[1]), &Expr::ZERO))
    };
    let is_refused = ty.dtype != DType::I8 || ty.device != Device::Cpu && !gpu_takes();
    a.context.leave_to_eager_if(is_refused, "eager refuses these factors")?;
    Ok(Output::New(contract(&[a, b], [None, None], TensorType { dtype: DType::I32, ..ty })))
}

/// `x` times the transpose of `i8` weights, with a scale for each of their rows.
fn scaled_product<'b>(x: Tensor<'b>, weights: Tensor<'b>, scales: Val<'b>) -> Result<Val<'b>> {
    let dtype = x.ty().dtype;
    let fits = x.rank() == 2 && weights.rank() == 2 && scales.rank() == 1 && weights.ty().dtype == DType::I8;
    ensure!(fits && dtype.is_float(), "it takes a matrix of floats, one of i8, and a vector");
    let widened_weights = standalone::row_major(x, weights.read().to(dtype));
    let sums = standalone::multiply(x, view::transpose(widened_weights, 0, 1)?, dtype.computed_as())?.read();
    Ok((sums * scales.to(sums.dtype())).to(dtype))
}

/// The product of the first two `operands`, plus the third.
fn product<'b>(operands: &[Tensor<'b>]) -> Result<Tensor<'b>> {
    let (a, b) = (operands[0], operands[1]);
    match operands {
        [_, _, addend] if a.context.standalone => {
            let sum = standalone::multiply_add(addend.read(), a, b, 1.0, 1.0)?;
            Ok(standalone::row_major(a, sum))
        }
        _ if a.context.standalone || !a.ty().dtype.is_float() && operands.len() == 2 => {
            standalone::multiply(a, b, a.ty().dtype)
        }
        _ => {
            a.context.leave_to_eager_if(!a.ty().dtype.is_float(), "it adds to a product of integers")?;
            Ok(contract(operands, [None, None], product_type(a, b)?))
        }
    }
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
        return product(&[rows, b])?.reshape(&[batch, vec![columns]].concat()).map(Output::Alias);
    }
    let matrix = if a.rank() == 1 { view::unsqueeze(a, 0)? } else { a };
    let batch = broadcast_shape(a.builder(), &matrix.shape()[..matrix.rank() - 2], &b.shape()[..b.rank() - 2]);
    let stacked = |x: Tensor<'b>| {
        let own = &x.shape()[x.rank() - 2..];
        x.expand(&[&batch, own].concat())?.reshape(&[&[Expr::product(&batch)], own].concat())
    };
    let rows = (a.rank() > 1).then(|| a.ty().shape[a.rank() - 2].clone());
    let shape: Vec<Expr> = batch.iter().cloned().chain(rows).chain([columns]).collect();
    product(&[stacked(matrix)?, stacked(b)?])?.reshape(&shape).map(Output::Alias)
}

fn linear<'b>(x: Tensor<'b>, weight: Tensor<'b>, bias: Option<Tensor<'b>>) -> Result<Output<'b>> {
    let weight = view::transpose(weight, 0, -1)?;
    match bias {
        None => matmul(x, weight),
        Some(bias) if weight.rank() == 2 && bias.rank() <= 1 => {
            let (rows, batch) = rows_of(x)?;
            let shape = [&batch, &weight.shape()[1..]].concat();
            product(&[rows, weight, bias])?.reshape(&shape).map(Output::Alias)
        }
        Some(_) => Err(Error::unsupported("its weight is not a matrix, or its bias is not a vector")),
    }
}
