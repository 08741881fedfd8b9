"""Gradients that take their op's input only for its shape and layout. The split would save all of it for them."""

from typing import Any

import torch
from torch import fx

from .._graphs.writer import Writer, example
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like

_aten = torch.ops.aten

# Each takes the incoming gradient and then the image.
_NAMES = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
"""
_GRADIENTS = {getattr(_aten, f"{name}_backward").default for name in _NAMES.split()}


def replace_unread_images(joint: fx.GraphModule) -> None:
    """Gives each such gradient an empty tensor that backward makes, and that generated code never allocates."""
    for gradient in [node for node in joint.graph.nodes if node.target in _GRADIENTS]:
        arguments: Any = gradient.args
        incoming, image = arguments[:2]
        if image.op == "placeholder" or not is_plain_fake(model := example(image)):
            continue
        with on_fakes_like(model):
            before = Writer(joint, image.next)
            shape = _numbers(before, _aten.sym_size.int, image, model.shape)
            strides = _numbers(before, _aten.sym_stride.int, image, model.stride())
            empty = Writer(joint, gradient)(_aten.new_empty_strided.default, incoming, shape, strides)
        gradient.update_arg(1, empty)


def _numbers(write: Writer, query: Any, image: fx.Node, values: Any) -> list[int | fx.Node]:
    return [value if isinstance(value, int) else write(query, image, dim) for dim, value in enumerate(values)]
