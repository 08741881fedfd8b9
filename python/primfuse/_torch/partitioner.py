"""PyTorch's split of a joint graph, and the marks on nodes that steer it."""

import functools
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._functorch import partitioners
from torch._functorch.partitioners import min_cut_rematerialization_partition, pointwise_ops
from torch.utils.checkpoint import CheckpointPolicy

# Elementwise ops that lack PyTorch's tag. The split would take them for library calls, and save their operands.
_UNTAGGED = """
    binary_cross_entropy_backward elu_backward hardshrink_backward hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward huber_loss_backward leaky_relu leaky_relu_backward mish_backward mse_loss_backward
    smooth_l1_loss_backward soft_margin_loss_backward softplus_backward softshrink_backward
"""


@functools.cache
def _pointwise_ops() -> list[Any]:
    return [*pointwise_ops(), *(getattr(torch.ops.aten, name) for name in _UNTAGGED.split())]


def min_cut_partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's own split, without its merging of repeated calls."""
    with torch._functorch.config.patch(cse=False), mock.patch.object(partitioners, "pointwise_ops", _pointwise_ops):
        return min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **settings)


def is_backward(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the backward pass."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_saved_with_version(node: fx.Node) -> bool:
    """Whether eager, if its backward pass reads this node, checks that it has not changed."""
    is_unchecked = node.meta.get("saved_tensor_with_no_vc_check", False) or is_recomputed(node)
    return not (is_unchecked or is_backward(node) or node.name.startswith("tangents"))


def is_recomputed(node: fx.Node) -> bool:
    """Whether the node is checkpointed, so that repeating it restores the state of the generator."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def mark_saved(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def mark_recomputed(node: fx.Node) -> None:
    node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
