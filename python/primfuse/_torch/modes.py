"""The modes that ops run in: outside a trace in progress, or as inside an autograd function."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Runs ops on real tensors, unseen by any trace in progress."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def as_in_autograd_function() -> Iterator[None]:
    """Runs ops as AOTAutograd's wrapper has a forward graph run them."""
    with torch.no_grad(), torch._C._DisableAutocast(), _force_original_view_tracking(True):
        yield


def only_pure_ops() -> contextlib.AbstractContextManager[object]:
    """Raises a `ValueError` at an op that might give another result when run again."""
    return _PureOps()  # type: ignore[no-untyped-call]


class _PureOps(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise ValueError(f"{op} is not pure")
        return op(*args, **(kwargs or {}))
