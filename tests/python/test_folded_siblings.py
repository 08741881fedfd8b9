"""Groups that read one tensor, one with more points than the other. They share the pass once it is folded."""

import os
import random

import pytest
import torch

from harness import check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..16").split("..")))


def small_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def test_sums_of_rows_and_of_every_other_element(place):
    check(place, lambda x: (x[:, ::2].sum(1), x.square().sum(1)), small_integers(300, 256), launches=1, exact=True)


def test_column_sums_before_and_after_a_gate(place):
    def sums(x, grad):
        low, high = x.chunk(2, 1)
        return (low * high * grad).sum(0), torch.cat([high * grad, low * grad], 1).sum(0)

    check(place, sums, small_integers(32, 4096), small_integers(32, 2048), launches=1, exact=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_pairs_of_users(place, seed):
    rng = random.Random(seed)
    parts, dim, are_neighbours = rng.choice([2, 2, 3, 4]), rng.randrange(3), rng.random() < 0.5
    summed, kinds = rng.choice([[0], [1], [2], [0, 1], [1, 2], [0, 1, 2]]), [rng.randrange(4) for _ in range(2)]

    def use(x, kind):
        return (x.sum(summed), x.amax(summed), x * 2, x - x.sum(summed, keepdim=True))[kind]

    def fn(x):
        pieces = x.unflatten(dim, (-1, parts)).unbind(dim + 1) if are_neighbours else x.chunk(parts, dim)
        return use(pieces[0] * pieces[-1] + 0.5, kinds[0]), use(x + 1, kinds[1])

    x = small_integers(*(12 * rng.choice([2, 3, 5, 8]) for _ in range(3)))
    check(place, fn, x, exact=True, compiled=place.compile(fn, dynamic=seed % 4 == 3))


@pytest.mark.parametrize("width", [3, 5, 7, 9])
def test_sums_of_short_rows_and_of_their_columns(place, width):
    x, scales = small_integers(6000, width), small_integers(width)
    check(place, lambda x, scales: ((x * scales).sum(1), x.square().sum(0)), x, scales, launches=1, exact=True)
