"""Giving results eager's strides, for the ops whose strides PyTorch's tracing predicts wrongly.

It has to happen while tracing: by those strides, later ops choose theirs, and `contiguous` whether to copy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from .._torch.modes import outside_tracing
from .._torch.operators import aten_overload
from .._torch.symbolic import hint_of
from .._torch.tensors import is_plain_fake, suggest_memory_format
from .._torch.trees import tree_flatten, tree_map_only

# From an op and its arguments to the nesting of its first result's dimensions, outermost first.
_Rule: TypeAlias = Callable[[Any, Sequence[Any], dict[str, Any]], list[int]]


def _as_eager(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """For the ops whose arguments still fit together in miniature, eager itself answers."""
    miniatures = tree_map_only((torch.Tensor, torch.SymInt), miniature, args)
    return memory_order(tree_flatten(op(*miniatures, **kwargs))[0][0])


def _row_major(_op: Any, _args: Sequence[Any], _kwargs: dict[str, Any]) -> list[int]:
    return []


def _format_of(position: int) -> _Rule:
    """Channels-last if the argument at `position` is, and otherwise row-major."""

    def rule(_op: Any, args: Sequence[Any], _kwargs: dict[str, Any]) -> list[int]:
        image = args[position]
        return [] if suggested_format(image) == torch.contiguous_format else [0, *range(2, image.dim()), 1]

    return rule


def _as_rolled(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """Without dimensions, the tensor is rolled flat. A whole turn joins it to an empty part, which is row-major."""
    dims = args[2] if len(args) > 2 else kwargs.get("dims", [])
    turns = ((hint_of(shift), hint_of(args[0].shape[dim])) for shift, dim in zip(args[1], dims, strict=False))
    moves = all(shift is None or not extent or shift % extent for shift, extent in turns)
    return _format_of(0)(op, args, kwargs) if dims and moves else []


_RESIZING = "upsample_nearest3d _upsample_nearest_exact3d upsample_bicubic2d"
_RESIZING_BOTH_WAYS = "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_trilinear3d"
_PADDING = "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional
"""


def _gradients(names: str) -> str:
    return " ".join(f"{name}_backward" for name in names.split())


_ELEMENTWISE = f"""
    binary_cross_entropy copysign.Tensor div.Tensor_mode floor_divide heaviside ldexp.Tensor logaddexp logaddexp2
    clamp.Tensor logical_and logical_or logical_xor pow.Scalar special_xlog1py xlogy.Tensor
    {_gradients("binary_cross_entropy elu hardsigmoid hardswish hardtanh logit")}
    {_gradients("native_dropout rrelu_with_noise softplus")}
"""
_ALWAYS_ROW_MAJOR = f"""
    _log_softmax _log_softmax_backward_data isin.Tensor_Tensor normal.Tensor_Tensor nll_loss2d_forward
    {_gradients("_fused_rms_norm glu huber_loss mse_loss native_layer_norm nll_loss nll_loss2d smooth_l1_loss")}
"""

# Tracing widens the 16-bit operands of these first, which fills in an expanded one and gives it a say in the layout.
_WIDENING = f"""
    add.Tensor sub.Tensor mul.Tensor div.Tensor true_divide.Tensor remainder.Tensor fmod.Tensor pow.Tensor_Tensor
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor maximum minimum fmax fmin clamp_min.Tensor
    clamp_max.Tensor atan2 hypot igamma igammac {_gradients("gelu sigmoid silu tanh")}
"""

_POINTWISE_IN_NAME_ONLY = ("masked_fill_", "mvlgamma_")

# Each rule, its ops, and the one kind of device that it holds for, if it does not hold for all.
_RULES: list[tuple[_Rule, str, str | None]] = [
    (_as_eager, f"{_ELEMENTWISE} {_WIDENING}", None),
    (_as_eager, "log_sigmoid_forward", "cpu"),
    (_as_rolled, "roll", "cpu"),
    (_row_major, _ALWAYS_ROW_MAJOR, None),
    (_row_major, "pixel_unshuffle", "cuda"),
    (_format_of(0), f"{_RESIZING} {_RESIZING_BOTH_WAYS} {_gradients(_RESIZING_BOTH_WAYS)}", None),
    (_format_of(0), f"{_PADDING} {_BATCH_NORMS} channel_shuffle max_unpool2d", "cpu"),
    (_format_of(1), _gradients("native_batch_norm batch_norm"), None),
    (_format_of(1), _gradients(_PADDING), "cpu"),
]


@functools.cache
def _rules() -> dict[Any, tuple[_Rule, str | None]]:
    return {aten_overload(name): (rule, device) for rule, names, device in _RULES for name in names.split()}


