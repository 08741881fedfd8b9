"""Keeps attention whole where PyTorch has no fused kernel for it, and would write the scores out in 32 bits."""

from typing import Any

import torch

from .._torch.operators import native_definition
from .small_attention import WHOLE

OP: Any = torch.ops.aten._scaled_dot_product_attention_math.default


def define(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's definition checks the arguments and gives the weights, which are dead code for most callers."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal, dropout_mask
    result, weights = native_definition(OP)(*arguments, scale=scale, enable_gqa=enable_gqa)
    # This op adds a mask of any dtype, so a boolean one does not mean what it does to the whole op.
    is_plain = not dropout_p and dropout_mask is None and (attn_mask is None or attn_mask.is_floating_point())
    # As text, since comparing symbolic sizes would add guards.
    has_queries_shape = str(result.shape[:-1]) == str(query.shape[:-1])
    if is_plain and has_queries_shape and query.is_floating_point() and not result.requires_grad:
        result = WHOLE(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    return result, weights
