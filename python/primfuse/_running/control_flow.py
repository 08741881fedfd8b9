"""What chooses among compiled bodies, or repeats them. Each function takes the arguments of its op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import Run


def _region(body: Run, _name: str, *operands: object) -> Any:
    return body([*operands])


def _cond(holds: object, if_true: Run, if_false: Run, operands: Sequence[object]) -> Any:
    return (if_true if holds else if_false)([*operands])


def _while_loop(goes_on: Run, body: Run, start: Sequence[object], others: Sequence[object]) -> Any:
    state = start
    while goes_on([*state, *others])[0]:
        state = body([*state, *others])
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in start] if state is start else state


def _recorded_while_loop(goes_on: Run, body: Run, start: Sequence[Any], others: Sequence[object]) -> Any:
    """The state after each step, for backward; or the first, if there is no step."""
    states = [start]
    while goes_on([*states[-1], *others])[0]:
        states.append(body([*states[-1], *others]))
    return _stacked(states[1:] or states)


def _map(body: Run, xs: Sequence[torch.Tensor], others: Sequence[object]) -> Any:
    return _stacked([body([*row, *others]) for row in zip(*xs, strict=True)])


def _scan(body: Run, state: Sequence[object], xs: Sequence[torch.Tensor], others: Sequence[object]) -> Any:
    steps = []
    for row in zip(*xs, strict=True):
        results = body([*state, *row, *others])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return [*state, *(x.contiguous() if isinstance(x, torch.Tensor) else x for x in _stacked(steps))]


def _stacked(steps: Sequence[Sequence[Any]]) -> list[Any]:
    return [torch.stack(own) if isinstance(own[0], torch.Tensor) else own[0] for own in zip(*steps, strict=True)]


DRIVERS: dict[str | None, Callable[..., Any]] = {
    "cond": _cond,
    "invoke_subgraph": _region,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
    "while_loop_stack_output": _recorded_while_loop,
}
