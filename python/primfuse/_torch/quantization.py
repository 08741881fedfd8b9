"""The quantize and dequantize ops of PyTorch's export flow. Their kernels are Python, which tracing can enter."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

# `quantize_per_channel_group` is missing, since its kernel looks for NaN on the host.
_TRACEABLE = """
    quantize_per_tensor dequantize_per_tensor quantize_per_channel dequantize_per_channel
    quantize_per_token dequantize_per_token dequantize_per_channel_group
"""


def quantization_kernels() -> dict[Any, Callable[..., Any]]:
    """Empty until the user has imported what defines the ops."""
    if (module := sys.modules.get("torch.ao.quantization.fx._decomposed")) is None:
        return {}
    ops = torch.ops.quantized_decomposed
    kernels = {getattr(ops, name).default: getattr(module, name) for name in _TRACEABLE.split()}
    for op in (ops.quantize_per_tensor, ops.dequantize_per_tensor):
        kernels[op.tensor] = functools.partial(_without_items, kernels[op.default])
    return kernels


def _without_items(
    kernel: Callable[..., Any], x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, *rest: Any, **keywords: Any
) -> Any:
    """Beside `float32` tensors that have dimensions, a `float64` one that has none acts as Python's number does."""
    are_numbers = all(own.numel() == 1 and own.device == x.device for own in (scale, zero))
    if not are_numbers or not x.dim() or keywords.get("out_dtype") not in (None, torch.float32):
        return NotImplemented
    return kernel(x, scale.reshape(()).double(), zero.reshape(()), *rest, **keywords)
