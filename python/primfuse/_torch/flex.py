"""The higher-order ops behind `flex_attention`: which nodes call them, and what their arguments are."""

from typing import Any, NamedTuple

from torch import fx
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

# The gradient of indexing inside a `score_mod`: `(shape, indices, values)`.
SCATTER = "flex_lib.zeros_and_scatter.default"
# The size of the one block in the mask that stands for none.
_UNBOUNDED_BLOCK = 1 << 30
_QUERY_LISTS, _KEY_LISTS = slice(6, 10), slice(2, 6)


class BlockMask(NamedTuple):
    """The blocks that each row of blocks sees."""

    lists: list[tuple[fx.Node, fx.Node]]
    """The counts and indices of the partial blocks, and then of any full ones. Empty if no block mask was given."""
    block_size: tuple[Any, Any]
    mask_mod: fx.Node


class Gradients(NamedTuple):
    """What only the backward op takes."""

    result: fx.Node
    log_sum: fx.Node
    """To base 2."""
    of_result: fx.Node | None
    of_log_sum: fx.Node | None
    joint: fx.Node
    """From `score_mod`'s five arguments, its result's gradient and the captures, to the gradients of all but that."""


class FlexCall(NamedTuple):
    """The arguments of either op. Each function is a `get_attr` of a graph on 0-d tensors."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    score_mod: fx.Node
    block_mask: BlockMask
    scale: Any
    score_captures: tuple[Any, ...]
    mask_captures: tuple[Any, ...]
    gradients: Gradients | None


def flex_nodes(graph: fx.Graph) -> list[fx.Node]:
    targets = (flex_attention, flex_attention_backward)
    return [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]


def flex_call(node: fx.Node) -> FlexCall:
    args: Any = node.args
    at = _mask_position(node)
    rest: list[Any] = [*args[at:], (), ()]
    mask, scale, _options, score_captures, mask_captures = rest[:5]
    if node.target is flex_attention:
        score_mod, gradients = args[3], None
    else:
        score_mod, gradients = args[7], Gradients(args[3], args[4], args[5], args[6], args[8])
    counts, indices, full_counts, full_indices = mask[_KEY_LISTS]
    lists = [(counts, indices)] if full_counts is None else [(counts, indices), (full_counts, full_indices)]
    block_mask = BlockMask([] if _is_unbounded(mask) else lists, (mask[-3], mask[-2]), mask[-1])
    return FlexCall(args[0], args[1], args[2], score_mod, block_mask, scale, score_captures, mask_captures, gradients)


def take_idle_lists(node: fx.Node) -> list[fx.Node]:
    """Removes from a call the lists of blocks that `flex_call` does not give, and returns them."""
    at = _mask_position(node)
    mask: Any = node.args[at]
    first = _KEY_LISTS.start if _is_unbounded(mask) else _QUERY_LISTS.start
    idle = mask[first : _QUERY_LISTS.stop]
    node.update_arg(at, (*mask[:first], *[None] * len(idle), *mask[_QUERY_LISTS.stop :]))
    return [tensor for tensor in idle if tensor is not None]


def _mask_position(node: fx.Node) -> int:
    return 4 if node.target is flex_attention else 9


def _is_unbounded(mask: Any) -> bool:
    return all(isinstance(size, int) and size == _UNBOUNDED_BLOCK for size in mask[-3:-1])
