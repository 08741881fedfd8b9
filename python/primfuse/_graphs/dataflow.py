"""What the nodes of a graph call and give, and which of their tensors share memory."""

import operator
from collections.abc import Iterator

import torch
from torch import fx

from .._torch.tensors import storage_id


def op_name(node: fx.Node) -> str:
    """The name of the function, method or operator that a node calls, without its overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def results(module: fx.GraphModule) -> list[object]:
    """The nodes and constants that a graph returns, flattened."""
    return list(leaves(module.graph.output_node().args[0]))


def storages(node: fx.Node) -> list[int]:
    """The storage of each tensor that the node gives."""
    return [storage_id(leaf) for leaf in leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def storage(result: object) -> int | None:
    """The storage of a node that gives one tensor."""
    example = result.meta.get("val") if isinstance(result, fx.Node) else None
    return storage_id(example) if isinstance(example, torch.Tensor) else None


def producer(node: fx.Node) -> fx.Node:
    """The call that gave the node's value, alone or among others."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def view_path(node: fx.Node) -> list[fx.Node]:
    """A node that gives a tensor, the one that this is a view of, and so on to the owner of the storage."""
    path, own = [node], storage(node)
    while base := next((read for read in producer(path[-1]).all_input_nodes if storage(read) == own), None):
        path.append(base)
    return path


def leaves(tree: object) -> Iterator[object]:
    """The items of nested lists and tuples."""
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree
