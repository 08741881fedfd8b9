"""PyTorch's split of a joint graph, and the marks on nodes that steer it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._functorch import partitioners
from torch._functorch.partitioners import get_default_op_list, min_cut_rematerialization_partition
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

# Elementwise ops that lack PyTorch's tag. The split would take them for library calls, and save their operands.
_UNTAGGED = """
    _prelu_kernel binary_cross_entropy_backward elu_backward floor_divide glu glu_backward hardshrink_backward
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward huber_loss huber_loss_backward leaky_relu
    leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish_backward mse_loss mse_loss_backward new_full
    new_ones ones_like smooth_l1_loss smooth_l1_loss_backward soft_margin_loss_backward softplus_backward
    softshrink_backward tril
"""
# A CPU reads the results of these sooner than it takes their logarithms again.
_UNTAGGED_ON_GPU = "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss"
# The split knows only the ops that Inductor's decompositions leave. These cost as little in a generated kernel.
_VIEWS = "_conj diagonal split_with_sizes transpose unbind unfold view_as_complex view_as_real"
_MOVES = """
    cat constant_pad_nd eye flip linspace pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d roll stack upsample_nearest1d
    upsample_nearest2d upsample_nearest3d
"""
# These share a kernel with their neighbours too, but are not to be repeated. Nor is a whole softmax: another kernel
# may sum in another order, and the gradient of a maximum looks for the very bits.
_FUSED = """
    _fused_rms_norm _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm native_group_norm
    native_layer_norm reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward _adaptive_avg_pool2d_backward
    _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool2d_backward
    avg_pool3d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward select_backward
    slice_backward _softmax_backward_data index_select linalg_vector_norm logsumexp
