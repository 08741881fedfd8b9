"""What reaches a backward graph unguarded: gradients of unusual kinds, and requests to differentiate again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .. import _primfuse
from .._errors import UnsupportedError
from .._torch.tensors import has_duals, is_addressable
from . import Run


def tensor_inputs(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that kernels may address."""
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    return [position for position, x in enumerate(examples) if isinstance(x, torch.Tensor) and is_addressable(x)]


def taking_any_gradient(run: Run, in_pytorch: Callable[[], Run], tensors: Sequence[int]) -> Run:
    """`run`, or `in_pytorch()` if one of the inputs at `tensors` is negated, batched, all zeros or dual."""

    def run_anywhere(inputs: list[Any]) -> Any:
        is_unusual = _primfuse.any_is_lazy(inputs, tensors) or has_duals(inputs)
        return (in_pytorch() if is_unusual else run)(inputs)

    return run_anywhere


def refusing_second_derivatives(run: Run) -> Run:
    """`run`, with gradients that raise if they are differentiated.

    AOTAutograd sees to that only where it has saved a tensor that requires a gradient. Elsewhere it leaves gradients
    on under `create_graph=True`, and a second derivative would lack its terms in silence.
    """

    def run_once(inputs: list[Any]) -> Any:
        if not torch.is_grad_enabled():
            return run(inputs)
        with torch.no_grad():
            gradients = run(inputs)
        anchor = torch.empty(0, requires_grad=True)
        finalise: Callable[..., torch.Tensor] = _Final.apply
        return [finalise(x, anchor) if isinstance(x, torch.Tensor) else x for x in gradients]

    return run_once


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, gradient: torch.Tensor, _anchor: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> Any:
        raise UnsupportedError("a compiled function does not support double backward")
