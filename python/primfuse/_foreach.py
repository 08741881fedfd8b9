"""A repair for in-place `_foreach_` ops whose members alias.

Functionalization computes every member from the old values and then writes them all, where eager updates one member
after another. The two differ when a member's target shares its storage with a tensor of another member.
"""

from collections import defaultdict

import torch
from torch import fx

from . import _torch


def separate_aliased_members(module: fx.GraphModule) -> None:
    """Rewrites each such op as one op for each member."""
    for inner in module.modules():
        if not isinstance(inner, fx.GraphModule):
            continue
        aliased = [node for node in inner.graph.nodes if _is_in_place_foreach(node) and _members_alias(node)]
        for node in aliased:
            _separate(node)
        if aliased:
            inner.recompile()


def _is_in_place_foreach(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    in_place = node.op == "call_function" and name.startswith("_foreach_") and name.endswith("_")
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
