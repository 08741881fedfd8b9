"""Describes an FX graph of ATen ops as plain data, from which the extension builds a function of the aten dialect.

Nothing is decided here. Every node becomes a call, typed by its fake tensors.
"""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from .._errors import UnsupportedError
from .._torch.higher_order import wrapped_target
from .._torch.operators import has_dynamic_results, operator_name, writes_argument
from .._torch.spelling import NAMES
from .._torch.tensors import is_addressable, storage_id
from . import dataflow
from .sizes import DerivedSizes, Expr, InexpressibleError, Respelling, Symbols, UnhintedSizes

# None, a number, a string, a list of these, or a pair that starts with "value", "size", "word" or "device".
Attr: TypeAlias = Any

_SIZE_QUERIES = ("aten.sym_size", "aten.sym_stride", "aten.sym_numel", "aten.sym_storage_offset")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_SOURCES = f"{Path(torch.__file__).parent}/"


class TensorType(NamedTuple):
    """A dense tensor that kernels can address."""

    dtype: str
    cuda: int | None
    shape: list[Expr]
    strides: list[Expr]
    offset: Expr


# A tensor, an integer, or None for what only PyTorch understands.
Type: TypeAlias = TensorType | Expr | None


class Call(NamedTuple):
    """One node."""

    name: str
    args: list[Attr]
    keywords: list[tuple[str, Attr]]
    results: list[int]
    effects: tuple[list[int], list[int | None]] | None
    """The values that it overwrites, and for each result the one that it is a view of. None says neither."""
    node: str
    source: tuple[str, int] | None


@dataclass
class Graph:
    """A graph. Values are positions in `types`. The parameters are its inputs, then `derived`, then `constants`."""

    derived: DerivedSizes
    unhinted: UnhintedSizes
    symbols: list[tuple[str, int | None, int]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    """The user's own names for symbols."""
    guards: list[Expr] = field(default_factory=list)
    """What must not be negative, where no one else checks it."""
    types: list[Type] = field(default_factory=list)
    params: list[tuple[str, int]] = field(default_factory=list)
    constants: list[object] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Attr] = field(default_factory=list)


class StandIn(NamedTuple):
    """What takes the place of a node's function, or of the attribute that it gets."""

    value: Any
    name: str = ""
    """The name of the call."""


class _Hole(NamedTuple):
    """Stands for the operand at this position among a `_PythonCall`'s arguments."""

    position: int


