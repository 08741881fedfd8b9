//! PyTorch's own prims, `torch.ops.prims`. Most mean what an aten op means.

use super::prelude::*;
use super::{arithmetic, factory, reduction, unary, view};

pub(super) fn register(table: &mut Table) {
    const SAME_NAME: &str = "abs acos acosh add as_strided as_strided_scatter asin asinh atan atan2 atanh bitwise_and \
        bitwise_not bitwise_or bitwise_xor cat ceil clone conj_physical cos cosh digamma eq erf erfc exp exp2 expm1 \
        fill floor fmax fmin fmod frexp ge gt hypot isfinite le lgamma log log10 log1p log2 lt maximum minimum mul ne \
        neg nextafter pow reciprocal remainder round rsqrt scalar_tensor sign signbit sin sinh sqrt squeeze sub tan \
        tanh trunc where";
    const RENAMED: [(&str, &str); 16] = [
        ("bessel_i0", "i0"),
        ("bessel_i0e", "special_i0e"),
        ("bessel_i1", "special_i1"),
        ("bessel_i1e", "special_i1e"),
        ("bessel_j0", "special_bessel_j0"),
        ("bessel_j1", "special_bessel_j1"),
        ("erf_inv", "erfinv"),
        ("erfcx", "special_erfcx"),
        ("ndtri", "special_ndtri"),
        ("rev", "flip"),
        ("shift_left", "bitwise_left_shift"),
        ("shift_right_arithmetic", "bitwise_right_shift"),
        ("spherical_bessel_j0", "special_spherical_bessel_j0"),
        ("transpose", "permute"),
        ("view_of", "alias"),
        ("zeta", "special_zeta"),
    ];
    for (name, aten) in SAME_NAME.split_whitespace().map(|name| (name, name)).chain(RENAMED) {
        table.share(("torch_prims", name), ("aten", aten));
    }
    rows! { table, torch_prims, Elementwise:
        convert_element_type(a, dtype) => Val::to;
        cbrt(self) => unary::floating(|x| x.abs().pow(1.0 / 3.0).copysign(x));
        div(self, other) => |a, b| arithmetic::div(a, b, (!result_type(&[a, b]).is_float()).then(|| "trunc".into()));
        full_like(a, fill_value; dtype, device, requires_grad) =>
            |x: Tensor<'b>, value, dtype, device, _: Ignored| factory::full(x.shape(), value, Options { dtype, device });
    }
    rows! { table, torch_prims, Contiguous:
        broadcast_in_dim(a, shape, broadcast_dimensions) => broadcast_in_dim;
        collapse_view(a, start, end) => view::flatten;
        collapse(a, start, end) => |x, first, last| view::flatten(x, first, last).map(Tensor::read);
        split_dim(a, dim, outer_length) => |x, dim, outer| view::unflatten(x, dim, vec![outer, Expr::from(-1)]);
        reshape(a, shape) => |x, shape| view::reshape(x, shape).map(Tensor::read);
        copy_to(a, b) => |x: Tensor<'b>, source: Val<'b>| x.write(source.to(x.ty().dtype)).map(|()| x);
        full(shape, fill_value; dtype, device, requires_grad) =>
            |shape, value, dtype, device, _: Ignored| factory::full(shape, value, Options { dtype, device });
        iota(length; start, step, dtype, device, requires_grad) => iota;
        sum(inp, dims; output_dtype = None) => |x: Val<'b>, dims, _: ()| reduction::sum(x, dims, false, Some(x.dtype()));
        prod(inp, dims; output_dtype = None) => |x: Val<'b>, dims, _: ()| reduction::prod(x, dims, false, Some(x.dtype()));
        amax(inp, dims; output_dtype = None) => |x, dims, _: ()| reduction::extreme(Reduction::Max)(x, dims, false);
        amin(inp, dims; output_dtype = None) => |x, dims, _: ()| reduction::extreme(Reduction::Min)(x, dims, false);
        var(inp, dims, correction = 1; output_dtype = None) =>
            |x, dims, correction, _: ()| reduction::spread(|variance, _| vec![variance])(x, dims, correction, false);
    }
}

fn broadcast_in_dim(x: Tensor, shape: Vec<Expr>, dims: Vec<i64>) -> Result<Tensor> {
    ensure!(dims.len() == x.rank() && dims.is_sorted_by(|a, b| a < b), "each dimension needs a place, in order");
    let mut aligned = vec![Expr::ONE; shape.len().max(1)];
    for (&dim, extent) in dims.iter().zip(x.shape()) {
        aligned[axis(dim, shape.len())?] = extent;
    }
    x.reshape(&aligned[..shape.len()])?.expand(&shape)
}

fn iota<'b>(length: Expr, start: Operand<'b>, step: Operand<'b>, dtype: DType, device: Device, _: Ignored) -> Val<'b> {
    (start.builder().iota(&[length], 0, device) * step + start).to(dtype)
}