def corrections() -> dict[Any, Callable[..., Any]]:
    """For each op with a rule, a function from its fake result and its arguments to a result laid out as eager's."""
    always = {op: functools.partial(_laid_out, op, _empty_nested) for op in _rules()}
    return always | {op: _if_widened(always[op]) for op in map(aten_overload, _WIDENING.split())}


def _if_widened(correct: Callable[..., Any]) -> Callable[..., Any]:
    """`correct`, for the few calls that have an expanded operand of 16 bits."""

    def is_widened(x: Any) -> bool:
        is_half = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
        return is_half and x.layout == torch.strided and 0 in map(hint_of, x.stride())

    def correct_some(result: Any, /, *args: Any, **kwargs: Any) -> Any:
        return correct(result, *args, **kwargs) if any(map(is_widened, args)) else result

    return correct_some


def would_lose_layout(op: Any, target: torch.Tensor) -> bool:
    """Whether the in-place `op` gives `target` other strides, once tracing has replaced it by its functional form."""
    follows_first_operand = torch.Tag.pointwise in op.tags and op.overloadpacket.__name__ not in _POINTWISE_IN_NAME_ONLY
    return not follows_first_operand and target.layout == torch.strided and not is_nested(target, [])


def keeping_layout(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """`decomposition`, followed by a copy where its result has another layout than a rule gives the whole op's."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        result = decomposition(*args, **kwargs)
        return result if result is NotImplemented else _laid_out(op, _copy_nested, result, *args, **kwargs)

    return decompose if op in _rules() else decomposition


def _laid_out(op: Any, nest: Callable[..., torch.Tensor], result: Any, /, *args: Any, **kwargs: Any) -> Any:
    (rule, device), first = _rules()[op], result if isinstance(result, torch.Tensor) else result[0]
    tensors = [x for x in (first, *args) if isinstance(x, torch.Tensor)]
    if first is None or device not in (None, first.device.type) or not all(map(is_known, tensors)):
        return result
    if all(is_nested(tensor, []) and not only_suggests_channels_last(tensor) for tensor in tensors):
        return result
    try:
        with outside_tracing():
            order = rule(op, args, kwargs)
    except (RuntimeError, TypeError):  # The call will say what is wrong with it when it runs.
        return result
    if len(order) not in (0, first.dim()) or is_nested(first, order):
        return result
    nested = nest(first, order or [*range(first.dim())])
    return nested if first is result else (nested, *result[1:])


def _empty_nested(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _copy_nested(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(len(order))])


def suggested_format(image: torch.Tensor) -> torch.memory_format:
    """The format that eager's ops on images take from this one, at the sizes that it was traced with."""
    return suggest_memory_format(torch.empty_strided(_hints(image.shape), _hints(image.stride()), device="meta"))


def has_either_format(x: torch.Tensor) -> bool:
    """Whether `x` is an image that is row-major and channels-last at once."""
    return x.dim() in (4, 5) and is_nested(x, []) and is_nested(x, [0, *range(2, x.dim()), 1])


def only_suggests_channels_last(x: torch.Tensor) -> bool:
    """Whether `x` is row-major, but for strides along dimensions of extent 1."""
    return has_either_format(x) and suggested_format(x) != torch.contiguous_format


def is_known(tensor: torch.Tensor) -> bool:
    """Whether it is a plain fake tensor with an example of each size and stride."""
    return is_plain_fake(tensor) and None not in map(hint_of, (*tensor.shape, *tensor.stride()))


def _hints(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    return [hint_of(size) or 0 for size in sizes]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions, from the outermost in memory."""
    shape, strides = _hints(tensor.shape), _hints(tensor.stride())
    return sorted(range(tensor.dim()), key=lambda dim: (-strides[dim], -shape[dim]))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a fake tensor had neither gaps nor repeats, at the sizes that it was traced with."""
    shape, strides = _hints(tensor.shape), _hints(tensor.stride())
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return reach + 1 == math.prod(shape)


def is_nested(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether the dimensions that matter are nested in `order`, which is empty for row-major."""
    shape, strides = _hints(tensor.shape), _hints(tensor.stride())
    nested = [strides[dim] for dim in order or range(tensor.dim()) if shape[dim] > 1 and strides[dim]]
    return nested == sorted(nested, reverse=True)


def miniature(value: torch.Tensor | torch.SymInt) -> torch.Tensor | int | None:
    """Ones on the CPU, nested and expanded as `value` is, with at most two along each dimension."""
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    shape = [min(extent, 2) for extent in _hints(value.shape)]
    held = [extent if stride else min(extent, 1) for extent, stride in zip(shape, _hints(value.stride()), strict=True)]
    return torch.empty_permuted(held, memory_order(value), dtype=value.dtype, device="cpu").fill_(1).expand(shape)
