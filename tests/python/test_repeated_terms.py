"""Reductions over axes along which their terms stay the same."""

import math

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import check

REDUCTIONS = {
    "sum": lambda x, dims: x.sum(dims),
    "extremes": lambda x, dims: (x.amax(dims), x.amin(dims)),
    "variance": lambda x, dims: x.var(dims),
    "logsumexp": lambda x, dims: x.logsumexp(dims),
    "position": lambda x, dims: x.argmax(dims[-1]),
}


@pytest.mark.parametrize("dims", [(2,), (0, 2), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS.values(), ids=REDUCTIONS)
def test_reductions_of_a_broadcast(place, reduce, dims):
    check(place, lambda x: reduce(x.expand(-1, -1, 40), dims), torch.randint(-9, 9, (12, 30, 1)) / 4)


def test_special_values_sum_as_in_eager(place):
    x = torch.tensor([[-0.0], [math.inf], [math.nan], [3e38], [1.0]])
    check(place, lambda x: x.expand(-1, 64).sum(1), x, exact=True)


def test_the_statistics_of_an_enlarged_image(place):
    check(place, lambda x: F.group_norm(F.interpolate(x, scale_factor=2), 2), torch.randn(2, 16, 70, 70))


def test_a_sum_walks_only_its_distinct_terms():
    report = primfuse.explain(lambda x: x.expand(-1, -1, 977).sum((0, 2)), torch.randn(12, 30, 1))
    scheduled = report.ir("kernel")
    assert "prims.fma" in scheduled
    assert "value = 977" in scheduled
    assert "value = 11724" not in scheduled
