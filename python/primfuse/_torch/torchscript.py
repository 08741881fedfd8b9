"""Preparing a TorchScript graph to be read as text."""

from collections.abc import Sequence
from typing import Any

import torch

from .trees import tree_map_only

_interpret_graph = torch._C._jit_interpret_graph  # type: ignore[attr-defined]


def inlined_copy(graph: torch.Graph) -> torch.Graph:
    """A TorchScript graph with the bodies of the functions and methods that it calls."""
    inlined: torch.Graph = graph.copy()
    torch._C._jit_pass_inline(inlined)
    return inlined


def with_types(text: str, inputs: Sequence[object]) -> str:
    """TorchScript IR with the type of every tensor written out, as found by running it on copies of `inputs`."""
    graph: Any = torch._C.parse_ir(text)
    made = [value for node in graph.nodes() for value in node.outputs() if value.type().kind() == "TensorType"]
    probe = graph.copy()
    for _ in list(probe.outputs()):
        probe.eraseOutput(0)
    for node in list(probe.nodes()):
        for value in node.outputs():
            if value.type().kind() == "TensorType":
                probe.registerOutput(value)
    gpus = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        results = _interpret_graph(probe, tuple(tree_map_only(torch.Tensor, torch.clone, inputs)))
    for value, result in zip(made, results if len(made) > 1 else [results], strict=True):
        value.inferTypeFrom(result)
    return str(graph)
