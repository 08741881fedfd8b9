"""Saves the small tensors that a forward graph computes, such as its norms' statistics, as parts of one.

Each saved tensor costs the host some ten microseconds, to allocate and in autograd, before backward can start.
"""

import collections
import math
from typing import Any

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import Writer, example, move_views
from .._torch.partitioner import is_fusible, is_saved_with_version
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like
from .layouts import memory_order

_aten = torch.ops.aten
# A larger one takes longer to copy than to save, and should be freed as soon as backward is done with it.
_MOST_BYTES = 1 << 16
# Each part starts where a kernel's widest access may.
_ALIGNMENT = 16
_FEWEST_PARTS = 8


def save_together(forward: fx.GraphModule, backward: fx.GraphModule, visible: int) -> None:
    """The results of `forward` from position `visible` on are saved for `backward`, which takes them by their names."""
    results = dataflow.results(forward)
    holders = collections.Counter(map(dataflow.storage, [*forward.graph.find_nodes(op="placeholder"), *results]))
    receivers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    alike = collections.defaultdict(list)
    for saved in results[visible:]:
        if not (isinstance(saved, fx.Node) and saved.name in receivers and _is_small(saved)):
            continue
        if holders[dataflow.storage(saved)] == 1 and is_fusible(dataflow.producer(dataflow.view_path(saved)[-1])):
            alike[example(saved).dtype, example(saved).device].append(saved)
    for parts in (parts for parts in alike.values() if len(parts) >= _FEWEST_PARTS):
        with on_fakes_like(example(parts[0])):
            take_apart(backward, _join(forward, parts), [receivers[part.name] for part in parts])
        forward.recompile()
        backward.recompile()


def _is_small(saved: fx.Node) -> bool:
    tensor = saved.meta.get("val")
    if not (isinstance(tensor, torch.Tensor) and is_plain_fake(tensor) and is_saved_with_version(saved)):
        return False
    if not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride())):
        return False
    size = math.prod(tensor.shape) * tensor.itemsize
    return tensor.is_contiguous() and 0 < size <= _MOST_BYTES and size % _ALIGNMENT == 0


def _join(forward: fx.GraphModule, parts: list[fx.Node]) -> fx.Node:
    write = Writer(forward, forward.graph.output_node())
    whole = write(_aten.cat.default, [write(_aten.view.default, part, [-1]) for part in parts])
    save_instead(forward, whole, parts)
    return whole


def save_instead(forward: fx.GraphModule, whole: fx.Node, parts: list[fx.Node]) -> None:
    """Returns `whole` in the place of the first part, and the others no more."""
    output: Any = forward.graph.output_node()
    results, dropped = dataflow.results(forward), set(parts[1:])
    kept = [at for at, result in enumerate(results) if not isinstance(result, fx.Node) or result not in dropped]
    output.args = (tuple(whole if results[at] is parts[0] else results[at] for at in kept),)
    if (roles := output.meta.get("desc")) is not None:
        output.meta["desc"] = [roles[at] for at in kept]


def take_apart(backward: fx.GraphModule, whole: fx.Node, receivers: list[fx.Node]) -> None:
    """Has `backward` take `whole` in the place of the first receiver. They are dense, and lie there back to back."""
    with backward.graph.inserting_before(receivers[0]):
        received = backward.graph.placeholder(f"together_{receivers[0].name}")
    received.meta["val"] = example(whole)
    write, start = Writer(backward, next(node for node in backward.graph.nodes if node.op != "placeholder")), 0
    for receiver in receivers:
        tensor = example(receiver)
        order = memory_order(tensor)
        part = write(_aten.slice.Tensor, received, 0, start, start + tensor.numel())
        part = write(_aten.view.default, part, [tensor.shape[dim] for dim in order])
        move_views(receiver, write(_aten.permute.default, part, [*map(order.index, range(tensor.ndim))]))
        backward.graph.erase_node(receiver)
        start += tensor.numel()
