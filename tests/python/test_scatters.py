"""Scatters that become gathers or comparisons, and those that a CPU's threads share."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import PLACES, Place, check, relocate

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))


def writes_at_indices(place, fn, *args):
    report = primfuse.explain(fn, *relocate(args, place.device), options={"simulate": place.name == "simulator"})
    return "prims.scatter" in report.ir("prims")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_few_updates_of_each_line_of_a_constant(place, seed):
    choose = random.Random(seed).choice
    shape, dtype, adds = (
        [choose([1, 5, 18]) for _ in range(choose([1, 2, 3]))],
        choose([torch.float32, torch.half]),
        choose([False, True]),
    )
    dim, fill = choose(range(-len(shape), len(shape))), choose([0.0, -0.0, 0.5])
    own = [*shape]
    own[dim] = choose([1, 1, 2, 4])
    index, updates = torch.randint(shape[dim], own), torch.randint(-3, 4, own).to(dtype)
    # Of several plain writes to one place, a GPU keeps any.
    updates = updates if adds else index.to(dtype)

    def fn(index, updates):
        base = updates.new_full(shape, fill)
        return (base.scatter_add if adds else base.scatter)(dim, index, updates)

    check(place, fn, index, updates, launches=1, exact=True)
    assert not writes_at_indices(place, fn, index, updates)


@pytest.mark.parametrize("label", [-1, 7])
def test_an_index_outside_its_line_is_refused(label):
    compiled = Place("cpu", "cpu").compile(lambda index: torch.zeros(3, 7).scatter(1, index, 1.0))
    with pytest.raises((IndexError, RuntimeError), match="index"):
        compiled(torch.tensor([[0], [label], [6]]))


def test_the_gradient_of_a_picked_probability_is_one_kernel(place):
    def fn(scores, labels):
        return scores.log_softmax(-1).gather(1, labels)

    check(place, fn, torch.randn(9, 70, requires_grad=True), torch.randint(70, (9, 1)), launches=2)


@pytest.mark.parametrize("seed", SEEDS)
def test_fold_and_the_gradient_of_unfold(place, seed):
    choose = random.Random(seed).choice
    ranges = {"kernel_size": [1, 2, 3, 5, 12], "dilation": [1, 1, 2, 3], "padding": [0, 1, 2], "stride": [1, 2, 3, 4]}
    settings = {name: (choose(own), choose(own)) for name, own in ranges.items()}
    reaches = ((size - 1) * apart for size, apart in zip(settings["kernel_size"], settings["dilation"], strict=True))
    sides = [reach + choose([1, 4, 11]) for reach in reaches]
    images = torch.randn(*choose([[], [2]]), 3, *sides, dtype=choose([torch.float32, torch.float64]))
    patches = F.unfold(images, **settings)

    def fold(patches):
        return F.fold(patches, sides, **settings) + 1

    check(place, fold, patches)
    assert not writes_at_indices(place, fold, patches)
    check(place, lambda x: F.unfold(x, **settings).sin(), images.requires_grad_())


@pytest.mark.parametrize("size", [3, 11])
def test_fold_at_dynamic_sizes(place, size):
    def fn(patches, x):
        return F.fold(patches, x.shape[2:], size, padding=1, stride=2) * x

    compiled = place.compile(fn, dynamic=True)
    for sides in [(12, 13), (17, 14)]:
        x = torch.randn(2, 3, *sides)
        check(place, fn, F.unfold(x, size, padding=1, stride=2), x, compiled=compiled)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("dim", "size", "step"), [(0, 2, 1), (1, 8, 3), (-1, 4, 4), (2, 3, 7), (1, 40, 1), (1, 37, 3), (1, 20, 1)]
)
def test_the_gradient_of_sliding_windows(place, dim, size, step, dynamic):
    def fn(x):
        return x.unfold(dim, size, step).sin()

    x = torch.randn(3, 45, 18, requires_grad=True)
    check(place, fn, x, compiled=place.compile(fn, dynamic=dynamic))


@pytest.mark.parametrize(("start", "step"), [(0, 2), (1, 2), (5, 3), (7, 7)])
def test_the_gradient_of_a_strided_slice(place, start, step):
    x = torch.randn(6, 23, 20, requires_grad=True)
    check(place, lambda x: x[:, start::step, 1:-3:2] * 3, x, launches=2, exact=True)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_many_additions_that_meet_within_a_sample(device, dim):
    x, index = torch.randint(-3, 4, (300, 40, 50)).float(), torch.randint(5, (300, 40, 50))
    check(Place(device, device), lambda x, index: x.scatter_add(dim, index, x), x, index, exact=True)


ROWS, WIDTH = 8192, 512
SUMS_OF_ROWS = {
    "index_add": lambda x, at: x.new_zeros(ROWS, WIDTH).index_add(0, at, x),
    "index_put": lambda x, at: x.new_zeros(64, ROWS // 64, WIDTH).index_put((at % 64, at // 64 - 128), x, True),
    "inner_dimension": lambda x, at: x.new_zeros(4, ROWS, 2, 64).index_add(1, at, x.view(4, -1, 2, 64)),
    "scatter_add": lambda x, at: x.new_zeros(8, ROWS // 8, WIDTH).scatter_add(
        1, (at // 8).view(8, -1, 1).expand(-1, -1, WIDTH), x.view(8, -1, WIDTH)
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
def test_rows_that_seldom_meet_are_gathered(place, seed):
    if place.name == "simulator" and seed - SEEDS.start >= len(SUMS_OF_ROWS):
        pytest.skip("too slow for so many")
    choose, fn = random.Random(seed).choice, list(SUMS_OF_ROWS.values())[seed % len(SUMS_OF_ROWS)]
    dtype = [torch.bfloat16, torch.half, torch.float32][seed % 3]
    count = ROWS if dtype == torch.float32 else choose([ROWS // 2, ROWS + 8, 2 * ROWS])
    at = choose([torch.randperm(count) % ROWS, torch.randint(ROWS, (count,)), torch.randint(ROWS // 8, (count,)) * 8])
    # Their sums are exact in any order. Some are negative zeros.
    x = torch.randint(-2, 3, (count, WIDTH)).to(dtype).neg()
    check(place, fn, x, at, exact=True, compiled=place.compile(fn, dynamic=seed % 5 == 4))
    report = primfuse.explain(fn, *relocate((x, at), place.device), options={"simulate": place.name == "simulator"})
    assert "combine = max" in report.ir("prims")
