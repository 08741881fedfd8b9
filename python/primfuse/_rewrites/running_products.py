"""The gradient of `cumprod`, in linear time.

Eager looks at the data for zeros. A trace cannot, so PyTorch gives it a loop with a scan for each position.
"""

from typing import Any

import torch

from .._torch.operators import native_definition

OP = torch.ops.aten.cumprod_backward.default


def gradient(seed: torch.Tensor, x: torch.Tensor, dim: int, products: torch.Tensor) -> Any:
    """Before a row's first zero, each later product is divided by the factor. After it, every product is still zero."""
    # The second derivatives of this formula are wrong at zeros.
    if torch.is_grad_enabled() or x.dim() == 0 or x.numel() == 0 or x.is_complex():
        return native_definition(OP)(seed, x, dim, products)
    dim, length, dtype = dim % x.dim(), x.shape[dim], x.dtype
    seed, x, products = (t.to(torch.promote_types(seed.dtype, torch.float32)) for t in (seed, x, products))
    positions = torch.arange(length, device=x.device).view(-1, *[1] * (x.dim() - 1 - dim))
    first_zero = torch.where(x == 0, positions, length).amin(dim, keepdim=True)
    is_before, is_first_zero = positions < first_zero, positions == first_zero

    later = torch.where(is_before, seed * products, 0).flip(dim).cumsum(dim).flip(dim)
    without_it = torch.where(is_first_zero, 1, x).cumprod(dim)
    at_first_zero = torch.where(is_before, 0, seed * without_it).sum(dim, keepdim=True)
    return torch.where(is_before, later / x, torch.where(is_first_zero, at_first_zero, 0)).to(dtype)
