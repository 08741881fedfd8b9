"""A tensor fusion compiler for PyTorch: `torch.compile(fn, backend="primfuse")`."""

import importlib
from typing import TYPE_CHECKING

from ._errors import Error, FallbackWarning, UnsupportedError
from ._stats import Stats, reset_stats, stats

__all__ = [
    "Error",
    "FallbackWarning",
    "Kernel",
    "Report",
    "SavedProgram",
    "Stats",
    "UnsupportedError",
    "backend",
    "execute",
    "explain",
    "export",
    "load",
    "make_traced",
    "prims",
    "replace_inductor",
    "reset_stats",
    "stats",
]

if TYPE_CHECKING:
    from . import prims
    from ._capture.backend import backend
    from ._capture.executors import execute, make_traced
    from ._capture.explain import Report, explain
    from ._capture.inductor import replace_inductor
    from ._capture.kernel import Kernel
    from ._export.export import export
    from ._export.saved import SavedProgram, load
else:
    # These are loaded at their first use: PyTorch takes seconds to import, and the console scripts do not need it.
    _MODULES = {
        "Kernel": "._capture.kernel",
        "Report": "._capture.explain",
        "SavedProgram": "._export.saved",
        "backend": "._capture.backend",
        "execute": "._capture.executors",
        "explain": "._capture.explain",
        "export": "._export.export",
        "load": "._export.saved",
        "make_traced": "._capture.executors",
        "replace_inductor": "._capture.inductor",
    }

    def __getattr__(name: str) -> object:
        if name == "prims":
            return importlib.import_module(".prims", __name__)
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_MODULES[name], __name__), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
