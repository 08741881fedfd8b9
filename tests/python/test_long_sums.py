"""Sums of many like terms, whose roundings all go one way, are as accurate on a CPU as eager's."""

import math

import pytest
import torch

from harness import PLACES, check

CPU = PLACES[0]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((33, 2049), 1), ((33, 16_001), 1), ((33, 300_000), 1), ((3, 300_000), 1), ((500, 300), 0)]
)
def test_like_terms(shape, dim, dynamic):
    def total(x):
        return x.sum(dim)

    terms = (torch.rand(shape[1 - dim]) + 0.1).unsqueeze(dim).expand(shape).contiguous()
    check(CPU, total, terms, compiled=CPU.compile(total, dynamic=dynamic))


@pytest.mark.parametrize(("shape", "dim"), [((100_000, 20), 0), ((4, 1_000_000), 1)])
def test_a_variance_of_few_distinct_values(shape, dim):
    x = (torch.randn(shape) > 1) + 0.1
    exact = x.double().var(dim)
    found = CPU.compile(lambda x: x.var(dim))(x)
    assert ((found - exact).abs() / exact).max() < 4 * torch.finfo(torch.float32).eps


def test_infinities_and_nans_outlast_the_terms_after_them():
    x = torch.ones(40, 5000)
    x[0, 7], x[1, 7], x[2, 7], x[2, 4007] = math.inf, math.nan, math.inf, -math.inf
    check(CPU, lambda x: (x.sum(1), x.amax(1)), x, exact=True)
