//! The type rules of the kernel dialect.

use super::Signature;
use crate::{
    Atom, Block, Combine, DType, Device, Expr, GroupOp, GroupProduct, HostOp, KernelOp, Prim, Reducer, Result,
};
use crate::{Error, Function, OpKind, Space, Type, VarKind, limits};

fn is_index(ty: &Type) -> bool {
    matches!(ty, Type::Vector(DType::I32 | DType::I64, _))
}

fn is_scalar_index(ty: &Type) -> bool {
    is_index(ty) && ty.lanes() == 1
}

fn is_chunk(ty: &Type) -> bool {
    matches!(ty, Type::Vector(dtype, lanes) if *lanes == KernelOp::CHUNK_BYTES / dtype.size())
}

fn is_group_product(product: &GroupProduct<&Type>, results: &[&Type]) -> bool {
    let &GroupProduct { a, b, c, depth, columns, panel, .. } = product;
    let Some(dtype) = b[0].dtype().filter(|dtype| dtype.is_half()) else { return false };
    let is_tile = |place: &[&Type], elements: usize| {
        matches!(place, [Type::Pointer(own, Space::Shared), index] if *own == dtype && is_scalar_index(index))
            && elements.is_multiple_of(panel)
    };
    let are_fragments = a.len() == depth / 16 && a.iter().all(|&ty| *ty == Type::Vector(dtype, 8));
    matches!(panel, 16 | 32 | 64)
        && [depth, columns].iter().all(|side| (1..=GroupProduct::MAX_SIDE).contains(side))
        && depth.is_multiple_of(16)
        && is_tile(b, product.sides_of_b()[1])
        && (are_fragments || is_tile(a, depth))
        && c.iter().chain(results).all(|&ty| *ty == Type::Vector(DType::F32, 4))
}

fn points_to(pointer: &Type, value: &Type) -> bool {
    matches!((pointer, value), (Type::Pointer(a, _), Type::Vector(b, _)) if a == b)
}

/// The prims without operands, inside a group or kernel.
pub(super) fn check_source(signature: &Signature, prim: &Prim) -> Result<()> {
    signature.counts(0..=0, 1)?;
    let result = signature.results[0];
    match (prim, result) {
        (Prim::Constant { value }, Type::Vector(dtype, _)) => {
            signature.require(value.cast(*dtype) == *value, "needs a value of its dtype")
        }
        (Prim::Size { value }, _) => {
            signature.require(value.as_symbol().is_some() && is_scalar_index(result), "reads one symbol as an index")
        }
        (Prim::Iota { .. }, _) => signature.require(is_index(result), "gives an index"),
        _ => Err(signature.broken("gives a vector")),
    }
}

pub(super) fn check_host(signature: &Signature, op: &HostOp) -> Result<()> {
    let in_memory = |ty: &&Type| ty.as_tensor().is_some_and(|tensor| tensor.layout.is_some());
    match (op, &signature.operands[..], &signature.results[..]) {
        (HostOp::Alloc, [], [result]) => signature.require(in_memory(result), "needs a layout"),
        (HostOp::Launch { members }, [_, ..], []) => signature
            .require(!members.is_empty() && signature.operands.iter().all(in_memory), "runs members on buffers"),
        (HostOp::Capture, [Type::Tensor(tensor)], [Type::Size(size)]) => {
            let holds = tensor.device == Device::Cpu && tensor.rank() == 0 && size.as_symbol().is_some();
            signature.require(holds && in_memory(&signature.operands[0]), "reads a 0-d CPU buffer into a symbol")
        }
        _ => Err(signature.broken("needs other operands or results")),
    }
}

/// Whether the only variables of `expr` are positions along `axes`, and the first `data` operands.
pub(super) fn is_over(expr: &Expr, axes: &[Expr], data: usize) -> bool {
    !expr.contains(|atom| match atom {
        Atom::Var(var) if var.kind == VarKind::Axis => axes.get(var.id) != Some(&var.extent),
        Atom::Var(var) if var.kind == VarKind::Inner => var.id != 0 || var.extent.as_const().is_none(),
        Atom::Var(var) => var.kind == VarKind::Counter || var.id >= data,
        _ => false,
    })
}

