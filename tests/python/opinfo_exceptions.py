"""Where the OpInfo suite asks for less than eager's answer from generated code, and why."""

import functools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Excuse:
    check: str
    """What is not asked: anything ("all"), a kind of sample, or one of the suite's comparisons."""
    reason: str
    ops: str = ".*"
    """A pattern for the whole name of an OpInfo."""
    cases: str = ""
    """A pattern to search for in `name-dtype-mode-place`."""
    detail: str = ""
    """A pattern to search for in the name of the op that PyTorch runs, or in the message of the refusal."""

    def covers(self, check, case, detail):
        return (
            check == self.check
            and re.match(f"({self.ops})-", case)
            and re.search(self.cases, case)
            and re.search(self.detail, detail)
        )


EXCEPTIONS = [
    Excuse(
        "all",
        "the result is uninitialised",
        ops=r"(new_)?empty.*|resize_|resize_as_|.*_(efficient|flash)_attention_forward",
    ),
    Excuse(
        "all",
        "the result is random: test_random.py checks its distribution",
        ops=r"rand.*|.*dropout.*|bernoulli|normal.*|log_normal|multinomial|uniform|cauchy|exponential|geometric"
        r"|.*rrelu|.*fractional_max.*|.*_lowrank",
    ),
    Excuse("all", "AOTAutograd cannot take sparse inputs", ops=r"sparse\..*", cases="-gradient-"),
    Excuse("all", "tracing takes the indices for a single one", ops="index_fill", cases="-gradient-"),
    Excuse("all", "eager refuses by a value, or by its choice of kernel", ops="cdist|index_fill", cases="-refusal-"),
    Excuse(
        "numbers alone", "a trace turns Python's numbers into float64 tensors", "add|sub|mul|.*div.*", "-torchscript-"
    ),
    Excuse(
        "non-finite inputs", "eager's own vector and scalar code differ", r".*(shrink|elu|hardtanh|relu6)", "-gradient-"
    ),
    Excuse("non-finite inputs", "eager leaves the result undefined", r"searchsorted|bucketize|mode|.*_polynomial_.*"),
    Excuse("all", "it compiles CUDA C of its own, outside any graph", ops=r"jiterator.*"),
    Excuse(
        "fallback",
        "a library does it",
        detail=r"\.(mm|addmm|bmm|baddbmm|addbmm|_trilinear|_euclidean_dist|_?convolution\w*|\w*scaled_dot_product\w*)\b",
    ),
    Excuse(
        "fallback",
        "it is linear algebra, an FFT, or on sparse or `complex32` tensors",
        ops=r"linalg\.(?!vector_norm|vecdot|cross|diagonal|vander).*|fft\.(?!i?fftshift).*|i?stft|cholesky.*|lu.*|qr|svd"
        r"|geqrf|ormqr|pinverse|logdet|matrix_exp|triangular_solve|norm\.nuc|sparse\..*|to_sparse|chalf",
    ),
    Excuse(
        "fallback",
        "it is linear algebra, an FFT, or on sparse or `complex32` tensors",
        "(view_as_)?complex",
        "-float16-",
    ),
    Excuse(
        "fallback",
        "it has no ref for complex numbers",
        cases="-complex",
        detail=r"\.(addmv|col2im|im2col|constant_pad_nd|(cum)?prod|ldexp|(lin|log)space|log(add|cumsum|sum)exp|pow|put"
        r"|masked_scatter|(re)?norm|silu|(sigmoid|tanh)_backward|sym_size)_?\b",
    ),
    Excuse("fallback", "only PyTorch can mark a view as conjugated or negated", detail=r"\._(conj|neg_view)$"),
    Excuse("fallback", "it copies between devices", ops="to", detail=r"\.(_to_copy|to)$"),
    Excuse(
        "fallback", "eager's own choice of kernel defines it", detail=r"upsample", ops=r".*(interpolate|upsample).*"
    ),
    Excuse("fallback", "it is rare, and has no ref", r"nn\.functional\.batch_norm", "-torchscript-", r"\.batch_norm$"),
    Excuse("fallback", "a zero tensor has no memory", detail=r"_efficientzerotensor"),
    Excuse("fallback", "a trace copies a list of indices to the GPU", "__getitem__", "torchscript-cuda", r"\.to$"),
    Excuse(
        "zero divisors",
        "the result of an integer division by zero on a GPU",
        ops=r"remainder|__rmod__|fmod|floor_divide|div\..*_rounding",
        cases=r"int\d+-\w+-cuda",
    ),
    Excuse("ties", "eager promises no order among equal elements", ops=r"topk|kthvalue|(nan)?median|mode"),
    Excuse("ties in short rows", "eager promises no order among equal elements", ops=r"(arg|m)?sort", cases="-cuda"),
    Excuse(
        "fallback",
        "it sorts a long row, or an empty one",
        ops=r"(arg|m)?sort|topk|kthvalue|mode|.*median|.*quantile|isin",
    ),
    Excuse(
        "fallback",
        "a shape, or a number on the host, depends on data",
        ops=r"nonzero.*|unique.*|argwhere|masked_select|combinations|repeat_interleave|item|equal|allclose|narrow|tensor_split"
        r"|cov|corrcoef|hist.*|bincount|_segment_reduce.*|.*embedding_bag|.*ctc_loss|.*gaussian_nll_loss|.*one_hot",
    ),
    Excuse(
        "fallback",
        "indexing by a mask gives a shape that depends on data",
        ops=r"__getitem__|index_put|masked_scatter|masked_fill",
        detail=r"index|nonzero|masked_scatter_backward|sum|new_zeros",
    ),
    Excuse("fallback", "it reaches memory outside its input", ops=r"as_strided.*", detail=r"as_strided"),
    Excuse(
        "fallback",
        "each element needs a loop whose length depends on data",
        ops=r"gcd|lcm|igammac?|special\.(hermite|laguerre|legendre)_polynomial.*",
    ),
    Excuse(
        "fallback",
        "it is rare, and has no ref",
        detail=r"airy_ai|hash_tensor|pdist|cdist_backward|embedding_renorm|grid_sampler(_3d|_2d_backward|$)"
        r"|upsample_\w+_aa",
    ),
    Excuse("fallback", "eager counts integers between float bounds in its own way", ops="arange", cases="int"),
    Excuse("fallback", "eager interpolates bytes in fixed point", cases=r"-uint8-", detail=r"upsample"),
    Excuse(
        "fallback",
        "a trace keeps this composite whole, and it has no ref",
        ops=r"_batch_norm_with_update|_chunk_cat|_unsafe_masked_index.*|addmv|addr|atleast_.d|block_diag|cartesian_prod"
        r"|cdist|column_stack|(linalg\.)?cross|(cumulative_)?trap.*|diag|diag_embed|diagflat|diff|dist|[dhv]split|einsum"
        r"|fft\..*shift|float_power|gradient|inner|kron|linalg\.(vecdot|diagonal|vander)|mvlgamma.*"
        r"|nanmean|renorm|rot90|tensordot|trace|tri[lu]_indices|masked\..*|signal\..*|nn\.functional\.(.*_loss|bilinear"
        r"|channel_shuffle|cross_entropy|instance_norm|kl_div|unfold)",
        cases=r"-torchscript-",
    ),
    Excuse(
        "support",
        "Kernel takes dense real tensors of known shapes",
        cases=r"-torchscript-",
        detail=r"is not supported here|depends on a tensor's data|must be an int, or a dense tensor"
        r"|a constant of this type",
    ),
    Excuse("strides", "eager keeps the gaps of its input", ops=r"\w+_scatter", cases=r"-torchscript-"),
    Excuse(
        "strides",
        "TorchScript states no strides, and eager's follow from its choice of kernel",
        ops=r"__getitem__|ldexp|stack|max_pool2d_with_indices_backward"
        r"|nn\.functional\.(interpolate\.area|\w+_(un)?pool1d.*|\w+_pool3d|conv.*|logsigmoid|rms_norm)",
        cases=r"-torchscript-",
    ),
    Excuse(
        "gradient strides",
        "a library, or an op on complex tensors, chooses them",
        ops=r"fft\..*|istft|linalg\.householder_product|ormqr|c(half|float|double)|complex|polar",
    ),
    Excuse(
        "gradient strides",
        "autograd's formula takes another branch while it is traced",
        ops=r"(max|min)\.reduction_no_dim|(nan)?median|(masked\.)?prod|masked_select|narrow|ldexp",
    ),
    Excuse("infinities", "eager's reflection formula misses its poles", ops=r"digamma|.*polygamma_n_[01]"),
    Excuse("infinities", "eager's series overflows or underflows into NaN", ops=r"special\.(.*chebyshev.*|zeta)"),
    Excuse(
        "zero signs",
        "eager's own vector and scalar code differ, or the zero is a cancellation",
        ops=r".*layer_norm|.*(soft|tanh)shrink|.*relu6?|.*hardtanh|clamp.*|.*grid_sample.*"
        r"|f?(min|max)(imum|\.binary)?",
    ),
    Excuse(
        "overflow",
        "eager's vector code gives NaN where the quotient overflows, and its scalar code does not",
        ops=r"remainder|__rmod__|fmod",
        cases=r"float\d+-\w+-(cpu|simulator)",
    ),
    Excuse(
        "accuracy",
        "the sample is a short sum that cancels",
        ops=r"addr|addbmm|addcdiv|.*multilabel_margin_loss|.*nll_loss|.*batch_norm.*|special\.(ndtr|erfcx|xlog1py)"
        r"|.*multi_head_attention_forward",
        cases="float32",
    ),
    Excuse("accuracy", "the sample is a short sum that cancels", r"linalg\.householder_product", "complex64-gradient"),
    Excuse("accuracy", "our fitted series errs by up to 2e-6", ops=r"special\.bessel_y1", cases="float32"),
    Excuse("accuracy", "a trace calls another routine of the library than eager does", ops=r"linalg\.cond"),
    Excuse("accuracy", "eager's sixth has 32 bits", ops=r".*hard(sigmoid|swish)", cases=r"float64-\w+-cuda"),
    Excuse("accuracy", "eager's series has few terms", ops=r"special\.bessel_.*|polygamma.*_n_1", cases="float64"),
]


@functools.lru_cache(maxsize=256)
def is_excused(check, case, detail):
    return any(rule.covers(check, case, detail) for rule in EXCEPTIONS)
