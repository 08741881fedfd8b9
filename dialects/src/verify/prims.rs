//! The type rules of the prims.

use super::Signature;
use crate::{Combine, DType, Device, Expr, FunctionKind, Prim, Result, ScalarOp, TensorType, Type};

pub(super) fn check_scalar(signature: &Signature, op: ScalarOp) -> Result<()> {
    signature.counts(op.arity()..=op.arity(), 1)?;
    let result = signature.results[0];
    let in_program = signature.function.kind == FunctionKind::Program;
    let alike = |operand: &&Type| match (operand, result) {
        (Type::Tensor(a), Type::Tensor(b)) => {
            in_program && a.shape == b.shape && a.device == b.device && b.layout.is_none()
        }
        (Type::Vector(_, a), Type::Vector(_, b)) => !in_program && a == b,
        _ => false,
    };
    signature.require(signature.operands.iter().all(alike), "needs one shape and device throughout, and no layout")?;
    let dtypes = signature.operands.iter().map(|operand| signature.dtype(operand)).collect::<Result<Vec<_>>>()?;
    let dtype = signature.dtype(result)?;
    signature.require(op.result_dtype(&dtypes, dtype)? == dtype, "gives another dtype")
}

pub(super) fn check_tensor_prim(signature: &Signature, prim: &Prim) -> Result<()> {
    if let (Prim::Size { value }, [], [Type::Size(size)]) = (prim, &signature.operands[..], &signature.results[..]) {
        return signature.require(value == size, "must repeat its value in its type");
    }
    let arity = match prim {
        Prim::Constant { .. } | Prim::Size { .. } | Prim::Iota { .. } => 0..=0,
        Prim::Cat { .. } | Prim::Gather { .. } => 1..=usize::MAX,
        Prim::Scatter { .. } => 2..=usize::MAX,
        Prim::Check { .. } | Prim::WriteBack => 2..=2,
        Prim::Contract { .. } => 2..=3,
        _ => 1..=1,
    };
    signature.counts(arity, usize::from(*prim != Prim::WriteBack))?;
    let tensors = signature.operands.iter().chain(&signature.results).map(|ty| ty.as_tensor().map(|tensor| &**tensor));
    let tensors: Vec<&TensorType> =
        tensors.collect::<Option<_>>().ok_or_else(|| signature.broken("works on tensors"))?;
    let (x, result) = (tensors[0], tensors[tensors.len() - 1]);
    let operands = &tensors[..signature.operands.len()];
    let require = |holds: bool, rule: &str| signature.require(holds, rule);
    let hint = |expr: &Expr| signature.function.sizes.hint(expr);
    let rising_below =
        |dims: &[usize], rank: usize| dims.is_sorted_by(|a, b| a < b) && dims.iter().all(|&dim| dim < rank);
    let are_indices = |indices: &[&TensorType], shape: &[Expr]| {
        indices.len() == x.rank() && indices.iter().all(|index| index.dtype == DType::I64 && index.shape == shape)
    };
    let can_combine = |combine: Combine| {
        require(combine == Combine::Sum || !x.dtype.is_complex(), "joins complex numbers only by their sum")?;
        combine.op().result_dtype(&[x.dtype; 2], x.dtype).map(drop)
    };

    if let Prim::Contract { alpha, beta } = prim {
        return check_contraction(signature, operands, result, alpha.is_some() || beta.is_some());
    }
    let in_memory = matches!(prim, Prim::Materialize | Prim::AsStrided);
    require(
        *prim == Prim::WriteBack || result.layout.is_some() == in_memory,
        "has a layout exactly if it is in memory",
    )?;
    require(*prim == Prim::Transfer || tensors.iter().all(|tensor| tensor.device == x.device), "needs one device")?;
    let positional = matches!(prim, Prim::Reduce { kind, .. } if kind.is_positional());
    let dtype = if positional { DType::I64 } else { x.dtype };
    require(result.dtype == dtype || *prim == Prim::AsStrided, "gives another dtype")?;
    match prim {
        Prim::Constant { value } => require(value.cast(x.dtype) == *value, "needs a value of its dtype"),
        Prim::Size { value } => require(x.dtype == DType::I64 && !value.has_vars(), "gives an i64 size"),
        Prim::Iota { dim } => {
            require(x.dtype == DType::I64 && *dim < x.rank(), "counts in i64 along one of its dimensions")
        }
        Prim::Broadcast { dims } => {
            require(dims.len() == x.rank() && rising_below(dims, result.rank()), "needs a rising dimension for each")?;
            let fits = x.shape.iter().zip(dims).all(|(extent, &dim)| *extent == 1 || *extent == result.shape[dim]);
            require(fits, "stretches only extents of 1")
        }
        Prim::Permute { dims } => {
            require(dims.len() == x.rank() && (0..x.rank()).all(|dim| dims.contains(&dim)), "needs a permutation")?;
            require(dims.iter().map(|&dim| &x.shape[dim]).eq(&result.shape), "gives another shape")
        }
        Prim::Reshape => require(hint(&x.numel()) == hint(&result.numel()), "keeps the number of elements"),
        Prim::Slice { starts, steps } => {
            require([starts.len(), steps.len(), result.rank()] == [x.rank(); 3], "needs a start and step for each")?;
            let inside = (0..x.rank()).all(|dim| {
                let last = &starts[dim] + &steps[dim] * (&result.shape[dim] - 1);
                [&starts[dim], &last].iter().all(|index| (0..hint(&x.shape[dim])).contains(&hint(index)))
            });
            require(inside || hint(&result.numel()) == 0, "must stay inside its operand")
        }
        Prim::Cat { dim } => {
            let fits = |part: &&TensorType| {
                let same_extent =
                    |other: usize| other == *dim || hint(&part.shape[other]) == hint(&result.shape[other]);
                part.dtype == x.dtype && part.rank() == result.rank() && (0..part.rank()).all(same_extent)
            };
            require(*dim < result.rank() && operands.iter().all(fits), "joins parts that differ only along `dim`")?;
            let total: i64 = operands.iter().map(|part| hint(&part.shape[*dim])).sum();
            require(total == hint(&result.shape[*dim]), "gives another shape")
        }
        Prim::Gather { .. } => {
            require(are_indices(&operands[1..], &result.shape), "needs an i64 index for each dimension")
        }
        Prim::Scatter { combine } => {
            combine.map_or(Ok(()), can_combine)?;
            require(combine.is_none() || x.dtype.size() >= 4, "combines only dtypes of 4 or 8 bytes")?;
            require(operands[1].dtype == x.dtype && result.shape == x.shape, "keeps its base's dtype and shape")?;
            require(are_indices(&operands[2..], &operands[1].shape), "needs an i64 index for each dimension")
        }
        Prim::Reduce { kind, dims } => {
            can_combine(kind.combine())?;
            let kept = (0..x.rank()).filter(|dim| !dims.contains(dim)).map(|dim| &x.shape[dim]);
            require(rising_below(dims, x.rank()) && kept.eq(&result.shape), "removes rising dimensions")
        }
        Prim::Scan { combine, dim } => {
            can_combine(*combine)?;
            require(*dim < x.rank() && x.shape == result.shape, "runs along one of its dimensions")
        }
        Prim::Sort { dim } => {
            require(matches!(x.dtype, DType::I32 | DType::I64), "takes `i32` or `i64`")?;
            require(*dim < x.rank() && x.shape == result.shape, "runs along one of its dimensions")
        }
        Prim::Check { .. } => {
            let alike = x.shape == result.shape && x.shape == operands[1].shape;
            require(alike && operands[1].dtype == DType::Bool, "needs a bool for each element")
        }
        Prim::Contract { .. } => Ok(()),
        Prim::Transfer => require(x.device == Device::Cpu && x.rank() + result.rank() == 0, "moves a 0-d CPU tensor"),
        Prim::Materialize => require(x.shape == result.shape, "keeps the shape"),
        Prim::AsStrided => require(x.layout.is_some(), "needs its operand in memory"),
        Prim::WriteBack => {
            require(x.layout.is_some() && x.shape == result.shape, "overwrites memory of the same shape")
        }
    }
}

