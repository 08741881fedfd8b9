"""Timing a function, and each step of its programs."""

import bisect
import collections
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _primfuse
from .._torch.profiler import Ranges, Span, named_range, recording
from .._torch.trees import tree_flatten

_CALLS = 5
_CALL, _STEP = "primfuse call", "primfuse step"
# Larger than any cache.
_COPIED_BYTES = 256 << 20


class Event(NamedTuple):
    """See `Event` in src/report/account.rs."""

    section: int
    step: int
    start: float
    seconds: float
    runs: float


class Profile(NamedTuple):
    seconds: float
    bandwidth: float
    events: list[Event]
    on_gpu: bool


def with_gradients(call: Callable[[], Any]) -> Callable[[], None]:
    """`call`, and then the backward pass of its results, unless it has run that itself."""

    def step() -> None:
        results = [x for x in tree_flatten(call())[0] if isinstance(x, torch.Tensor) and x.grad_fn is not None]
        if leaves := _leaves(results):
            try:
                # The graph may reach back into that of an argument, which the user still needs.
                seeds = [torch.ones_like(x) for x in results]
                torch.autograd.grad(results, leaves, seeds, retain_graph=True, allow_unused=True)
            except RuntimeError as failure:
                if "backward through the graph a second time" not in str(failure):
                    raise

    return step


def _leaves(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pending: list[Any] = [result.grad_fn for result in results]
    seen = set(pending)
    while pending:
        following = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= following
        pending += following
    return [node.variable for node in seen if hasattr(node, "variable")]


def measure(call: Callable[[], object], programs: Callable[[], Sequence[_primfuse.Program]]) -> Profile:
    """`programs` gives those that `call` has needed so far, in the order of their sections."""
    seconds = _typical_seconds(call)
    ran: dict[_primfuse.Program, int] = {}
    with recording() as spans, Ranges.named_by(lambda program, at: f"{_STEP} {ran.setdefault(program, len(ran))} {at}"):
        for _ in range(_CALLS):
            with named_range(_CALL):
                call()
                _wait()
    positions = {program: position for position, program in enumerate(programs())}
    sections = {number: positions[program] for program, number in ran.items() if program in positions}
    on_gpu = any(span.launched is not None for span in spans)
    calls = sorted((span for span in spans if span.name == _CALL), key=lambda span: span.seconds)
    typical = calls[len(calls) // 2]
    # The profiler speeds nothing up: if the earlier calls were slower, the machine was busy.
    seconds, events = min(seconds, typical.seconds), _events(typical, spans, sections, on_gpu)
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device="cuda" if on_gpu else "cpu").view(torch.float32)
    target = torch.empty_like(source)
    copies = 8 if on_gpu else 1
    copying = _typical_seconds(lambda: [torch.neg(source, out=target) for _ in range(copies)])
    return Profile(seconds, 2 * _COPIED_BYTES * copies / copying, events, on_gpu)


def _events(call: Span, spans: Sequence[Span], sections: dict[int, int], on_gpu: bool) -> list[Event]:
    """On a GPU, a step's time is that of the kernels which were launched during its range."""
    steps = [span for span in spans if span.name.startswith(_STEP) and call.covers(span.start)]
    steps.sort(key=lambda span: span.start)
    work = [(step, step) for step in steps]
    if on_gpu:
        starts = [step.start for step in steps]
        launches = [(span.launched, span) for span in spans if span.launched is not None and steps]
        latest = ((steps[bisect.bisect(starts, at) - 1], at, kernel) for at, kernel in launches)
        work = [(step, kernel) for step, at, kernel in latest if step.covers(at)]
    parts, origin = collections.Counter(step for step, _ in work), min((span.start for _, span in work), default=0)
    events = []
    for step, span in work:
        program, at = map(int, step.name.split()[-2:])
        if program in sections:
            events.append(Event(sections[program], at, span.start - origin, span.seconds, 1 / parts[step]))
    return events


def _typical_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        _wait()
        start = time.perf_counter()
        call()
        _wait()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(_CALLS))


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
