"""Which of PyTorch's own decompositions AOTAutograd applies before primfuse sees a graph.

Tracing a decomposition costs milliseconds, so the table holds only the long tail: ops that have no ref in Rust, and
whose decomposition consists of ops that do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _primfuse
from .._torch.operators import stock_decompositions
from .._torch.quantization import quantization_kernels
from .._torch.spelling import NAMES
from .._torch.symbolic import hint_of
from .._torch.trees import tree_flatten
from . import margin_losses
from .layouts import keeping_layout
from .padding import padded_addmm, padded_mm

_aten = torch.ops.aten
_MEAN = 1
# The split may have backward repeat so short a sum, perhaps in another order.
_LONGEST_REPEATED_SUM = 4

_LONG_TAIL = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _chunk_cat _fused_dropout
    _prelu_kernel_backward _unsafe_masked_index _unsafe_masked_index_put_accumulate _weight_norm_interface addmv addr
    affine_grid_generator batch_norm_backward block_diag channel_shuffle cudnn_batch_norm
    cudnn_batch_norm_backward diag_embed dist im2col isin linalg_cross logit_backward
    mvlgamma renorm rot90 rrelu_with_noise_backward
    trace tril_indices triu_indices
"""

# The split into forward and backward saves whatever a whole op reads or writes. With these ops in pieces, it saves a
# few numbers a row for a cross-entropy loss, and not the log-probabilities.
# It never recomputes through the `detach` with which autograd keeps a result, but does through the alias it becomes.
_OPENED_FOR_TRAINING = "_log_softmax _log_softmax_backward_data detach"


def long_tail() -> dict[Any, Callable[..., Any]]:
    """The decompositions of the ops that have no ref."""
    return stock_decompositions(_LONG_TAIL) | margin_losses.definitions()


def eager_takes(op: Any, args: Sequence[object]) -> bool:
    """False if eager has no kernel for the dtypes of these tensors."""
    tensors = [arg for arg in tree_flatten(args)[0] if isinstance(arg, torch.Tensor)]
    dtypes = [NAMES.get(tensor.dtype, "") for tensor in tensors]
    return _primfuse.eager_takes(op.overloadpacket.__name__, dtypes, any(tensor.is_cuda for tensor in tensors))


def _unless_refused(op: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An op that stays whole runs in PyTorch, which raises its own error."""
    return decomposition(*args, **kwargs) if eager_takes(op, args) else NotImplemented


def decomposition_table(training: bool) -> dict[Any, Callable[..., Any]]:
    """The decompositions for a graph that will be differentiated, or for one that will not."""
    return _aten_table(training) | quantization_kernels()


@functools.cache
def _aten_table(training: bool) -> dict[Any, Callable[..., Any]]:
    decompositions: dict[Any, Callable[..., Any]]
    decompositions = {op: functools.partial(_unless_refused, op, rule) for op, rule in long_tail().items()}
    decompositions |= stock_decompositions(_OPENED_FOR_TRAINING if training else "")
    decompositions |= {_aten.mm.default: padded_mm, _aten.addmm.default: padded_addmm}
    if training:
        for op in (_aten.nll_loss_backward.default, _aten.nll_loss2d_backward.default):
            decompositions[op] = functools.partial(_reading_less, op)
        decompositions[_aten._softmax.default] = _softmax_in_pieces
    return {op: keeping_layout(op, decomposition) for op, decomposition in decompositions.items()}


def _softmax_in_pieces(scores: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """A softmax of which backward can keep each row's maximum and sum, and from those get the very same bits again.

    One of 16 bits stays whole: it is no larger than its scores, and its ref may approximate.
    """
    widens = half_to_float and scores.is_cuda and scores.dtype == torch.float16
    is_wide = scores.dtype in (torch.float32, torch.float64) and not half_to_float
    if not (widens or is_wide) or not all(hint_of(extent) for extent in scores.shape or [0]):
        return NotImplemented
    if (hint_of(scores.shape[dim]) or 0) <= _LONGEST_REPEATED_SUM:
        return NotImplemented
    scores = (scores.float() if widens else scores).contiguous()
    weights = (scores - scores.amax(dim, keepdim=True)).exp()
    total = weights.sum(dim, keepdim=True)
    # As eager's kernels round.
    return weights / total if scores.is_cuda else weights * total.reciprocal()


def _reading_less(
    op: Any,
    gradient: torch.Tensor,
    scores: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> Any:
    """The gradient of `nll_loss` again, with a zero for each operand whose elements it does not read.

    The split into forward and backward would save those too, and the scores are as large as anything in a model.
    """
    dims = zip(scores.shape, scores.stride(), strict=True)
    scores_are_one_number = all(hint_of(extent) == 1 or hint_of(stride) == 0 for extent, stride in dims)
    if scores_are_one_number:
        return NotImplemented
    zero = gradient.new_zeros(())
    divisor = total_weight if reduction == _MEAN else zero
    return op(gradient, zero.expand(scores.shape), target, weight, reduction, ignore_index, divisor)
