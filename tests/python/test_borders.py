"""Random chains of padding, cropping, joining and rolling, with borders wide enough to hide whole vectors."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import channels_last, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..40").split("..")))


def random_step(rng):
    dim = rng.choice([-1, -1, -2, -2, -3])
    before, after, above, below = (rng.choice([0, 1, 3, 7, 8, 9, 15, 16, 21, 40]) for _ in range(4))
    mode = rng.choice(["reflect", "replicate", "circular"])
    value, step = rng.choice([0, 0, 2]), rng.choice([1, 1, 2, 3])

    def cropped(x):
        return x[..., min(above, x.shape[-2] // 3) :, min(before, x.shape[-1] // 3) : x.shape[-1] * 5 // 6 + 1 : step]

    def with_a_patch(x):
        x = x.clone()
        cropped(x).mul_(2)
        return x

    def with_mirrored_borders(x):
        return F.pad(x, [min(before, x.shape[-1] - 1)] * 2 + [0, min(below, x.shape[-2] - 1)], mode)

    return rng.choice(
        [
            lambda x: F.pad(x, (before, after, above, below), value=value),
            lambda x: F.pad(x, (before, after, above, below), value=value),
            cropped,
            cropped,
            with_a_patch,
            with_mirrored_borders,
            lambda x: torch.cat([x.narrow(dim, 0, min(before + 1, x.shape[dim])) * 2, x], dim),
            lambda x: x.roll(before - after, dim) + x,
            lambda x: x.flip(dim),
            lambda x: x.transpose(-1, -2),
            lambda x: x.triu(before - after),
            lambda x: x + F.pad(x, (before, -before, -1, 1)) if before < x.shape[-1] and x.shape[-2] > 1 else x,
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_borders(place, seed):
    rng, is_dynamic = random.Random(seed), seed % 5 == 4
    steps = [random_step(rng) for _ in range(rng.randint(1, 3))]
    finish = rng.choice([lambda x: x + 1, lambda x: x + 1, lambda x: x.sum(-1), lambda x: x.sum(-2)])

    def fn(x):
        for step in steps:
            x = step(x)
        # At dynamic sizes a gradient is taken as row-major or channels-last, however its result is laid out.
        return finish(x.contiguous() if is_dynamic else x)

    shape = rng.choice([1, 2]), rng.choice([1, 3, 8]), rng.randint(12, 50), rng.randint(12, 150)
    dtype = rng.choice([torch.float32, torch.float32, torch.float32, torch.float64, torch.int64, torch.bfloat16])
    x = (rng.choice([torch.randn, torch.randn, channels_last])(*shape) * 3).round().add(0.0).to(dtype)
    x.requires_grad_(dtype == torch.float32 and rng.random() < 0.6)
    check(place, fn, x, compiled=place.compile(fn, dynamic=is_dynamic))


@pytest.mark.parametrize("shift", [0, 1, 3, -6])
def test_a_whole_turn_of_an_image_has_eagers_strides(place, shift):
    check(place, lambda x: x.roll((shift, 1), (1, 3)) * 2, channels_last(2, 3, 5, 7), exact=True)
