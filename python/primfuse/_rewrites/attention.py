"""Takes masks that say nothing new out of attention, before PyTorch picks its kernel by them.

While they are traced, libraries such as transformers build the masks that they skip in eager. A causal one doubles the
work, and one that is expanded along the keys rules out every fused kernel on a GPU.
"""

from typing import Any

import torch
from torch import fx

from .._graphs.effects import Effects
from .._torch.modes import only_pure_ops
from .._torch.symbolic import hint_of
from .._torch.tensors import is_plain_fake

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# Causal kernels may scale the -inf that hides a key, so the scale must stay positive and finite in float32.
_LEAST_SCALE, _GREATEST_SCALE = 1e-30, 1e30


def drop_redundant_masks(module: fx.GraphModule) -> None:
    """Rewrites each attention whose boolean mask is causal, hides nothing, or hides only whole queries."""
    calls = module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    if not calls:
        return
    masks = _Masks(Effects(module.graph))
    # All are judged first, as the analysis does not cover the nodes that a rewrite adds.
    redundant = [(call, kind) for call in calls if (kind := masks.redundancy(call)) is not None]
    for call, kind in redundant:
        arguments = arguments_of(call)
        mask = arguments.pop("attn_mask")
        call.args, call.kwargs = (), arguments | {"is_causal": kind == "causal"}
        users = list(call.users)
        with module.graph.inserting_before(call.next):
            result = _finish(fx.Proxy(call), fx.Proxy(mask) if kind == "queries" else None, example_of(call))
        for user in users:
            user.replace_input_with(call, result)
    if redundant:
        module.recompile()


def arguments_of(call: fx.Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, call.args, strict=False)) | dict(call.kwargs)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _finish(result: Any, hidden_queries: Any, example: torch.Tensor) -> fx.Node:
    """The result as the masked call gave it: zero for a hidden query, and with the dimensions in its order."""
    if hidden_queries is not None:
        result = result.where(hidden_queries[..., :1], result * 0 + 0)
    return laid_out_as(result, example)


def laid_out_as(result: Any, example: torch.Tensor) -> fx.Node:
    """The node of a dense copy of `result`, whose dimensions are nested as those of `example`."""
    strides = [hint_of(stride) or 0 for stride in example.stride()]
    order = sorted(range(example.dim()), key=lambda dim: -strides[dim])
    node: fx.Node = result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))]).node
    node.meta["example_value"] = example
    return node


class _Masks:
    """What the graph proves about the masks in it."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._values: dict[fx.Node, Any] = {}
        self._patterns: dict[fx.Node, str | None] = {}

    def redundancy(self, call: fx.Node) -> str | None:
        """ "open", "causal" or "queries", if the call can do without its mask."""
        arguments = arguments_of(call)
        query, key, mask = (arguments.get(name) for name in ("query", "key", "attn_mask"))
        if arguments.get("is_causal", False) is not False or not all(map(self._is_as_seen, (query, key, mask, call))):
            return None
        assert isinstance(query, fx.Node) and isinstance(key, fx.Node) and isinstance(mask, fx.Node)
        example, pairs = example_of(mask), (*example_of(query).shape[:-1], example_of(key).shape[-2])
        if example.dtype != torch.bool or not _stretches_to(example, pairs):
            return None
        if mask not in self._patterns:
            self._patterns[mask] = _pattern(self._value(mask))
        if self._patterns[mask] == "open":
            return "open"
        if self._patterns[mask] == "causal":
            is_square = len({str(extent) for extent in (*example.shape[-2:], *pairs[-2:])}) == 1
            return "causal" if is_square and _allows_causal_form(arguments.get("scale")) else None
        has_keys = (hint_of(pairs[-1]) or 0) > 0
        return "queries" if has_keys and isinstance(example.stride(-1), int) and example.stride(-1) == 0 else None

    def _is_as_seen(self, node: object) -> bool:
        """Whether the node is a plain tensor whose example has the shape and strides that the call saw."""
        return isinstance(node, fx.Node) and is_plain_fake(example_of(node)) and self._effects.keeps_layout(node)

    def _value(self, wanted: fx.Node) -> Any:
        """None unless pure ops make the tensor from no input, and nothing changes it or its sources."""
        needed, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.all_input_nodes
        if not all(self._effects.is_pure(node) and is_plain_fake(example_of(node)) for node in needed):
            return None
        if not all(map(self._effects.keeps_elements, needed)):
            return None
        try:
            with only_pure_ops():
                for node in sorted(needed - self._values.keys()):
                    self._values[node] = self._evaluate(node)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
        return self._values[wanted]

    def _evaluate(self, node: fx.Node) -> Any:
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        method = node.op == "call_method"
        function: Any = getattr(args[0], str(node.target)) if method else node.target
        value = function(*args[method:], **kwargs)
        # Modes that the graph enters, such as autocast, are not in force here.
        if (value.dtype, value.shape) != (example_of(node).dtype, example_of(node).shape):
            raise ValueError("the value differs from its example")
        return value


def _stretches_to(mask: torch.Tensor, pairs: tuple[Any, ...]) -> bool:
    """Whether the mask fits the scores as the queries shape them. Sizes are compared as text, which adds no guard."""
    extents = zip(reversed(mask.shape), reversed(pairs), strict=False)
    return 2 <= mask.dim() <= len(pairs) and all(str(own) in ("1", str(wanted)) for own, wanted in extents)


def _pattern(value: torch.Tensor | None) -> str | None:
    if value is None:
        return None
    if value.all():
        return "open"
    return "causal" if (value == value.new_ones(value.shape[-2:]).tril()).all() else None


def _allows_causal_form(scale: object) -> bool:
    return scale is None or (isinstance(scale, int | float) and _LEAST_SCALE <= scale <= _GREATEST_SCALE)
