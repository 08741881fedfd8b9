"""A tensor fusion compiler for PyTorch: `torch.compile(fn, backend="primfuse")`."""

from . import prims
from ._backend import backend
from ._errors import Error, FallbackWarning, UnsupportedError
from ._executors import execute, make_traced
from ._explain import Report, explain
from ._stats import Stats, reset_stats, stats

__all__ = [
    "Error",
    "FallbackWarning",
    "Report",
    "Stats",
    "UnsupportedError",
    "backend",
    "execute",
    "explain",
    "make_traced",
    "prims",
    "reset_stats",
    "stats",
]
