"""A generated program: its source, and the tensors that it is called with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]
Content = Literal["normal", "mask", "indices", "distinct indices"]

BATCH = 100_003
"""Stands for the batch size, which is chosen last. It is a prime, so a size that it divides grows with the batch."""


def at_batch(shape: Shape, batch: int) -> Shape:
    """A stencil may have padded the batch by one at each end."""
    parts = (divmod(size, BATCH) for size in shape)
    return tuple(times * (batch if rest in (0, 2) else BATCH) + rest for times, rest in parts)


def namespace() -> dict[str, Any]:
    """The globals of a program."""
    return {"torch": torch, "F": F}


@dataclass(frozen=True)
class Argument:
    name: str
    shape: Shape
    dtype: torch.dtype
    content: Content = "normal"
    bound: int = 0
    """What indices stay below."""
    channels_last: bool = False

    def expression(self, batch: int) -> str:
        shape, (bound,) = at_batch(self.shape, batch), at_batch((self.bound,), batch)
        match self.content:
            case "mask":
                return f"torch.rand({shape}, device=device) < 0.1"
            case "indices":
                return f"torch.randint({bound}, {shape}, device=device)"
            case "distinct indices":
                return f"torch.randperm({bound}, device=device)[:{shape[0]}].clone()"
        if self.channels_last:
            stored = (shape[0], *shape[2:], shape[1])
            return f"torch.randn({stored}, dtype={self.dtype}, device=device).movedim(-1, 1)"
        return f"torch.randn({shape}, dtype={self.dtype}, device=device)"

    def make(self, batch: int, device: str) -> Tensor:
        return eval(self.expression(batch), {**namespace(), "device": device})


@dataclass(frozen=True)
class Program:
    source: str
    arguments: tuple[Argument, ...]
    batch: int
    steps: tuple[str, ...]
    """Its family, and the kind of each step."""
    backward: bool
    one_pass: bool
    """Whether reading each input once and writing each result once could be all that it costs."""
    updated_bytes: int | None
    """If it updates its first argument in place, how much of it."""

    def function(self) -> Callable[..., Any]:
        scope = namespace()
        exec(self.source, scope)
        return scope["program"]

    def inputs(self, device: str) -> tuple[Tensor, ...]:
        return tuple(argument.make(self.batch, device) for argument in self.arguments)

    def update_floor(self) -> int | None:
        """The bytes that it has to move, if it is an update."""
        if self.updated_bytes is None:
            return None
        return 2 * self.updated_bytes + sum(
            elements(a.shape, self.batch) * a.dtype.itemsize for a in self.arguments[1:]
        )

    def title(self) -> str:
        first = self.arguments[0]
        shape = "x".join(map(str, at_batch(first.shape, self.batch)))
        dtype = str(next(a.dtype for a in self.arguments if a.dtype.is_floating_point)).removeprefix("torch.")
        traits = ["channels-last"] * first.channels_last + ["gradients"] * self.backward
        return f"{' '.join([shape, dtype, *traits])}: {' '.join(self.steps)}"

    def script(self, device: str) -> str:
        """Python that makes the arguments and defines the function."""
        lines = [f"# {self.title()}{'; one pass' * self.one_pass}", f"device = {device!r}"]
        lines += [f"{argument.name} = {argument.expression(self.batch)}" for argument in self.arguments]
        return "\n".join([*lines, "", self.source])


def elements(shape: Shape, batch: int) -> int:
    return math.prod(at_batch(shape, batch))
