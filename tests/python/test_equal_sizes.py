"""Dynamic sizes that must be equal though they are spelt differently, as after halving and doubling an image."""

import pytest
import torch
import torch.nn.functional as F

from harness import channels_last, check, check_scenario


def skip_connection(x):
    return x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0, mode="bilinear")


def two_levels(x):
    half = F.max_pool2d(x, 2)
    half = half + F.interpolate(F.max_pool2d(half, 2), scale_factor=2.0)
    return torch.cat([x, F.interpolate(half, scale_factor=2.0)], 1)


def in_windows(x):
    batch, channels, height, width = x.shape
    windows = x.reshape(batch, channels, height // 4, 4, width // 4, 4)
    return (windows - windows.mean((3, 5), keepdim=True)).reshape(x.shape) * x


def through_pixel_shuffles(x):
    return F.pixel_shuffle(F.pixel_unshuffle(x, 2).softmax(1), 2) + x


@pytest.mark.parametrize("fn", [skip_connection, two_levels, in_windows, through_pixel_shuffles])
@pytest.mark.parametrize("make", [torch.randn, channels_last], ids=["row-major", "channels-last"])
def test_every_multiple_gives_eagers_results_and_gradients(place, fn, make):
    compiled = place.compile(fn, dynamic=True)
    for sides in [(16, 40), (12, 36), (20, 8)]:
        check(place, fn, make(2, 3, *sides).requires_grad_(), compiled=compiled)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_resize_that_doubled_or_halved_once_serves_other_ratios(place, mode):
    def fn(small, large):
        return (
            large + F.interpolate(small, large.shape[2:], mode=mode),
            small * F.interpolate(large, small.shape[2:], mode=mode),
        )

    compiled = place.compile(fn, dynamic=True)
    for small, large in [((7, 9), (14, 18)), ((5, 11), (10, 22)), ((7, 9), (13, 18)), ((6, 5), (24, 21))]:
        images = [torch.randn(2, 3, *sides, requires_grad=True) for sides in (small, large)]
        check(place, fn, *images, compiled=compiled)


def test_an_input_is_updated_in_place(place):
    def fn(x):
        x[:, 1:] += skip_connection(x)[:, 1:]
        return x[:, 0]

    compiled = place.compile(fn, dynamic=True)
    for sides in [(16, 40), (12, 34)]:
        check(place, fn, torch.randn(2, 3, *sides), compiled=compiled)
        check(place, fn, torch.randn(3, 3, *sides)[1:], compiled=compiled)


def test_heads_of_a_dynamic_width_take_one_launch(place):
    def fn(x):
        return F.normalize(x.view(len(x), 8, x.shape[1] // 8), dim=-1).view(x.shape) + x

    compiled = place.compile(fn, dynamic=True)
    for width in (256, 264):
        check(place, fn, torch.randn(50, width), compiled=compiled, launches=1)


def test_backward_notices_a_change_to_a_saved_input():
    def change_after_forward(compile):
        x = torch.randn(2, 3, 8, 12, requires_grad=True).clone()
        result = compile(lambda x: skip_connection(x) * x, dynamic=True)(x)
        x.add_(1)
        result.sum().backward()

    check_scenario(change_after_forward, raises="modified by an inplace operation")
