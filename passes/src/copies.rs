//! Copies in memory: which ops cannot tell one from its original, and the value that one stores.

use primfuse_dialects::{Expr, Op, OpKind, Prim, Sizes, TensorType, Val, Value};

/// Whether `op` is known neither to write its operands, nor to keep them or return views of them.
pub(crate) fn is_library_call(op: &Op) -> bool {
    let OpKind::Aten(call) = &op.kind else { return false };
    let name = call.name.strip_prefix("aten.").and_then(|name| name.split('.').next()).unwrap_or_default();
    matches!(name, "mm" | "addmm" | "bmm" | "baddbmm" | "_scaled_mm" | "convolution" | "convolution_backward")
        || name.starts_with("_scaled_dot_product_")
}

/// The `materialize` that `value` is, or is a view of.
pub(crate) fn copy_behind<'f>(definitions: &[Option<&'f Op>], mut value: Value) -> Option<&'f Op> {
    loop {
        let op = definitions[value.index()]?;
        match op.kind {
            OpKind::Prim(Prim::AsStrided) => value = op.operands[0],
            OpKind::Prim(Prim::Materialize) => return Some(op),
            _ => return None,
        }
    }
}

/// The elements of a view of the type `viewed` as a value, where it shows a copy of `source` that has the type `stored`.
pub(crate) fn through_copy<'b>(source: Val<'b>, stored: &TensorType, viewed: &TensorType) -> Option<Val<'b>> {
    let builder = source.builder;
    let order_of = |ty| dense_order(&builder.sizes(), ty);
    let in_storage = source.permute(&order_of(stored)?);
    let layout = viewed.layout.as_ref()?;
    if let Some(order) = order_of(viewed).filter(|_| layout.offset == 0 && viewed.numel() == stored.numel()) {
        let shape: Vec<Expr> = order.iter().map(|&dim| viewed.shape[dim].clone()).collect();
        let back: Vec<usize> = (0..order.len()).filter_map(|dim| order.iter().position(|&own| own == dim)).collect();
        return Some(in_storage.reshape(&shape).permute(&back));
    }
    let along = |(dim, stride): (usize, &Expr)| builder.iota(&viewed.shape, dim, viewed.device) * stride;
    let address = layout.strides.iter().enumerate().map(along).reduce(|sum, term| sum + term)? + &layout.offset;
    Some(in_storage.reshape(&[stored.numel()]).gather(&[address], true))
}

/// The dimensions from outermost to innermost, if the elements follow each other with no gaps.
pub(crate) fn dense_order(sizes: &Sizes, ty: &TensorType) -> Option<Vec<usize>> {
    let strides = &ty.layout.as_ref()?.strides;
    let mut order: Vec<usize> = (0..ty.rank()).collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(sizes.hint(&strides[dim])));
    let mut inner = Expr::ONE;
    for &dim in order.iter().rev().filter(|&&dim| ty.shape[dim] != 1) {
        (strides[dim] == inner).then_some(())?;
        inner = inner * &ty.shape[dim];
    }
    Some(order)
}
