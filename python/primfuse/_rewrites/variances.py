"""Has a variance hand its mean to the backward pass, which would otherwise read the whole input once more for it."""

import operator
from typing import Any

import torch
from torch import fx

from .._graphs.writer import Writer, example
from .._torch.partitioner import is_backward, is_recomputed
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like

_aten = torch.ops.aten
_WITH_MEAN: dict[object, object] = {
    _aten.var.correction: _aten.var_mean.correction,
    _aten.std.correction: _aten.std_mean.correction,
}


def keep_means_of_variances(joint: fx.GraphModule) -> None:
    """Rewrites each `var` and `std` of the forward pass whose mean the backward pass computes."""
    for variance in [node for node in joint.graph.nodes if node.target in _WITH_MEAN]:
        x = variance.all_input_nodes[0]
        if is_backward(variance) or is_recomputed(variance) or not is_plain_fake(example(x)) or not example(x).ndim:
            continue
        means = [user for user in x.users if user.target in (_aten.mean.dim, _aten.mean.default) and not user.kwargs]
        means = [mean for mean in means if is_backward(mean) and _reduced(mean) == _reduced(variance)]
        if means and example(x).is_floating_point():
            with on_fakes_like(example(x)):
                _share(joint, variance, means)


def _reduced(reduction: fx.Node) -> set[int]:
    rank = example(reduction.all_input_nodes[0]).ndim
    dims: Any = reduction.args[1] if len(reduction.args) > 1 else None
    return {dim % rank for dim in dims or range(rank)}


def _share(joint: fx.GraphModule, variance: fx.Node, means: list[fx.Node]) -> None:
    write = Writer(joint, variance)
    both = write(_WITH_MEAN[variance.target], *variance.args, **variance.kwargs)
    result, found = (write(operator.getitem, both, position) for position in range(2))
    for node in write.written:
        node.meta = variance.meta | {"val": example(node)}
    variance.replace_all_uses_with(result)
    joint.graph.erase_node(variance)
    for mean in means:
        shaped, write, dims = found, Writer(joint, mean), sorted(_reduced(mean))
        if example(found).ndim > example(mean).ndim:
            shaped = write(_aten.squeeze.dims, found, dims)
        for dim in dims if example(found).ndim < example(mean).ndim else ():
            shaped = write(_aten.unsqueeze.default, shaped, dim)
        for node in write.written:
            node.meta = mean.meta | {"val": example(node)}
        mean.replace_all_uses_with(shaped)
        joint.graph.erase_node(mean)
