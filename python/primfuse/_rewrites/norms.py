"""The result of a norm, as an elementwise function of its input and its statistics.

Backward has those anyway. So where an activation follows, it can compute the result again, and nothing more is saved.
"""

import operator

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import example
from .._torch.partitioner import is_backward, is_recomputable
from .._torch.tensors import is_plain_fake

_aten = torch.ops.aten

# The kind of each norm, and the positions of its weight and its bias among the arguments.
_NORMS: dict[object, tuple[str, int, int | None]] = {
    _aten.native_layer_norm.default: ("layer", 2, 3),
    _aten._fused_rms_norm.default: ("layer", 2, None),
    _aten.native_group_norm.default: ("group", 1, 2),
    _aten.native_batch_norm.default: ("batch", 1, 2),
    _aten._native_batch_norm_legit.no_stats: ("batch", 1, 2),
    _aten._native_batch_norm_legit_functional.default: ("batch", 1, 2),
}


@torch.library.custom_op("primfuse::normalized", mutates_args=())
def _normalized(
    x: torch.Tensor,
    mean: torch.Tensor | None,
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    kind: str,
) -> torch.Tensor:
    """For when PyTorch runs the backward graph. The op's ref gives the very bits that the norm's ref does."""

    def spread(part: torch.Tensor) -> torch.Tensor:
        if part.dim() == 2 and kind == "group":
            part = part.repeat_interleave(x.shape[1] // part.shape[1], 1)
        return part if kind == "layer" else part.view(*part.shape, *[1] * (x.dim() - 2))

    result = (x if mean is None else x - spread(mean)) * spread(scale)
    result = result if weight is None else result * spread(weight)
    return (result if bias is None else result + spread(bias)).to(x.dtype)


_normalized.register_fake(lambda x, *_: torch.empty_like(x))
NORMALIZED = torch.ops.primfuse.normalized.default


def open_norms(joint: fx.Graph) -> None:
    """Rewrites the norms whose results an elementwise op of the backward pass needs."""
    for norm in [node for node in joint.nodes if node.target in _NORMS and _has_exact_statistics(node)]:
        results = [user for user in norm.users if user.target is operator.getitem and user.args[1] == 0]
        if len(results) != 1 or not _reaches_backward(result := results[0]):
            continue
        (kind, weight, bias), has_mean = _NORMS[norm.target], len(example(norm)) > 2
        with joint.inserting_after(norm):
            mean, scale = _item(norm, 1) if has_mean else None, _item(norm, 2 if has_mean else 1)
        params = (None if position is None else norm.args[position] for position in (weight, bias))
        with joint.inserting_after(result):
            # Kernels are named after the nodes that they come from.
            args = (norm.args[0], mean, scale, *params, kind)
            opened = joint.create_node("call_function", NORMALIZED, args, name=norm.name)
        opened.meta = result.meta
        result.replace_all_uses_with(opened)
        joint.erase_node(result)
        _mask_by_result(opened)


def close_norms(forward: fx.GraphModule) -> None:
    """Gives the forward graph its norms' own results again."""
    opened = forward.graph.find_nodes(op="call_function", target=NORMALIZED)
    for result in opened:
        result.target, result.args = operator.getitem, (dataflow.producer(result.args[2]), 0)
    if opened:
        forward.recompile()


def _has_exact_statistics(norm: fx.Node) -> bool:
    """Whether a norm returns the statistics that it used, and has not rounded them to 16 bits."""
    result, statistic, *_ = example(norm)
    is_exact = statistic.dtype == torch.promote_types(result.dtype, torch.float32)
    trains = _NORMS[norm.target][0] != "batch" or norm.args[-3] is True
    return is_exact and trains and not norm.kwargs and is_plain_fake(result)


def _reaches_backward(result: fx.Node) -> bool:
    pending, seen = [result], {result}
    while pending:
        for user in filter(is_recomputable, pending.pop().users.keys() - seen):
            if is_backward(user) and sum(bool(dataflow.storages(read)) for read in user.all_input_nodes) > 1:
                return True
            seen.add(user)
            pending.append(user)
    return False


def _item(norm: fx.Node, position: int) -> fx.Node:
    """One of a norm's results, at the point of insertion."""
    item = norm.graph.call_function(operator.getitem, (norm, position))
    item.meta = norm.meta | {"val": example(norm)[position]}
    for user in [user for user in norm.users if user is not item and user.args == item.args]:
        item.meta = user.meta
        user.replace_all_uses_with(item)
        norm.graph.erase_node(user)
    return item


def _mask_by_result(result: fx.Node) -> None:
    """Has the gradient of a `relu` look at the norm's result, which is positive in the same places.

    The next layer saves the `relu`'s own, but reading that would be a third stream in the norm's backward kernels.
    """
    pending = [user for user in result.users if user.target is _aten.relu.default]
    while pending:
        for user in list((kept := pending.pop()).users):
            if user.target is _aten.alias.default:
                pending.append(user)
            elif user.target is _aten.threshold_backward.default and user.args[1:] == (kept, 0):
                user.update_arg(1, result)
