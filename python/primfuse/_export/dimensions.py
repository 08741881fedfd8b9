"""The dynamic dimensions of an exported program: their names, their ranges, and what its trace assumed of them."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from .._errors import UnsupportedError
from .._graphs.description import Graph
from .._graphs.sizes import InexpressibleError, Symbols
from .._torch.symbolic import lower_bound, root_size, size_conditions, sympy_expr
from .._torch.trees import tree_flatten, tree_map_only

# Wide enough for the roundings of any dtype, and far narrower than another branch of a program.
_SAME_PROGRAM = 0.02


class Dimensions:
    """`program` was traced from `module(*args, **kwargs)`, and only tensors are left among its inputs and outputs."""

    def __init__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], program: ExportedProgram
    ) -> None:
        self.module, self.args, self.kwargs, self.program = module, args, kwargs, program
        self.params = program.graph_module.graph.find_nodes(op="placeholder")
        inputs = [node for node in self.params if node.name in program.graph_signature.user_inputs]
        if any(isinstance(node.meta["val"], torch.SymInt) for node in inputs):
            raise UnsupportedError("cannot export a dynamic integer argument; take it from the shape of a tensor")
        self.inputs = dict(zip(inputs, _tensors((args, kwargs)), strict=True))
        shapes = ((node, enumerate(node.meta["val"].shape)) for node in inputs)
        self.axes = [(node, axis, size) for node, shape in shapes for axis, size in shape if _is_dynamic(size)]
        try:
            self.roots = [root_size(size) for *_, size in self.axes]
        except (ValueError, TypeError):
            raise UnsupportedError("cannot export an input whose extent is not a linear function of one size") from None

    def describe(self, graph: Graph, dynamic_shapes: Any, asserted: Sequence[torch.SymBool]) -> dict[str, int]:
        """Gives the graph's symbols their declared names, minima and conditions, and returns their maxima."""
        self._describe_conditions(graph, asserted)
        arguments = inspect.signature(self.module.forward).bind(*self.args, **self.kwargs).arguments
        dims = dict(_named_dims({**arguments, **self.kwargs}, dynamic_shapes))
        ranges = self.program.range_constraints
        minima, maxima = {}, {}
        for (node, axis, size), root in zip(self.axes, self.roots, strict=True):
            symbol, dim = sympy_expr(root), dims.get((id(self.inputs[node]), axis))
            if symbol.name in graph.labels:
                continue
            plain = f"{node.name}_dim{axis}" + ("" if sympy_expr(size) == symbol else "_root")
            label = graph.labels[symbol.name] = dim.__name__ if dim else plain
            least = lower_bound(root, symbol) or 0
            may_be_one = least <= 2 and (dim is None or dim.min < 2)
            minima[symbol.name] = 1 if may_be_one and self._holds_at_one(symbol, label) else max(least, 2)
            if symbol in ranges and isinstance(ranges[symbol].upper, sympy.Integer):
                maxima[label] = int(ranges[symbol].upper)
        graph.symbols = [(name, minima.get(name, least), hint) for name, least, hint in graph.symbols]
        return maxima

    def _describe_conditions(self, graph: Graph, asserted: Sequence[torch.SymBool]) -> None:
        symbols = Symbols(self.roots)
        slacks = size_conditions(self.roots[0], asserted) if self.roots else []
        try:
            graph.guards = [symbols.expr(slack) for slack in slacks]
        except InexpressibleError:
            raise UnsupportedError(
                "cannot export a program that assumes something of a size that no input has"
            ) from None
        if derived := [*graph.derived.names, *symbols.derived.names]:
            raise UnsupportedError(f"cannot export the size {derived[0]}, which is not integer arithmetic")

    def _holds_at_one(self, symbol: sympy.Symbol, label: str) -> bool:
        """Whether the trace does what the module does at a size of 1. Tracing assumes, unguarded, that no size is 1."""
        cut = {id(tensor): tensor for tensor in self.inputs.values()}
        for node, axis, size in self.axes:
            key, extent = id(self.inputs[node]), sympy_expr(size).subs(symbol, 1)
            if isinstance(extent, sympy.Integer):
                cut[key] = cut[key].narrow(axis, 0, max(int(extent), 0)).contiguous()
        args, kwargs = tree_map_only(torch.Tensor, lambda x: cut[id(x)], (self.args, self.kwargs))
        held = {**self.program.state_dict, **self.program.constants}
        weights = {spec.arg.name: held.get(spec.target or "") for spec in self.program.graph_signature.input_specs}
        values = [cut[id(self.inputs[node])] if node in self.inputs else weights[node.name] for node in self.params]
        try:
            with torch.no_grad():
                traced = _CheckedRanks(self.program.graph_module).run(*values)
                for got, want in zip(_tensors(traced), _tensors(self.module(*args, **kwargs)), strict=True):
                    scale = want.double().nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()
                    slack = _SAME_PROGRAM * want.is_floating_point()
                    torch.testing.assert_close(got, want, rtol=slack, atol=slack * scale, equal_nan=True)
        except Exception as failure:
            reason = str(failure).partition("\n")[0]
            message = f"the saved program will not take {label} = 1, where the module differs from its trace: {reason}"
            warnings.warn(message, stacklevel=4)
            return False
        return True


class _CheckedRanks(torch.fx.Interpreter):
    """Fails where an op such as `squeeze` gives another rank than it was traced with."""

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, torch.Tensor) and result.dim() != n.meta["val"].dim():
            raise ValueError(f"`{n.name}` has another number of dimensions")
        return result


def _is_dynamic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(sympy_expr(size).free_symbols)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _named_dims(value: Any, spec: Any) -> Iterator[tuple[tuple[int, int], Any]]:
    """Each `Dim` of `spec` that has a name, by the identity of its tensor in `value` and its axis."""
    specs = spec.items() if isinstance(spec, dict) else enumerate(spec) if isinstance(spec, list | tuple) else ()
    for key, inner in specs:
        if isinstance(value, torch.Tensor):
            if hasattr(inner, "__name__"):
                yield (id(value), key % value.dim()), getattr(inner, "root", inner)
        elif isinstance(value, dict) and isinstance(key, int) and key not in value:
            yield from _named_dims(list(value.values())[key], inner)
        elif isinstance(value, list | tuple) or (isinstance(value, dict) and key in value):
            yield from _named_dims(value[key], inner)