"""
# Each takes its norm's input second, and could compute that on the way.
_NORM_GRADIENTS = "_fused_rms_norm_backward native_group_norm_backward native_layer_norm_backward"
_CONSTANTS = "full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like"
# As in passes/src/refs/one_hot_scatters.rs, which makes comparisons of such a scatter into a constant.
_MOST_UPDATES_A_LINE = 4
_MOST_REPEATED_TAPS = 4
# So many ops on the way to backward weigh as much as PyTorch lets one.
_OPS_A_STEP = 8
# A tensor that is costly to save counts as so many steps further away, and so as about ten times its size.
_COSTLY_STEPS = 24
_COSTLY, _EARLY = "primfuse_costly_to_save", "primfuse_saved_early"
# From this distance on, backward does not depend on a node.
_NEVER_REACHED = 1000


def _packets(names: str) -> list[Any]:
    return [getattr(torch.ops.aten, name) for name in names.split()]


def _is_one_hot(node: fx.Node) -> bool:
    """Whether a node scatters so few elements into each line of a constant that it is as cheap as an elementwise op."""
    call: Any = node
    if _packet(call) not in (torch.ops.aten.scatter, torch.ops.aten.scatter_add):
        return False
    base, dim, index = call.args[:3]
    updates = (index.meta["val"].shape or (1,))[dim]
    return _packet(base) in _packets(_CONSTANTS) and isinstance(updates, int) and updates <= _MOST_UPDATES_A_LINE


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_short_filter(node: fx.Node) -> bool:
    """Whether a node is a depthwise convolution of so few taps that it takes less time than reading its result."""
    call: Any = node
    if call.target is not torch.ops.aten.convolution.default:
        return False
    _, weight, _, stride, _, _, is_transposed, _, groups = call.args
    results, inputs, *taps = weight.meta["val"].shape
    is_fixed = all(isinstance(size, int) for size in (results, inputs, groups, *taps))
    is_depthwise = is_fixed and (results, inputs) == (groups, 1) and not is_transposed
    return is_depthwise and math.prod(taps) <= _MOST_REPEATED_TAPS and all(step == 1 for step in stride)


def _may_repeat_input(node: fx.Node) -> bool:
    """Whether a node is the gradient of a norm whose input forward need not store, as it must a residual stream."""
    call: Any = node
    if _packet(call) not in _packets(_NORM_GRADIENTS):
        return False
    x = call.args[1]
    while _op_types().is_view(x) and len(x.all_input_nodes) == 1:
        x = x.args[0]
    return sum(not (is_backward(user) or _packet(user) is torch.ops.primfuse.normalized) for user in x.users) <= 1


class _OpTypes(partitioners.OpTypes):
    def is_recomputable(self, node: fx.Node) -> bool:
        return super().is_recomputable(node) or _is_one_hot(node) or _is_short_filter(node)

    def is_fusible(self, node: fx.Node) -> bool:
        return super().is_fusible(node) or _is_one_hot(node) or _is_short_filter(node) or _may_repeat_input(node)


@functools.cache
def _op_types(on_gpu: bool = False) -> Any:
    """`_rewrites/norms` defines the op of ours."""
    types = get_default_op_list()
    recomputable = OrderedSet([*_packets(_UNTAGGED + _VIEWS + _MOVES), torch.ops.primfuse.normalized])
    recomputable |= OrderedSet(_packets(_UNTAGGED_ON_GPU * on_gpu))
    return dataclasses.replace(
        _OpTypes(**vars(types)),
        view_ops=types.view_ops | OrderedSet(_packets(_VIEWS)),
        recomputable_ops=types.recomputable_ops | recomputable,
        fusible_ops=types.fusible_ops | recomputable | OrderedSet(_packets(_FUSED)),
    )


def _by_bytes(choose: Callable[..., Any], joint: fx.Graph, *args: Any, **kwargs: Any) -> Any:
    """Has `choose` weigh what it might save by its size, and little by its distance from backward.

    It counts a tenth more for each op on the way. A few views and conversions would then make it write a tensor that
    no kernel stores, rather than keep one that is in memory already. Nodes that are marked as costly weigh more, and
    those that are marked as early are saved in any case.
    """
    for node in joint.nodes:
        if getattr(node, "dist_from_bw", _NEVER_REACHED) < _NEVER_REACHED:
            steps = _COSTLY_STEPS if node.meta.get(_COSTLY) else 0
            node.dist_from_bw = 1 + (node.dist_from_bw - 1) / _OPS_A_STEP + steps
    chosen = choose(joint, *args, **kwargs)
    return [*chosen, *(node for node in joint.nodes if node.meta.get(_EARLY) and node not in chosen)]


def _with_repeatable_results(
    solve: Callable[..., Any], joint: fx.Graph, info: Any, options: Any, dont_ban: Any = None
) -> Any:
    """Lets `solve` repeat an elementwise result of the forward graph, which it takes for the operand of a library.

    A gradient that reads the operands of a last `sigmoid` anyway then need not read its result too.
    """
    output = joint.output_node()

    def only_meets_kernels(node: fx.Node) -> bool:
        users = [user for user in node.users if user is not output]
        return all(map(is_fusible, users)) and all(map(only_meets_kernels, filter(_op_types().is_view, users)))

    results = (node for node in output.all_input_nodes if info.is_required_fw(node) and "recompute" not in node.meta)
    elementwise = (node for node in results if torch.Tag.pointwise in getattr(node.target, "tags", ()))
    repeatable = OrderedSet(filter(only_meets_kernels, filter(is_recomputable, elementwise)))
    return solve(joint, info, options, repeatable | (dont_ban or OrderedSet()))


def min_cut_partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's own split, without its merging of repeated calls."""
    # A saved view is one more tensor for the host to make, and backward addresses its base for nothing.
    switches = torch._functorch.config.patch(cse=False, recompute_views=True)
    choose = functools.partial(_by_bytes, partitioners.choose_saved_values_set)
    on_gpu = any(getattr(node.meta.get("val"), "is_cuda", False) for node in joint.graph.find_nodes(op="placeholder"))
    op_types = functools.partial(_op_types, on_gpu)
    solve = functools.partial(_with_repeatable_results, partitioners.solve_min_cut)
    stand_ins = mock.patch.multiple(
        partitioners, get_default_op_list=op_types, choose_saved_values_set=choose, solve_min_cut=solve
    )
    with switches, stand_ins:
        return min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **settings)


def is_recomputable(node: fx.Node) -> bool:
    """Whether the split may repeat the node's op in the backward graph."""
    return bool(_op_types().is_recomputable(node))


def is_fusible(node: fx.Node) -> bool:
    """Whether the split takes the node's op for a part of a generated kernel."""
    return bool(_op_types().is_fusible(node))


def is_backward(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the backward pass."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_saved_with_version(node: fx.Node) -> bool:
    """Whether eager, if its backward pass reads this node, checks that it has not changed."""
    is_unchecked = node.meta.get("saved_tensor_with_no_vc_check", False) or is_recomputed(node)
    return not (is_unchecked or is_backward(node) or node.name.startswith("tangents"))


def is_recomputed(node: fx.Node) -> bool:
    """Whether the node is checkpointed, so that repeating it restores the state of the generator."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def mark_saved(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def mark_saved_early(node: fx.Node) -> None:
    """Has the forward graph compute a node of the backward pass, which must need no gradient."""
    node.meta[_EARLY] = True


def mark_costly_to_save(node: fx.Node) -> None:
    node.meta[_COSTLY] = True


def mark_recomputed(node: fx.Node) -> None:
    node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}
