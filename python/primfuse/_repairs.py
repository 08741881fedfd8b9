"""Repairs for what PyTorch's own tracing would get wrong."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from . import _torch

# The ops that can name an absolute position in a storage, with how many arguments come before it.
_ARGUMENTS_BEFORE_OFFSET = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def assumed_offsets(module: fx.GraphModule, inputs: Sequence[object]) -> list[tuple[int, int]]:
    """The positions and storage offsets of the inputs, if the graph is right only for those offsets.

    No tracer guards an offset, which matters only where a graph names an absolute position in a storage.
    """

    def names_offset(node: fx.Node) -> bool:
        before = _ARGUMENTS_BEFORE_OFFSET.get(_op_name(node))
        return before is not None and any(
            x is not None for x in (*node.args[before:], node.kwargs.get("storage_offset"))
        )

    if not any(map(names_offset, module.graph.nodes)):
        return []
    dense = [(at, x) for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return [(at, offset) for at, x in dense if isinstance(offset := x.storage_offset(), int)]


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


def _op_name(node: fx.Node) -> str:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def _is_in_place_foreach(node: fx.Node) -> bool:
    name = _op_name(node)
    in_place = name.startswith("_foreach_") and name.endswith("_")
    return in_place and bool(node.args) and isinstance(node.args[0], list | tuple)


def _storage(arg: object) -> int | None:
    example = arg.meta.get("example_value", arg.meta.get("val")) if isinstance(arg, fx.Node) else None
    return _torch.storage_id(example) if isinstance(example, torch.Tensor) else None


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
