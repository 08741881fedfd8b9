"""Random ops: their distributions, their independence, and what a seed reproduces."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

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


def table(device, *shape):
    return torch.arange(math.prod(shape), device=device, dtype=torch.float32).view(shape) % 7 - 5


# Ops that draw for whole channels, pick positions or run in PyTorch, each with an input for it.
DRAWS = {
    "dropout1d": (lambda x: F.dropout1d(x, 0.3)[..., 0], (100, 200, 2)),
    "dropout2d": (lambda x: F.dropout2d(x, 0.3)[..., 0, 0], (100, 200, 2, 2)),
    "dropout3d": (lambda x: F.dropout3d(x, 0.3)[..., 0, 0, 0], (100, 200, 1, 2, 2)),
    "alpha_dropout": (lambda x: F.alpha_dropout(x, 0.3, training=True), (COUNT,)),
    "feature_alpha_dropout": (lambda x: F.feature_alpha_dropout(x, 0.3, training=True)[..., 0], (100, 200, 2)),
    "rrelu": (lambda x: F.rrelu(x, 0.1, 0.6, training=True), (COUNT,)),
    "multinomial": (lambda x: torch.multinomial(x.softmax(-1), 1) + 1, (COUNT, 7)),
    "multinomial_with_replacement": (lambda x: torch.multinomial(x.softmax(-1), COUNT, True) + 1, (7,)),
    "fractional_max_pool2d": (lambda x: F.fractional_max_pool2d(x + 1, 1, (3, 3))[..., 1, 1], (100, 200, 8, 8)),
    "fractional_max_pool3d": (
        lambda x: F.fractional_max_pool3d(x + 1, 1, (2, 2, 3))[..., 0, 0, 1],
        (100, 200, 3, 3, 8),
    ),
    "randperm": (lambda x: x[torch.randperm(len(x), device=x.device)][: COUNT // 2] + 1, (COUNT,)),
    "gumbel_softmax": (lambda x: F.gumbel_softmax(x, dim=-1)[:, 5], (COUNT, 7)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_eagers_distribution_and_is_new_at_each_call(device, name):
    fn, shape = DRAWS[name]
    x, compiled = table(device, *shape), torch.compile(fn, backend="primfuse", fullgraph=True)
    first, second, eagers = compiled(x), compiled(x), fn(x)
    assert (first.dtype, first.shape) == (eagers.dtype, eagers.shape)
    assert not torch.equal(first, second)
    assert primfuse.stats().kernels_launched >= 2
    # Rounded, so that a value which many elements share counts as one.
    samples = (sample.flatten().double().round(decimals=3) for sample in (first, eagers))
    assert distribution_gap(*samples) < 2.7 * math.sqrt(2 / first.numel())


@pytest.mark.parametrize("drop", [F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout])
def test_a_channel_is_dropped_whole(device, drop):
    rank = {F.dropout1d: 3, F.dropout3d: 5}.get(drop, 4)
    x = torch.ones((8, 16, 3, 3, 3)[:rank], device=device)
    channels = torch.compile(lambda x: drop(x, 0.5, True), backend="primfuse")(x).flatten(2)
    assert channels.eq(channels[..., :1]).all() and channels.unique().numel() == 2
    assert primfuse.stats().kernels_launched > 0


# Each is linear in its input once its draws are made, so the sum of its result is the input times that sum's gradient.
LINEAR = {
    "dropout2d": lambda x: F.dropout2d(x, 0.5),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x, 2, (4, 4)),
    "multinomial": lambda x: x.flatten()[torch.multinomial(x.detach().abs().flatten(), 50)],
}


@pytest.mark.parametrize("name", LINEAR)
def test_backward_sees_the_draws_of_forward(device, name):
    x = torch.randn(4, 6, 9, 9, device=device, dtype=torch.float64, requires_grad=True)
    total = torch.compile(lambda x: LINEAR[name](x).sum(), backend="primfuse")(x)
    torch.testing.assert_close((torch.autograd.grad(total, x)[0] * x).sum(), total)
    assert primfuse.stats().kernels_launched > 0


@pytest.mark.parametrize("factor", [torch.svd_lowrank, lambda x, q: torch.pca_lowrank(x, q, center=False)])
def test_a_random_factorisation_recovers_its_matrix(device, factor):
    matrix = torch.randn(20, 3, device=device).double() @ torch.randn(3, 12, device=device).double()
    left, values, right = primfuse.make_traced(lambda x: factor(x, 3))(matrix)
    torch.testing.assert_close(left * values @ right.t(), matrix)
    assert primfuse.stats().kernels_launched > 0


EAGER_DRAWS = {
    "dropout": lambda x: F.dropout(F.dropout(x, 0.3).sin(), 0.5),
    "transposed dropout": lambda x: F.dropout(x.t() * 2, 0.3),
    "channel dropout": lambda x: F.dropout1d(x, 0.5) + 1,
    "fills": lambda x: torch.randn_like(x) + torch.rand(40, device=x.device) * torch.randint_like(x, 9) * x,
    "updates": lambda x: (
        x * torch.empty_like(x).uniform_() + torch.empty_like(x).normal_() + x.detach().clone().exponential_()
    ),
    "transposed update": lambda x: x.t() * torch.empty_like(x.t()).uniform_(),
    "unused": lambda x: (torch.rand_like(x), x * torch.rand_like(x))[1],
    "checkpoint": lambda x: checkpoint(lambda x: F.dropout(x.sin()).cos(), x, use_reentrant=False) * torch.rand_like(x),
    "rrelu": lambda x: F.rrelu(x * 2, training=True),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", EAGER_DRAWS)
def test_eager_random_gives_eagers_numbers(device, name, grad):
    x = torch.randn(30, 40, device=device, requires_grad=grad)

    def observe(fn):
        torch.manual_seed(7)
        result = fn(x)
        return result, torch.autograd.grad(result.sum(), x) if grad else (), torch.rand(3, device=device)

    compiled = torch.compile(EAGER_DRAWS[name], backend="primfuse", fullgraph=True, options={"eager_random": True})
    torch.testing.assert_close(observe(compiled), observe(EAGER_DRAWS[name]))
    assert primfuse.stats().kernels_launched


def test_the_neighbours_of_a_mask_are_independent(place):
    kept = place.compile(lambda x: F.dropout(x, 0.5))(torch.ones(4096, 8, device=place.device)) != 0
    assert primfuse.stats().kernels_launched == 1
    agreement = (kept[:, :, None] == kept[:, None, :]).float().mean(0).cpu()
    # Six deviations of a mean of 4096 tosses.
    assert (agreement - 0.5 - torch.eye(8) / 2).abs().max() < 6 / 128


def test_a_large_mask_with_odd_lines_is_what_its_elements_would_be_alone(device):
    def kept(*shape):
        torch.manual_seed(0)
        compiled = torch.compile(lambda x: F.dropout(x.softmax(-1), 0.25), backend="primfuse", dynamic=False)
        return compiled(torch.ones(shape, device=device)).flatten() != 0

    small, large = kept(5, 197), kept(1351, 197)
    assert torch.equal(large[: len(small)], small)
    assert abs(large.float().mean() - 0.75) < 0.005
    assert set(primfuse.stats().fallback_ops) == {"aten.randint.low"}
