"""Splitting a joint graph into forward and backward. PyTorch's partitioner chooses what to save."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._graphs import dataflow
from .._options import Settings
from .._torch.operators import is_random, operator_name, writes_argument
from .._torch.partitioner import (
    is_backward,
    is_recomputed,
    is_saved_with_version,
    mark_recomputed,
    mark_saved,
    min_cut_partition,
)
from .._torch.tensors import is_plain_fake
from . import layouts
from .dropout import seed_checkpointed_dropout
from .flex import drop_idle_block_lists
from .long_rows import spare_second_passes
from .norms import close_norms, open_norms
from .pool_indices import narrow_pool_indices
from .repairs import MENTION
from .saved_layouts import save_channels_last
from .saved_together import save_together
from .unread_images import replace_unread_images
from .variances import keep_means_of_variances
from .weight_copies import copy_weights_together

_VISIBLE, _READS_ACTIVATIONS = "primfuse_visible_results", "primfuse_reads_activations"
_MOST_FUSED_PARTS = 4


def partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, compiled_with: Settings | None = None, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph."""
    drop_idle_block_lists(joint.graph)
    if not (compiled_with and compiled_with.eager_random):
        seed_checkpointed_dropout(joint)
    _merge_repeated_calls(joint.graph)
    saved_by_eager = list(_saved_by_eager(joint.graph))
    for node in joint.graph.find_nodes(op="call_function", target=MENTION):
        if _is_mention(node):
            joint.graph.erase_node(node)
    open_norms(joint.graph)
    keep_means_of_variances(joint)
    spare_second_passes(joint.graph)
    narrow_pool_indices(joint)
    replace_unread_images(joint)
    for node in filter(_joins_many, joint.graph.nodes):
        mark_saved(node)
    # Kernels can conjugate or negate what is saved, but cannot take a view that has been.
    for node in joint.graph.nodes:
        if node.op == "call_function" and _has_lazy_sign(node):
            mark_recomputed(node)
    while True:
        forward, backward = min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)
        # Under a memory budget, the partitioner repeats random ops without restoring the generator.
        redrawn = _draws(forward) & _draws(backward)
        unprotected = [node for node in joint.graph.nodes if node.name in redrawn and not is_recomputed(node)]
        if not unprotected:
            break
        for node in unprotected:
            mark_recomputed(node)
    close_norms(forward)
    forward.meta[_VISIBLE] = num_fwd_outputs
    backward.meta[_READS_ACTIVATIONS] = any(map(_is_activation, dataflow.results(forward)[num_fwd_outputs:]))
    _save(_watched(forward, saved_by_eager), forward, backward)
    save_channels_last(forward, backward, num_fwd_outputs, compiled_with or Settings())
    copy_weights_together(forward, backward, num_fwd_outputs, compiled_with or Settings())
    save_together(forward, backward, num_fwd_outputs)
    _separate_gradients(backward)
    return forward, backward


def visible_results(module: fx.GraphModule) -> int:
    """How many of a graph's results reach the user. The rest are saved for backward."""
    return int(module.meta.get(_VISIBLE, len(dataflow.results(module))))


def reads_activations(backward: fx.GraphModule) -> bool:
    """Whether the gradients depend on floats that the forward graph computed, and so have gradients of their own."""
    return bool(backward.meta.get(_READS_ACTIVATIONS))


def _is_activation(saved: object) -> bool:
    if not isinstance(saved, fx.Node) or dataflow.storage(saved) is None:
        return False
    is_differentiable = saved.meta["val"].is_floating_point() or saved.meta["val"].is_complex()
    return is_differentiable and dataflow.view_path(saved)[-1].op == "call_function"


def _joins_many(node: fx.Node) -> bool:
    """Whether the node is a `cat` of the forward pass that takes kernels of its own, and so is not worth repeating."""
    joins = node.target in (torch.ops.aten.cat.default, torch.ops.aten.stack.default)
    return joins and len(node.all_input_nodes) > _MOST_FUSED_PARTS and not (is_recomputed(node) or is_backward(node))


def _has_lazy_sign(node: fx.Node) -> bool:
    has_sign = dataflow.storage(node) is not None and (node.meta["val"].is_conj() or node.meta["val"].is_neg())
    return has_sign and len(dataflow.view_path(node)) > 1


def _draws(module: fx.GraphModule) -> set[str]:
    return {node.name for node in module.graph.nodes if is_random(node.target)}


