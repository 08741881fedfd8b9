"""The dynamic dimensions of an exported program: their names, their ranges, and what its trace assumed of them."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from .._errors import UnsupportedError
from .._graphs.description import Graph, describe
from .._graphs.sizes import InexpressibleError, Symbols
from .._rewrites.flex import write_out_flex
from .._torch.operators import operator_name
from .._torch.symbolic import lower_bound, root_size, size_conditions, solve_equalities, sympy_expr, upper_bound
from .._torch.trees import tree_flatten, tree_map_only
from .factors import state_resized_sizes, without_floats

# Wide enough for the roundings of any dtype, and far narrower than another branch of a program.
_SAME_PROGRAM = 0.02


class Dimensions:
    """`program` was traced from `module(*args, **kwargs)`, and has not been changed yet."""

    def __init__(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        program: ExportedProgram,
        dynamic_shapes: Any,
    ) -> None:
        self.module, self.args, self.kwargs, self.program = module, args, kwargs, program
        self.params = program.graph_module.graph.find_nodes(op="placeholder")
        given = [node for node in self.params if node.name in program.graph_signature.user_inputs]
        if any(isinstance(node.meta.get("val"), torch.SymInt) for node in given):
            raise UnsupportedError("cannot export a dynamic integer argument; take it from the shape of a tensor")
        inputs = [node for node in given if isinstance(node.meta.get("val"), torch.Tensor)]
        self.inputs = dict(zip(inputs, _tensors((args, kwargs)), strict=True))
        self.asserted = _take_assertions(program.graph_module.graph)
        if sizes := [size for node in inputs for size in node.meta["val"].shape if _is_dynamic(size)]:
            solve_equalities(sizes[0], self.asserted)
        shapes = ((node, enumerate(node.meta["val"].shape)) for node in inputs)
        self.axes = [(node, axis, size) for node, shape in shapes for axis, size in shape if _is_dynamic(size)]
        try:
            self.roots = [root_size(size) for *_, size in self.axes]
        except (ValueError, TypeError):
            problem = "cannot export an input whose extent is not a linear function of one size"
            raise UnsupportedError(f"{problem}; give it a `Dim` of its own, or make it static") from None
        self.labels: dict[str, str] = {}
        """The declared name of each symbol."""
        self.minima: dict[str, int] = {}
        """By symbol."""
        self.maxima: dict[str, int] = {}
        """By label."""
        self.may_be_zero: list[str] = []
        """Labels."""
        self._find_ranges(dynamic_shapes)

    def describe(self, modules: Sequence[torch.fx.GraphModule]) -> list[Graph]:
        """The program's graph and its bodies, all with the same symbols."""
        for module in modules:
            self.asserted += _take_assertions(module.graph)
            write_out_flex(module, strict=True)
            state_resized_sizes(module)
        graphs = [describe(module, self.roots, respell=without_floats) for module in modules]
        symbols = Symbols(self.roots, respell=without_floats)
        slacks = size_conditions(self.roots[0], self.asserted) if self.roots else []
        try:
            graphs[0].guards = [symbols.expr(slack) for slack in slacks]
        except InexpressibleError:
            problem = "cannot export a program that assumes something of a size that no input has"
            raise UnsupportedError(f"{problem}; replace what depends on data with a mask of fixed size") from None
        if derived := [*(name for own in graphs for name in own.derived.names), *symbols.derived.names]:
            raise UnsupportedError(f"cannot export the size {derived[0]}: write it in integer arithmetic")
        declared = [(name, self.minima.get(name, least), hint) for name, least, hint in graphs[0].symbols]
        for graph in graphs:
            graph.symbols, graph.labels = declared, self.labels
        return graphs

    def _find_ranges(self, dynamic_shapes: Any) -> None:
        arguments = inspect.signature(self.module.forward).bind(*self.args, **self.kwargs).arguments
        dims = dict(_named_dims({**arguments, **self.kwargs}, dynamic_shapes))
        for (node, axis, size), root in zip(self.axes, self.roots, strict=True):
            symbol, dim = sympy_expr(root), dims.get((id(self.inputs[node]), axis))
            if symbol.name in self.labels:
                continue
            plain = f"{node.name}_dim{axis}" + ("" if sympy_expr(size) == symbol else "_root")
            label = self.labels[symbol.name] = dim.__name__ if dim else plain
            least, declared = lower_bound(root, symbol) or 0, dim.min if dim else 0
            may_be_one = least <= 2 and declared < 2 and self._holds_at(symbol, 1, label)
            self.minima[symbol.name] = 1 if may_be_one else max(least, 2)
            if may_be_one and declared < 1 and self._holds_at(symbol, 0, label):
                self.may_be_zero.append(label)
            if (most := upper_bound(root, symbol)) is not None:
                self.maxima[label] = most

    def _holds_at(self, symbol: sympy.Symbol, value: int, label: str) -> bool:
        """Whether the trace does what the module does at this size. Tracing assumes, unguarded, that none is 0 or 1."""
        cut = {id(tensor): tensor for tensor in self.inputs.values()}
        for node, axis, size in self.axes:
            key, extent = id(self.inputs[node]), sympy_expr(size).subs(symbol, value)
            if isinstance(extent, sympy.Integer):
                cut[key] = cut[key].narrow(axis, 0, max(int(extent), 0)).contiguous()
        args, kwargs = tree_map_only(torch.Tensor, lambda x: cut[id(x)], (self.args, self.kwargs))
        held, signature = {**self.program.state_dict, **self.program.constants}, self.program.graph_signature
        weights = {spec.arg.name: held.get(spec.target or "") for spec in signature.input_specs}
        values = [cut[id(self.inputs[node])] if node in self.inputs else weights[node.name] for node in self.params]
        names = [spec.target for spec in signature.output_specs if spec.target in held]
        updated, expected = [held[name] for name in names], None
        try:
            with _undoing(self.module, updated):
                results = _tensors(self.module(*args, **kwargs))
                now = {**held, **dict(self.module.named_buffers(remove_duplicate=False))}
                expected = [x.clone() for x in (*(now[name] for name in names), *results)]
            with _undoing(self.module, []):
                traced = _CheckedRanks(self.program.graph_module).run(*values)
            for got, want in zip(_tensors(traced), expected, strict=True):
                scale = want.double().nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()
                slack = _SAME_PROGRAM * want.is_floating_point()
                torch.testing.assert_close(got, want, rtol=slack, atol=slack * scale, equal_nan=True)
        except Exception as failure:
            # Most modules refuse empty tensors themselves, and a `Dim` has a minimum of 0 by default.
            if value > 0 or expected is not None:
                reason = str(failure).partition("\n")[0]
                problem = f"the saved program will not take {label} = {value}"
                warnings.warn(f"{problem}, where the module differs from its trace: {reason}", stacklevel=5)
            return False
        return True


@contextlib.contextmanager
def _undoing(module: torch.nn.Module, updated: Sequence[torch.Tensor]) -> Iterator[None]:
    """Leaves the module's buffers, these tensors and the random generators as they were."""
    buffers = [(own, name, x) for own in module.modules() for name, x in own.named_buffers(recurse=False)]
    with torch.no_grad(), torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        before = [x.clone() for x in updated]
        try:
            yield
        finally:
            for x, old in zip(updated, before, strict=True):
                x.copy_(old)
            for own, name, x in buffers:
                setattr(own, name, x)


def _take_assertions(graph: torch.fx.Graph) -> list[torch.SymBool]:
    """Removes the assertions about sizes and dtypes from the graph, and returns those that a call could break."""
    asserted = []
    for node in reversed(list(graph.nodes)):
        name = operator_name(node.target)
        if name == "aten._assert_scalar.default" and isinstance(node.args[0], torch.fx.Node):
            asserted.append(node.args[0].meta["val"])
        elif name != "aten._assert_tensor_metadata.default":
            is_condition = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymBool | bool)
            if node.users or not is_condition or name is not None:
                continue
        graph.erase_node(node)
    return [fact for fact in asserted if isinstance(fact, torch.SymBool)]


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
