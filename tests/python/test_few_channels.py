"""A GPU generates the convolutions of few input channels."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, channels_last, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..16").split("..")))
CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
WINDOWS = {"stride": (1, 1, 1, 2, 3), "padding": (0, 0, 1, 3), "dilation": (1, 1, 1, 2)}
LIBRARY = ["aten.convolution"]
on_gpus = pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)


def small_integers(*shape):
    """Their sums are exact in any order, in TF32 and in 16 bits."""
    return torch.randint(-1, 2, shape).float()


@on_gpus
@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
def test_the_ops_after_a_first_layer_join_its_kernel(place, last):
    def layer(x, weight, bias):
        return F.hardswish(F.conv2d(x, weight, bias, padding=1))

    x = (channels_last if last else torch.randn)(2, 3, 45, 47)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        # One launch pads the images and orders the weights.
        check(place, layer, x, torch.randn(16, 3, 3, 3), torch.randn(16), launches=2)


@on_gpus
def test_the_library_keeps_the_gradients(place):
    args = small_integers(2, 3, 66, 66), small_integers(8, 3, 3, 3).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(place, F.conv2d, *args, left=["aten.convolution_backward"])


@on_gpus
@pytest.mark.parametrize(
    ("channels", "taps", "outputs"), [(9, (1, 1), 16), (8, (5, 5), 16), (3, (3, 3), 18), (1, (1, 16), 16)], ids=str
)
def test_the_library_keeps_the_others(place, channels, taps, outputs):
    x, weight = small_integers(1, channels, 80, 80), small_integers(outputs, channels, *taps)
    check(place, lambda x, weight: F.conv2d(x, weight) + 1, x, weight, left=LIBRARY, exact=True)


def random_layer(seed, outputs):
    """A function and its arguments. The convolution has about so many `outputs`."""
    rng = random.Random(seed)
    pick = lambda *choices: rng.choice(choices)  # noqa: E731
    taps = pick((4,), (7,), (15,), (1, 1), (3, 3), (3, 3), (2, 5), (4, 4), (5, 5), (7, 7), (3, 3, 3), (2, 1, 3))
    dtype = pick(torch.float32, torch.float32, torch.bfloat16, torch.float16) if math.prod(taps) < 49 else torch.float32
    channels = min(pick(1, 2, 3, 3, 4, 8), (150 if dtype == torch.float32 else 81) // math.prod(taps))
    width, batch = pick(8, 12, 16, 40), pick(1, 2, 3)
    window = {name: [pick(*values) for _ in taps] for name, values in WINDOWS.items()}
    side = math.ceil((outputs / width / batch) ** (1 / len(taps)))
    sides = [side * step + count * gap for count, step, _, gap in zip(taps, *window.values(), strict=True)]
    x = small_integers(batch, channels, *sides).to(dtype)
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    after = pick(
        lambda y: y,
        lambda y: y.relu() * 2,
        lambda y: y.movedim(1, -1).contiguous() + 1,
        lambda y: y[:, ::2] - y[:, 1::2].abs(),
        lambda y: y.amax(1),
        lambda y: y.flip(-1) + y,
    )

    def layer(x, weight, *bias):
        return after(CONVOLUTIONS[len(taps)](x.neg(), weight, *bias, **window))

    parameters = [small_integers(width, channels, *taps), small_integers(width)][: pick(1, 2)]
    return layer, [pick(x, x, last), *(own.to(dtype) for own in parameters)]


@on_gpus
@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers(place, seed):
    layer, args = random_layer(seed, 1 << 23 if place.device == "cuda" else 1 << 16)
    # A sum of negative zeros may have either sign.
    check(place, lambda *args: layer(*args) + 0.5, *args, exact=True)
