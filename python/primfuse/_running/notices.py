"""Telling the user, once, of each body of code or costly op that is left to PyTorch."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from .. import _primfuse
from .._errors import FallbackWarning
from .._graphs import dataflow
from .._graphs.description import source_line
from .._options import Settings
from .._torch.higher_order import higher_order_name, update_of, wrapped_target
from .._torch.operators import has_dynamic_results, is_random, operator_name
from .._torch.symbolic import hint_of
from .._torch.tensors import is_addressable

# With fewer elements in its largest tensor, an op takes about as long as a launch.
_COSTLY_ELEMENTS = 1 << 16

_given: set[str] = set()


class _Notice(NamedTuple):
    subject: str
    reason: str | None
    """None if only the compiler can say."""


@dataclass
class Notices:
    """What to say of a graph's nodes, by name, should the compiler leave them to PyTorch."""

    notices: dict[str, _Notice]

    @classmethod
    def of(cls, module: fx.GraphModule, settings: Settings, compiled: set[fx.Node]) -> "Notices":
        """`compiled` are the calls whose bodies are."""
        large = {node for node in module.graph.nodes if any(map(_is_large, _tensors(node)))}
        notices = {}
        for node in module.graph.nodes:
            if node.op != "call_function" or node in compiled:
                continue
            target = wrapped_target(node)
            name = (operator_name(target) or higher_order_name(target) or "").removesuffix(".default")
            if _primfuse.is_library_work(name) or (settings.eager_random and is_random(target)):
                continue
            if higher_order_name(target) and dataflow.bodies(node):
                notices[node.name] = _Notice(f"the body of {name}{_place(node)}", _reason_for_body(node, name))
            elif name.startswith("aten.") and not large.isdisjoint([node, *node.all_input_nodes]) and _works(node):
                notices[node.name] = _Notice(f"{name}{_place(node)}", _reason_for_op(node, name))
        return cls(notices)

    def give(self, node: str, reason: str) -> None:
        """The compiler calls this for each node that it leaves to PyTorch."""
        if (notice := self.notices.get(node)) is not None:
            message = f"primfuse left {notice.subject} to PyTorch: {notice.reason or reason}"
            if message not in _given:
                _given.add(message)
                warnings.warn(message, FallbackWarning, stacklevel=2)


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    return [x for x in dataflow.leaves([node.meta.get("val") for node in nodes]) if isinstance(x, torch.Tensor)]


def _is_large(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and math.prod(hint_of(extent) or 1 for extent in tensor.shape) >= _COSTLY_ELEMENTS


def _works(node: fx.Node) -> bool:
    """Not if it gives only numbers, views or a copy on another device."""
    reads = node.all_input_nodes
    is_view = set(dataflow.storages(node)) <= set(map(dataflow.storage, reads))
    is_transfer = "copy" in dataflow.op_name(node) and len({x.device for x in _tensors(node, *reads)}) > 1
    return not (is_view or is_transfer)


def _place(node: fx.Node) -> str:
    source = source_line(node)
    return f" at {source[0]}:{source[1]}" if source else ""


def _reason_for_body(node: fx.Node, name: str) -> str:
    if name == "associative_scan":
        return "its length is dynamic"
    if any(map(dataflow.addresses_storage, dataflow.bodies(node))):
        return "it calls as_strided, which depends on where its operands lie"
    if update_of(node):
        return "it updates an operand"
    return "it calls an op with side effects" if node.target is not wrapped_target(node) else "the op has no ref"


def _reason_for_op(node: fx.Node, name: str) -> str | None:
    target, has_ref = wrapped_target(node), _primfuse.has_ref(name)
    if has_dynamic_results(target) and any(None in map(hint_of, x.shape) for x in _tensors(node)):
        return "the size of its result depends on data"
    if not has_ref:
        return "it has no ref"
    if odd := next(([x] for x in _tensors(node, *node.all_input_nodes) if not is_addressable(x)), None):
        return f"kernels cannot address a tensor of {odd[0].dtype} in {odd[0].layout} on {odd[0].device.type}"
    if target is not node.target:
        return "a checkpoint repeats it, with PyTorch's generator restored"
    if any(isinstance(read.meta.get("val"), torch.SymFloat | torch.SymBool) for read in node.all_input_nodes):
        return "an operand is a Python float or bool that is computed during the call"
    return None
