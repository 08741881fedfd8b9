//! The dtypes for which eager has no kernel, though a ref could compute something and tracing does not object.
//!
//! Such a call stays opaque, so PyTorch raises its own error. A rule that is too strict therefore costs only speed.

use std::sync::LazyLock;

use primfuse_dialects::{DType, Device, Scalar};
use rustc_hash::FxHashMap;

/// Whether eager takes tensors of these dtypes, of which there is at least one, on a GPU or else the CPU.
type Rule = fn(&[DType], bool) -> bool;

pub(super) static RULES_BY_NAME: LazyLock<FxHashMap<&str, Vec<Rule>>> = LazyLock::new(|| {
    let mut rules = FxHashMap::<_, Vec<_>>::default();
    for (rule, names) in RULES {
        names.split_whitespace().for_each(|name| rules.entry(name).or_default().push(*rule));
    }
    rules
});

const RULES: &[(Rule, &str)] = &[
    (
        |dtypes, _| dtypes[0].is_float(),
        "adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d
         adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d max_pool1d prelu _prelu_kernel hardshrink
         softshrink normal _softmax_backward_data grid_sampler grid_sampler_2d grid_sampler_3d multi_margin_loss
         multilabel_margin_loss_forward nll_loss nll_loss_forward nll_loss2d nll_loss2d_forward nll_loss_nd huber_loss
         soft_margin_loss binary_cross_entropy max_pool2d_with_indices_backward max_pool3d_with_indices_backward
         logcumsumexp _logcumsumexp",
    ),
    (|dtypes, _| dtypes.iter().all(|dtype| dtype.is_float()), "binary_cross_entropy_with_logits normal"),
    (|dtypes, _| dtypes[0].is_float() || dtypes[0] == DType::Bool, "im2col col2im"),
    (
        |dtypes, _| dtypes[0].is_float() || dtypes[0] == DType::U8,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
         _upsample_nearest_exact3d",
    ),
    (|dtypes, on_gpu| dtypes[0].is_float() || (dtypes[0] == DType::I64 && !on_gpu), "avg_pool1d avg_pool2d avg_pool3d"),
    (
        |dtypes, on_gpu| dtypes[0].is_float() || (dtypes[0].is_int() && !on_gpu),
        "max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices matmul mv dot
         vdot addmv",
    ),
    (|dtypes, on_gpu| dtypes[0].is_float() || (dtypes[0].is_int() && on_gpu), "max_unpool2d max_unpool3d"),
    (
        |dtypes, _| dtypes.iter().any(|dtype| *dtype != DType::Bool),
        "addcmul argmax argmin clamp clip ceil floor round trunc fix mvlgamma relu threshold
         reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d",
    ),
    (
        |dtypes, _| !dtypes.contains(&DType::Bool),
        "sub subtract rsub dist isin index_reduce soft_margin_loss bucketize searchsorted",
    ),
    (|dtypes, on_gpu| !on_gpu || dtypes[0] != DType::Bool, "scatter_reduce"),
    (|dtypes, on_gpu| on_gpu || dtypes.last() != Some(&DType::Bool), "ldexp trace"),
    (
        |dtypes, _| !is_half(dtypes),
        "special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_spherical_bessel_j0
         special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
         special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_erfcx special_log_ndtr
         special_ndtri special_zeta special_chebyshev_polynomial_t special_chebyshev_polynomial_u
         special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_t
         special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
         special_shifted_chebyshev_polynomial_w",
    ),
    (|dtypes, on_gpu| on_gpu || !is_half(dtypes), "avg_pool3d multi_margin_loss multilabel_margin_loss_forward trace"),
    (|dtypes, on_gpu| !on_gpu || !is_half(dtypes), "angle"),
    (
        |dtypes, _| are_alike(dtypes),
        "matmul mv dot vdot addmv linalg_cross heaviside grid_sampler grid_sampler_2d grid_sampler_3d binary_cross_entropy prelu
         _prelu_kernel",
    ),
    // On a GPU the gradient may be wider than the result that it belongs to.
    (|dtypes, on_gpu| on_gpu || are_alike(dtypes), "_softmax_backward_data"),
    (
        |dtypes, _| dtypes.get(2).is_none_or(|source| *source == dtypes[0]),
        "index_add index_copy index_reduce put multi_margin_loss nll_loss nll_loss_forward nll_loss2d
         nll_loss2d_forward nll_loss_nd",
    ),
    // One value under a mask is a fill, which converts it.
    (
        |dtypes, _| dtypes.last() == dtypes.first() || dtypes[1..].starts_with(&[DType::Bool]),
        "index_put _unsafe_index_put _index_put_impl",
    ),
    (|dtypes, _| dtypes.last() == dtypes.first(), "_unsafe_masked_index_put_accumulate"),
    (
        |dtypes, _| dtypes.get(1) == Some(&DType::I64),
        "index_copy index_fill put take max_unpool2d max_unpool3d multi_margin_loss multilabel_margin_loss_forward
         nll_loss2d nll_loss2d_forward",
    ),
    (|dtypes, _| matches!(dtypes.get(1), Some(DType::I64 | DType::U8)), "nll_loss nll_loss_forward nll_loss_nd"),
    (|dtypes, _| dtypes[0] == DType::I64, "one_hot"),
    (
        |dtypes, on_gpu| dtypes[0].is_float() && (are_alike(dtypes) || (!on_gpu && has_wide_parameters(dtypes))),
        "layer_norm native_layer_norm group_norm native_group_norm",
    ),
    (
        |dtypes, on_gpu| {
            let fits = |own: &DType| [dtypes[0], dtypes[0].computed_as()].contains(own);
            dtypes[0].is_float() && dtypes.iter().all(fits) && (on_gpu || are_alike(&dtypes[1..]))
        },
        "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
         _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
         _batch_norm_with_update_functional cudnn_batch_norm",
    ),
];

