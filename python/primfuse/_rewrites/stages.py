"""Cutting a graph into stages, each of which becomes a program of its own.

A program is compiled for sizes that are known when it starts, and may read a tensor at any time before it ends. So a
stage ends where an op needs a size that the stage itself has computed from data, and a mutating op that works on the
tensors themselves is a stage alone.
"""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .. import _primfuse
from .._graphs import dataflow
from .._graphs.sizes import sizes_of
from .._graphs.updates import uncopied_targets
from .._torch.operators import operator_name, writes_argument
from .._torch.symbolic import depends_on_data, sympy_expr
from .in_place import update_in_place
from .partition import visible_results

_aten = torch.ops.aten


class Stage(NamedTuple):
    """A part of a graph. Its inputs and results are nodes of the whole."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    results: list[fx.Node]
    uncopied: Collection[int | str]
    """If it is a mutating op alone, the targets that this is to be given as they are."""


class Split(NamedTuple):
    inputs: list[fx.Node]
    stages: list[Stage]
    results: list[object]


def split_into_stages(module: fx.GraphModule) -> Split | None:
    """None if one program can run the whole graph. `module` stays as it is."""
    visible = visible_results(module)
    if not uncopied_targets(module.graph, visible) and not _first_uses_of_learnt_sizes(module.graph, ()):
        return None
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    module = fx.GraphModule(module, graph)
    updates = update_in_place(graph, visible)
    numbers = _name_symbols(graph)
    parts = _parts(graph, updates)
    results = dataflow.results(module)
    wanted = {result for result in results if isinstance(result, fx.Node)}
    stages = []
    for part in reversed(parts):
        stage = _stage(module, part, wanted, numbers, updates.get(part[0], ()))
        if stage is not None:
            stages.append(stage)
            wanted.update(stage.inputs)
    return Split(graph.find_nodes(op="placeholder"), stages[::-1], results)


def _symbolic_sizes(node: fx.Node) -> Iterator[torch.SymInt]:
    sizes = (size for leaf in dataflow.leaves(node.meta.get("val")) for size in sizes_of(leaf))
    return (size for size in sizes if isinstance(size, torch.SymInt))


def _symbols(nodes: Sequence[fx.Node]) -> set[sympy.Symbol]:
    return {symbol for node in nodes for size in _symbolic_sizes(node) for symbol in sympy_expr(size).free_symbols}


def _first_uses_of_learnt_sizes(graph: fx.Graph, updates: Collection[fx.Node]) -> set[fx.Node]:
    """The ops that could be compiled, if a new stage began with them."""
    cuts, known, learnt = set[fx.Node](), set[sympy.Symbol](), set[sympy.Symbol]()
    for node in graph.nodes:
        own = {sympy_expr(size) for size in _symbolic_sizes(node) if depends_on_data(size)}
        new = {expr for expr in own if isinstance(expr, sympy.Symbol)} - known
        known |= new
        if node in updates:
            learnt = set()
        elif new and node.op != "placeholder":
            learnt |= new
        elif learnt and _computes(node) and not learnt.isdisjoint(_symbols([node, *node.all_input_nodes])):
            cuts.add(node)
            learnt = set()
    return cuts


def _computes(node: fx.Node) -> bool:
    return bool(dataflow.storages(node)) and _primfuse.has_ref(operator_name(node.target) or "")


def _name_symbols(graph: fx.Graph) -> dict[sympy.Expr, fx.Node]:
    """The node that is each symbol's value. Where there is none, one is added that reads it off a tensor."""
    numbers: dict[sympy.Expr, fx.Node] = {}
    last_input = [None, *graph.find_nodes(op="placeholder")][-1]
    for node in list(graph.nodes):
        example = node.meta.get("val")
        for which, size in enumerate(sizes_of(example)):
            if not isinstance(size, torch.SymInt) or not sympy_expr(size).is_Symbol or sympy_expr(size) in numbers:
                continue
            number = node
            if isinstance(example, torch.Tensor):
                kind, dim = divmod(which, example.dim()) if example.dim() else (2, 0)
                query = (_aten.sym_size.int, _aten.sym_stride.int, _aten.sym_storage_offset.default)[kind]
                with graph.inserting_after(last_input if node.op == "placeholder" else node):
                    number = graph.call_function(query, (node, dim) if kind < 2 else (node,))
                number.meta["val"] = size
            numbers[sympy_expr(size)] = number
    return numbers


def _parts(graph: fx.Graph, updates: Collection[fx.Node]) -> list[list[fx.Node]]:
    """The nodes of each stage. The items of a call's result stay with it."""
    cuts = _first_uses_of_learnt_sizes(graph, updates)
    parts: list[list[fx.Node]] = [[]]
    homes: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node.target is operator.getitem and (container := node.all_input_nodes[0]) in homes:
            home = homes[container]
        elif node in updates:
            parts += [home := [], []]
        else:
            parts += [[]] if node in cuts else []
            home = parts[-1]
        homes[node] = home
        home.append(node)
    return [part for part in parts if part]


def _is_view(node: fx.Node) -> bool:
    source = dataflow.producer(node)
    if not (operator_name(source.target) or "").startswith(("aten.", "torch_prims.")) or any(writes_argument(source)):
        return False
    viewed, storages = source.all_input_nodes[:1], dataflow.storages(source)
    return bool(viewed and storages) and set(storages) == {dataflow.storage(viewed[0])}


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether Python computes the node's integer from other numbers."""
    numbers = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    examples = [read.meta.get("val") for read in node.all_input_nodes]
    is_integer = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
    return is_integer and operator_name(node.target) is None and all(isinstance(x, numbers) for x in examples)


def _stage(
    whole: fx.GraphModule,
    part: Sequence[fx.Node],
    wanted: Collection[fx.Node],
    numbers: Mapping[sympy.Expr, fx.Node],
    uncopied: Collection[int | str],
) -> Stage | None:
    """None if the part does nothing that is `wanted`."""
    named = set(numbers.values())

    def is_repeated(node: fx.Node) -> bool:
        """These cost nothing. A program must also see for itself which of its tensors share memory."""
        is_free = node.op == "get_attr" or _is_arithmetic(node) or (not uncopied and _is_view(node))
        return is_free and node not in named

    results = [node for node in part if node in wanted]
    pending = [node for node in part if node in wanted or not is_repeated(node)]
    if not pending:
        return None
    members, inputs, own = set[fx.Node](), set[fx.Node](), set(part)
    while pending:
        node = pending.pop()
        if node not in own and not is_repeated(node):
            inputs.add(node)
        elif node not in members:
            members.add(node)
            pending += node.all_input_nodes
    given = {sympy_expr(size) for node in inputs for size in _symbolic_sizes(node)}
    first = min(part)
    lacking = (numbers.get(symbol) for symbol in _symbols([*inputs, *members]) - given)
    inputs.update(number for number in lacking if number is not None and number not in own and number < first)

    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in sorted(inputs):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in sorted(members):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return Stage(fx.GraphModule(whole, graph), sorted(inputs), results, uncopied)
