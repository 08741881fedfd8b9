"""Results that are, in eager, the very object of an input or of an earlier result, as after an idle `contiguous()`.

AOTAutograd returns a new view for some of them, and the whole base for one of several inputs that overlap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._graphs.effects import is_known


def repeated_results(module: fx.GraphModule) -> list[tuple[int, int]]:
    """The position of each such result of a graph from Dynamo, and that of the object which it repeats."""
    inputs, returned = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    if not isinstance(returned, list | tuple):
        return []
    # Positions count through the inputs, and on through the results.
    first_positions = {node: position for position, node in enumerate(inputs)}
    repeats = []
    for position, result in enumerate(returned):
        if isinstance(result, fx.Node):
            first = first_positions.setdefault(_origin(result), len(inputs) + position)
            if first != len(inputs) + position:
                repeats.append((position, first))
    return repeats


def keeping_identities(repeats: Sequence[tuple[int, int]], run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, with each of its repeated results put in its place."""
    if not repeats:
        return run

    def run_and_restore(*args: Any) -> Any:
        results = list(run(*args))
        for position, first in repeats:
            results[position] = args[first] if first < len(args) else results[first - len(args)]
        return results

    return run_and_restore


def _origin(node: fx.Node) -> fx.Node:
    while node.args and isinstance(operand := node.args[0], fx.Node) and _returns_operand(node, operand):
        node = operand
    return node


def _returns_operand(node: fx.Node, operand: fx.Node) -> bool:
    example = node.meta.get("example_value")
    if not isinstance(example, torch.Tensor) or not is_known(node):
        return False
    return example is operand.meta.get("example_value") or _is_idle_dropout(node)


def _is_idle_dropout(node: fx.Node) -> bool:
    """Its fake is a copy, where eager returns the operand."""
    given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    is_dropout = node.target in (torch.nn.functional.dropout, torch.dropout)
    return is_dropout and (given.get("training") is False or given.get("p") == 0)