/// The ops that return views, or only move or make elements, for which any dtype serves.
const MOVEMENTS: &str = "alias detach lift lift_fresh _assert_tensor_metadata view reshape _unsafe_view
    _reshape _reshape_alias view_as reshape_as flatten ravel unflatten squeeze unsqueeze permute transpose swapaxes
    swapdims t mT numpy_T movedim moveaxis expand broadcast_to expand_as broadcast_tensors slice narrow select unbind
    split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk diagonal unfold as_strided
    slice_backward select_backward diagonal_backward slice_scatter select_scatter diagonal_scatter as_strided_scatter
    full zeros ones empty empty_strided empty_permuted scalar_tensor new_full new_zeros new_empty new_ones
    new_empty_strided full_like zeros_like empty_like ones_like fill zero clone copy contiguous _to_copy to type_as
    convert_element_type roll repeat index _unsafe_index embedding constant_pad_nd";

/// The further ops whose refs, or whose decompositions by PyTorch, mean the same on complex numbers.
const ON_COMPLEX: &str = "positive resolve_conj resolve_neg _neg_view eye cat concat concatenate stack hstack vstack
    row_stack dstack flip flipud fliplr tile tril triu where masked_fill atleast_1d atleast_2d atleast_3d meshgrid pad
    _pad_circular reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward pixel_shuffle pixel_unshuffle
    index_select gather take take_along_dim index_add index_copy index_fill index_put _unsafe_index_put _index_put_impl
    scatter scatter_add add sub subtract rsub mul multiply div divide true_divide addcmul addcdiv neg negative reciprocal
    square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    sigmoid sinc eq ne not_equal logical_and logical_or logical_xor logical_not count_nonzero sum sum_to_size mean
    cumsum outer
    _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate addr block_diag channel_shuffle diag_embed dist
    linalg_cross rot90 trace unfold_backward";

/// Whether eager takes a dtype that is not [general](DType::GENERAL), in a call whose operands have these dtypes.
type LimitedRule = fn(DType, &[DType]) -> bool;

/// The only ops that take such dtypes.
const LIMITED: &[(LimitedRule, &str)] = &[
    (|_, _| true, MOVEMENTS),
    (|_, _| true, "isnan any all"),
    (|own, _| own.is_complex(), ON_COMPLEX),
    (|_, dtypes| are_alike(dtypes), "cat concat concatenate stack eq ne"),
    (|own, dtypes| own.is_float8() && dtypes.iter().all(|&other| other == own || other == DType::Bool), "where eye"),
    (|own, _| own.is_float8(), "index_select"),
    (|own, _| own.float8().is_some(), "abs index_put _unsafe_index_put _index_put_impl"),
    (|own, dtypes| own.is_int() && are_alike(dtypes), "bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__"),
    (|own, dtypes| own.is_int() && dtypes.iter().all(|&other| other == own || other.is_float()), "mul"),
    (|own, dtypes| own.is_int() && dtypes == [own], "sum prod cumsum"),
    (|own, dtypes| own.is_int() && dtypes.iter().any(|other| other.is_float()), "add sub div"),
];

/// Whether the op `name` may take or give these `dtypes`, when its operands have the dtypes `operands`.
pub(crate) fn takes_limited(name: &str, dtypes: &[DType], operands: &[DType]) -> bool {
    dtypes.iter().filter(|dtype| !DType::GENERAL.contains(dtype)).all(|&dtype| {
        LIMITED.iter().any(|(rule, names)| names.split_whitespace().any(|own| own == name) && rule(dtype, operands))
    })
}

fn are_alike(dtypes: &[DType]) -> bool {
    dtypes.windows(2).all(|pair| pair[0] == pair[1])
}

fn is_half(dtypes: &[DType]) -> bool {
    dtypes.iter().copied().reduce(DType::promote).is_some_and(DType::is_half)
}

fn has_wide_parameters(dtypes: &[DType]) -> bool {
    dtypes[1..].iter().all(|own| *own == dtypes[0].computed_as())
}

/// Whether eager runs the aten op `name` on tensor arguments of these dtypes, in the order of its schema.
pub fn eager_takes(name: &str, dtypes: &[DType], device: Device) -> bool {
    let mut rules = RULES_BY_NAME.get(name).into_iter().flatten();
    dtypes.is_empty() || takes_limited(name, dtypes, dtypes) && rules.all(|rule| rule(dtypes, device != Device::Cpu))
}

/// Whether eager converts `value` to `dtype` to fill a tensor with. A negative integer may wrap into an unsigned type.
pub(crate) fn eager_fills_with(value: Scalar, dtype: DType) -> bool {
    let number = value.as_f64();
    match (value, dtype.int_range()) {
        _ if dtype == DType::Bool => true,
        (Scalar::Int(value), Some((low, high))) => (if low == 0 { -high } else { low }..=high).contains(&value.into()),
        (_, Some((low, high))) => (low as f64..=high as f64).contains(&number),
        (_, None) if number.is_infinite() => value.cast(dtype) == value,
        (_, None) => number.is_nan() || number.abs() <= Scalar::largest_finite(dtype),
    }
}
