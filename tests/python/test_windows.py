"""Depthwise convolutions, pooling, resizing and padding, at sizes that reach the schedules of large tensors."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, Place, channels_last, check

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def image(*shape, last=False, dtype=torch.float32):
    return (channels_last(*shape) if last else torch.randn(shape)).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("sides", "taps", "stride", "padding", "dilation", "last"),
    [
        ((301,), (4,), 1, 3, 1, False),
        ((100,), (31,), 3, 7, 2, False),
        ((37, 40), (3, 3), 1, 1, 1, False),
        ((37, 40), (3, 3), 2, 1, 1, True),
        ((22, 19), (5, 3), (2, 1), (0, 4), (1, 3), True),
        ((14, 14), (7, 7), 1, 3, 1, True),
        ((6, 9, 10), (3, 3, 2), (1, 2, 4), 1, 1, False),
    ],
)
def test_a_depthwise_convolution_is_generated(place, sides, taps, stride, padding, dilation, last):
    def convolve(x, weight, bias):
        return F.silu(CONVOLUTIONS[len(sides)](x, weight, bias, stride, padding, dilation, len(weight)))

    check(place, convolve, image(3, 16, *sides, last=last), image(16, 1, *taps), image(16))


@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
@pytest.mark.parametrize(("height", "taps", "stride"), [(23, 3, 1), (19, 5, 1), (14, 7, 1), (37, 5, 2)])
def test_the_weights_of_a_large_depthwise_convolution(device, height, taps, stride, last):
    def fn(x, weight):
        return F.conv2d(x, weight, None, stride, taps // 2, groups=48)

    x = image(100 if device == "cuda" else 2, 48, height, 29, last=last)
    check(Place(device, device), fn, x, image(48, 1, taps, taps))


def test_the_weights_of_a_large_depthwise_convolution_of_volumes(device):
    x = image(100 if device == "cuda" else 3, 8, 9, 13, 17)
    check(Place(device, device), lambda x, weight: F.conv3d(x, weight, None, 1, 1, groups=8), x, image(8, 1, 3, 3, 3))


@pytest.mark.parametrize(("width", "stride"), [(48, 1), (48, 2), (45, 1), (46, 2)])
@pytest.mark.parametrize("channels", [4, 8])
def test_pixels_of_half_a_vector(channels, width, stride):
    def fn(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, None, stride, 2, groups=channels), 3, 2, 1)

    check(PLACES[0], fn, image(5, channels, 90, width, last=True), image(channels, 1, 5, 5))


def test_a_cpu_leaves_strided_windows_of_rgb_pixels_to_the_library():
    x, weight = channels_last(2, 3, 20, 20), torch.randn(3, 1, 3, 3)
    check(PLACES[0], lambda x, w: F.conv2d(x, w, None, 2, groups=3) * 2, x, weight, left={"aten.convolution"})
    check(PLACES[0], lambda x, w: F.conv2d(x, w, None, 1, groups=3) * 2, x, weight)


@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (5, 1)])
def test_a_depthwise_convolution_between_norms(device, taps, stride, last):
    def normalized(x):
        return F.silu((x - x.mean((0, 2, 3), keepdim=True)) * x.var((0, 2, 3), keepdim=True).rsqrt())

    def fn(x, weight):
        return normalized(F.conv2d(normalized(x), weight, None, stride, taps // 2, groups=16))

    x = image(100 if device == "cuda" else 2, 16, 30, 28, last=last)
    check(Place(device, device), fn, x, image(16, 1, taps, taps))


def test_a_depthwise_convolution_joins_its_neighbours(place):
    x, weight = channels_last(2, 24, 30, 30).bfloat16(), torch.randn(24, 1, 3, 3).bfloat16()
    check(place, lambda x, weight: F.conv2d(x.relu(), weight, None, 1, 1, 1, 24).tanh() + x, x, weight, launches=1)


@pytest.mark.parametrize("shape", [(8, 1, 9, 9), (40, 1, 3, 3)], ids=["large", "multiplied"])
def test_other_depthwise_convolutions_stay_with_the_library(shape):
    x, weight = torch.randn(2, 8, 20, 20), torch.randn(shape)
    check(PLACES[0], lambda x, weight: F.conv2d(x, weight, groups=8) * 2, x, weight, left={"aten.convolution"})


def random_window(seed):
    """A pooling, resizing or padding of images, with settings from the seed."""
    pick = random.Random(seed).choice
    size, stride, ceil = pick([2, 3, 4, 5, 7, 13]), pick([1, 1, 2, 3]), pick([False, True])
    padding, dilation, sides = pick([0, size // 2]), pick([1, 1, 2]), (pick([3, 7, 20, 45]), pick([5, 16, 61]))
    mode, corners = pick(["bilinear", "bicubic"]), pick([False, True])
    factor, border = pick([2, 2, 4, 0.5, 1.7]), pick(["reflect", "replicate"])
    return [
        lambda x: F.max_pool2d(x.round() + 0.5, size, stride, padding, dilation, ceil),
        lambda x: F.avg_pool2d(x.contiguous(), size, stride, padding, ceil, corners),
        lambda x: F.adaptive_max_pool2d(x.round() + 0.5, sides) + F.adaptive_avg_pool2d(x, sides),
        lambda x: F.interpolate(x, scale_factor=factor, mode=mode),
        lambda x: F.interpolate(x, sides, mode=mode, align_corners=corners),
        lambda x: F.pad(x, (size, -stride, padding, dilation), border),
    ][seed % 6]


@pytest.mark.parametrize("seed", range(18))
def test_windows_and_their_gradients(place, seed):
    check(place, random_window(seed), image(2, 8, 43, 48, last=seed % 4 == 1))


@pytest.mark.parametrize(("stride", "dilation"), list(itertools.product([2, 3, 4, 6], [2, 3, 4])))
def test_max_pooling_with_a_stride_and_a_dilation(place, stride, dilation):
    def pool(x):
        return F.max_pool2d(x, (2, 5), (stride, dilation), (1, 2), (dilation, stride), ceil_mode=stride == 3)

    check(place, pool, image(2, 3, 31, 38))


@pytest.mark.parametrize("seed", range(6))
def test_windows_at_dynamic_sizes(seed):
    window = random_window(seed)
    compiled = PLACES[0].compile(window)
    for height, width in [(40, 50), (33, 47), (36, 44)]:
        check(PLACES[0], window, image(2, 3, height, width), compiled=compiled)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "size", [{"scale_factor": 0.5}, {"scale_factor": 0.25}, {"size": (5, 16)}], ids=["half", "quarter", "to a size"]
)
def test_shrinking_by_a_power_of_two(place, mode, size):
    sides = (40, 32) if "size" in size else (39, 32)
    check(place, lambda x: F.interpolate(x, mode=mode, **size), image(2, 3, *sides))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("sides", "outputs"), [((1, 2), (9, 5)), ((20, 3), (3, 4)), ((7, 9), (1, 200))], ids=str)
def test_resizing_where_a_pixel_reaches_every_output(place, mode, sides, outputs):
    check(place, lambda x: F.interpolate(x, outputs, mode=mode), image(2, 3, *sides))


@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
def test_wide_uneven_windows_that_choose_one_element(place, last):
    x = image(2, 4, 43, 50, last=last)
    with torch.no_grad():
        x[0, 0, 14, 21] = 9
        x[1, 1] = -torch.inf
    check(place, lambda x: F.adaptive_max_pool2d(x, (3, 7)), x)


@pytest.mark.parametrize("border", ["reflect", "replicate"])
def test_the_borders_of_a_costly_gradient(device, border):
    def fn(x, y):
        return F.pad(x, (1, 2, 2, 1), border) * F.silu(y)

    check(Place(device, device), fn, image(6, 12, 64, 61), image(6, 12, 67, 64))


@pytest.mark.parametrize("length", [100, 501])
def test_rows_that_are_rolled_padded_or_joined(place, length):
    def fn(x, y):
        return x.roll(3, 1).softmax(1), F.pad(x, (5, 9), value=2.0).var(1), torch.cat([x, y], 1).max(1)

    check(place, fn, torch.randn(7, length), torch.randn(7, 29))


def test_overlapping_windows_choose_eagers_element(place):
    x = torch.randint(3, (2, 2, 9, 12, 14)).float()
    x[0, 0, 4, 5, 6] = x[0, 0, 4, 5, 8] = x[0, 0, 5, 2, 7] = torch.nan
    x[1, 1] = -torch.inf
    check(place, lambda x: F.max_pool3d(x, 3, 1, 1, return_indices=True), x.requires_grad_())


@pytest.mark.parametrize(("mode", "corners"), [*itertools.product(["bilinear", "bicubic"], [False, True])])
def test_an_infinite_gradient_reaches_the_pixels_that_it_does_in_eager(mode, corners):
    grad = torch.randn(1, 2, 12, 16)
    grad[0, 0, 0, 0] = grad[0, 1, -1, -1] = grad[0, 1, 5, 6] = torch.inf
    backward = getattr(torch.ops.aten, f"upsample_{mode}2d_backward")
    check(PLACES[0], lambda grad: backward(grad, [12, 16], [1, 2, 6, 8], corners), grad)


@pytest.mark.parametrize("place", PLACES[2:], ids=lambda place: place.name)
@pytest.mark.parametrize("widths", [(1, 2, 3, 0), (9, 9, 7, 7), (2, -1, 1, 1)], ids=str)
def test_circular_padding_is_one_kernel(place, widths):
    x = torch.randn(2, 3, 7, 9)
    check(place, lambda x: F.pad(x, widths, "circular") * 2, x, exact=True, launches=1 if min(widths) >= 0 else None)


def test_the_gradient_of_circular_padding_is_row_major(place):
    check(place, lambda x: F.pad(x, (1, 2, 3, 0), "circular").permute(0, 2, 3, 1).contiguous(), image(2, 3, 7, 9))


def test_a_small_table_that_is_gathered_many_times(place):
    check(place, lambda table, at: table[at] * 2, image(32, 6), torch.randint(32, (300, 512)))


@pytest.mark.parametrize("shuffle", [F.pixel_shuffle, F.pixel_unshuffle])
def test_a_shuffle_of_channels_last_pixels_has_eagers_strides(place, shuffle):
    check(place, lambda x: shuffle(x, 2) * 2, image(2, 12, 8, 6, last=True))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "size",
    [{"scale_factor": 3}, {"scale_factor": (1.1, 0.7)}, {"size": (75, 110)}, {"size": (9, 330)}, {"size": (133, 7)}],
    ids=str,
)
def test_the_gradient_of_nearest_resizing_rounds_positions_as_eager_does(device, mode, size):
    # A GPU's own gradient is not always that of its forward pass.
    check(Place(device, device), lambda x: F.interpolate(x, mode=mode, **size), image(2, 3, 38, 100))


@pytest.mark.parametrize(
    ("sides", "outputs"),
    [((13, 57), (6, 7)), ((29, 10), (14, 3)), ((10, 22), (4, 6)), ((1, 3), (5, 8)), ((6, 4), (9, 6)), ((7, 2), (6, 1))],
    ids=str,
)
def test_adaptive_windows_with_any_remainder(place, sides, outputs):
    def pooled(x):
        return F.adaptive_avg_pool2d(x, outputs), *F.adaptive_max_pool2d(x.round() + 0.5, outputs, return_indices=True)

    check(place, lambda x: (F.adaptive_max_pool2d(x, outputs), *pooled(x)), torch.randn(2, 3, *sides).requires_grad_())
