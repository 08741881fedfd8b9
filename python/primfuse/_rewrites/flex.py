"""Writes `flex_attention` and its backward op out, as products, pointwise ops and reductions that fusion joins again.

This happens after the split into forward and backward, so nothing of the scores' size is saved.
"""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import _primfuse
from .._errors import FallbackWarning, UnsupportedError
from .._graphs.writer import Writer, erase_unused, example
from .._torch.flex import FlexCall, Gradients, flex_call, flex_nodes, take_idle_lists
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like
from .flex_mods import Inliner
from .flex_ops import BLOCK_LEVELS, CONTRACT

_aten = torch.ops.aten
_LN2 = math.log(2)
# The levels of blocks.
_HIDDEN, _FULL = 0, 2


def drop_idle_block_lists(graph: fx.Graph) -> None:
    """Keeps the lists of blocks that nothing will read from being computed, and from being saved for backward."""
    for node in flex_nodes(graph):
        erase_unused(take_idle_lists(node))


def write_out_flex(module: fx.GraphModule, strict: bool) -> None:
    """Replaces each call. One that cannot be written out stays with a warning, or is an error if `strict`."""
    for node in flex_nodes(module.graph):
        call, write = flex_call(node), Writer(module, node)
        try:
            with on_fakes_like(example(call.query)):
                attention = _Attention(write, call)
                results = attention.backward(call.gradients) if call.gradients else attention.forward()
                replacements = _replacements(write, node, results)
        except RuntimeError as failure:
            message = f"primfuse left flex_attention to PyTorch, which stores all the scores: {failure}"
            if strict:
                raise UnsupportedError(message) from failure
            warnings.warn(message, FallbackWarning, stacklevel=2)
            replacements = {}
        for item, replacement in replacements.items():
            item.replace_all_uses_with(replacement)
        erase_unused([*write.written, *replacements, *node.users, node])


def _replacements(write: Writer, container: fx.Node, results: Sequence[Any]) -> dict[fx.Node, fx.Node]:
    """What stands for each item that is taken from `container`. A result of None stands for zeros."""
    found: dict[fx.Node, fx.Node] = {}
    for item in container.users:
        if item.target is not operator.getitem:
            raise UnsupportedError("its results are used as a whole")
        result = results[item.args[1]]  # type: ignore[index]
        if isinstance(result, list):
            found |= _replacements(write, item, result)
        elif item.users and isinstance(model := example(item), torch.Tensor):
            result = result or write(_aten.zeros.default, list(model.shape), dtype=model.dtype, device=model.device)
            found[item] = write.like(result, model)
    return found


