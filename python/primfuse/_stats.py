"""Counts of what primfuse has done in this process."""

from dataclasses import dataclass

from . import _primfuse


@dataclass(frozen=True)
class Stats:
    """Counts since the process began, or since `reset_stats`."""

    kernels_compiled: int
    """Kernels that went through code generation."""
    kernels_launched: int
    """Launches on a GPU, and parallel regions on the CPU."""
    cache_hits: int
    """Kernels that a program needed and found in memory or on disk."""
    fallback_ops: dict[str, int]
    """How often PyTorch or a library ran each operator, such as `aten.mm`."""


def stats() -> Stats:
    """The counts so far."""
    return Stats(*_primfuse.stats())


def reset_stats() -> None:
    """Sets every count to zero. Compiled kernels stay cached."""
    _primfuse.reset_stats()
