"""Repairs for what PyTorch's own tracing would get wrong."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from .._graphs.dataflow import op_name
from .._torch.tensors import storage_id

# Given a tensor alone, this op does nothing. In a backward pass it stands for eager's check of the tensor's version.
MENTION = torch.ops.aten._assert_tensor_metadata.default


def repair(module: fx.GraphModule) -> None:
    """Repairs a graph from Dynamo, and those inside it."""
    separate_aliased_members(module)
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            for node in list(inner.graph.nodes):
                if op_name(node) == "autograd_function_apply":
                    _return_each_tensor_once(inner, node)
                    _mention_saved_tensors(inner, node)


def _passes(module: fx.GraphModule, application: fx.Node) -> tuple[fx.GraphModule, fx.GraphModule]:
    getters: Any = application.args[:2]
    forward, backward = (module.get_submodule(getter.target) for getter in getters)
    assert isinstance(forward, fx.GraphModule) and isinstance(backward, fx.GraphModule)
    return forward, backward


def _mention_saved_tensors(module: fx.GraphModule, application: fx.Node) -> None:
    """Eager checks all that a custom function saved. A trace forgets those that no wanted gradient reads."""
    forward, backward = _passes(module, application)
    output: Any = forward.graph.output_node()
    checked: Any = application.kwargs.get("saved_for_backward_idx", ())
    params = backward.graph.find_nodes(op="placeholder")
    saved = params[len(params) - len(output.args[0][1]) :]
    with backward.graph.inserting_before(backward.graph.output_node()):
        for position in checked:
            backward.graph.call_function(MENTION, (saved[position],))
    backward.recompile()


def _return_each_tensor_once(module: fx.GraphModule, application: fx.Node) -> None:
    """Dynamo has a custom function return its intermediate tensors too, and some of them are a result itself.

    Autograd then sends that result's gradient to the later position, where the backward graph ignores it.
    """
    forward, backward = _passes(module, application)
    output: Any = forward.graph.output_node()
    returned, *saved = output.args[0]
    if not isinstance(returned, list | tuple):
        return
    results, first_positions = list(returned), dict[int, int]()
    for position, (result, gradient) in enumerate(
        zip(returned, backward.graph.find_nodes(op="placeholder"), strict=False)
    ):
        example = result.meta.get("example_value") if isinstance(result, fx.Node) else None
        first = first_positions.setdefault(id(example), position)
        if isinstance(example, torch.Tensor) and first != position and gradient.name.startswith("unused"):
            with forward.graph.inserting_before(output):
                results[position] = forward.graph.call_method("detach", (result,))
            for item in application.users:
                if item.args[1:] == (position,):
                    item.update_arg(1, first)
    if results != list(returned):
        output.args = ((tuple(results), *saved),)
        forward.recompile()
        module.recompile()


def separate_aliased_members(module: fx.GraphModule) -> None:
    """Rewrites each in-place `_foreach_` op whose members alias as one op for each member.

    Functionalization computes every member from the old values and then writes them all, where eager updates one
    member after another.
    """
    for inner in module.modules():
        if not isinstance(inner, fx.GraphModule):
            continue
        aliased = [node for node in inner.graph.nodes if _is_in_place_foreach(node) and _members_alias(node)]
        for node in aliased:
            _separate(node)
        if aliased:
            inner.recompile()


def _is_in_place_foreach(node: fx.Node) -> bool:
    name = op_name(node)
    in_place = name.startswith("_foreach_") and name.endswith("_")
    return in_place and bool(node.args) and isinstance(node.args[0], list | tuple)


def _storage(arg: object) -> int | None:
    example = arg.meta.get("example_value", arg.meta.get("val")) if isinstance(arg, fx.Node) else None
    return storage_id(example) if isinstance(example, torch.Tensor) else None


def _members_alias(node: fx.Node) -> bool:
    targets = node.args[0]
    assert isinstance(targets, list | tuple)
    members_using: defaultdict[int | None, set[int]] = defaultdict(set)
    for arg in (*node.args, *node.kwargs.values()):
        for member, item in enumerate(arg if isinstance(arg, list | tuple) else [arg] * len(targets)):
            members_using[_storage(item)].add(member)
    return any(len(members_using[_storage(target)]) > 1 for target in targets)


def _separate(node: fx.Node) -> None:
    def share(arg: fx.node.Argument, member: int) -> fx.node.Argument:
        return [arg[member]] if isinstance(arg, list | tuple) else arg

    targets = node.args[0]
    assert isinstance(targets, list | tuple)
    for member in range(len(targets)):
        with node.graph.inserting_before(node):
            single = node.graph.node_copy(node)
        single.args = tuple(share(arg, member) for arg in node.args)
        single.kwargs = {name: share(arg, member) for name, arg in node.kwargs.items()}
    # The op returns its targets, or nothing.
    for user in list(node.users):
        user.args = fx.node.map_arg(user.args, lambda used: list(targets) if used is node else used)
    node.graph.erase_node(node)
