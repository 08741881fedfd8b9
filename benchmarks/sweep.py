"""The same families at other widths, row counts and dtypes, to find cliffs between the usual shapes.

compare.py --workloads sweep.py
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from workloads import Inputs, Workload, bias_gelu, column_sum, layer_norm, softmax

ELEMENTS = 1 << 26
WIDTHS = [1, 3, 8, 17, 64, 100, 197, 320, 1000, 1025, 2560, 5120, 12288, 32000, 50257, 262144, 1048576]


def matrix(width: int, vectors: int = 0, single: bool = False) -> Callable[[Inputs], tuple]:
    def make(inputs: Inputs) -> tuple:
        tensor = inputs.single if single else inputs.half
        return tensor(inputs.rows(ELEMENTS // width), width), *(tensor(width) for _ in range(vectors))

    return make


def row_sum(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)


def transposed_copy(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous()


def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


def interleaved_rotation(x: torch.Tensor) -> torch.Tensor:
    return torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(1) + x


def channel_softmax(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1, 64, x.shape[1]).softmax(1)


def embedding_norm(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(F.embedding(ids, table), table.shape[1:])


def cases(fn: Callable, family: str, widths: list[int], args: Callable = matrix, suffix: str = "") -> list[Workload]:
    return [Workload(f"{fn.__name__}{suffix}_{width}", family, fn, args(width)) for width in widths]


WORKLOADS = [
    *cases(softmax, "row", WIDTHS[1:]),
    *cases(softmax, "row", [49, 1024, 8192, 50257], partial(matrix, single=True), "_f32"),
    *cases(layer_norm, "row", [64, 197, 1025, 5120, 32000, 1048576], partial(matrix, vectors=2)),
    *cases(row_sum, "row", [3, 17, 100, 1025, 32000, 1048576]),
    *cases(column_sum, "outer", [1, 3, 64, 197, 1025, 50257, 1048576]),
    *cases(channel_softmax, "outer", [4096]),
    *cases(bias_gelu, "pointwise", [3, 197, 50257], partial(matrix, vectors=1)),
    *cases(interleaved_rotation, "pointwise", [128]),
    *cases(transposed_copy, "transpose", [3, 17, 64, 1025, 50257]),
    *cases(running_sum, "scan", [64, 1024, 1048576], partial(matrix, single=True)),
    Workload(
        "embedding_norm",
        "gather",
        embedding_norm,
        lambda m: (m.half(m.rows(65536), 768), m.ints(m.rows(65536), m.rows(65536))),
    ),
]
