"""Running totals down columns, as along the tokens of a sequence. On a GPU, a team of threads shares each."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..24").split("..")))


@pytest.mark.parametrize("shape", [(3, 500, 80), (2, 129, 197), (40, 33, 3), (5, 16, 8), (1, 2000, 600)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_every_element_counts_once(place, dtype, shape):
    check(place, lambda x: x.cumsum(1), torch.randint(-100, 100, shape, dtype=dtype), launches=1)


def test_a_scan_of_a_scan_is_one_kernel(place):
    def recurrence(gate, x):
        decay = F.logsigmoid(gate).cumsum(1) / 100
        return decay.exp() * (x / decay.exp()).cumsum(1)

    check(place, recurrence, torch.randn(2, 300, 48), torch.randn(2, 300, 48), launches=1)


def test_what_is_not_finite_reaches_only_later_lines(place):
    x = torch.randint(-9, 9, (2, 200, 40)).float()
    x[0, 77, 3], x[1, 5, 0], x[1, 130, 0] = torch.nan, torch.inf, -torch.inf
    check(place, lambda x: (x + 0.5).cumsum(1), x, exact=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scans(place, seed):
    rng = random.Random(seed)
    pick = lambda *choices: rng.choice(choices)  # noqa: E731
    fn = pick(
        lambda x, w: (x * w).cumsum(1),
        lambda x, w: (x + w).flip(1).cumsum(1).flip(1),
        lambda x, w: (x.cumsum(1) - w) / (x.square().cumsum(1) + 1).sqrt(),
        lambda x, w: (x * w).softmax(1).cumsum(1),
        lambda x, w: (x + w).cumsum(1).amax(1),
        lambda x, w: (1 + (x * w).tanh() / 64).cumprod(1),
    )
    width, trains = pick(2, 6, 33, 64, 80, 130), rng.random() < 0.4
    args = [
        torch.randn(shape, requires_grad=trains) for shape in [(pick(1, 2, 9), pick(12, 64, 197, 700), width), [width]]
    ]
    check(place, fn, *args, compiled=place.compile(fn, dynamic=seed % 4 == 3))
