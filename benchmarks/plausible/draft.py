"""A program while it is written. Each line runs on meta tensors, so the next one knows its shapes."""

import bisect
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .program import Argument, Content, Program, Shape, elements, namespace

T = TypeVar("T")

MEGABYTES = {"cuda": (64, 224), "cpu": (4, 24)}
"""The size of the largest tensor."""
ON_CHIP_BYTES = 200_000
SECTOR_BYTES = 32


class Draft:
    """The running value is called `x`. No line may spell out a size that grows with the batch."""

    def __init__(self, rng: random.Random, dtype: torch.dtype, backward: bool) -> None:
        self.rng, self.dtype, self.backward = rng, dtype, backward
        self.steps: list[str] = []
        self.results = ["x"]
        self.one_pass = True
        self.updated: Shape | None = None
        self.has_grown = False
        self._arguments: list[Argument] = []
        self._lines: list[str] = []
        self._scope: dict[str, Any] = namespace()
        self._shapes: set[Shape] = set()
        self._neighbourhoods: list[Shape] = []

    @property
    def x(self) -> Tensor:
        return self._scope["x"]

    @property
    def shape(self) -> Shape:
        return tuple(self.x.shape)

    def pick(self, *choices: T) -> T:
        return self.rng.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def fresh(self, stem: str) -> str:
        return next(
            name for count in range(1, 99) if (name := f"{stem}{count if count > 1 else ''}") not in self._scope
        )

    def argument(
        self, stem: str, shape: Sequence[int], content: Content = "normal", bound: int = 0, channels_last: bool = False
    ) -> str:
        dtype = {"normal": self.dtype, "mask": torch.bool}.get(content, torch.int64)
        argument = Argument(self.fresh(stem), tuple(shape), dtype, content, bound, channels_last)
        value = torch.empty(argument.shape, dtype=dtype, device="meta")
        if channels_last:
            value = value.movedim(1, -1).contiguous().movedim(-1, 1)
        self._arguments.append(argument)
        self._scope[argument.name] = value
        self._shapes.add(argument.shape)
        return argument.name

    def like_x(self, stem: str) -> str:
        channels_last = self.x.dim() > 3 and self.x.stride(1) == 1
        return self.argument(stem, self.shape, channels_last=channels_last)

    def write(self, *lines: str) -> None:
        for line in lines:
            exec(line, self._scope)
            self._lines.append(line)
            self._shapes.update(tuple(value.shape) for value in self._scope.values() if isinstance(value, Tensor))

    def try_step(self, step: Callable[["Draft"], None]) -> bool:
        """Whether the step suited the running value."""
        before = len(self._lines), self.results
        step(self)
        taken = (len(self._lines), self.results) != before
        if taken:
            self.steps.append(step.__name__)
        return taken

    def combines(self, axes: Sequence[int] = ()) -> None:
        """Notes a step that combines elements. It needs all of `axes` before it can write any of them."""
        axes = [axis % self.x.dim() for axis in axes]
        is_dense = any(self.x.stride(axis) == 1 and self.shape[axis] > 1 for axis in axes)
        width = self.dtype.itemsize if is_dense else SECTOR_BYTES
        self._neighbourhoods.append((width, *(self.shape[axis] for axis in axes)))

    def finish(self, device: str) -> Program:
        low, high = MEGABYTES[device]
        budget = 2**20 * low * (high / low) ** self.rng.random() / self.dtype.itemsize
        batch = bisect.bisect(range(2**27), budget, key=lambda n: max(elements(shape, n) for shape in self._shapes))
        if self.chance(0.6):
            unit = 2 ** max(batch.bit_length() - 3, 0)
            batch = batch // unit * unit
        batch = max(batch, 2)

        header = f"def program({', '.join(argument.name for argument in self._arguments)}):"
        ending = [f"return {', '.join(self.results)}"] if self.results else []
        held = [elements(shape, batch) for shape in self._neighbourhoods]
        return Program(
            source="\n    ".join([header, *self._lines, *ending]) + "\n",
            arguments=tuple(self._arguments),
            batch=batch,
            steps=tuple(self.steps),
            backward=self.backward,
            one_pass=self.one_pass and len(held) <= 1 and sum(held) <= ON_CHIP_BYTES,
            updated_bytes=self.updated and elements(self.updated, batch) * self.dtype.itemsize,
        )