@dataclass
class _PythonCall:
    """A node that the IR cannot spell, as a function of the nodes that it uses."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    items: list[object]
    """If there are any: the items of the result to return, in place of it."""

    def __call__(self, *operands: object) -> object:
        def fill(item: Any) -> Any:
            if isinstance(item, _Hole):
                return operands[item.position]
            if isinstance(item, list):
                return [fill(inner) for inner in item]
            if isinstance(item, tuple) and not isinstance(item, torch.Size):
                return tuple(map(fill, item))
            if isinstance(item, slice):
                return slice(*fill([item.start, item.stop, item.step]))
            return {key: fill(inner) for key, inner in item.items()} if isinstance(item, dict) else item

        result = self.target(*fill(self.args), **fill(self.kwargs))
        return [result[item] for item in self.items] if self.items else result


def describe(
    module: fx.GraphModule,
    roots: Sequence[torch.SymInt] = (),
    stand_ins: Mapping[fx.Node, StandIn] | None = None,
    respell: Respelling | None = None,
) -> Graph:
    """Describes a graph whose nodes have fake values in their `meta`. Its results are flattened.

    `roots` are further symbols, which the inputs' shapes are functions of.
    """
    return _Importer(module, roots, stand_ins or {}, respell).run()


def tensor_type(tensor: torch.Tensor, symbols: Symbols | None = None) -> TensorType | None:
    """The type of a real or fake tensor, or None if kernels cannot work on it."""
    if not is_addressable(tensor):
        return None
    expr = (symbols or Symbols()).expr
    try:
        layout = [expr(size) for size in tensor.shape], [expr(stride) for stride in tensor.stride()]
        return TensorType(NAMES[tensor.dtype], _ordinal(tensor.device), *layout, expr(tensor.storage_offset()))
    except InexpressibleError:
        return None


class _Importer:
    def __init__(
        self,
        module: fx.GraphModule,
        roots: Sequence[torch.SymInt],
        stand_ins: Mapping[fx.Node, StandIn],
        respell: Respelling | None,
    ) -> None:
        self.module, self.stand_ins = module, stand_ins
        self.inputs = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in module.graph.nodes]
        self.symbols = Symbols([*(node.meta.get("val") for node in self.inputs), *roots], examples, respell)
        self.graph = Graph(self.symbols.derived, self.symbols.unhinted)
        self.attrs: dict[fx.Node, Attr] = {}

    def run(self) -> Graph:
        for node in self.inputs:
            self.attrs[node] = self._param(node.name, node.meta.get("val"))
        for node in self._needed_nodes():
            if node.op == "get_attr":
                held = self.stand_ins[node].value if node in self.stand_ins else dataflow.attribute(node)
                self.attrs[node] = self._constant(node.name, held)
            elif node.op == "call_function":
                self.attrs[node] = self._call(node)
            elif node.op == "output":
                self.graph.results = [self._result(leaf) for leaf in dataflow.results(self.module)]
            elif node.op != "placeholder":
                raise UnsupportedError(f"node {node.name}: error: `{node.op}` is not an ATen op; trace with make_fx")
        derived = [(name, self._new_value(name)) for name in self.symbols.derived.names.values()]
        self.graph.params[len(self.inputs) : len(self.inputs)] = derived
        self.graph.symbols = [(name, *facts) for name, facts in self.symbols.declared.items()]
        return self.graph

    def _needed_nodes(self) -> list[fx.Node]:
        """All but the arithmetic that leads only to sizes, which are taken from their expressions."""
        needed, read = [], set[fx.Node]()
        for node in reversed(self.module.graph.nodes):
            is_arithmetic = node.op == "call_function" and operator_name(node.target) is None
            if node in read or not (is_arithmetic and isinstance(node.meta.get("val"), torch.SymFloat | torch.SymInt)):
                needed.append(node)
                read.update(node.all_input_nodes if self._folded(node) is None else ())
        return needed[::-1]

    def _folded(self, node: fx.Node) -> Expr | None:
        """The node's value, if it only computes a size."""
        name = operator_name(node.target)
        computes_size = node.op == "call_function" and (name is None or name.startswith(_SIZE_QUERIES))
        return self._size(node.meta.get("val")) if computes_size else None

    def _size(self, example: object) -> Expr | None:
        if isinstance(example, bool) or not isinstance(example, int | torch.SymInt):
            return None
        try:
            return self.symbols.expr(example)
        except InexpressibleError:
            return None

    def _new_value(self, ty: Type) -> int:
        self.graph.types.append(ty)
        return len(self.graph.types) - 1

    def _type(self, example: object) -> TensorType | None:
        return tensor_type(example, self.symbols) if isinstance(example, torch.Tensor) else None

    def _param(self, name: str, example: object) -> Attr:
        size = self._size(example) if isinstance(example, torch.SymInt) else None
        value = self._new_value(self._type(example) if size is None else size)
        self.graph.params.append((name, value))
        return ("value", value) if size is None else ("size", size)

    def _constant(self, name: str, constant: object) -> Attr:
        self.graph.constants.append(constant)
        return self._param(name, constant)

    def _result(self, leaf: object) -> Attr:
        attr = self.attrs[leaf] if isinstance(leaf, fx.Node) else leaf
        return attr if isinstance(attr, tuple) else self._constant("", attr)

    def _call(self, node: fx.Node) -> Attr:
        """Adds the node's call if it needs one, and returns what stands for its value."""
        if node.target is operator.getitem:
            container, index = node.args
            if isinstance(container, fx.Node) and isinstance(self.attrs[container], list | dict):
                return self.attrs[container][index]
        example, name = node.meta.get("val"), operator_name(node.target)
        if (size := self._folded(node)) is not None:
            return ("size", size)
        # The partitioner adds nodes with no example, and a Triton kernel's is a dict. Their items have plain ones.
        items = {} if "val" in node.meta and not isinstance(example, dict) else _items_taken(node)
        try:
            if name is None or items:
                raise InexpressibleError
            args = [self._attr(arg) for arg in node.args]
            keywords = [(key, self._attr(arg)) for key, arg in node.kwargs.items()]
        except InexpressibleError:
            label = operator_name(wrapped_target(node)) or re.sub(r"\W", "_", getattr(node.target, "__name__", "call"))
            function, name = self.stand_ins.get(node) or StandIn(node.target, f"python.{label}")
            args, keywords = self._python_call(node, function, list(items)), []
        values: list[int] = []
        if items:
            attr: Attr = {index: self._results(item, values) for index, item in items.items()}
        else:
            attr = None if example is None and not node.users else self._results(example, values)
        if has_dynamic_results(node.target) and any(self.graph.types[value] is None for value in values):
            # The fakes of such ops are careless about the other results too.
            for value in values:
                self.graph.types[value] = None
        effects = self._effects(node, name, list(dataflow.leaves(list(items.values()) or example))[: len(values)])
        source = source_line(node)
        self.graph.calls.append(Call(name, args, keywords, values, effects, node.name, source))
        return attr

    def _effects(self, node: fx.Node, name: str, results: list[object]) -> tuple[list[int], list[int | None]] | None:
        """Writes are taken from the schema. Views are taken from the examples, as some schemas hide them."""
        bases = {
            own: self.attrs[read][1] for read in node.all_input_nodes if (own := dataflow.storage(read)) is not None
        }
        writes = [self.attrs[target][1] for target in writes_argument(node)]
        aliases = [bases.get(storage_id(x)) if isinstance(x, torch.Tensor) else None for x in results]
        if any(base is not None for base in aliases):
            return writes, aliases
        looks_pure = not name.split(".")[1].endswith("_") and "out" not in node.kwargs
        return None if looks_pure and not writes else (writes, [])

    def _results(self, example: object, values: list[int]) -> Attr:
        if isinstance(example, list | tuple):
            return [self._results(item, values) for item in example]
        values.append(self._new_value(self._type(example)))
        return ("value", values[-1])

    def _python_call(self, node: fx.Node, target: Callable[..., Any], items: list[object]) -> list[Attr]:
        used = node.all_input_nodes
        holes = {operand: _Hole(position) for position, operand in enumerate(used)}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), holes.__getitem__)
        function = self._constant("", _PythonCall(target, args, kwargs, items))
        return [function, *(self.attrs[operand] for operand in used)]

    def _attr(self, arg: object) -> Attr:
        if isinstance(arg, fx.Node):
            return self.attrs[arg]
        if arg is None or isinstance(arg, float | complex | str) or (isinstance(arg, int) and -(2**63) <= arg < 2**63):
            return arg
        if isinstance(arg, list | tuple):
            return [self._attr(item) for item in arg]
        if isinstance(arg, torch.SymInt):
            return ("size", self.symbols.expr(arg))
        if isinstance(arg, torch.device) and arg.type in ("cpu", "cuda"):
            return ("device", _ordinal(arg))
        if isinstance(arg, torch.dtype | torch.layout | torch.memory_format) and arg in NAMES:
            return ("word", NAMES[arg])
        raise InexpressibleError


