"""Saves the images that passes/src/layouts chooses as channels-last, so that backward need not convert them again.

The two graphs must agree on a saved tensor's strides, so this happens when they are split. Each gains a copy between
eager's layout and the saved one. No kernel makes that copy unless an op needs eager's layout in memory.
"""

import collections

import torch
from torch import fx

from .. import _primfuse
from .._graphs import dataflow
from .._graphs.description import describe
from .._options import Settings
from .._torch.symbolic import hint_of
from .._torch.tensors import is_plain_fake
from .layouts import is_dense, is_nested

_aten = torch.ops.aten


def save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, visible: int, settings: Settings) -> None:
    """The results of `forward` from position `visible` on are saved for `backward`."""
    calls = forward.graph.find_nodes(op="call_function", target=_aten.convolution.default)
    if not any(call.meta["val"].is_cuda or settings.engine == "simulator" for call in calls):
        return
    receivers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    free = {at: saved for at, saved in _with_free_layout(forward, visible).items() if saved.name in receivers}
    chosen = _primfuse.best_saved_channels_last(describe(forward), settings, [*free]) if free else []
    output = forward.graph.output_node()
    first_call = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for saved in (free[position] for position in chosen):
        example, receiver = saved.meta["val"], receivers[saved.name]
        order = [0, *range(2, example.dim()), 1]
        with example.fake_mode:
            moved = torch.empty_permuted(example.shape, order, dtype=example.dtype, device=example.device)
        with forward.graph.inserting_before(output):
            copy = forward.graph.call_function(_aten.clone.default, (saved,))
        copy.meta = saved.meta | {"val": moved}
        output.replace_input_with(saved, copy)
        with backward.graph.inserting_before(first_call):
            restored = backward.graph.call_function(
                _aten.clone.default, (receiver,), {"memory_format": torch.contiguous_format}
            )
        receiver.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        restored.meta, receiver.meta = {"val": example}, receiver.meta | {"val": moved}
    if chosen:
        forward.recompile()
        backward.recompile()


def _with_free_layout(forward: fx.GraphModule, visible: int) -> dict[int, fx.Node]:
    """The saved row-major tensors, by position, that share their memory with no input and no other result."""
    results = dataflow.results(forward)
    holders = collections.Counter(map(dataflow.storage, [*forward.graph.find_nodes(op="placeholder"), *results]))

    def is_free(node: fx.Node) -> bool:
        example = node.meta.get("val")
        if not (isinstance(example, torch.Tensor) and is_plain_fake(example)):
            return False
        fills_storage = hint_of(example.untyped_storage().nbytes()) == hint_of(example.numel() * example.itemsize)
        return fills_storage and is_dense(example) and is_nested(example, []) and holders[dataflow.storage(node)] == 1

    saved = enumerate(results[visible:], visible)
    return {position: node for position, node in saved if isinstance(node, fx.Node) and is_free(node)}
