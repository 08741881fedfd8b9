"""Letting a backward graph overwrite the saved tensors that nothing else can reach."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from . import _torch

Run: TypeAlias = Callable[[list[Any]], Any]

# Smaller tensors do not repay the check on every call.
_FEWEST_BYTES = 1 << 20


class Donor:
    """Runs a graph that overwrites the large inputs which only it held at its first call.

    Whenever one of those is shared, as under `retain_graph=True`, it runs the graph that overwrites nothing.
    """

    def __init__(self, keeping: Run, overwriting: Callable[[tuple[int, ...]], Run]) -> None:
        self._keeping = keeping
        self._load_overwriting = overwriting
        self._choice: tuple[tuple[int, ...], Run] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._choice is None:
            if _torch.retains_graph():
                return self._keeping(inputs)
            donated = tuple(at for at in range(len(inputs)) if _is_large(inputs[at]) and _torch.is_only_in(inputs, at))
            self._choice = donated, self._load_overwriting(donated) if donated else self._keeping
        donated, overwriting = self._choice
        return (overwriting if all(_torch.is_only_in(inputs, at) for at in donated) else self._keeping)(inputs)


def _is_large(value: object) -> bool:
    return type(value) is torch.Tensor and _torch.is_addressable(value) and value.nbytes >= _FEWEST_BYTES
