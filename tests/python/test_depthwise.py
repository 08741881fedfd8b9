"""Depthwise convolutions that are transposed, have several results for each channel, or have one channel."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, channels_last, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..30").split("..")))


def test_upsampling_joins_what_follows(place):
    def fn(x, weight):
        return F.conv_transpose2d(x, weight, stride=2, padding=1, groups=8).relu()

    check(place, fn, torch.randn(2, 8, 12, 16), torch.randn(8, 1, 4, 4), launches=1)


def test_edges_of_a_grey_image(place):
    def fn(x, filters):
        return F.conv2d(x, filters, padding=1).square().sum(1).sqrt()

    check(place, fn, torch.randn(2, 1, 30, 40), torch.randn(2, 1, 3, 3), launches=1)


def test_too_much_output_padding_is_refused():
    def fn(x, weight):
        return F.conv_transpose1d(x, weight, stride=2, output_padding=2, groups=4)

    with pytest.raises(RuntimeError, match="output padding"):
        PLACES[0].compile(fn)(torch.randn(2, 4, 10), torch.randn(4, 1, 3))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_convolutions_are_generated(place, seed):
    rng = random.Random(seed)
    pick = lambda *choices: rng.choice(choices)  # noqa: E731
    dims, channels, results, transposed = (
        pick(1, 2, 2, 3),
        pick(1, 2, 8, 20),
        pick(1, 1, 2, 3, 4),
        pick(False, True, True),
    )
    taps = [pick(*[(1, 2, 5, 12), (1, 2, 3, 4, 5), (1, 2, 3)][dims - 1]) for _ in range(dims)]
    stride, dilation = [pick(1, 2, 2, 3) for _ in taps], [pick(1, 1, 2) for _ in taps]
    padding = [pick(0, 1, 2) for _ in taps]
    extra = [rng.randrange(max(both)) if transposed else 0 for both in zip(stride, dilation, strict=True)]

    def fn(x, weight, bias):
        return torch.convolution(x, weight, bias, stride, padding, dilation, transposed, extra, channels) * 2

    shape = (2, channels, *(pick(*[(24, 61), (9, 16), (5, 6)][dims - 1]) for _ in taps))
    x = channels_last(*shape) if dims > 1 and pick(False, True) else torch.randn(shape)
    weight = torch.randn(*((channels, results) if transposed else (channels * results, 1)), *taps)
    args = [x, weight, torch.randn(channels * results) if pick(False, True) else None]
    trains = pick(False, True)
    args = [arg if arg is None else arg.requires_grad_(trains) for arg in args]
    check(place, fn, *args, compiled=place.compile(fn, dynamic=seed % 5 == 4))
