"""Finds the convolutions of few channels that cuDNN rounds to TF32 in eager, by trying them.

For those it converts the images to channels-last and back, which generated kernels can do on their way. For others of
much the same shape it keeps all of `float32`, which it would not do on channels-last. Only cuDNN knows which.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import _primfuse
from .._options import Settings
from .._torch.modes import outside_tracing
from .._torch.tensors import is_plain_fake

# TF32 has 10 bits after the point, and float32 has 23.
_LOST_IN_TF32 = 2.0**-12


def rounded_convolutions(module: fx.GraphModule, settings: Settings) -> tuple[tuple[int, ...], ...]:
    """Each as the shapes of its input and weights, and then the numbers of its window."""
    found: dict[tuple[int, ...], bool] = {}
    nodes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    for node in nodes if settings.has_cudnn and settings.convolves_in_tf32 else ():
        x, weight, _, *window = fx.node.map_arg(node.args, lambda operand: operand.meta.get("val"))
        if not (is_plain_fake(x) and is_plain_fake(weight) and x.is_cuda and x.dtype == torch.float32):
            continue
        lists = [x.shape, weight.shape, *(own if isinstance(own, Sequence) else [own] for own in window)]
        key = tuple(number for own in lists for number in own)
        is_static = all(isinstance(number, int) for number in key)
        if is_static and key not in found and _is_in_doubt(x, weight, node.meta["val"], groups=window[-1]):
            found[key] = _rounds(x, weight, window)
    return tuple(tuple(map(int, key)) for key, rounds in found.items() if rounds)


def _is_in_doubt(x: torch.Tensor, weight: torch.Tensor, result: torch.Tensor, groups: int) -> bool:
    pixels = min(image.shape[0] * math.prod(image.shape[2:]) for image in (x, result))
    return groups == 1 and _primfuse.is_tf32_in_doubt(weight.shape[:2], pixels * weight.numel())


def _rounds(x: torch.Tensor, weight: torch.Tensor, window: Sequence[Any]) -> bool:
    """Whether one tap of 1 over row-major images drops their last bits."""
    if not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing():
        return False
    shape, taps, device = x.shape, weight.shape, x.device
    with outside_tracing(), torch.no_grad():
        try:
            one_tap = torch.zeros(taps, dtype=torch.float32, device=device)
            one_tap[0, 0].view(-1)[math.prod(taps[2:]) // 2] = 1
            images = torch.full(shape, 1 + _LOST_IN_TF32, dtype=torch.float32, device=device)
            return bool(torch.convolution(images, one_tap, None, *window).amax() == 1)
        except torch.OutOfMemoryError:
            return False
