"""What a backward pass needs of a reduction's input once its result is known.

The gradient of `amax` is shared among the elements that equal it. Forward counts those while it looks for the extremum,
so backward reads the input once. But no tensor of the input's size is worth saving if a row is too long to stay on
chip, since forward would have to read the input again to make it.
"""

import math

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import example
from .._torch.partitioner import is_backward, is_recomputed, mark_costly_to_save, mark_saved_early
from .._torch.symbolic import hint_of
from .._torch.tensors import is_plain_fake

_aten = torch.ops.aten
_EXTREMA = (_aten.amax.default, _aten.amin.default)
_REDUCTIONS = (*_EXTREMA, _aten.logsumexp.default)
_SUMS = (_aten.sum.dim_IntList, _aten.sum.default)
_LONGEST_HELD_ROW = 16384
# The count of a shorter row takes much of the memory that its input does.
_SHORTEST_COUNTED_ROW = 16


def spare_second_passes(joint: fx.Graph) -> None:
    for reduction in [node for node in joint.nodes if node.target in _REDUCTIONS]:
        x = reduction.all_input_nodes[0]
        if is_backward(reduction) or is_recomputed(reduction) or not is_plain_fake(example(x)):
            continue
        length = _elements(x) / max(_elements(reduction), 1)
        for meeting in [user for user in x.users if is_backward(user) and _reads(user, reduction)]:
            if meeting.target is _aten.eq.Tensor and reduction.target in _EXTREMA and length >= _SHORTEST_COUNTED_ROW:
                for count in [user for user in meeting.users if user.target in _SUMS]:
                    mark_saved_early(count)
            if length > _LONGEST_HELD_ROW:
                for node in (meeting, *(user for user in meeting.users if user.target is _aten.exp.default)):
                    mark_costly_to_save(node)


def _elements(node: fx.Node) -> int:
    return math.prod(hint_of(size) or 0 for size in example(node).shape)


def _reads(node: fx.Node, base: fx.Node) -> bool:
    return any(dataflow.view_path(read)[-1] is base for read in node.all_input_nodes if dataflow.storages(read))
