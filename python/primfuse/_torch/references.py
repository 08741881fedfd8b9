"""Who else may still read a saved tensor."""

import functools
import sys
from typing import Any

import torch

from .modes import outside_tracing


def retains_graph() -> bool:
    """Whether the running backward pass keeps its saved tensors."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_only_in(inputs: list[Any], position: int) -> bool:
    """Whether nothing but the list refers to the tensor at `position`, or to its storage."""
    return _references(inputs, position) == _references_to_a_lone_tensor()


def _references(inputs: list[Any], position: int) -> tuple[int, ...]:
    storage = inputs[position].untyped_storage()
    in_python = sys.getrefcount(inputs[position]), sys.getrefcount(storage)
    return *in_python, inputs[position]._use_count(), torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _references_to_a_lone_tensor() -> tuple[int, ...]:
    with outside_tracing():
        lone = [torch.empty(1, device="cpu")]
    return _references(lone, 0)
