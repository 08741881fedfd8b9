"""Letting a backward graph overwrite the saved tensors that its forward graph made, and that nothing else can reach.

Reference counts alone prove nothing: a tensor may borrow its memory from NumPy or a file, and a hook on saved tensors
may hand back any tensor at all. So the forward graph marks the storages that it allocated for backward alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._graphs import dataflow
from .._rewrites.partition import visible_results
from .._torch.operators import operator_name
from .._torch.references import is_only_in, retains_graph
from .._torch.tensors import is_addressable, is_plain_fake
from . import Run

# Smaller tensors do not repay the checks on every call.
_FEWEST_BYTES = 1 << 20
_MARK = "_made_for_primfuse_backward"


def private_results(forward: fx.GraphModule) -> list[int]:
    """The positions of the saved tensors that the graph allocates, and that share no memory with what a user gets."""
    results, visible = dataflow.results(forward), visible_results(forward)
    shown = {dataflow.storage(result) for result in results[:visible]}

    def is_private(result: object) -> bool:
        if not isinstance(result, fx.Node) or not is_plain_fake(result.meta.get("val")):
            return False
        count, width = result.meta["val"].numel(), result.meta["val"].element_size()
        may_be_large = not isinstance(count, int) or count * width >= _FEWEST_BYTES
        return may_be_large and dataflow.storage(result) not in shown and _allocates(dataflow.view_path(result)[-1])

    return [position for position in range(visible, len(results)) if is_private(results[position])]


def _allocates(node: fx.Node) -> bool:
    """An op of the user's may return memory that it has borrowed or cached."""
    return (operator_name(dataflow.producer(node).target) or "").startswith(("aten.", "torch_prims."))


class _Mark:
    """Stands on the storage of one saved tensor, in every call until backward has found no use for it."""

    is_wanted = True


def marking(run: Run, positions: Sequence[int]) -> Run:
    """`run`, which also marks the results at these positions."""
    marks = [(position, _Mark()) for position in positions]

    def run_and_mark(inputs: list[Any]) -> Any:
        results = run(inputs)
        for position, mark in marks:
            if mark.is_wanted:
                setattr(results[position].untyped_storage(), _MARK, mark)
        return results

    return run_and_mark


class Donor:
    """Runs a graph that overwrites some of the large inputs which it could have at its first call.

    Whenever it cannot have one of those, as under `retain_graph=True`, it runs the graph that overwrites nothing.
    """

    def __init__(self, keeping: Run, overwriting: Callable[[list[int], list[Any]], tuple[Run, list[int]]]) -> None:
        self._keeping = keeping
        self._load_overwriting = overwriting
        self._choice: tuple[Run, list[int]] | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._choice is None:
            if retains_graph():
                return self._keeping(inputs)
            self._choice = self._choose(inputs)
        overwriting, overwritten = self._choice
        return (overwriting if all(_is_spare(inputs, at) for at in overwritten) else self._keeping)(inputs)

    def _choose(self, inputs: list[Any]) -> tuple[Run, list[int]]:
        large = [at for at in range(len(inputs)) if _is_large(inputs[at])]
        spare = [at for at in large if _is_spare(inputs, at)]
        run, overwritten = self._load_overwriting(spare, inputs) if spare else (self._keeping, [])
        for at in set(large).difference(overwritten):
            if mark := getattr(inputs[at].untyped_storage(), _MARK, None):
                mark.is_wanted = False
        return run, overwritten


def _is_large(value: object) -> bool:
    return type(value) is torch.Tensor and is_addressable(value) and value.nbytes >= _FEWEST_BYTES


def _is_spare(inputs: list[Any], position: int) -> bool:
    return _is_ours(inputs[position]) and is_only_in(inputs, position)


def _is_ours(tensor: torch.Tensor) -> bool:
    """A storage stops being resizable once it is lent to NumPy or moved to shared memory."""
    storage = tensor.untyped_storage()
    return hasattr(storage, _MARK) and storage.resizable() and (tensor.is_cuda or not storage.is_shared())
