"""What a program cannot see of aliasing: PyTorch's ties between views, and updates that happen outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from .._errors import OverlapError
from .._graphs import dataflow
from .._rewrites.partition import visible_results
from .._torch.operators import writes_argument
from .._torch.tensors import has_memory, is_addressable, is_plain_fake, shares_storage
from . import Run


class _Tie(NamedTuple):
    """A result that shares memory with an input, or with another result."""

    positions: list[int]
    base: int
    base_is_input: bool
    is_detached: bool


@dataclass
class Aliasing:
    """A program returns bare views, and one object for two results that lie alike in memory.

    Autograd needs more: each view must be an object of its own, and share its base's version.
    """

    ties: list[_Tie]
    updated_inputs: list[int]
    """The inputs that must not overlap any other, if the program does not check that itself."""

    @classmethod
    def of(cls, module: fx.GraphModule, role: str, updated_afterwards: Sequence[int], is_whole: bool) -> "Aliasing":
        """`updated_afterwards` are the inputs that AOTAutograd updates from the results.

        `is_whole` says that one program runs the graph, and so sees all its inputs at once.
        """
        if role == "backward":
            return cls([], [])
        inputs = module.graph.find_nodes(op="placeholder")
        written = {target for node in module.graph.nodes for target in writes_argument(node)}
        updated = [*updated_afterwards, *(position for position, node in enumerate(inputs) if node in written)]
        sees_all = is_whole and all(is_addressable(node.meta["val"]) for node in inputs if dataflow.storages(node))
        return cls(_ties(module, role), [] if sees_all and not updated_afterwards else updated)

    def wrap(self, run: Run) -> Run:
        ties, updated = self.ties, self.updated_inputs
        bases = [tie.base for tie in ties if tie.base_is_input]

        def run_and_tie(inputs: list[Any]) -> Any:
            if updated:
                _refuse_overlap(inputs, updated)
            kept = {position: inputs[position] for position in bases}
            results = list(run(inputs))
            for positions, at, base_is_input, is_detached in ties:
                base, view = kept[at] if base_is_input else results[at], results[positions[0]]
                if shares_storage(view, base):
                    view = base.as_strided(view.shape, view.stride(), view.storage_offset())
                    view = view.detach() if is_detached else view
                    for position in positions:
                        results[position] = view
            return results

        return run_and_tie if ties or updated else run


def _ties(module: fx.GraphModule, role: str) -> list[_Tie]:
    inputs = {node: position for position, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    positions: dict[fx.Node, list[int]] = {}
    for position, result in enumerate(dataflow.results(module)[: visible_results(module)]):
        if isinstance(result, fx.Node) and is_plain_fake(result.meta.get("val")):
            positions.setdefault(result, []).append(position)
    ties, first_views = [], dict[fx.Node, fx.Node]()
    for result in positions:
        path = dataflow.view_path(result)
        owner = path[-1]
        base = owner if owner in inputs or owner in positions else first_views.setdefault(owner, result)
        if base is result or base.meta["val"].dtype != result.meta["val"].dtype or not is_addressable(base.meta["val"]):
            continue
        # Inside an autograd function, a view could not be updated later.
        is_detached = role == "forward" or base is not owner or any(map(_detaches, path[:-1]))
        at = inputs[base] if base in inputs else positions[base][0]
        ties.append(_Tie(positions[result], at, base in inputs, is_detached))
    return ties


def _detaches(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.detach.default


def _refuse_overlap(inputs: Sequence[object], updated: Sequence[int]) -> None:
    spans = [span(value) for value in inputs]
    for written in updated:
        if any(overlap(spans[written], other) for position, other in enumerate(spans) if position != written):
            raise OverlapError(f"input {written} is updated, and shares memory with another")


def span(value: object) -> range:
    """The addresses from a tensor's first element to its last. Empty for anything else."""
    if not isinstance(value, torch.Tensor) or not has_memory(value) or not value.numel():
        return range(0)
    elements = 1 + sum((extent - 1) * stride for extent, stride in zip(value.shape, value.stride(), strict=True))
    return range(value.data_ptr(), value.data_ptr() + elements * value.element_size())


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
