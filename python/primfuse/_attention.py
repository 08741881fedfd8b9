"""Takes masks that say nothing new out of attention, before PyTorch picks its kernel by them.

While they are traced, libraries such as transformers build the masks that they skip in eager. A causal one doubles the
work, and one that is expanded along the keys rules out every fused kernel on a GPU.
"""

from typing import Any

import torch
from torch import fx

from . import _torch

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def drop_redundant_masks(module: fx.GraphModule) -> None:
    """Rewrites each attention whose boolean mask is causal, hides nothing, or hides only whole queries."""
    calls = module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    constants = _Constants()
    kinds: dict[fx.Node, str | None] = {}
    for call in calls:
        arguments: dict[str, Any] = dict(zip(_PARAMETERS, call.args, strict=False)) | dict(call.kwargs)
        mask = arguments.pop("attn_mask", None)
        if not _is_plain_mask(mask, call) or arguments.get("is_causal", False) is not False:
            continue
        if mask not in kinds:
            kinds[mask] = _kind(_example(mask), constants.value(mask))
        if kinds[mask] is None or (kinds[mask] == "causal" and not _spans_all_pairs(mask, arguments)):
            continue
        call.args, call.kwargs = (), arguments | {"is_causal": kinds[mask] == "causal"}
        users = list(call.users)
        with module.graph.inserting_before(call.next):
            result = _finish(fx.Proxy(call), fx.Proxy(mask) if kinds[mask] == "queries" else None, _example(call))
        for user in users:
            user.replace_input_with(call, result)
    if any(kinds.values()):
        module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_plain_mask(mask: object, call: fx.Node) -> bool:
    if not isinstance(mask, fx.Node) or not all(_torch.is_plain_fake(_example(x)) for x in (mask, call)):
        return False
    return bool(_example(mask).dtype == torch.bool and _example(mask).dim() >= 2)


def _kind(example: torch.Tensor, value: torch.Tensor | None) -> str | None:
    if value is not None and value.all():
        return "open"
    if value is not None and (value == value.new_ones(value.shape[-2:]).tril()).all():
        return "causal"
    return "queries" if isinstance(example.stride(-1), int) and example.stride(-1) == 0 else None


def _spans_all_pairs(mask: fx.Node, arguments: dict[str, Any]) -> bool:
    """Whether the mask is square and not broadcast along the queries or the keys."""
    lengths = {str(_example(arguments[name]).shape[-2]) for name in ("query", "key")}
    return len(lengths | set(map(str, _example(mask).shape[-2:]))) == 1


def _finish(result: Any, hidden_queries: Any, example: torch.Tensor) -> fx.Node:
    """The result as the masked call gave it: zero for a hidden query, and with the dimensions in its order."""
    if hidden_queries is not None:
        result = result.where(hidden_queries[..., :1], result * 0 + 0)
    strides = [stride if isinstance(stride, int) else _torch.hint(stride) or 0 for stride in example.stride()]
    order = sorted(range(example.dim()), key=lambda dim: -strides[dim])
    node: fx.Node = result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))]).node
    node.meta["example_value"] = example
    return node


class _Constants:
    """The values of the nodes that depend on no input."""

    def __init__(self) -> None:
        self._values: dict[fx.Node, Any] = {}

    def value(self, wanted: fx.Node) -> Any:
        """None unless the node is a constant."""
        needed, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.all_input_nodes
        if not all(map(_is_stable, needed)):
            return None
        try:
            with _torch.only_pure_ops():
                for node in sorted(needed - self._values.keys()):
                    self._values[node] = self._evaluate(node)
        except (RuntimeError, TypeError, ValueError):
            return None
        return self._values[wanted]

    def _evaluate(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        method = node.op == "call_method"
        function: Any = getattr(args[0], str(node.target)) if method else node.target
        value = function(*args[method:], **kwargs)
        # Modes that the graph enters, such as autocast, are not in force here.
        if (value.dtype, value.shape) != (_example(node).dtype, _example(node).shape):
            raise ValueError("the value differs from its example")
        return value


def _is_stable(node: fx.Node) -> bool:
    """Whether the node is a call that gives a tensor which nothing changes afterwards."""
    example = _example(node)
    return (
        node.op in ("call_function", "call_method") and _torch.is_plain_fake(example) and _torch.is_unchanged(example)
    )
