"""A compiled graph from Dynamo that another process can load, and run without tracing.

Saved functions name `SavableGraph` and `Artifact`, and start with a line of JSON that says what made them. If those
stay as they are, any release can tell the user that a file is not its own.
"""

import contextlib
import functools
import importlib.metadata
import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import _primfuse
from .._errors import Error, UnsupportedError
from .._torch import precompile
from . import trace_cache
from .identities import keeping_identities, repeated_results
from .preconditions import Precondition, unless_broken


class _Parts(NamedTuple):
    trace: bytes | None
    """None if the graph is left to PyTorch."""
    graph: bytes | None
    """Dynamo's own, for the calls that break a precondition. It is read only then."""
    assumed: Sequence[Precondition]
    repeats: Sequence[tuple[int, int]]
    kernels: Sequence[tuple[bytes, str, bytes]]


class SavableGraph(precompile.SerializableCallable):
    def __init__(self, run: Callable[..., Any], parts: Callable[[], _Parts]) -> None:
        self._run, self._parts = run, parts

    @classmethod
    def of(
        cls, module: fx.GraphModule, compiled: Callable[..., Any] | None, assumed: Sequence[Precondition]
    ) -> "SavableGraph":
        """`compiled` is AOTAutograd's wrapper, or None if tracing has failed."""
        repeats = repeated_results(module)

        def parts() -> _Parts:
            trace, graph = compiled and precompile.dump_trace(compiled), precompile.dump_graph(module)
            if not trace and (compiled or not graph):
                raise UnsupportedError("cannot save a graph that holds an object which cannot be pickled")
            codes = [own.code for own in precompile.traced_graphs(compiled)] if compiled else []
            programs = (piece.program() for code in codes for _, piece in code.pieces())
            kernels = [kernel for program in programs if program for kernel in program.kept_kernels()]
            return _Parts(trace or None, graph, assumed, repeats, kernels)

        savable = cls(keeping_identities(repeats, unless_broken(assumed, compiled or module, module)), parts)
        with contextlib.suppress(UnsupportedError):
            precompile.offer_to_precompile_cache(
                module, lambda key: Artifact(key, cls.serialize_compile_artifacts(savable))
            )
        return savable

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavableGraph") -> bytes:
        return json.dumps(_makers()).encode() + b"\n" + pickle.dumps(fn._parts())

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavableGraph":
        header, _, pickled = data.partition(b"\n")
        _check_makers(header)
        parts: _Parts = pickle.loads(pickled)
        _primfuse.keep_kernels(parts.kernels)

        @functools.cache
        def graph() -> fx.GraphModule:
            if parts.graph is None:
                raise UnsupportedError("these inputs need the function to run in eager, which its saved form cannot")
            return precompile.load_graph(parts.graph)

        compiled = precompile.load_trace(parts.trace) if parts.trace else graph()
        run = unless_broken(parts.assumed, compiled, lambda *args: graph()(*args))
        return cls(keeping_identities(parts.repeats, run), lambda: parts)


class Artifact(precompile.BackendCacheArtifact[SavableGraph]):
    """A graph in Dynamo's precompile cache."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Dynamo warns and compiles afresh if reading an entry fails, but cannot recover once it has read one."""
        _check_makers(state["content"].partition(b"\n")[0])
        vars(self).update(state)

    def after_deserialization(self) -> SavableGraph:
        return SavableGraph.deserialize_compile_artifacts(self.content)


def _makers() -> dict[str, str]:
    """A trace holds pickles of both packages' classes, and their decisions."""
    release = importlib.metadata.version("primfuse")
    return {"primfuse": f"{release} ({trace_cache.SOURCES[:12]})", "PyTorch": str(torch.__version__)}


def _check_makers(header: bytes) -> None:
    try:
        theirs = dict(json.loads(header))
    except (ValueError, TypeError):
        raise Error("this saved function is damaged: compile and save it again") from None
    for name, ours in _makers().items():
        if theirs.get(name) != ours:
            raise Error(f"this function was saved by {name} {theirs.get(name)}, not {ours}: compile and save it again")
