"""Pads the matrix products that passes/src/padding.rs chooses.

This happens before the split into forward and backward, so that the padded result is the one that gets saved.
"""

from typing import Any

import torch

from .. import _primfuse
from .._torch.spelling import NAMES
from .._torch.symbolic import hint_of
from .._torch.tensors import is_addressable


def padded_mm(left: torch.Tensor, right: torch.Tensor) -> Any:
    """A decomposition of `mm`; `NotImplemented` where padding does not pay."""
    padding = _padding(left, right)
    if padding is None:
        return NotImplemented
    rows, depth, columns = padding
    return _cut(_pad(left, rows, depth).mm(_pad(right, depth, columns)), left, right)


def padded_addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> Any:
    """A decomposition of `addmm` with one bias for each column; `NotImplemented` where padding does not pay."""
    padding = _padding(left, right)
    if padding is None or bias.shape != right.shape[1:]:
        return NotImplemented
    rows, depth, columns = padding
    bias = torch.constant_pad_nd(bias, [0, columns]) if columns else bias
    return _cut(bias.addmm(_pad(left, rows, depth), _pad(right, depth, columns), **factors), left, right)


def _padding(left: torch.Tensor, right: torch.Tensor) -> list[int] | None:
    """What to add to the rows, the depth and the columns. Symbolic sides are left alone, as asking would guard them."""
    sides = (*left.shape, right.shape[1])
    if not (is_addressable(left) and is_addressable(right) and all(isinstance(side, int) for side in sides)):
        return None
    transposed = _is_transposed(left), _is_transposed(right)
    return _primfuse.product_padding(NAMES[left.dtype], left.is_cuda, sides, transposed)


def _is_transposed(matrix: torch.Tensor) -> bool:
    return hint_of(matrix.stride(0)) == 1


def _pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if not rows and not columns:
        return matrix
    if _is_transposed(matrix):
        return torch.constant_pad_nd(matrix.t(), [0, rows, 0, columns]).t()
    return torch.constant_pad_nd(matrix, [0, columns, 0, rows])


def _cut(product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if product.shape == (left.shape[0], right.shape[1]):
        return product
    return product[: left.shape[0], : right.shape[1]].clone(memory_format=torch.contiguous_format)
