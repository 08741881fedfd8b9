"""Running a function or an FX graph without Dynamo."""

import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from .._errors import Error, FallbackWarning, OverlapError, UnsupportedError
from .._options import Settings, is_strict
from .._rewrites.composites import as_in_eager
from .._rewrites.decompositions import decomposition_table
from .._rewrites.partition import partition
from .._rewrites.repairs import separate_aliased_members
from .._running.compiled import CompiledGraph
from .._running.programs import coverage
from .._torch.aot import compile_module, inputs_updated_afterwards, replaying_no_views
from .._torch.operators import writes_argument
from .._torch.switches import global_state
from .._torch.tensors import has_duals, is_transformed, storage_id
from .._torch.tracers import trace
from .._torch.trees import TreeSpec, tree_flatten, tree_map_only, tree_unflatten
from .backend import needs_gradients
from .preconditions import preconditions, updated_overlaps

Executor: TypeAlias = Literal["fused", "strict", "aten", "reference"]

_ENGINES = {"fused": "native", "strict": "native", "aten": "pytorch", "reference": "interpreter"}
# How compiled random ops draw their key from PyTorch's generator, and how a view is conjugated or negated.
_NO_WORK = ("aten.randint.low", "aten._conj", "aten._neg_view")
_aten = torch.ops.aten
_traced_graphs: weakref.WeakKeyDictionary[fx.GraphModule, tuple[str, Callable[..., Any]]] = weakref.WeakKeyDictionary()


def make_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, traced once for each kind of arguments and run by the executor that the keyword `executor` names.

    - "fused" compiles what can be compiled, and runs the rest in PyTorch.
    - "strict" is the same, but raises `UnsupportedError` if an op would be left to PyTorch.
    - "aten" runs the trace op by op in PyTorch.
    - "reference" runs the prims interpreter.

    Arguments and results may be nested in tuples, lists and dicts. An argument that is not a tensor is a constant of
    the trace. As with any tracing, control flow must not depend on the values in tensors.
    """
    traces: dict[Hashable, _Trace] = {}

    @functools.wraps(function, updated=())
    def traced(*args: object, executor: Executor = "fused", **kwargs: object) -> Any:
        if executor not in _ENGINES:
            raise Error(f"unknown executor {executor!r}; the executors are {', '.join(_ENGINES)}")
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if has_duals(tensors) or any(map(is_transformed, tensors)):
            if executor == "strict":
                raise UnsupportedError("primfuse cannot trace dual, batched or zero tensors")
            return function(*args, **kwargs)
        key = (executor, structure, _signature(leaves), global_state())
        if key not in traces:
            with as_in_eager(tensors):
                traces[key] = _Trace(_FlatFunction(function, leaves, structure), tensors, executor)
        return traces[key].run(tensors)

    return traced


def execute(module: fx.GraphModule, *args: object, executor: Executor = "fused") -> Any:
    """Runs a graph from `make_fx`, of aten or prims ops. The executors are those of `make_traced`."""
    if not isinstance(module, fx.GraphModule):
        raise Error(f"execute takes a torch.fx.GraphModule, not {type(module).__name__}; see make_traced")
    if module not in _traced_graphs or _traced_graphs[module][0] != module.code:
        weak: Any = weakref.proxy(module)
        _traced_graphs[module] = module.code, make_traced(lambda *inputs: _Replay(weak).run(*inputs))
    return _traced_graphs[module][1](*args, executor=executor)


class _Replay(fx.Interpreter):
    """`make_fx` records `reshape` as `view` where the example allowed it, which other strides may not."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_view = target in (_aten.view.default, _aten._unsafe_view.default)
        return super().call_function(_aten.reshape.default if is_view else target, args, kwargs)


def _signature(leaves: Sequence[object]) -> Hashable:
    """All that a trace may have assumed about its arguments."""
    first_in_storage: dict[int, tuple[int, int]] = {}

    def describe(position: int, leaf: object) -> Hashable:
        if not isinstance(leaf, torch.Tensor):
            # By `repr`, so that the two zeros differ and NaN equals itself.
            exact = isinstance(leaf, float | complex) or not isinstance(leaf, Hashable)
            return type(leaf), repr(leaf) if exact else leaf
        kind = leaf.dtype, leaf.device, leaf.layout, leaf.shape, leaf.requires_grad, leaf.is_conj(), leaf.is_neg()
        if leaf.layout != torch.strided:
            return kind
        offset = int(leaf.storage_offset())
        first, first_offset = first_in_storage.setdefault(storage_id(leaf), (position, offset))
        return kind, leaf.stride(), None if first == position else (first, first_offset, offset, leaf is leaves[first])

    return tuple(describe(position, leaf) for position, leaf in enumerate(leaves))


class _FlatFunction:
    """A function from the tensors among its arguments to the tensors among its results."""

    def __init__(self, function: Callable[..., Any], leaves: Sequence[object], structure: TreeSpec) -> None:
        self.function = function
        self.arguments = _Template(leaves, structure)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self.arguments.fill(tensors)
        leaves, structure = tree_flatten(self.function(*args, **kwargs))
        self.results = _Template(leaves, structure)
        return [leaf for leaf in leaves if _Template.is_traced(leaf)]