pub(super) fn check_group(signature: &Signature, op: &GroupOp, axes: &[Expr]) -> Result<()> {
    let (position, flag) = (Type::scalar(DType::I64), Type::scalar(DType::Bool));
    let in_scope = |exprs: &[Expr], data: &[&Type]| {
        data.iter().all(|ty| **ty == position) && exprs.iter().all(|expr| is_over(expr, axes, data.len()))
    };
    let one = std::slice::from_ref;
    if let GroupOp::Read { index, .. } | GroupOp::Write { index, .. } = op {
        let furthest = limits::ELEMENTS.unsigned_abs() * limits::RANK as u64;
        let is_address = index.summands().all(|term| term.coefficient.unsigned_abs() <= furthest);
        signature.require(is_address, "has an index beyond any tensor")?;
    }
    let holds = match (op, &signature.operands[..], &signature.results[..]) {
        (GroupOp::Index { value }, data, [result]) => in_scope(one(value), data) && **result == position,
        (GroupOp::Holds { guard }, data, [result]) => in_scope(guard, data) && **result == flag,
        (GroupOp::Read { index, guard }, [pointer, data @ ..], [result]) => {
            points_to(pointer, result) && in_scope(one(index), data) && in_scope(guard, data)
        }
        (GroupOp::Write { index, .. }, [pointer, x, data @ ..], []) => {
            points_to(pointer, x) && in_scope(one(index), data)
        }
        (GroupOp::Reduce { kind }, [x], [result]) => !kind.is_positional() && x == result,
        (GroupOp::Reduce { kind }, [_, at], [result]) => kind.is_positional() && **at == position && at == result,
        (&GroupOp::State { reducer: Reducer::Plain(kind), part }, state, [result]) => {
            state.len() == 1 + usize::from(kind.is_positional())
                && state[1..].iter().all(|at| **at == position)
                && state.get(part) == Some(result)
        }
        (&GroupOp::State { reducer: Reducer::Dot, part }, factors, [Type::Vector(sum, _)]) => {
            let widens = |factor: DType| factor.computed_as() == *sum || (factor, *sum) == (DType::I8, DType::I32);
            let fits = matches!(factors, [Type::Vector(factor, _), rest @ ..] if widens(*factor) && *sum != DType::Bool && rest.iter().all(|other| *other == factors[0]));
            part == 0 && fits && factors.len() <= 2
        }
        (&GroupOp::State { reducer: Reducer::DotExp, part }, [x, Type::Vector(v, _)], [result]) => {
            part < 2 && v.is_float() && x == result && **result == Type::scalar(v.computed_as())
        }
        (&GroupOp::State { reducer: Reducer::Ties { .. }, part }, state @ [_, Type::Vector(count, _)], [result]) => {
            matches!(count, DType::I32 | DType::I64) && state.get(part) == Some(result)
        }
        (GroupOp::State { reducer: Reducer::DotExp | Reducer::Ties { .. }, .. }, ..) => false,
        (GroupOp::Inner { depth, .. }, [left @ Type::Vector(factor, _), right], [result]) => {
            *depth > 0 && factor.is_float() && left == right && **result == Type::scalar(factor.computed_as())
        }
        (&GroupOp::State { reducer, part }, state, [result @ Type::Vector(DType::F32 | DType::F64, _)]) => {
            part < reducer.parts() && [1, reducer.parts()].contains(&state.len()) && state.iter().all(|x| x == result)
        }
        (GroupOp::Scan { .. }, [x], [result]) => x == result,
        (GroupOp::Sort, [x @ Type::Vector(DType::I32 | DType::I64, _)], [result]) => x == result,
        (GroupOp::Check { .. }, [x, ok], [result]) => x == result && **ok == flag,
        _ => false,
    };
    let scalars = signature.results.iter().all(|result| matches!(result, Type::Vector(_, 1)));
    signature.require(holds && scalars, "needs other operands or results, or names an axis that the group lacks")
}

/// Every thread must pass a kernel's `await`, and pass it once.
pub(super) fn check_awaits(kernel: &Function) -> Result<()> {
    let allowed = kernel.await_position().map(|position| &kernel.body.ops[position]);
    let mut stray = None;
    kernel.body.walk(&mut |op| {
        if matches!(op.kind, OpKind::Kernel(KernelOp::Await)) && !allowed.is_some_and(|own| std::ptr::eq(own, op)) {
            stray.get_or_insert(op);
        }
    });
    let rule = "`kernel.await` may appear only once, in the outermost block";
    stray.map_or(Ok(()), |op| Err(Error::invalid(rule).at(&op.location)))
}

