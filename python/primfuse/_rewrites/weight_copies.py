"""Makes the copies of weights that a GPU's forward graph saves, as under autocast, in one tensor and before all else.

A step's first launches take the host several times as long as later ones, and the GPU has nothing queued yet. These
copies are the only work that it can be given meanwhile. The host is also spared an allocation and a saved tensor each.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import Writer, erase_unused, example, move_views
from .._options import Settings
from .._torch.operators import operator_name, writes_argument
from .._torch.partitioner import is_saved_with_version
from .._torch.symbolic import hint_of
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like
from .layouts import memory_order
from .saved_together import save_instead, take_apart

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.constant_pad_nd.default)
# Writing so much keeps a GPU busy for as long as its host takes to get going.
_MOST_BYTES = 1 << 28
# The tensor lives until backward ends, so it takes at most this fraction of what is saved.
_SHARE_OF_SAVED = 8
# Each part starts where the fastest products of a library need it to.
_ALIGNMENT = 256
_FEWEST_PARTS = 8


class _Copy(NamedTuple):
    path: list[fx.Node]
    """From the copy back to its input."""
    saved: fx.Node
    """The copy, or a view of all of it."""


def copy_weights_together(forward: fx.GraphModule, backward: fx.GraphModule, visible: int, settings: Settings) -> None:
    """The results of `forward` from position `visible` on are saved for `backward`, which takes them by their names."""
    results = dataflow.results(forward)
    holders = collections.Counter(map(dataflow.storage, results))
    receivers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = [node for node in results[visible:] if isinstance(node, fx.Node) and is_plain_fake(node.meta.get("val"))]
    made = [node for node in saved if dataflow.view_path(node)[-1].op != "placeholder"]
    room = min(_MOST_BYTES, sum(map(_traced_bytes, made)) // _SHARE_OF_SAVED)
    fixed = {dataflow.storage(tensor) for node in forward.graph.nodes for tensor in _fixed_in_memory(node)}
    fixed |= {dataflow.storage(tensor) for node in backward.graph.nodes for tensor in _fixed_in_memory(node)}
    copies: list[_Copy] = []
    for node in filter(_is_static, made):
        is_for_gpu = example(node).is_cuda or settings.engine == "simulator"
        is_free = node.name in receivers and holders[dataflow.storage(node)] == 1 and is_saved_with_version(node)
        if is_for_gpu and is_free and example(node).nbytes <= room and (copy := _copy_of_input(node)):
            first = example(copies[0].saved if copies else node)
            is_alike = (example(node).dtype, example(node).device) == (first.dtype, first.device)
            if is_alike and fixed.isdisjoint(map(dataflow.storage, [*copy.path, receivers[node.name]])):
                copies.append(copy)
                room -= example(node).nbytes
    if len(copies) < _FEWEST_PARTS or any(map(_has_hidden_effects, forward.graph.nodes)):
        return
    with on_fakes_like(example(copies[0].saved)):
        take_apart(backward, _join(forward, copies), [receivers[copy.saved.name] for copy in copies])
    forward.recompile()
    backward.recompile()


def _traced_bytes(node: fx.Node) -> int:
    return math.prod(hint_of(extent) or 0 for extent in example(node).shape) * int(example(node).itemsize)


def _has_hidden_effects(node: fx.Node) -> bool:
    """An input may not be ready before such a call, as one that waits for another stream."""
    return (
        node.op == "call_function" and node.is_impure() and not (operator_name(node.target) or "").startswith("aten.")
    )


def _fixed_in_memory(node: fx.Node) -> Iterable[fx.Node]:
    """The operands that the node writes to, or in whose storage it may name a position."""
    names_positions = dataflow.op_name(node).startswith("as_strided") or dataflow.bodies(node)
    return node.all_input_nodes if names_positions else writes_argument(node)


def _is_static(node: fx.Node) -> bool:
    tensor: Any = node.meta.get("val")
    return is_plain_fake(tensor) and all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


def _is_packed(tensor: torch.Tensor) -> bool:
    with on_fakes_like(tensor):
        return tensor.permute(memory_order(tensor)).is_contiguous()


def _copy_of_input(saved: fx.Node) -> _Copy | None:
    """None unless `saved` is all of a conversion or padding of an input."""
    path = [dataflow.view_path(saved)[-1]]
    while path[-1].op != "placeholder":
        node = path[-1]
        is_copy = node.target in _COPIES or len(dataflow.view_path(node)) > 1
        if not (is_copy and len(node.all_input_nodes) == 1 and _is_static(node)):
            return None
        path.append(node.all_input_nodes[0])
    copy, view = example(path[0]), example(saved)
    is_whole = _is_packed(copy) and _is_packed(view) and (view.numel(), view.dtype) == (copy.numel(), copy.dtype)
    is_local = _is_static(path[-1]) and example(path[-1]).device == copy.device
    fits = copy.nbytes > 0 and copy.nbytes % _ALIGNMENT == 0
    return _Copy(path, saved) if is_whole and is_local and fits else None


def _join(forward: fx.GraphModule, copies: list[_Copy]) -> fx.Node:
    """Makes the copies at the graph's start, and has their users and backward find them in the one tensor."""
    graph = forward.graph
    write = Writer(forward, next(node for node in graph.nodes if node.op != "placeholder"))
    flat = []
    for *steps, made in (copy.path for copy in copies):
        for step in reversed(steps):
            made = write(step.target, made, *step.args[1:], **step.kwargs)
            made.meta |= {name: value for name, value in step.meta.items() if name != "val"}
        flat.append(write(_aten.view.default, write(_aten.permute.default, made, memory_order(example(made))), [-1]))
    whole, start = write(_aten.cat.default, flat), 0
    save_instead(forward, whole, [copy.saved for copy in copies])
    for copy in copies:
        tensor = example(copy.path[0])
        # A slice would be computed again from the input, where this names the memory.
        part = write(_aten.as_strided.default, whole, list(tensor.shape), list(tensor.stride()), start)
        move_views(copy.path[0], part)
        start += tensor.numel()
    erase_unused(copy.path[0] for copy in copies)
    return whole
