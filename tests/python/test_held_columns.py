"""Long columns that several passes read. A GPU keeps strips of them in the shared memory of a cluster."""

import os
import random

import pytest
import torch

from harness import PLACES, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..8").split("..")))

on_gpus = pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)


def standardize(x, w):
    variance, mean = torch.var_mean(x, 1, keepdim=True)
    return (x - mean) * (variance + 1e-3).rsqrt() * w


def two_rounds(x, w):
    scaled = x / x.abs().amax(1, keepdim=True)
    return scaled - (scaled * w).amin(1, keepdim=True)


@on_gpus
@pytest.mark.parametrize("shape", [(5, 1025, 68), (1, 4500, 292), (40, 1100, 8)], ids=str)
def test_every_element_counts_once(place, shape):
    x = torch.randint(-9, 9, shape).float()
    check(place, lambda x: (x - x.sum(1, keepdim=True), x.amax(1)), x, launches=1, exact=True)


@on_gpus
@pytest.mark.parametrize("seed", SEEDS)
def test_random_norms(place, seed):
    rng = random.Random(seed)
    fn = rng.choice([standardize, two_rounds, lambda x, w: (x + w).softmax(1), lambda x, w: x * (x * x).mean(1, True)])
    width, dtype = rng.choice([64, 100, 136]), rng.choice([torch.float32, torch.bfloat16])
    x, w = torch.randn(1200 // width, rng.randint(1025, 2100), width).to(dtype), torch.randn(width).to(dtype)
    check(place, fn, x, w, launches=1, compiled=place.compile(fn, dynamic=seed % 4 == 3))