def _items_taken(node: fx.Node) -> dict[object, object]:
    """The example of each item that is taken from the node's value; nothing if it is used in any other way."""
    if any(user.target is not operator.getitem for user in node.users):
        return {}
    return {user.args[1]: user.meta.get("val") for user in node.users}


def _ordinal(device: torch.device) -> int | None:
    if device.type == "cpu":
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def module_paths(module: fx.GraphModule) -> dict[str, str]:
    """For each node that came from a module, that module's path, as in `encoder.layer.3.output`."""
    stacks = {
        node.name: node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        for node in module.graph.nodes
    }
    return {name: _path(list(stack.values())[-1][0]) for name, stack in stacks.items() if stack}


def _path(source: str) -> str:
    """Dynamo's name for a module, without the frame that it starts from."""
    parts = re.findall(r"\w+", source)[1:]
    return ".".join(part for part in parts if part not in ("self", "fn", "_modules", "getattr"))


def source_line(node: fx.Node) -> tuple[str, int] | None:
    """The file and line where the user wrote the node."""
    return _source(node.meta.get("stack_trace"))


@functools.lru_cache(maxsize=4096)
def _source(stack_trace: str | None) -> tuple[str, int] | None:
    """The innermost frame that is the user's."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]
    own = [frame for frame in frames if not frame[0].startswith((_TORCH_SOURCES, "<eval_with_key>"))] or frames
    return own[-1] if own else None
