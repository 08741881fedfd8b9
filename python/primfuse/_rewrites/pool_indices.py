"""The positions that a max pool saves for backward, in as few bits as will do. In 64 they outweigh its result."""

import math

import torch
from torch import fx

from .._graphs import dataflow
from .._graphs.writer import Writer, example
from .._torch.partitioner import is_recomputed
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like

_aten = torch.ops.aten

# The dimensions that each pools over. The positions are its last argument.
_GRADIENTS = {
    _aten.max_pool2d_with_indices_backward.default: 2,
    _aten.max_pool3d_with_indices_backward.default: 3,
    _aten.adaptive_max_pool2d_backward.default: 2,
    _aten.adaptive_max_pool3d_backward.default: 3,
}


def narrow_pool_indices(joint: fx.GraphModule) -> None:
    """Narrows and widens them on their way to backward. The split then saves the narrow ones."""
    for gradient in [node for node in joint.graph.nodes if node.target in _GRADIENTS]:
        _, image, *_, indices = gradient.args
        places = math.prod(example(image).shape[-_GRADIENTS[gradient.target] :])
        if not isinstance(places, int) or not is_plain_fake(example(indices)):
            continue
        narrow = next((own for own in (torch.int16, torch.int32) if places <= torch.iinfo(own).max), torch.int64)
        pool = dataflow.producer(dataflow.view_path(indices)[-1])
        if pool.op == "call_function" and not is_recomputed(pool):
            with on_fakes_like(example(indices)):
                wide = Writer(joint, gradient).to(Writer(joint, indices.next).to(indices, narrow), torch.int64)
            gradient.update_arg(len(gradient.args) - 1, wide)
