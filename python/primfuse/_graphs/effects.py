"""Which tensors of one of Dynamo's graphs the graph itself may change.

Such a graph is not functional, and its example values show each tensor as the graph left it, not as a call saw it.
Version counters miss writes through `.data`. So a call is taken to change all that it is given, and every tensor that
those may be views of, unless a schema or a list here says otherwise.
"""

import functools
import inspect
import operator
from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

from .._torch.operators import changes_layout, overloads_behind, returns_fresh, written_positions


class _Behaviour(NamedTuple):
    writes: str
    """"nothing", the elements of its "first" argument, or "anything", shapes and strides too."""
    is_fresh: bool
    """Whether its result never shares memory with an argument."""


_UNKNOWN = _Behaviour("anything", is_fresh=False)
_COMPUTES = _Behaviour("nothing", is_fresh=True)
_VIEWS = _Behaviour("nothing", is_fresh=False)
_UPDATES = _Behaviour("first", is_fresh=False)

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OPERATORS = {
    **dict.fromkeys(f"{_BINARY} eq ne lt le gt ge neg abs invert not".split(), _COMPUTES),
    **dict.fromkeys(["getitem", "pos"], _VIEWS),
    **dict.fromkeys(["setitem", *(f"i{name}" for name in _BINARY.split())], _UPDATES),
}
# Methods that no aten op is named after.
_CONVERSIONS = ("bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double", "type")
# PyTorch defines these by other ops, so their schemas do not rule out that they return an argument.
_FRESH_COMPOSITES = ("linear", "matmul", "layer_norm", "rms_norm", "softmax", "scaled_dot_product_attention")
# The parameters with which a function that is otherwise pure writes.
_WRITING_PARAMETERS = ("out", "inplace", "max_norm")


class Effects:
    """The analysis of one graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self._behaviours = {node: _behaviour(node) for node in graph.nodes if node.op.startswith("call_")}
        updated: list[fx.Node] = []
        exposed: list[fx.Node] = []
        for node, behaviour in self._behaviours.items():
            if behaviour.writes == "first":
                fx.node.map_arg(node.args[:1] or node.kwargs, updated.append)
            elif behaviour.writes == "anything":
                exposed += node.all_input_nodes
        self._reshaped = self._with_bases(exposed)
        self._written = self._reshaped | self._with_bases(updated)

    def is_pure(self, node: fx.Node) -> bool:
        """Whether the node is a call that is known to write nothing."""
        return self._behaviours.get(node, _UNKNOWN).writes == "nothing"

    def keeps_elements(self, node: fx.Node) -> bool:
        """Whether nothing changes the node's tensor in any way."""
        return self._written.isdisjoint(self._with_bases([node]))

    def keeps_layout(self, node: fx.Node) -> bool:
        """Whether nothing changes the tensor's shape or strides, so that its example shows them."""
        return self._reshaped.isdisjoint(self._with_bases([node]))

    def _with_bases(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += () if self._behaviours.get(node, _UNKNOWN).is_fresh else node.all_input_nodes
        return found


def is_known(node: fx.Node) -> bool:
    """Whether the node is a call of which a schema or a list here tells what it does."""
    return node.op.startswith("call_") and _behaviour(node) != _UNKNOWN


def _behaviour(node: fx.Node) -> _Behaviour:
    if node.op == "call_module" or _asks_to_write(node):
        return _UNKNOWN
    try:
        return _behaviour_of(node.target)
    except TypeError:  # The target cannot be hashed.
        return _UNKNOWN


def _asks_to_write(node: fx.Node) -> bool:
    names = inspect.getargs(node.target.__code__).args if inspect.isfunction(node.target) else []
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return any(given.get(name) is not None and given[name] is not False for name in _WRITING_PARAMETERS)


@functools.lru_cache(maxsize=1024)
def _behaviour_of(target: object) -> _Behaviour:
    """`target` is a function, or the name of a method."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if target is getattr or target in _CONVERSIONS:
        return _VIEWS
    if target is getattr(operator, name, None) or (isinstance(target, str) and name.startswith("__")):
        return _OPERATORS.get(name.strip("_"), _UNKNOWN)
    overloads = overloads_behind(target)
    # The schemas of the norms hide that they update running statistics.
    if not overloads or "batch_norm" in name or "instance_norm" in name or any(map(changes_layout, overloads)):
        return _UNKNOWN
    written = {position for overload in overloads for position in written_positions(overload)}
    if written:
        return _UPDATES if written == {0} else _UNKNOWN
    return _COMPUTES if name in _FRESH_COMPOSITES or all(map(returns_fresh, overloads)) else _VIEWS
