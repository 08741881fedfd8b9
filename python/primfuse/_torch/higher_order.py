"""PyTorch's higher-order ops: those that take a graph, or another op, among their arguments."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional_dense

from .operators import operator_name


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def wrapped_target(node: fx.Node) -> object:
    """The op that a node runs, inside those that only order it, protect its operands or restore a generator."""
    wrappers = ("auto_functionalized", "run_and_save_rng_state", "run_with_rng_state", "with_effects")
    if not (higher_order_name(node.target) or "").startswith(wrappers):
        return node.target
    return next((arg for arg in node.args if isinstance(arg, torch._ops.OperatorBase)), node.target)


def associative_scan(combine: Callable[..., Any], xs: Sequence[torch.Tensor], others: Sequence[object]) -> Any:
    """Eager's own definition, by slices and calls of `combine`."""
    return generic_associative_scan(combine, list(xs), additional_inputs=tuple(others))


class Update(NamedTuple):
    """A mutating op as tracing leaves it: a call that copies some tensors, mutates the copies and returns them."""

    name: str
    targets: dict[int | str, fx.Node]
    """The tensors, by the item of the result that is each one's copy."""
    without_copies: Callable[[Collection[int | str]], Callable[..., Any]]
    """A function with the node's arguments and results that mutates these targets themselves."""


def update_of(node: fx.Node) -> Update | None:
    """None unless the node calls a mutating custom op, a user's Triton kernel or a body that mutates."""
    keywords: Any = node.kwargs
    kind = higher_order_name(node.target)
    if kind == "auto_functionalized_v2" and "val" in node.meta:
        bases = keywords["_all_bases"]
        first = len(node.meta["val"]) - len(bases)
        name = operator_name(node.args[0]) or str(higher_order_name(node.args[0]))
        targets: dict[int | str, fx.Node] = dict(enumerate(bases, first))
        return Update(
            name, targets, lambda kept: _CustomOp(tuple(at for at in range(len(bases)) if first + at not in kept))
        )
    if kind == "triton_kernel_wrapper_functional":
        targets = {name: keywords["kwargs"][name] for name in keywords["tensors_to_clone"]}
        return Update("triton_kernel", targets, lambda kept: _TritonKernel([str(name) for name in kept]))
    return None


@dataclass
class _CustomOp:
    copied: tuple[int, ...]

    def __call__(self, op: Any, /, **kwargs: Any) -> Any:
        return auto_functionalized_v2_dense(op, self.copied, **kwargs)


@dataclass
class _TritonKernel:
    uncopied: list[str]

    def __call__(self, *, tensors_to_clone: Sequence[str], **launch: Any) -> dict[str, Any]:
        copied = [name for name in tensors_to_clone if name not in self.uncopied]
        copies: dict[str, Any] = triton_kernel_wrapper_functional_dense(tensors_to_clone=copied, **launch)
        return copies | {name: launch["kwargs"][name] for name in self.uncopied}
