"""Large windows, resizes and norms whose intermediate values stay on chip, a slab at a time."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import Place, channels_last, check, observe

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))
# Smaller tensors stay in the cache, and get no tandem.
ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 23}


def smoothed(x):
    return F.max_pool2d(F.softplus(x), 5, 1, 2)


def images(device, *sample, make=torch.randn):
    return make(ELEMENTS[device] // math.prod(sample) + 1, *sample, device=device)


def test_the_passes_of_a_window_are_one_kernel(device):
    check(Place(device, device), smoothed, images(device, 12, 45, 45), launches=1)


@pytest.mark.parametrize("channels", [2, 3, 10])
def test_the_gradient_of_a_group_norm_takes_one_pass(device, channels):
    x = images(device, 32 * channels, 16, 16).requires_grad_()
    weight, bias = torch.randn(2, 32 * channels, device=device)
    check(Place(device, device), lambda x, weight, bias: F.group_norm(x, 32, weight, bias), x, weight, bias, launches=2)


def test_a_batch_of_any_size_takes_the_same_kernel(device):
    place, x = Place(device, device), images(device, 12, 45, 45)
    compiled, first = place.compile(smoothed), x.clone()
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first)
    for batch in (x, x[:2], x[:7], torch.cat([x, x[:3]])):
        primfuse.reset_stats()
        torch.testing.assert_close(compiled(batch), smoothed(batch))
        assert (primfuse.stats().kernels_launched, primfuse.stats().kernels_compiled) == (1, 0)


def test_a_report_names_the_ops_of_each_group():
    text = str(primfuse.explain(smoothed, images("cpu", 12, 45, 45)))
    assert "log1p" in text
    assert "; then " in text


def random_program(seed, device):
    rng = random.Random(seed)
    pick = lambda *choices: rng.choice(choices)  # noqa: E731

    def random_step():
        side, dim, mode = pick(3, 5), pick(0, 1, 2, 3, 3), pick("constant", "reflect", "replicate", "circular")
        factor, filter_ = pick(0.75, 1.5, 2), pick("bilinear", "bicubic")
        return pick(
            lambda x: F.avg_pool2d(F.softplus(x), side, 1, side // 2),
            lambda x: F.avg_pool2d(F.gelu(x), side, 2, 1),
            lambda x: F.interpolate(x.tanh(), scale_factor=factor, mode=filter_),
            lambda x: F.pad(x.cumsum(max(dim, 1)), (2, 1, 1, 2), mode),
            lambda x: F.pad(x.softmax(dim), (1, 1, 0, 2), mode),
            lambda x: (lambda y: y - y.roll(1, dim) + y.flip(dim))(F.softplus(x).log1p()),
            lambda x: F.instance_norm(x).transpose(2, 3).contiguous(),
        )

    steps = [random_step() for _ in range(pick(1, 2, 2, 3))]
    keeps_first = rng.random() < 0.25

    def fn(x):
        x = first = steps[0](x)
        for step in steps[1:]:
            x = step(x)
        return (x, first) if keeps_first else x

    sample = pick(3, 16, 32), pick(16, 23, 40), pick(16, 30, 57)
    x = images(device, *sample, make=pick(torch.randn, torch.randn, channels_last))
    return fn, x.requires_grad_(rng.random() < 0.3)


def assert_accurate(compiled, fn, x):
    """As `check` judges, but on the device, since tensors of this size take long on the host."""
    primfuse.reset_stats()
    wide = x.detach().double().requires_grad_(x.requires_grad)
    results = [observe(function, [argument])[0] for function, argument in [(compiled, x), (fn, x), (fn, wide)]]
    for got, want, exact in zip(*results, strict=True):
        assert (got - exact).norm() <= 2 * (want - exact).norm() + 4 * torch.finfo(got.dtype).eps * exact.norm()
    assert primfuse.stats().kernels_launched > 0
    assert not primfuse.stats().fallback_ops


@pytest.mark.parametrize("seed", SEEDS)
def test_random_chains(device, seed):
    fn, x = random_program(seed, device)
    compiled = Place(device, device).compile(fn)
    # From the second on, Dynamo makes the batch symbolic.
    for size in (len(x), len(x) + 3, len(x) // 2 + 2):
        assert_accurate(compiled, fn, x.detach()[torch.arange(size) % len(x)].requires_grad_(x.requires_grad))
