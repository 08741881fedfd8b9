"""A call of `flex_attention`, and what it means in eager's own steps."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from harness import check, relocate


class Mixing(torch.autograd.Function):
    """From scores and values to the result and the log-sum-exp. It rounds where eager's two ops do."""

    @staticmethod
    def forward(ctx, scores, values):
        log_sum = scores.logsumexp(-1, keepdim=True)
        is_hidden = log_sum == -math.inf
        result = scores.softmax(-1).masked_fill(is_hidden, 0).to(values.dtype) @ values
        ctx.save_for_backward((scores - log_sum).exp().masked_fill(is_hidden, 0), values, result)
        return result, log_sum[..., 0]

    @staticmethod
    def backward(ctx, of_result, of_log_sum):
        weights, values, result = ctx.saved_tensors
        wide = of_result.to(weights.dtype)
        delta = (wide * result).sum(-1, keepdim=True) - of_log_sum[..., None]
        return weights * (wide @ values.to(wide.dtype).mT - delta), weights.to(values.dtype).mT @ of_result


@dataclass
class Case:
    """Both functions also take the `captures`, and must work on positions that broadcast as well as on single ones."""

    score: Callable | None = None
    mask: Callable | None = None
    captures: Callable = tuple
    dtype: torch.dtype = torch.bfloat16
    batches: tuple[int, int] = (1, 1)
    heads: tuple[int, int] = (2, 2)
    lengths: tuple[int, int] = (37, 70)
    widths: tuple[int, int] = (16, 16)
    block: int | tuple[int, int] = 64
    masks_each_head: bool = False
    trains: bool = True
    log_sum: bool = False
    options: dict = field(default_factory=dict)

    def arguments(self):
        (rows, columns), (depth, width) = self.lengths, self.widths
        shared = self.batches[1], self.heads[1], columns
        shapes = (self.batches[0], self.heads[0], rows, depth), (*shared, depth), (*shared, width)
        return [
            *(torch.randn(shape, dtype=self.dtype, requires_grad=self.trains) for shape in shapes),
            *self.captures(),
        ]

    def block_mask(self, device, captures):
        if self.mask is None:
            return None
        outer = (self.batches[0], self.heads[0]) if self.masks_each_head else (None, None)
        shown = lambda b, h, m, n: self.mask(b, h, m, n, *captures)  # noqa: E731
        return create_block_mask(shown, *outer, *self.lengths, device, BLOCK_SIZE=self.block)

    def flex(self, block_mask, q, k, v, *captures):
        score_mod = self.score and (lambda score, b, h, m, n: self.score(score, b, h, m, n, *captures))
        settings = {"enable_gqa": True, "return_aux": AuxRequest(lse=self.log_sum), **self.options}
        result, extra = flex_attention(q, k, v, score_mod, block_mask, **settings)
        return (result, extra.lse) if self.log_sum else result

    def written_out(self, q, k, v, *captures):
        """Eager's own steps. Its backward op fails on some of these functions, and is slow to start."""
        wide = torch.promote_types(q.dtype, torch.float32)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q.to(wide) @ k.to(wide).mT.contiguous() * self.options.get("scale", q.shape[-1] ** -0.5)
        at = torch.meshgrid(*(torch.arange(extent, device=q.device) for extent in scores.shape), indexing="ij")
        if self.score:
            scores = self.score(scores, *at, *captures).to(wide)
        if self.mask:
            scores = torch.where(self.mask(*at, *captures), scores, -math.inf)
        result, log_sum = Mixing.apply(scores, v)
        return (result, log_sum) if self.log_sum else result

    def check(self, place, compiled=None, **expected):
        compiled, args = compiled or place.compile(self.flex), self.arguments()
        block_mask = self.block_mask(place.device, relocate(args[3:], place.device))
        with_mask = functools.partial(compiled, block_mask)
        check(place, row_major_gradients(self.written_out), *args, compiled=with_mask, **expected)


def row_major_gradients(function):
    def call(*args):
        for tensor in args:
            if tensor.requires_grad:
                tensor.register_hook(torch.Tensor.contiguous)
        return function(*args)

    return call
