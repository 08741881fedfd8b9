"""Sums across rows that join the kernel which holds those rows."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import Place, check

# Bins pay only where each gets several rows. That is too much for the simulator, so tests/lit/run/bins.mlir stands in.
ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 23}
SEEDS = 16


def binned_sums(function, *args):
    return primfuse.explain(function, *args).ir("fused").count("bins =")


def small_integers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize("width", [32, 256])
def test_sums_of_each_sample_and_of_all_share_the_rows_pass(device, width):
    def gradients(x, y):
        centred = x - y * (x * y).amax(-1, keepdim=True)
        return centred, (x * y).sum(1), centred.sum((0, 1))

    x, y = (small_integers(3, ELEMENTS[device] // (3 * width) + 1, width).to(device) for _ in range(2))
    check(Place(device, device), gradients, x, y, exact=True)
    assert binned_sums(gradients, x, y) == (0 if device == "cpu" and width < 64 else 2)


def test_a_modulated_norm_reads_its_gradient_once(device):
    def modulated(x, scale, shift):
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift

    x = torch.randn(4, ELEMENTS[device] // 1024, 256, device=device, requires_grad=True)
    scale, shift = (torch.randn(4, 1, 256, device=device, requires_grad=True) for _ in range(2))
    assert binned_sums(modulated, x, scale, shift) == 2


@pytest.mark.parametrize(("channels", "side"), [(24, 38), (64, 64), (200, 18)])
def test_a_norm_over_channels_reads_its_gradient_once_on_a_gpu(device, channels, side):
    def normed(x, scale, shift):
        centred = x - x.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * scale + shift

    batch = 2 * ELEMENTS[device] // (channels * side * side) + 1
    x = torch.randn(batch, channels, side, side, device=device, requires_grad=True)
    scale, shift = (torch.randn(channels, 1, 1, device=device, requires_grad=True) for _ in range(2))
    check(Place(device, device), normed, x, scale, shift)
    assert binned_sums(normed, x, scale, shift) == (2 if device == "cuda" else 0)


def test_reductions_of_what_is_padded(place):
    def padded(x):
        kept = x.relu().bfloat16()
        return F.pad(kept, (0, 7)), kept.float().sum(0), kept.argmax(0), (kept - 2).amax(0), kept.sum(1)

    check(place, padded, small_integers(300, 1001) / 2, exact=True)


@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize("axis", [0, 1])
def test_columns_too_few_for_a_vector_share_it_with_the_next_axis(axis, width):
    def reduced(x, shifts):
        terms = x + shifts
        return terms.sum(axis), terms.amax(axis), terms.argmin(axis)

    check(Place("cpu", "cpu"), reduced, small_integers(37, 45, width), small_integers(37, 1, width), exact=True)


def random_sums(rng, elements):
    """A reduction of rows, and sums of the same data over other axes."""
    row = rng.choice([(64,), (96,), (200,), (1024,), (4, 32), (3, 40)])
    outer = [rng.choice([2, 3, 5, 7, 12]) for _ in range(rng.randint(1, 2))]
    long = rng.randint(0, len(outer))
    outer.insert(long, elements // math.prod([*outer, *row]) + rng.randint(1, 9))
    rank = len(outer) + len(row)
    flipped = rng.choices(range(rank), k=rng.randint(0, 1))
    # The last axis stays, or the sum would not cross the rows.
    summed = [
        [axis for axis in range(rank - 1) if axis == long or rng.random() < 0.5] for _ in range(rng.randint(1, 3))
    ]
    terms = [rng.randrange(3) for _ in summed]

    def function(x, y):
        result = x - y * (x * y).amax(tuple(range(len(outer), rank)), keepdim=True)
        values = [x, (x * y).flip(flipped), result]
        return result, *(values[term].sum(axes) for term, axes in zip(terms, summed, strict=True))

    return function, [small_integers(*outer, *row) for _ in range(2)]


def test_random_sums(device):
    place, binned = Place(device, device), 0
    for seed in range(SEEDS):
        torch.compiler.reset()
        function, args = random_sums(random.Random(seed), ELEMENTS[device])
        args = [arg.to(device) for arg in args]
        check(place, function, *args, exact=True, compiled=place.compile(function, dynamic=seed % 4 == 3))
        binned += binned_sums(function, *args) > 0
    assert binned >= SEEDS // 2


def test_sums_of_rows_and_of_columns_that_share_only_a_vector_read_the_matrix_once(device):
    def gradients(x, level):
        terms = x * (level[:, :, None] - level[:, None])
        return terms.sum(2), (x * (level[:, :, None] + level[:, None])).sum(1)

    batch = 2 * ELEMENTS[device] // 256**2
    x, level = small_integers(batch, 256, 256).to(device), small_integers(batch, 256).to(device)
    check(Place(device, device), gradients, x, level, exact=True)
    assert binned_sums(gradients, x, level) == 1
