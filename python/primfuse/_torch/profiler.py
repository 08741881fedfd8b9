"""The steps of a program as ranges in PyTorch's profiler, and what that records."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch._C._autograd import DeviceType

PROFILER, PROFILING_FLAG = torch.autograd.profiler, "_is_profiler_enabled"


named_range: Callable[[str], contextlib.AbstractContextManager[object]] = torch._C._profiler._RecordFunctionFast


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
            self._open = named_range(name)
            self._open.__enter__()

    def end(self) -> None:
        ending, self._open = self._open, None
        if ending:
            ending.__exit__(None, None, None)


class Span(NamedTuple):
    """A range on the host, or a kernel or copy on a GPU. Times are in seconds."""

    name: str
    start: float
    seconds: float
    launched: float | None
    """For work on a GPU, the start of the innermost range that launched it."""

    def covers(self, moment: float) -> bool:
        return self.start <= moment <= self.start + self.seconds


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    """Profiles the block. The list is filled when that ends."""
    spans: list[Span] = []
    with torch.autograd.profiler.profile(
        use_device="cuda" if torch.cuda.is_initialized() else None, use_kineto=True
    ) as profile:
        yield spans
    results = profile.kineto_results
    events, origin = results.events(), results.trace_start_ns()
    ranges = [own for own in events if own.device_type() == DeviceType.CPU]
    starts = {
        own.correlation_id(): (own.start_ns() - origin) / 1e9 for own in ranges if not own.linked_correlation_id()
    }
    for event in events:
        is_on_host = event.device_type() == DeviceType.CPU
        launched = None if is_on_host or event.is_user_annotation() else starts.get(event.linked_correlation_id())
        if is_on_host or launched is not None:
            spans.append(Span(event.name(), (event.start_ns() - origin) / 1e9, event.duration_ns() / 1e9, launched))
