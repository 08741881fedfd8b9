"""Tensors so large that a CPU's kernels work out where later points will read, and store the stages of a resize."""

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, check

CPU = PLACES[0]


def test_messages_between_the_nodes_of_a_graph():
    def passed(x, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * 0.5)

    edges = torch.randint(360_001, (2, 400_003))
    check(CPU, passed, torch.randn(360_001, 3, requires_grad=True), edges[0], edges[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_gathered_rows_and_columns(dynamic):
    def picked(x, rows, columns):
        return x[rows].softmax(1), x[:, columns] * 2

    args = torch.randn(12_001, 97), torch.randint(-12_001, 12_001, (11_111,)), torch.randperm(97)
    check(CPU, picked, *args, compiled=CPU.compile(picked, dynamic=dynamic))


@pytest.mark.parametrize("place", [0, 5, -1])
def test_a_bad_index_is_reported_wherever_it_is(place):
    rows = torch.randint(20_000, (20_000,))
    rows[place] = 1 << 40
    with pytest.raises(IndexError):
        CPU.compile(lambda x, rows: x[rows] + 1)(torch.randn(20_000, 64), rows)


@pytest.mark.parametrize(("mode", "factor"), [("bilinear", 0.7), ("bilinear", 1.5), ("bicubic", 1.3), ("nearest", 1.5)])
def test_uneven_resizing_of_an_activation(mode, factor):
    image = torch.randn(3, 43, 90, 94, requires_grad=True)
    check(CPU, lambda x: F.interpolate(F.silu(x), scale_factor=factor, mode=mode), image)
