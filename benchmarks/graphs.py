"""The text of the graphs that a function gives primfuse, had without running it and without a GPU."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from primfuse._capture.backend import compile_graph
from primfuse._options import Options
from primfuse._torch.aot import backward_graphs_at_once


class TracedError(Exception):
    """Ends a call once its graph is captured, so that nothing runs."""


def stand_ins(make: Callable[[], tuple], trains: bool) -> tuple:
    """CPU tensors with the layouts of those that `make` would give. Their pages are never touched."""

    def stand_in(fake: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)
        return tensor.requires_grad_(trains and tensor.is_floating_point())

    with FakeTensorMode():
        fakes = make()
    return tree_map_only(torch.Tensor, stand_in, fakes)


def trace(function: Callable[..., Any], args: Sequence[object], dynamic: bool = False) -> list[str]:
    """The forward graph, and the backward one if there is one."""
    graphs: list[Any] = []

    def stop(*_: object) -> None:
        raise TracedError

    def backend(module: Any, examples: Sequence[object]) -> Callable[..., Any]:
        compile_graph(module, examples, Options.parse(None, None), graphs)
        return stop

    torch.compiler.reset()
    with backward_graphs_at_once(), contextlib.suppress(TracedError):
        torch.compile(function, backend=backend, dynamic=dynamic)(*args)
    return [piece.program().explain().ir("aten") for graph in graphs for _, piece in graph.code.pieces()]


def on_gpu(text: str) -> str:
    text = re.sub(r"(tensor<[^<>]*?(?:bool|b?[cfiu]\d+))(?=[,>])", r"\1, cuda:0", text)
    return text.replace("device = cpu", "device = cuda:0")