fn check_contraction(signature: &Signature, operands: &[&TensorType], result: &TensorType, scales: bool) -> Result<()> {
    let (left, right, rank) = (operands[0], operands[1], result.rank());
    let hints = |shape: &[Expr]| shape.iter().map(|extent| signature.function.sizes.hint(extent)).collect::<Vec<_>>();
    signature.require(rank >= 2 && left.rank() == rank && right.rank() == rank, "multiplies matrices of one rank")?;
    let expected_right = [&left.shape[..rank - 2], &left.shape[rank - 1..], &result.shape[rank - 1..]].concat();
    let fits = left.shape[..rank - 1] == result.shape[..rank - 1] && hints(&right.shape) == hints(&expected_right);
    signature.require(fits, "needs shapes that can be multiplied")?;
    let alike = operands.iter().all(|operand| (operand.dtype, operand.device) == (left.dtype, result.device));
    let summed_in = if left.dtype == DType::I8 { DType::I32 } else { left.dtype.computed_as() };
    let is_rounded = result.layout.is_some() && left.dtype.is_half() && result.dtype == left.dtype;
    let has_dtypes = alike && (left.dtype.is_float() && !left.dtype.is_float8() || left.dtype == DType::I8);
    signature.require(has_dtypes && (result.dtype == summed_in || is_rounded), "needs other dtypes, or one device")?;
    let in_memory = result.layout.is_some() && operands.iter().all(|operand| operand.layout.is_some()) && rank <= 3;
    signature
        .require(in_memory || result.layout.is_none(), "needs up to three dimensions, in memory, for a result there")?;
    let Some(addend) = operands.get(2) else { return signature.require(!scales, "scales only beside an addend") };
    let pairs = hints(&addend.shape).into_iter().rev().zip(hints(&result.shape).into_iter().rev());
    let broadcasts = addend.rank() <= rank && pairs.into_iter().all(|(own, wanted)| own == 1 || own == wanted);
    signature.require(
        in_memory && broadcasts && result.dtype == left.dtype,
        "adds, in memory, what broadcasts to its result",
    )
}
