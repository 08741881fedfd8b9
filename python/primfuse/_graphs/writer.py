"""Adding ATen ops to a graph that has been traced already."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from . import dataflow

_aten = torch.ops.aten


class Writer:
    """Puts calls before one node, each with its fake value and that node's source. Use it in `on_fakes_like`."""

    def __init__(self, module: fx.GraphModule, before: fx.Node) -> None:
        self.module, self.before = module, before
        self.written: list[fx.Node] = []

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        given, named = fx.node.map_arg((args, kwargs), example)
        return self._add("call_function", target, args, kwargs, target(*given, **named))

    def in_place(self, target: Any, x: fx.Node, *args: Any) -> fx.Node:
        """A call that updates `x` and returns it."""
        return self._add("call_function", target, (x, *args), {}, example(x))

    def to(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if example(x).dtype == dtype else self(_aten._to_copy.default, x, dtype=dtype)

    def like(self, x: fx.Node, model: torch.Tensor) -> fx.Node:
        """A copy of `x` with the dtype and strides of `model`, which becomes its fake value."""
        return self._add("call_function", _aten.clone.default, (self.to(x, model.dtype),), {}, model)

    def constant(self, tensor: torch.Tensor, fake: torch.Tensor) -> fx.Node:
        name = f"_constant_{self.before.name}_{len(self.written)}"
        setattr(self.module, name, tensor)
        return self._add("get_attr", name, (), {}, fake)

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, value: object) -> fx.Node:
        with self.module.graph.inserting_before(self.before):
            node = self.module.graph.create_node(kind, target, args, kwargs)
        node.meta |= {"val": value, "stack_trace": self.before.meta.get("stack_trace")}
        self.written.append(node)
        return node


def example(node: fx.Node) -> Any:
    return node.meta["val"]


def move_views(old: fx.Node, new: fx.Node) -> None:
    """Has the users of `old` take `new`, which lies elsewhere, and its views follow. Use it in `on_fakes_like`."""
    storage, pending = dataflow.storage(old), old.replace_all_uses_with(new)
    while pending:
        user = pending.pop()
        if storage in dataflow.storages(user) and callable(user.target):
            given, named = fx.node.map_arg((user.args, user.kwargs), example)
            user.meta["val"] = user.target(*given, **named)
            pending += user.users


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of the nodes that are pure and unused, and then whatever only they used."""
    pending, erased = list(nodes), set[fx.Node]()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and not node.is_impure():
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)