class _Attention:
    """What forward and backward share."""

    def __init__(self, write: Writer, call: FlexCall) -> None:
        self.write, self.call = write, call
        query, key = example(call.query), example(call.key)
        if not is_plain_fake(query) or not query.is_floating_point():
            raise UnsupportedError(f"its queries are {query.dtype}")
        self.dtype, self.working = query.dtype, torch.promote_types(query.dtype, torch.float32)
        self.shape = [*query.shape[:3], key.shape[2]]
        self.mods = Inliner(write, self.shape, query)
        # Keys of 8 bits fit in any query's dtype.
        factors = self.dtype if key.dtype == self.dtype or key.element_size() == 1 else self.working
        self.levels = self._levels()
        self.key = self._unless_hidden(self._for_each_head(write.to(call.key, factors)))
        self.value = self._unless_hidden(self._for_each_head(write.to(call.value, self.dtype)))
        products = write(CONTRACT, write.to(call.query, factors), self._transposed(self.key))
        self.raw_scores = write(_aten.mul.Tensor, products, call.scale)
        self.mods.visible = self._visible()
        self.scores = self.mods.scores(self._function(call.score_mod), self.raw_scores, call.score_captures)

    def forward(self) -> list[fx.Node]:
        """The result, and each row's log-sum-exp and maximum, both to base 2."""
        write = self.write
        top, weights, total, log_sum = self._softmax()
        share = self._zero_where(write(_aten.eq.Scalar, top, -math.inf), write(_aten.reciprocal.default, total))
        mixed = write(CONTRACT, write.to(weights, self.dtype), self.value)
        rows = (write(_aten.div.Tensor, write(_aten.squeeze.dim, row, -1), _LN2) for row in (log_sum, top))
        return [write(_aten.mul.Tensor, mixed, share), *rows]

    def backward(self, given: Gradients) -> list[Any]:
        """The gradients of the query, the key and the value, and a list of those of the captures."""
        write, call = self.write, self.call
        if self.working == torch.float64:
            # Tracing takes the saved one for float32.
            log_sum = self._softmax()[-1]
        else:
            log_sum = write(_aten.mul.Tensor, write(_aten.unsqueeze.default, given.log_sum, -1), _LN2)
        weights = self.mods.where_visible(self._exponentials(self.scores, log_sum), 0.0)

        of_result = given.of_result or write(_aten.zeros_like.default, given.result)
        terms = write(_aten.mul.Tensor, write.to(of_result, self.working), write.to(given.result, self.working))
        delta = write(_aten.sum.dim_IntList, terms, [-1], True)
        if given.of_log_sum is not None:
            of_log_sum = write.to(write(_aten.unsqueeze.default, given.of_log_sum, -1), self.working)
            delta = write(_aten.sub.Tensor, delta, write(_aten.div.Tensor, of_log_sum, _LN2))
        of_weights = write(CONTRACT, of_result, self._transposed(self.value))
        gradient = write(_aten.mul.Tensor, weights, write(_aten.sub.Tensor, of_weights, delta))
        joint = self._function(given.joint)
        of_scores, of_captures = self.mods.gradients(joint, self.raw_scores, gradient, call.score_captures)

        of_value = write(CONTRACT, self._transposed(write.to(weights, self.dtype)), of_result)
        of_value = self._summed_over_heads(of_value, call.value)
        if of_scores is None:
            return [None, None, of_value, of_captures]
        of_scores = write.to(of_scores, self.dtype)
        of_query = write(CONTRACT, of_scores, write.to(self.key, self.dtype))
        of_key = self._summed_over_heads(write(CONTRACT, self._transposed(of_scores), call.query), call.key)
        return [*(write(_aten.mul.Tensor, own, call.scale) for own in (of_query, of_key)), of_value, of_captures]

    def _softmax(self) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node]:
        """Each row's maximum, the exponentials below it, their sum, and the log-sum-exp."""
        write, scores = self.write, self.mods.where_visible(self.scores, -math.inf)
        top = write(_aten.amax.default, scores, [-1], True)
        weights = self._exponentials(scores, top)
        total = write(_aten.sum.dim_IntList, weights, [-1], True)
        return top, weights, total, write(_aten.add.Tensor, top, write(_aten.log.default, total))

    def _exponentials(self, scores: fx.Node, shift: fx.Node) -> fx.Node:
        """`exp(scores - shift)`, and zeros in a row that is all hidden."""
        shift = self._zero_where(self.write(_aten.eq.Scalar, shift, -math.inf), shift)
        return self.mods.apply("exp", self.write(_aten.sub.Tensor, scores, shift))

    def _zero_where(self, condition: fx.Node, x: fx.Node) -> fx.Node:
        return self.write(_aten.where.self, condition, self.mods.number(0.0, self.working), x)

    def _levels(self) -> fx.Node | None:
        lists, block_size, _ = self.call.block_mask
        counts = [self._with_rank(count, 3) for count, _ in lists]
        indices = [self._with_rank(named, 4) for _, named in lists]
        return self.write(BLOCK_LEVELS, counts, indices, self.shape, list(block_size)) if lists else None

    def _visible(self) -> fx.Node | None:
        write, (lists, _, mask_mod) = self.write, self.call.block_mask
        visible = self.mods.mask(self._function(mask_mod), self.call.mask_captures)
        if self.levels is None:
            is_true = [node.target for node in visible.all_input_nodes] == [_aten.new_ones.default]
            return None if is_true and visible.target is _aten.view.default else visible
        if len(lists) == _FULL:
            visible = write(_aten.bitwise_or.Tensor, write(_aten.eq.Scalar, self.levels, _FULL), visible)
        return write(_aten.bitwise_and.Tensor, write(_aten.ne.Scalar, self.levels, _HIDDEN), visible)

    def _unless_hidden(self, x: fx.Node) -> fx.Node:
        """A few queries have no tiles to pass over, so their keys and values are read under the block mask."""
        write, queries, (_, (height, _), _) = self.write, self.shape[2], self.call.block_mask
        is_few = isinstance(queries, int) and queries > 0 and _primfuse.has_few_queries(queries, 1)
        is_few = is_few and queries <= (height if isinstance(height, int) else 1)
        if self.levels is None or not is_few or self.call.gradients:
            return x
        levels = self._transposed(write(_aten.slice.Tensor, self.levels, 2, 0, 1))
        zero = self.mods.number(0.0, example(x).dtype)
        return write(_aten.where.self, write(_aten.ne.Scalar, levels, _HIDDEN), x, zero)

    def _for_each_head(self, x: fx.Node) -> fx.Node:
        """Keys or values, repeated for the queries' batch and heads."""
        write, (batch, heads), (own_batch, own_heads, *tail) = self.write, self.shape[:2], example(x).shape
        if own_heads == heads:
            return x if own_batch == batch else write(_aten.expand.default, x, [batch, heads, *tail])
        grouped = [batch, own_heads, heads // own_heads, *tail]
        repeated = write(_aten.expand.default, write(_aten.unsqueeze.default, x, 2), grouped)
        repeated = write(_aten.clone.default, repeated, memory_format=torch.contiguous_format)
        return write(_aten.view.default, repeated, [batch, heads, *tail])

    def _summed_over_heads(self, gradient: fx.Node, x: fx.Node) -> fx.Node:
        """The gradient of `x`, from that of `_for_each_head(x)`."""
        write, (batch, heads), (own_batch, own_heads, *tail) = self.write, self.shape[:2], example(x).shape
        dims = [dim for dim, is_shared in ((0, own_batch != batch), (2, own_heads != heads)) if is_shared]
        if not dims:
            return gradient
        grouped = write(_aten.view.default, gradient, [batch, own_heads, heads // own_heads, *tail])
        return write(_aten.squeeze.dim, write(_aten.sum.dim_IntList, grouped, dims, True), 2)

    def _with_rank(self, x: fx.Node, rank: int) -> fx.Node:
        for _ in range(rank - example(x).dim()):
            x = self.write(_aten.unsqueeze.default, x, 0)
        return x

    def _transposed(self, x: fx.Node) -> fx.Node:
        return self.write(_aten.transpose.int, x, -2, -1)

    def _function(self, getter: fx.Node) -> Any:
        return operator.attrgetter(str(getter.target))(self.write.module)
