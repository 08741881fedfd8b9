"""Giving eager's memory format to images of one channel or pixel, which are row-major and channels-last at once.

Their strides along dimensions of extent 1 decide the layout of a convolution or a resizing after them. For a pointwise
op, tracing keeps the operand's, where eager often makes them row-major.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._torch.modes import outside_tracing
from .._torch.operators import pointwise_operators
from .._torch.trees import tree_map_only
from .layouts import has_either_format, is_known, miniature, only_suggests_channels_last, suggested_format

_Corrections = dict[Any, Callable[..., Any]]


def with_corrections(others: _Corrections, values: Iterable[object]) -> _Corrections:
    """The corrections for a trace that meets these `values`. Each slows tracing, and few need more than `others`."""
    if not any(only_suggests_channels_last(x) for x in _images(values)):
        return others
    return others | {op: functools.partial(_correct, op, others.get(op)) for op in pointwise_operators()}


def _images(values: Iterable[object]) -> Iterable[torch.Tensor]:
    return (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested)


def _correct(op: Any, earlier: Callable[..., Any] | None, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = earlier(result, *args, **kwargs) if earlier else result
    if not (isinstance(result, torch.Tensor) and all(map(is_known, _images([result, *args])))):
        return result
    if not (result.layout == torch.strided and has_either_format(result)):
        return result
    try:
        with outside_tracing():
            wanted = suggested_format(op(*tree_map_only((torch.Tensor, torch.SymInt), miniature, args), **kwargs))
    except (RuntimeError, TypeError):  # The call will say what is wrong with it when it runs.
        return result
    if wanted == suggested_format(result):
        return result
    return torch.empty(result.shape, dtype=result.dtype, device=result.device, memory_format=wanted)
