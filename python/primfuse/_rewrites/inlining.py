"""Writing out the bodies that hold no control flow, so that they fuse with what surrounds them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import erase_unused, example
from .._torch.higher_order import associative_scan, higher_order_name
from .._torch.tracers import on_fakes_like, trace_on_fakes

# These only mark a part of a graph.
_MARKERS = ("foreach_map", "invoke_quant", "invoke_quant_packed")


def inline_bodies(module: fx.GraphModule) -> None:
    """Replaces each `foreach_map`, and each `associative_scan` of a constant length."""
    calls = [node for node in module.graph.nodes if higher_order_name(node.target) in (*_MARKERS, "associative_scan")]
    for call in calls:
        if any(user.target is not operator.getitem for user in call.users):
            continue
        args: Any = call.args
        body = dataflow.attribute(args[0])
        if higher_order_name(call.target) in _MARKERS:
            _inline(module, call, body, args[1:])
        elif all(isinstance(example(x).shape[0], int) for x in args[1]):
            operands = [*args[1], *args[2]]
            with on_fakes_like(example(args[1][0])):
                scan = functools.partial(_scan, body, len(args[1]), example(call))
                steps = trace_on_fakes(lambda *given, scan=scan: scan(given), fx.node.map_arg(operands, example))
            _inline(module, call, steps, operands)
    if calls:
        module.recompile()


def _scan(combine: fx.GraphModule, count: int, promised: Sequence[torch.Tensor], operands: Sequence[Any]) -> Any:
    results = associative_scan(combine, operands[:count], operands[count:])
    return [torch.empty_like(like).copy_(result) for result, like in zip(results, promised, strict=True)]


def copy_body(module: fx.GraphModule, call: fx.Node, body: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
    """Writes out `body` before `call`, and returns its results."""
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with module.graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            copy = copies[node] = module.graph.node_copy(node, copies.__getitem__)
            copy.meta["stack_trace"] = "".join(own.meta.get("stack_trace") or "" for own in (call, node))
            if node.op == "get_attr":
                copy.target = f"_inlined_{copy.name}"
                setattr(module, copy.target, dataflow.attribute(node))
    results: Any = fx.node.map_arg(dataflow.results(body), copies.__getitem__)  # type: ignore[type-var]
    return list(results)


def _inline(module: fx.GraphModule, call: fx.Node, body: fx.GraphModule, operands: Sequence[Any]) -> None:
    results: Any = copy_body(module, call, body, operands)
    # A result may be a number.
    items = {item: results[item.args[1]] for item in call.users}
    for user in {user for item in items for user in item.users}:
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda read: items.get(read, read))
    for item in items:
        module.graph.erase_node(item)
    reads = call.all_input_nodes
    module.graph.erase_node(call)
    erase_unused(reads)
