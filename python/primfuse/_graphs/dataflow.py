"""What the nodes of a graph call and give, and which of their tensors share memory."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .._torch.tensors import storage_id


def op_name(node: fx.Node) -> str:
    """The name of the function, method or operator that a node calls, without its overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0]


def attribute(getter: fx.Node) -> Any:
    """What a `get_attr` node gets."""
    return operator.attrgetter(str(getter.target))(getter.graph.owning_module)


def bodies(node: fx.Node) -> list[fx.Node]:
    """The operands of a call that are graphs."""
    getters = (read for read in node.all_input_nodes if read.op == "get_attr")
    return [getter for getter in getters if isinstance(attribute(getter), fx.GraphModule)]


def addresses_storage(body: fx.Node) -> bool:
    """Whether a body names positions in an operand's storage, where each call may pass another part of it."""
    graph = attribute(body).graph
    inputs = {storage(node) for node in graph.find_nodes(op="placeholder")}
    return any(storage(node.args[0]) in inputs for node in graph.nodes if op_name(node).startswith("as_strided"))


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
