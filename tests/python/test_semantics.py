"""Kinds of program that fusion compilers tend to get wrong."""

import math

import pytest
import torch

import primfuse
from harness import PLACES, check

INF, NAN = float("inf"), float("nan")


def tiled(*values, dtype=torch.float32):
    """Long and odd, so that each value meets both a kernel's vectors and its tail."""
    return torch.tensor(values, dtype=dtype).repeat(41)


EXACT = {
    "zero_times_infinity": (lambda x: x * 0 + 1, [tiled(INF, -INF, NAN, 5.0)]),
    "adding_zero_to_negative_zero": (lambda x: 1 / (x.ceil() + 0), [tiled(-0.5, 0.5, -0.0)]),
    "dividing_by_one_copies": (lambda x: x / 1, [torch.randn(3, 11)]),
    "round_trip_through_a_narrow_type": (lambda x: x - x.half().float(), [torch.randn(203) * 50]),
    "each_bf16_op_rounds": (lambda x, y: (x + y) * y - x, [torch.randn(203).bfloat16(), torch.randn(203).bfloat16()]),
    "no_contraction_across_ops": (lambda x, y: x * y - y * x.clone(), [torch.randn(203), torch.randn(203)]),
    "unsigned_wraps_before_promotion": (lambda n, x: x + -n, [tiled(0, 1, 255, dtype=torch.uint8), tiled(1.0, 2, 3)]),
    "signs_of_integer_division": (
        lambda a, b: (a // b, a % b, torch.fmod(a, b)),
        [tiled(7, -7, 7, -7, dtype=torch.int64), tiled(2, 2, -2, -2, dtype=torch.int64)],
    ),
    "argmax_takes_nan_then_the_first": (
        lambda x: x.argmax(-1),
        [torch.stack([tiled(0.0, NAN, 9.0), tiled(4.0, 1.0, 4.0)])],
    ),
    "extremes_keep_nan": (
        lambda a, b: (a.maximum(b), a.minimum(b), a.relu(), a.amax()),
        [tiled(NAN, 0.5, 3.0), tiled(2.0, NAN, -INF)],
    ),
    "folded_atan2_of_zeros": (lambda x: x + torch.atan2(torch.zeros_like(x), torch.zeros_like(x)), [tiled(1.0, 2.0)]),
    "softmax_of_huge_scores": (lambda x: (x * 1e12).softmax(-1), [torch.randn(5, 131)]),
    "transposed_result": (lambda x: x.t() * 2, [torch.randn(33, 45)]),
    "channels_last_result": (lambda x: x.relu(), [torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last)]),
    "reduction_of_nothing": (lambda x: (x.mean(0), x.sum(0)), [torch.empty(0, 3)]),
    "zero_dimensional": (lambda x, y: x * y + 1, [torch.tensor(2.5, dtype=torch.float64), torch.randn(9)]),
}


@pytest.mark.parametrize("case", EXACT)
def test_equals_eager_exactly(place, case):
    fn, args = EXACT[case]
    check(place, fn, *args, exact=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_powers_wrap_as_in_eager(place, dtype):
    limits = torch.iinfo(dtype)
    base, exponent = torch.randint(limits.min, limits.max, (2, 4001)) >> torch.randint(limits.bits, (2, 4001))
    check(place, lambda a, b: a**b, base.to(dtype), exponent.to(dtype), exact=True, launches=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_small_powers_stay_within_four_ulps(place, dtype):
    exponents = [-7, -6, -5, -4, -3, 4, 5, 6, 7, 8, *(quarters / 4 for quarters in range(-11, 12) if quarters % 4)]
    limits = torch.finfo(dtype)
    sizes = torch.logspace(math.log10(limits.tiny) - 6, math.log10(limits.max) - 0.1, 1501, dtype=torch.float64)
    x = torch.cat([sizes, -sizes[::7], torch.tensor([0.0, -0.0, INF, -INF, NAN])]).to(place.device, dtype)
    powers = place.compile(lambda x: [x**exponent for exponent in exponents])(x)
    assert not primfuse.stats().fallback_ops
    for exponent, power in zip(exponents, powers, strict=True):
        exact = (x.double() ** exponent).to(dtype)
        torch.testing.assert_close(power, exact, rtol=4 * limits.eps, atol=4 * limits.eps * limits.tiny, equal_nan=True)
        assert torch.equal(power[exact == 0].signbit(), exact[exact == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_inverse_error_functions_are_accurate_in_their_tails(place, dtype):
    small = torch.logspace(-323, 0, 3001, dtype=torch.float64).to(dtype)
    x = torch.cat([torch.linspace(-1, 1, 1001, dtype=dtype), small, 1 - small, tiled(2.0, -INF, NAN, dtype=dtype)])
    x = x.to(place.device)

    def inverses(x):
        return x.erfinv(), torch.special.ndtri(x)

    eps, subnormal_step = torch.finfo(dtype).eps, torch.finfo(dtype).eps * torch.finfo(dtype).tiny
    for got, want in zip(place.compile(inverses)(x), inverses(x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=12 * eps, atol=subnormal_step, equal_nan=True)
    assert primfuse.stats().kernels_launched == 1


def test_views_launch_nothing(place):
    check(place, lambda x: (x.t(), x[1:, ::2], x.view(-1), x.expand(2, 4, 6)), torch.randn(4, 6), launches=0)


def test_results_that_alias_each_other(place):
    def fn(x):
        y = x + 1
        return y, y.t()

    check(place, fn, torch.randn(4, 6), launches=1)
    whole, transposed = place.compile(fn)(torch.randn(4, 6, device=place.device))
    assert whole.data_ptr() == transposed.data_ptr()


def test_constants_and_results_that_are_not_tensors(place):
    def fn(x):
        return x + torch.tensor([1.0, 2.0, 3.0], device=x.device), None, 3, "text"

    check(place, fn, torch.randn(2, 3), launches=1)


@pytest.mark.parametrize("index", [5, -6, 2**40])
@pytest.mark.parametrize(
    "place", PLACES[:2], ids=lambda place: place.name
)  # On a GPU it would end the process's use of it.
def test_an_index_out_of_range_raises(place, index):
    with pytest.raises(IndexError) as raised:
        place.compile(lambda x, i: x[i] * 2)(torch.randn(5), torch.tensor([0, index]))
    assert isinstance(raised.value, primfuse.Error)


def test_integer_division_by_zero_raises():
    with pytest.raises(primfuse.Error, match="ZeroDivisionError"):
        PLACES[0].compile(lambda a, b: a // b)(torch.tensor([4, 2]), torch.tensor([2, 0]))


def test_rounding_to_bfloat16_keeps_every_nan(place):
    def fn(x, wide):
        return x * 3 - x.flip(0), (x.float() + wide).bfloat16(), torch.where(x > 0, x.float(), wide).bfloat16()

    every_number = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    # Rounded as numbers, the first two would carry into the sign, and the third would become infinite.
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0], dtype=torch.int32).view(torch.float32).repeat(1 << 14)
    check(place, fn, every_number, nans, exact=True)