pub(super) fn check_kernel(signature: &Signature, op: &KernelOp) -> Result<()> {
    let accesses = |pointer: &Type, index: &Type, x: &Type, mask: &[&Type]| {
        let spans = |ty: &Type| ty.lanes() == 1 || ty.lanes() == x.lanes();
        let masked = mask.len() <= 1 && mask.iter().all(|mask| mask.dtype() == Some(DType::Bool) && spans(mask));
        points_to(pointer, x) && is_index(index) && spans(index) && masked
    };
    let types = |values: &[crate::Value]| values.iter().map(|&value| signature.function.ty(value)).collect::<Vec<_>>();
    let yields_results = |region: &Block| types(&region.results) == signature.results[..];
    let holds = match (op, &signature.operands[..], &signature.results[..]) {
        (KernelOp::BlockId | KernelOp::ThreadId, [], [result]) => is_scalar_index(result),
        (KernelOp::Shared { .. }, [], [result]) => matches!(result, Type::Pointer(_, Space::Shared)),
        (KernelOp::Load { align }, [pointer, index, mask @ ..], [x])
        | (KernelOp::Store { align }, [pointer, index, x, mask @ ..], []) => {
            align.is_power_of_two() && accesses(pointer, index, x, mask)
        }
        (KernelOp::LoadMatrices { transposed }, [pointer @ Type::Pointer(dtype, Space::Shared), index], [x]) => {
            let is_factor = dtype.size() == 2 || (*dtype == DType::F32 && !transposed);
            is_factor && is_scalar_index(index) && points_to(pointer, x) && is_chunk(x)
        }
        (
            KernelOp::CopyAsync,
            [Type::Pointer(to, Space::Shared), at, Type::Pointer(from, Space::Global), index, mask @ ..],
            [],
        ) => {
            to == from
                && is_scalar_index(at)
                && is_scalar_index(index)
                && matches!(mask, [] | [Type::Vector(DType::Bool, 1)])
        }
        (KernelOp::PrefetchRange { bytes }, [Type::Pointer(_, Space::Global), index], []) => {
            is_scalar_index(index) && KernelOp::is_range(*bytes)
        }
        (KernelOp::Prefetch, [Type::Pointer(_, Space::Global), index], []) => is_scalar_index(index),
        (KernelOp::Atomic { combine }, [pointer, index, x @ Type::Vector(DType::F32, 4), mask @ ..], []) => {
            let is_whole = index.lanes() == 1 && mask.iter().all(|mask| mask.lanes() == 1);
            let is_global_sum = *combine == Combine::Sum && matches!(pointer, Type::Pointer(_, Space::Global));
            is_global_sum && is_whole && accesses(pointer, index, x, mask)
        }
        (KernelOp::Atomic { .. }, [pointer, index, x @ Type::Vector(dtype, 1), mask @ ..], []) => {
            dtype.size() >= 4 && accesses(pointer, index, x, mask)
        }
        (KernelOp::Pick { lanes }, parts, [Type::Vector(dtype, count)]) => {
            let available: usize = parts.iter().map(|part| part.lanes()).sum();
            let alike = parts.iter().all(|part| matches!(part, Type::Vector(own, _) if own == dtype));
            alike && lanes.len() == *count && lanes.iter().all(|&lane| lane < available)
        }
        (KernelOp::LookUp, [table @ Type::Vector(_, lanes), Type::Vector(DType::I32, count)], [result]) => {
            lanes.is_power_of_two() && lanes == count && table == result
        }
        (KernelOp::Exchange { xor }, [x @ Type::Vector(..)], [result]) => *xor < 32 && x == result,
        (KernelOp::Mma, [Type::Vector(a, 8), Type::Vector(b, 4), c @ Type::Vector(DType::F32, 4)], [result]) => {
            a.is_half() && a == b && c == result
        }
        (KernelOp::Mma, [a @ Type::Vector(DType::F32, 4), Type::Vector(DType::F32, 2), c], [result]) => {
            a == c && c == result
        }
        (KernelOp::GroupMma { .. }, operands, results) => {
            GroupProduct::of(op, operands, results.len()).is_some_and(|product| is_group_product(&product, results))
        }
        (KernelOp::Barrier { .. } | KernelOp::Linger | KernelOp::Await | KernelOp::AwaitCopies, [], []) => true,
        (KernelOp::LoadPeer, [pointer @ Type::Pointer(_, Space::Shared), index, Type::Vector(DType::I32, 1)], [x]) => {
            x.lanes() == 1 && accesses(pointer, index, x, &[])
        }
        (KernelOp::Assert { .. }, [Type::Vector(DType::Bool, _)], []) => true,
        (KernelOp::For, [count, initial @ ..], results) => {
            let body = &signature.op.regions[0];
            is_scalar_index(count)
                && initial == results
                && types(&body.params) == signature.operands[..]
                && yields_results(body)
        }
        (KernelOp::If, [Type::Vector(DType::Bool, 1)], _) => {
            signature.op.regions.iter().all(|region| region.params.is_empty() && yields_results(region))
        }
        _ => false,
    };
    signature.require(holds, "needs other operands, results or attributes")
}
