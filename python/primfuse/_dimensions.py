"""The dynamic dimensions of an exported program: their names, their ranges, and what its trace assumed of them."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from . import _fx, _torch
from ._errors import UnsupportedError
from ._sizes import InexpressibleError, Symbols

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
        self.axes = [
            (node, axis, size)
            for node in inputs
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        ]

    def describe(self, graph: _fx.Graph, dynamic_shapes: Any) -> dict[str, int]:
        """Gives the graph's symbols their declared names, minima and conditions, and returns their maxima."""
        self._describe_conditions(graph)
        arguments = inspect.signature(self.module.forward).bind(*self.args, **self.kwargs).arguments
        dims = dict(_named_dims({**arguments, **self.kwargs}, dynamic_shapes))
        minima, maxima = {}, {}
        for node, axis, size in self.axes:
            symbol, dim = _torch.sympy_expr(size), dims.get((id(self.inputs[node]), axis))
            if not isinstance(symbol, sympy.Symbol) or symbol.name in graph.labels:
                continue
            label = graph.labels[symbol.name] = dim.__name__ if dim else f"{node.name}_dim{axis}"
            least, greatest = _torch.lower_bound(size, symbol) or 0, self.program.range_constraints[symbol].upper
            may_be_one = least <= 2 and (dim is None or dim.min < 2)
            minima[symbol.name] = 1 if may_be_one and self._holds_at_one(symbol, label) else max(least, 2)
            if isinstance(greatest, sympy.Integer):
                maxima[label] = int(greatest)
        graph.symbols = [(name, minima.get(name, least), hint) for name, least, hint in graph.symbols]
        return maxima

    def _describe_conditions(self, graph: _fx.Graph) -> None:
        symbols, sizes = Symbols([node.meta["val"] for node in self.params]), [size for *_, size in self.axes]
        try:
            for size in sizes:
                symbols.expr(size)
            graph.guards = [symbols.expr(slack) for size in sizes[:1] for slack in _torch.size_conditions(size)]
        except InexpressibleError:
            advice = "each Dim must itself be the extent of some input, and no shape may depend on data"
            raise UnsupportedError(f"cannot export a size that the inputs' shapes do not give: {advice}") from None
        if derived := [*graph.derived.names, *symbols.derived.names]:
            raise UnsupportedError(f"cannot export the size {derived[0]}, which is not integer arithmetic")

    def _holds_at_one(self, symbol: sympy.Symbol, label: str) -> bool:
        """Whether the trace does what the module does at a size of 1. Tracing assumes, unguarded, that no size is 1."""
        cut = {id(tensor): tensor for tensor in self.inputs.values()}
        for node, axis, size in self.axes:
            key, extent = id(self.inputs[node]), _torch.sympy_expr(size).subs(symbol, 1)
            if isinstance(extent, sympy.Integer):
                cut[key] = cut[key].narrow(axis, 0, max(int(extent), 0)).contiguous()
        args, kwargs = _torch.tree_map_only(torch.Tensor, lambda x: cut[id(x)], (self.args, self.kwargs))
        held = {**self.program.state_dict, **self.program.constants}
        weights = {spec.arg.name: held.get(spec.target or "") for spec in self.program.graph_signature.input_specs}
        values = [cut[id(self.inputs[node])] if node in self.inputs else weights[node.name] for node in self.params]
        try:
            with torch.no_grad():
                traced = torch.fx.Interpreter(self.program.graph_module).run(*values)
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


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in _torch.tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _named_dims(value: Any, spec: Any) -> Iterator[tuple[tuple[int, int], Any]]:
    """Each `Dim` of `spec` that has a name, by the identity of its tensor in `value` and its axis."""
    specs = spec.items() if isinstance(spec, dict) else enumerate(spec) if isinstance(spec, list | tuple) else ()
    for key, inner in specs:
        if isinstance(value, torch.Tensor):
            if hasattr(inner, "__name__"):
                yield (id(value), key % value.dim()), inner
        elif isinstance(value, dict) and isinstance(key, int) and key not in value:
            yield from _named_dims(list(value.values())[key], inner)
        elif isinstance(value, list | tuple) or (isinstance(value, dict) and key in value):
            yield from _named_dims(value[key], inner)
