"""Pads large 16-bit matrix products whose rows are not 16-byte aligned, for which cuBLAS is several times slower.

This happens before the split into forward and backward, so that the padded result is the one that gets saved. The
padding and the final slice fuse with the ops around them.
"""

from typing import Any

import torch

_ALIGNMENT = 8
# With a shorter side, a product is bound by memory, and a copy costs what alignment gains.
_SHORTEST_SIDE = 128
_FEWEST_MULTIPLICATIONS = 1 << 30


def padded_mm(left: torch.Tensor, right: torch.Tensor) -> Any:
    """A decomposition of `mm`; `NotImplemented` where padding does not pay."""
    padding = _padding(left, right)
    if not any(padding):
        return NotImplemented
    rows, depth, columns = padding
    return _cut(_pad(left, rows, depth).mm(_pad(right, depth, columns)), left, right)


def padded_addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> Any:
    """A decomposition of `addmm` with one bias for each column; `NotImplemented` where padding does not pay."""
    padding = _padding(left, right)
    if not any(padding) or bias.shape != right.shape[1:]:
        return NotImplemented
    rows, depth, columns = padding
    bias = torch.constant_pad_nd(bias, [0, columns]) if columns else bias
    return _cut(bias.addmm(_pad(left, rows, depth), _pad(right, depth, columns), **factors), left, right)


def _padding(left: torch.Tensor, right: torch.Tensor) -> tuple[int, int, int]:
    """What to add to the rows, the depth and the columns. Only a side that runs along memory needs any."""
    rows, depth, columns = sides = (*left.shape, right.shape[1])
    applies = left.is_cuda and left.dtype.itemsize == 2 and all(isinstance(side, int) for side in sides)
    if not applies or min(sides) < _SHORTEST_SIDE or rows * depth * columns < _FEWEST_MULTIPLICATIONS:
        return 0, 0, 0
    depth_is_inner = not _is_transposed(left) or _is_transposed(right)
    return -rows % _ALIGNMENT * _is_transposed(left), -depth % _ALIGNMENT * depth_is_inner, -columns % _ALIGNMENT


def _is_transposed(matrix: torch.Tensor) -> bool:
    return bool(matrix.stride(0) == 1)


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
