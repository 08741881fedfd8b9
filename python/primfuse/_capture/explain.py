"""Seeing what primfuse makes of a function."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from .. import _primfuse
from .._options import Options
from .._running.compiled import CompiledGraph
from .._torch.aot import backward_graphs_at_once
from .._torch.dynamo_log import noting_breaks, recompilations
from .._torch.tracers import no_recompile_limit
from .backend import compile_graph
from .measuring import Profile, measure, with_gradients

# A call that gives its device work for less of its time than this is waiting for Python.
_MOSTLY_IDLE = 0.5


class Facts(NamedTuple):
    """What the extension writes an account from."""

    sections: list[tuple[str, _primfuse.Report, dict[str, str]]]
    findings: list[str]
    profile: Profile | None


class Report:
    """Each graph's kernels, the ops left to PyTorch and the fusions refused. `str(report)` lists them."""

    def __init__(
        self, graphs: Sequence[CompiledGraph], findings: Sequence[str] = (), profile: Profile | None = None
    ) -> None:
        pieces = _pieces(graphs)
        sections = [(title, program.explain(), modules) for title, program, modules in pieces if program]
        self._facts = Facts(sections, list(findings), profile)
        self._waiting = [f"\n{title}\nis compiled when a call gives its sizes\n" for title, own, _ in pieces if not own]

    def __str__(self) -> str:
        text = _primfuse.account(self._facts, as_page=False) + "".join(self._waiting)
        return text if self._facts.sections or self._waiting else f"{text}Dynamo captured no graph."

    def ir(self, stage: Literal["aten", "prims", "fused", "kernel", "mlir"]) -> str:
        """The text of one stage. `// -----` separates modules, as `--split-input-file` expects."""
        return "// -----\n".join(report.ir(stage) for _, report, _ in self._facts.sections)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained HTML page, with the timeline, each graph's steps and the IR of every stage."""
        Path(path).write_text(_primfuse.account(self._facts, as_page=True), encoding="utf-8")


def _pieces(graphs: Sequence[CompiledGraph]) -> list[tuple[str, _primfuse.Program | None, dict[str, str]]]:
    """A body's nodes may have the names of others in its caller, so they get no module."""
    return [
        (f"graph {at + 1} ({graph.role}){part}", piece.program(), {} if "body" in part else graph.modules)
        for at, graph in enumerate(graphs)
        for part, piece in graph.code.pieces()
    ]


def explain(
    function: Callable[..., Any],
    *args: object,
    options: Mapping[str, object] | None = None,
    profile: bool = False,
    **kwargs: object,
) -> Report:
    """Runs `function` once, as `torch.compile` with these `options` would, and reports on each of its graphs.

    Backward graphs are included, but not run. With `profile`, the function is measured: it runs a dozen times more,
    with a backward pass if its results need one. That changes no `grad`.
    """
    parsed = Options.parse(None, options)
    graphs: list[CompiledGraph] = []

    def recording_backend(module: fx.GraphModule, examples: Sequence[object]) -> Callable[..., Any]:
        # A replay has no steps to tell apart.
        return compile_graph(
            module, examples, dataclasses.replace(parsed, cuda_graphs=parsed.cuda_graphs and not profile), graphs
        )

    def programs() -> list[_primfuse.Program]:
        return [program for _, program, _ in _pieces(graphs) if program]

    compiled, measured = torch.compile(function, backend=recording_backend, dynamic=False), None
    # Dynamo's record of a function's recompilations is about to get one for this back end.
    recompiled = recompilations(function)
    with backward_graphs_at_once(), no_recompile_limit(), noting_breaks() as breaks:
        compiled(*args, **kwargs)
        if profile:
            known = recompilations(None)
            measured = measure(with_gradients(lambda: compiled(*args, **kwargs)), programs)
            recompiled += [finding for finding in recompilations(None) if finding not in known]
    return Report(graphs, [*breaks, *recompiled, *_idleness(measured)], measured)


def _idleness(profile: Profile | None) -> list[str]:
    if (
        not profile
        or not profile.on_gpu
        or sum(event.seconds for event in profile.events) > _MOSTLY_IDLE * profile.seconds
    ):
        return []
    return ['The GPU mostly waits for the host: try larger batches, or mode="reduce-overhead"']
