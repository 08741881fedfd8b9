"""The steps of a program as ranges in PyTorch's profiler."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

PROFILER, PROFILING_FLAG = torch.autograd.profiler, "_is_profiler_enabled"


class Ranges:
    """Those of one call. The extension makes one only while the profiler is on."""

    _rename: ClassVar[Callable[[Any, int], str] | None] = None

    def __init__(self, program: object) -> None:
        self._program, self._steps = program, 0
        self._open: Any = None

    @classmethod
    @contextlib.contextmanager
    def named_by(cls, name: Callable[[Any, int], str]) -> Iterator[None]:
        """Gives every step a range, with the name for its program and its position there."""
        earlier, cls._rename = cls._rename, name
        try:
            yield
        finally:
            cls._rename = earlier

    def begin(self, name: str | None) -> None:
        self.end()
        if Ranges._rename:
            name = Ranges._rename(self._program, self._steps)
        self._steps += 1
        if name:
            self._open = torch._C._profiler._RecordFunctionFast(name)
            self._open.__enter__()

    def end(self) -> None:
        ending, self._open = self._open, None
        if ending:
            ending.__exit__(None, None, None)