class _Template:
    """A tree with its traced leaves taken out."""

    def __init__(self, leaves: Sequence[object], structure: TreeSpec) -> None:
        self.holes = [position for position, leaf in enumerate(leaves) if self.is_traced(leaf)]
        self.leaves = [None if self.is_traced(leaf) else leaf for leaf in leaves]
        self.structure = structure

    @staticmethod
    def is_traced(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)

    def fill(self, values: Sequence[object]) -> Any:
        leaves = list(self.leaves)
        for position, value in zip(self.holes, values, strict=True):
            leaves[position] = value
        return tree_unflatten(leaves, self.structure)


class _Substitution(TorchFunctionMode):
    """Hands each op the stand-in for a tensor that the function holds on to, such as a module's weight."""

    def __init__(self, captured: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.stand_ins = {id(tensor): stand_in for tensor, stand_in in zip(captured, stand_ins, strict=True)}

    def apply(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: self.stand_ins.get(id(tensor), tensor), tree)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self.apply(args), **self.apply(kwargs or {}))


class _Closed(torch.nn.Module):
    """A function that takes the tensors it captured as its first arguments."""

    def __init__(self, function: Callable[..., Any], captured: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.function, self.captured = function, captured

    def forward(self, *tensors: torch.Tensor) -> Any:
        count = len(self.captured)
        with _Substitution(self.captured, tensors[:count]) as substitution:
            return substitution.apply(self.function(*tensors[count:]))


class _Trace:
    def __init__(self, function: _FlatFunction, tensors: Sequence[torch.Tensor], executor: Executor) -> None:
        self.function, self.executor = function, executor
        module = trace(lambda *tensors: function(*tensors), tensors, self._decompositions(training=False))
        self.assumed = preconditions(module, tensors)
        captured = _captured_tensors(module)
        training = needs_gradients([*captured, *tensors])
        if not training and not any(any(writes_argument(node)) for node in module.graph.nodes):
            # AOTAutograd would have nothing to do, and refuses the views among PyTorch's prims.
            self.compiled: Callable[[list[torch.Tensor]], Any] = self._compile(module, "inference", [])
            return
        if any(tensor.layout != torch.strided for tensor in (*captured, *tensors)):
            # AOTAutograd ends the process on some of these.
            message = "primfuse cannot differentiate or update through sparse tensors"
            if executor == "strict":
                raise UnsupportedError(message)
            warnings.warn(f"{message}, and left the function to PyTorch", FallbackWarning, stacklevel=3)
            self.compiled = lambda tensors: function(*tensors)
            return
        separate_aliased_members(module)
        # The trace has lost what only autograd sees, such as custom backward functions and `no_grad` regions.
        closed = _Closed(function if training else lambda *tensors: module(*tensors), captured)

        def compiler(graph: fx.GraphModule, role: str) -> CompiledGraph:
            return self._compile(graph, role, inputs_updated_afterwards(role))

        decompositions = self._decompositions(training)
        with replaying_no_views(bool(updated_overlaps(module, tensors))):
            compiled = compile_module(closed, [*captured, *tensors], compiler, partition, decompositions)
        self.compiled = lambda tensors: compiled(*captured, *tensors)

    def _decompositions(self, training: bool) -> dict[Any, Any]:
        return {} if self.executor == "aten" else decomposition_table(training)

    def _compile(self, module: fx.GraphModule, role: str, updated_afterwards: Sequence[int]) -> CompiledGraph:
        settings = Settings(_ENGINES[self.executor], strict=self.executor == "strict" or is_strict())
        graph = CompiledGraph(module, role, settings, updated_afterwards=updated_afterwards)
        if self.executor in ("fused", "strict"):
            computes, opaque = coverage(graph.code)
            opaque = [(name, place) for name, place in opaque if name not in _NO_WORK]
            if opaque and self.executor == "strict":
                raise UnsupportedError(f"{opaque[0][1]}: error: primfuse cannot compile `{opaque[0][0]}`")
            if opaque and not computes and role != "backward":
                names = ", ".join(dict.fromkeys(name for name, _ in opaque))
                warnings.warn(f"primfuse compiled nothing, and left {names} to PyTorch", FallbackWarning, stacklevel=2)
        return graph

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        fits = all(holds(tensors) for holds in self.assumed)
        try:
            results = self.compiled(list(tensors)) if fits else self.function(*tensors)
        except OverlapError:
            results = self.function(*tensors)
        return self.function.results.fill(results)


def _captured_tensors(module: fx.GraphModule) -> list[torch.Tensor]:
    """The tensors that a trace read and that existed before it, unlike those of `torch.tensor(...)`."""
    nodes = module.graph.find_nodes(op="get_attr")
    older = [node for node in nodes if any(user.target is not _aten.lift_fresh_copy.default for user in node.users)]
    values = [operator.attrgetter(node.target)(module) for node in older]
    return list({id(value): value for value in values if isinstance(value, torch.Tensor)}.values())
