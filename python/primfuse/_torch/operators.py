"""What the dispatcher knows of an operator: its name, schema, tags and definitions."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions

from .trees import tree_flatten


def operator_name(target: object) -> str | None:
    """The aten dialect's name for an operator that is registered with the dispatcher."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return f"torch_{target}" if target.namespace == "prims" else str(target)


def aten_overload(name: str) -> Any:
    """The aten op `name`, in its default overload unless one is named."""
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)


@functools.cache
def pointwise_operators() -> list[Any]:
    """The aten ops that make one new tensor element by element, and that tracing keeps whole."""
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    # Each in-place op ends in an underscore, and looking an op up is slow.
    ops = [aten_overload(name) for name in names if not name.partition(".")[0].endswith("_") and "out" not in name]
    pointwise = [op for op in ops if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and not is_random(op)]
    return [
        op for op in pointwise if not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    ]


def overloads_behind(target: object) -> list[Any]:
    """The operators that one of PyTorch's functions, or a method by name, may call when it is given no `out`."""
    if isinstance(target, torch._ops.OpOverload):
        return [target]
    packet: Any = target
    if not isinstance(target, torch._ops.OpOverloadPacket):
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        homes = (torch, torch.nn.functional, torch._C._nn)
        if not isinstance(target, str) and all(getattr(home, name, None) is not target for home in homes):
            return []
        packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return [own for own in overloads if not any(formal.is_out for formal in own._schema.arguments)]


def has_dynamic_results(target: object) -> bool:
    """Whether the shapes of an operator's results may depend on data."""
    return isinstance(target, torch._ops.OpOverload) and torch.Tag.dynamic_output_shape in target.tags


def is_random(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_composite(target: Any) -> bool:
    """Whether PyTorch defines an operator by others, so that AOTAutograd's graphs never hold it."""
    return bool(target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def written_positions(overload: Any) -> list[int]:
    return [position for position, formal in enumerate(overload._schema.arguments) if formal.is_write]


def writes_argument(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes whose tensors this node overwrites."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        for position in written_positions(node.target):
            name = node.target._schema.arguments[position].name
            actual = node.args[position] if position < len(node.args) else node.kwargs.get(name)
            yield from (leaf for leaf in tree_flatten(actual)[0] if isinstance(leaf, fx.Node))


def changes_layout(overload: Any) -> bool:
    """Whether an in-place op gives its tensor another shape, strides or storage."""
    return torch.Tag.inplace_view in overload.tags or overload.name().startswith(("aten::set_", "aten::resize"))


def returns_fresh(overload: Any) -> bool:
    """Whether an op's results have memory of their own. Composite and unsafe ones do not declare all their views."""
    name = overload.name()
    if not torch._C._dispatch_has_kernel(name):  # TorchScript's own overload, for numbers or lists.
        return True
    may_hide = overload.namespace != "aten" or "unsafe" in name or "::lift" in name or is_composite(overload)
    return not may_hide and all(returned.alias_info is None for returned in overload._schema.returns)


def native_definition(op: Any) -> Callable[..., Any]:
    """PyTorch's C++ definition of a composite op."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def stock_decompositions(names: str) -> dict[Any, Callable[..., Any]]:
    """PyTorch's own decompositions of every overload of these aten ops."""
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names.split()]))
