"""The private ops that spell `flex_attention`. Each has a ref; these definitions serve when PyTorch runs a graph."""

from collections.abc import Sequence
from typing import Any

import torch


def _sum_dtype(factor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(factor.dtype, torch.float32)


def _contract(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.to(_sum_dtype(a)) @ b.to(_sum_dtype(a))


def _block_levels(
    counts: Sequence[torch.Tensor], indices: Sequence[torch.Tensor], size: Sequence[int], block_size: Sequence[int]
) -> torch.Tensor:
    batch, head, row, column = (torch.arange(extent, device=counts[0].device) for extent in size)
    levels = counts[0].new_zeros(size, dtype=torch.int32)
    blocks = torch.arange(-(-size[3] // block_size[1]), device=column.device)
    for level, (count, named) in enumerate(zip(counts, indices, strict=True), 1):
        is_listed = torch.arange(named.shape[3], device=column.device) < count[..., None]
        table = ((named[..., None] == blocks) & is_listed[..., None]).any(3)
        table = table[batch % table.shape[0]][:, head % table.shape[1]]
        levels.masked_fill_(table[:, :, row // block_size[0]][..., column // block_size[1]], level)
    return levels


_library = torch.library.Library("primfuse", "FRAGMENT")


def _define(schema: str, definition: Any, result_like: Any) -> Any:
    name = _library.define(f"{schema} -> Tensor")
    _library.impl(name, definition, "CompositeExplicitAutograd")
    torch.library.register_fake(f"primfuse::{name}", result_like, lib=_library)
    return getattr(torch.ops.primfuse, name).default


# A batch of matrix products, with the 32 or 64 bits of their sums.
CONTRACT = _define(
    "contract(Tensor a, Tensor b)",
    _contract,
    lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=_sum_dtype(a)),
)
# For each score, the number from 1 of the last list that names its block, or else 0.
BLOCK_LEVELS = _define(
    "block_levels(Tensor[] counts, Tensor[] indices, SymInt[] size, SymInt[] block_size)",
    _block_levels,
    lambda counts, _indices, size, _block_size: counts[0].new_empty(size, dtype=torch.int32),
)
# One of the `APPROXIMATED` functions of float32, as near as a result of 16 bits needs.
APPROXIMATE = _define(
    "approximate(str function, Tensor x)",
    lambda function, x: getattr(torch, function)(x),
    lambda _function, x: torch.empty_like(x),
)
APPROXIMATED = frozenset(("erf", "exp", "exp2", "reciprocal", "rsqrt", "sigmoid", "sqrt", "tanh"))
