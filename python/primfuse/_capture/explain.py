"""Seeing what primfuse makes of a function."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import fx

from .. import _primfuse
from .._options import Options
from .._running.compiled import CompiledGraph
from .._torch.aot import backward_graphs_at_once
from .._torch.tracers import no_recompile_limit
from .backend import compile_graph


class Report:
    """Each graph's kernels, the ops left to PyTorch and the fusions refused. `str(report)` lists them."""

    def __init__(self, graphs: Sequence[CompiledGraph]) -> None:
        programs = [
            (f"graph {at + 1} ({graph.role}){part}", piece.program())
            for at, graph in enumerate(graphs)
            for part, piece in graph.code.pieces()
        ]
        self._graphs = [(title, program.explain()) for title, program in programs if program]
        self._waiting = [f"{title}\nis compiled when a call gives its sizes\n" for title, own in programs if not own]

    def __str__(self) -> str:
        sections = [*(f"{title}\n{report}" for title, report in self._graphs), *self._waiting]
        return "\n".join(sections) or "Dynamo captured no graph."

    def ir(self, stage: Literal["aten", "prims", "fused", "kernel", "mlir"]) -> str:
        """The text of one stage. `// -----` separates modules, as `--split-input-file` expects."""
        return "// -----\n".join(report.ir(stage) for _, report in self._graphs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained HTML page, with the graph coloured by kernel and the IR of every stage."""
        Path(path).write_text(_primfuse.Report.page(self._graphs), encoding="utf-8")


def explain(
    function: Callable[..., Any], *args: object, options: Mapping[str, object] | None = None, **kwargs: object
) -> Report:
    """Runs `function` once, as `torch.compile` with these `options` would, and reports on each of its graphs.

    Backward graphs are included, but not run.
    """
    parsed = Options.parse(None, options)
    graphs: list[CompiledGraph] = []

    def recording_backend(module: fx.GraphModule, examples: Sequence[object]) -> Callable[..., Any]:
        return compile_graph(module, examples, parsed, graphs)

    with backward_graphs_at_once(), no_recompile_limit():
        torch.compile(function, backend=recording_backend, dynamic=False)(*args, **kwargs)
    return Report(graphs)
