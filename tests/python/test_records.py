"""Batches of small matrices and of short rows: a point takes a whole one, so that its formulas share a kernel."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import Place, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))
BATCH = 301

STEPS = [
    lambda x, y: x @ y,
    lambda x, y: x @ x.mT * 0.25,
    lambda x, y: x.mT - y,
    lambda x, y: x / (x.abs().sum(-1, keepdim=True) + 1),
    lambda x, y: x - x.amax(-2, keepdim=True),
    lambda x, y: x.softmax(-1) * y,
    lambda x, y: x * (x * y).mean((-1, -2), keepdim=True).tanh(),
    lambda x, y: x.flip(-1) + y.roll(1, -2),
    lambda x, y: x.cumsum(-1) * 0.5,
    lambda x, y: torch.stack([row * (at + 1) for at, row in enumerate(x.flatten(-2).unbind(-1))], -1).view(x.shape),
    lambda x, y: x + x[..., :1] * y[..., 1:2, :],
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_of_small_matrices(place, seed):
    rng = random.Random(seed)
    steps, side = rng.choices(STEPS, k=rng.randint(2, 4)), rng.choice([2, 3, 4])
    shape, ending = (*rng.choice([[BATCH], [3, 128]]), side, side), rng.choice([None, -1, -2, 0])
    trains = rng.random() < 0.4

    def fn(x, y):
        x = functools.reduce(lambda x, step: step(x, y), steps, x + y)
        return x if ending is None else x.sum(ending)

    check(place, fn, *(torch.randn(shape, requires_grad=trains) for _ in "xy"))


def test_a_chain_of_small_products_is_one_kernel(place):
    args = torch.randn(BATCH, 4, 4), torch.randn(BATCH, 4, 4), torch.randn(BATCH, 4, 1)
    check(place, lambda a, b, points: (a @ b @ points).relu(), *args, launches=1)


def test_the_gradient_of_a_formula_of_fields_is_one_kernel(place):
    def fn(q):
        fields, scale = q.unbind(-1), 2 / (q * q).sum(-1)
        return torch.stack([scale * (fields[at % 4] * fields[at // 3] - fields[at // 4]) for at in range(9)], -1)

    check(place, fn, torch.randn(BATCH, 4, requires_grad=True), launches=2)


def test_the_gradients_of_chunked_gates_are_one_kernel(place):
    def cell(gates, state):
        new, kept, update, shown = gates.chunk(4, 1)
        state = kept.sigmoid() * state + new.sigmoid() * update.tanh()
        return shown.sigmoid() * state.tanh(), state

    check(place, cell, *(torch.randn(9, width, requires_grad=True) for width in (128, 32)), launches=2)


def test_a_short_mean_joins_the_long_sum_that_uses_it(place):
    check(place, lambda x: (x - x.mean(0)).abs().amax(0).sum(-1), torch.randn(4, 5, 200), launches=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("parts", "width"), [(17, 1), (24, 1), (21, 3), (40, 2)])
@pytest.mark.parametrize("rows", [BATCH, 4200])
def test_a_cat_of_many_narrow_parts_is_one_kernel(place, rows, parts, width, dtype):
    def fn(x):
        return torch.cat([x * scale if scale % 3 else x.abs() + scale for scale in range(parts)], -1)

    check(place, fn, torch.randn(rows, width, dtype=dtype), launches=1, exact=True)


ROWS = {
    "softmax": lambda x: x.softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "best": lambda x: (x + 9).round().max(-1),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("length", [5, 8, 10, 17, 24])
def test_short_rows_with_much_to_do_for_each(device, name, length):
    x = torch.randn(3, 37, length)
    x[1, 2, 3], x[2, 36, 0] = torch.nan, -torch.inf
    check(Place(device, device), ROWS[name], x, launches=1)


@pytest.mark.parametrize("dim", [0, 1])
def test_equal_parts_of_an_outer_axis(device, dim):
    def fn(x):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat([even + odd, even - odd, odd], dim)

    check(Place(device, device), fn, torch.randn(40, 90, 74), launches=1, exact=True)
