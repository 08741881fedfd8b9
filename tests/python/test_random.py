"""Random ops: their distributions, their independence, and what a seed reproduces."""

import math

import pytest
import torch
import torch.nn.functional as F

import primfuse

COUNT = 20000

FILLS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint_like(x, -3, 9),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x + 1, 3.0),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "exponential": lambda x: x.clone().exponential_(2),
    "geometric": lambda x: x.clone().geometric_(0.2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "dropout": lambda x: F.dropout(x + 1, 0.25),
}


def distribution_gap(first, second):
    """The Kolmogorov-Smirnov statistic of two samples of one size."""
    first, second = first.double().sort().values, second.double().sort().values
    points = torch.cat([first, second])
    below = [torch.searchsorted(sample, points, right=True) for sample in (first, second)]
    return (below[0] - below[1]).abs().max().item() / len(first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", FILLS)
def test_fill_has_eagers_distribution(device, name, dtype):
    x = torch.zeros(COUNT, dtype=dtype, device=device)
    drawn = primfuse.make_traced(FILLS[name])(x)
    counts = primfuse.stats()
    assert (drawn.dtype, counts.kernels_launched, counts.fallback_ops) == (dtype, 1, {"aten.randint.low": 1})
    # Equal distributions exceed this once in a million seeds.
    assert distribution_gap(drawn, FILLS[name](x.double()).to(dtype)) < 2.7 * math.sqrt(2 / COUNT)


def test_uniform_excludes_its_upper_end_after_rounding(device):
    assert primfuse.make_traced(torch.rand_like)(torch.zeros(COUNT, dtype=torch.bfloat16, device=device)).max() < 1


def test_seed_reproduces_a_run_and_nothing_else_repeats(place):
    draw = place.compile(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    x = torch.zeros(3000, device=place.device)
    torch.manual_seed(7)
    first, second = draw(x), draw(x)
    torch.manual_seed(7)
    assert all(map(torch.equal, draw(x), first))
    correlations = torch.stack([*first, *second, first[0].roll(1)]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.1
    assert primfuse.stats().fallback_ops == {"aten.randint.low": 3}


def test_backward_sees_the_mask_of_forward(place):
    x = torch.ones(37, 53, device=place.device, requires_grad=True)
    result = place.compile(lambda x: F.dropout(x, 0.5))(x)
    result.sum().backward()
    assert torch.equal(x.grad, result) and set(result.unique().tolist()) == {0.0, 2.0}
    assert primfuse.stats().kernels_launched == 2