def _merge_repeated_calls(graph: fx.Graph) -> None:
    """Leaves one of each pure call, so that its result is saved once.

    PyTorch's own pass also merges two `randn_like`, two `sort` that are both returned, and `x * 0.0` with `x * -0.0`.
    """
    returned = {storage for node in graph.output_node().all_input_nodes for storage in dataflow.storages(node)}
    first: dict[tuple[object, str], fx.Node] = {}
    for node in list(graph.nodes):
        if any(writes_argument(node)):
            first.clear()
        elif _is_repeatable(node) and returned.isdisjoint(dataflow.storages(node)):
            original = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if original is not node:
                node.replace_all_uses_with(original)
                graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    if (name := operator_name(node.target)) is None:
        return node.op == "call_function" and node.target is getattr(
            operator, getattr(node.target, "__name__", ""), None
        )
    return name.startswith(("aten.", "torch_prims.")) and "empty" not in name and not is_random(node.target)


def _saved_by_eager(joint: fx.Graph) -> Iterator[fx.Node]:
    """The bases of the forward pass's tensors whose versions eager checks: those that its backward pass reads."""
    for node in joint.nodes:
        if is_backward(node) and (dataflow.storages(node) or _is_mention(node)):
            reads = (read for read in node.all_input_nodes if is_saved_with_version(read))
            yield from (dataflow.view_path(read)[-1] for read in reads if dataflow.storages(read))


def _is_mention(node: fx.Node) -> bool:
    return node.target is MENTION and len(node.args) == 1 and not node.kwargs


def _watched(forward: fx.GraphModule, saved_by_eager: Sequence[fx.Node]) -> list[fx.Node]:
    """The inputs and results that must not change before backward, and that are not saved as they are.

    Autograd notices a change only in a tensor that it has been given. Ours may be a view with a version of its own,
    and the partitioner may have saved something else than eager would.
    """
    results, visible = dataflow.results(forward), visible_results(forward)
    saved = [node for node in results[visible:] if isinstance(node, fx.Node) and is_saved_with_version(node)]
    bases = [*(dataflow.view_path(node)[-1] for node in saved if dataflow.storages(node)), *saved_by_eager]
    inputs = {base.name for base in bases if base.op == "placeholder"}
    storages = {dataflow.storage(base) for base in bases if base.op != "placeholder"}
    written = {target for node in forward.graph.nodes for target in writes_argument(node)}
    watched = [node for node in forward.graph.find_nodes(op="placeholder") if node.name in inputs]
    watched += [node for node in results[:visible] if isinstance(node, fx.Node) and dataflow.storage(node) in storages]
    unwanted = {*written, *results[visible:]}
    return [node for node in dict.fromkeys(watched) if node not in unwanted]


def _save(tensors: Sequence[fx.Node], forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """Makes `tensors` the first saved ones. The backward graph takes the saved numbers before them."""
    if not tensors:
        return
    results, visible = dataflow.results(forward), visible_results(forward)
    output: Any = forward.graph.output_node()
    output.args = ((*results[:visible], *tensors, *results[visible:]),)
    if (roles := output.meta.get("desc")) is not None:
        output.meta["desc"] = [*roles[:visible], *[None] * len(tensors), *roles[visible:]]
    numbers = torch.SymInt | torch.SymFloat | torch.SymBool
    count = sum(isinstance(node, fx.Node) and isinstance(node.meta.get("val"), numbers) for node in results[visible:])
    with backward.graph.inserting_before(list(backward.graph.nodes)[count]):
        for tensor in tensors:
            backward.graph.placeholder(f"watched_{tensor.name}").meta["val"] = tensor.meta["val"]
    forward.recompile()
    backward.recompile()


def _separate_gradients(backward: fx.GraphModule) -> None:
    """Copies each gradient that is a dense view of another, or both would become a `.grad` in the same memory.

    Eager is safe because it accumulates the base while the view is still to be made, and so has to copy it.
    """
    output = backward.graph.output_node()
    gradients = [node for node in output.all_input_nodes if is_plain_fake(node.meta.get("val"))]
    returned = set(gradients)
    for gradient in gradients:
        if not returned.isdisjoint(dataflow.view_path(gradient)[1:]) and layouts.is_dense(
            example := gradient.meta["val"]
        ):
            with backward.graph.inserting_before(output):
                copy = backward.graph.call_function(torch.ops.aten.clone.default, (gradient,))
            copy.meta = gradient.meta | {"val": example.new_empty_strided(example.shape, example.stride())}
            output.replace_input_with(gradient, copy)
    if set(output.all_input_nodes) - returned:
        backward.recompile()
