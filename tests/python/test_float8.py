"""The floats of 8 bits and the wide unsigned integers: conversions to the bit, scaled casts, and what eager refuses."""

import pytest
import torch

import primfuse
from harness import check

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
E4M3 = torch.float8_e4m3fn


def every_code(dtype):
    bits = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def around_each_rounding(dtype):
    """Each number of the format and each midpoint, with the two `float32` on either side, and the extremes."""
    numbers = every_code(dtype).double()
    numbers = numbers[numbers.isfinite() & (numbers >= 0)].unique()
    numbers = torch.cat([numbers, 2 * numbers[-1:] - numbers[-2:-1]])
    single = torch.finfo(torch.float32)
    extremes = torch.tensor([1e-45, 1e-40, single.tiny, single.max, torch.inf, torch.nan])
    points = torch.cat([numbers.float(), ((numbers[1:] + numbers[:-1]) / 2).float(), extremes])
    near = (points.view(torch.int32)[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32).flatten()
    return torch.cat([near, -near])


def run_interpreted(fn, *args):
    return primfuse.make_traced(fn)(*args, executor="reference")


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_code_widens(place, dtype):
    def fn(x):
        return [
            x.to(wide) for wide in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, *FLOAT8)
        ]

    check(place, fn, every_code(dtype), exact=True)


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.int16], ids=str)
def test_every_number_of_16_bits_narrows(place, source):
    check(place, lambda x: [x.to(dtype) for dtype in FLOAT8], every_code(source), launches=1, exact=True)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_ties_and_overflow(place, dtype):
    x = around_each_rounding(dtype)
    check(place, lambda x, y: (x.to(dtype), y.to(dtype)), x, x.double() * (1 + 2**-40), exact=True)


@pytest.mark.parametrize("dtype", FLOAT8[:2], ids=str)
@pytest.mark.parametrize("share", [0.5, 1, 1.03, 1.25])
def test_a_clamp_before_the_cast(place, dtype, share):
    bound = share * torch.finfo(dtype).max

    def fn(x):
        return x.clamp(-bound, bound).to(dtype), x.clamp(max=bound).to(dtype), x.clamp(bound, -bound).to(dtype)

    check(place, fn, around_each_rounding(dtype), launches=1, exact=True)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_the_interpreter_agrees(dtype):
    x = torch.cat([around_each_rounding(dtype), every_code(torch.float16).float(), every_code(torch.bfloat16).float()])
    narrow, wide = run_interpreted(lambda x, codes: (x.to(dtype), codes.float()), x, every_code(dtype))
    torch.testing.assert_close(narrow.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(wide, every_code(dtype).float(), rtol=0, atol=0, equal_nan=True)


def scaled(x, dims):
    scale = x.abs().amax(dims, keepdim=True).float() / 512
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def scaled_by_powers(x):
    blocks = x.unflatten(-1, (-1, 32)).float()
    scale = (blocks.abs().amax(-1, keepdim=True) / 256).to(torch.float8_e8m0fnu)
    return (blocks / scale.float()).clamp(-448, 448).to(E4M3).flatten(-2), scale


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda x: scaled(x, -1), 1),
        (lambda x: scaled(x.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)), (1, 3)), 1),
        (scaled_by_powers, 1),
        (lambda x: scaled(x, (0, 1)), range(1, 4)),
    ],
    ids=["rows", "blocks", "powers", "tensor"],
)
def test_scaled_casts(place, fn, launches):
    check(place, fn, torch.randn(128, 256, dtype=torch.bfloat16), launches=launches, exact=True)


def test_rounding_stays_inside_a_kernel_even_with_fast_math(device):
    x = torch.randn(100, device=device)
    compiled = torch.compile(lambda x: x.to(E4M3).float(), backend="primfuse", options={"fast_math": True})
    assert torch.equal(compiled(x), x.to(E4M3).float())
    assert primfuse.stats().kernels_launched == 1


def test_gradients_pass_through_a_cast(place):
    check(place, lambda x: x.to(E4M3).float() * x, torch.randn(40, requires_grad=True), exact=True)


def test_a_scaled_product_is_left_to_the_library(place):
    if place.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")

    def fn(x, w):
        (a, a_scale), (b, b_scale) = scaled(x, (0, 1)), scaled(w, (0, 1))
        return torch._scaled_mm(a, b.t(), a_scale.view(()), b_scale.view(()), out_dtype=torch.bfloat16) + 1

    check(place, fn, torch.randn(32, 64), torch.randn(48, 64), left=["aten._scaled_mm"], exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_float8_weights_widen_inside_a_product(place, dtype):
    x, weights = torch.randn(4, 256).to(E4M3), torch.randn(64, 256).to(E4M3)
    check(place, lambda x, w: x @ w.to(x.dtype).t(), x.to(dtype), weights)
    check(place, lambda x, w, like: x.to(like) @ w.to(like).t(), x, weights, torch.ones(1, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOAT8 + UNSIGNED, ids=str)
def test_elements_move_and_compare(place, dtype):
    if (place.device, dtype) == ("cuda", torch.float8_e8m0fnu):
        pytest.skip("eager cannot join these on a GPU")

    def fn(x, at, number):
        padded = torch.nn.functional.pad(x, (1, 2), value=2)
        # Eager lacks these two on a GPU.
        picked, rolled = (x.t()[3:], x.t()) if x.is_cuda else (x.t()[at], x.t().roll(1, 0))
        moved = torch.cat([picked, rolled]), padded, torch.ones_like(x), x.repeat(1, 2)
        return *moved, x[:, 1:] == x[:, :-1], x != 2, number.to(x.device).float() + x.float()

    x = (torch.rand(6, 35) * 4).to(dtype)
    check(place, fn, x, torch.tensor([3, -1]), x[0, 0].clone(), exact=True)


def test_a_cache_of_float8_is_updated_in_place(place):
    def fn(cache, at, keys):
        cache[:, at] = keys.to(E4M3)
        return cache[0].float()

    check(place, fn, torch.randn(2, 64, 16).to(E4M3), torch.tensor([5, 9]), torch.randn(2, 2, 16), exact=True)


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_unsigned_integers(place, dtype):
    top = torch.iinfo(dtype).max
    x = torch.tensor([0, 1, 7, top // 3, top // 2, top // 2 + 1, top - 1, top] * 5, dtype=dtype)

    def conversions(x, y):
        wide = [x.to(other) for other in (torch.float64, torch.float32, torch.bfloat16, torch.int64, *UNSIGNED)]
        return *wide, x.bool(), y.to(dtype), y.float().to(dtype)

    check(place, conversions, x, torch.linspace(0, 0.99 * top, 40, dtype=torch.float64), exact=True)
    if place.device == "cpu":  # Eager has few of these on a GPU.
        check(place, lambda x, y: (x * y, x * 3, x * 0.5, x & y, x | 5, x ^ y, x.sum()), x, x.roll(1), exact=True)


@pytest.mark.parametrize("dtype", FLOAT8 + UNSIGNED, ids=str)
@pytest.mark.parametrize(
    "fn",
    [lambda x: x + x, lambda x: x < x, lambda x: x.amax(), lambda x: torch.arange(3, dtype=x.dtype)],
    ids=["add", "lt", "amax", "arange"],
)
def test_what_eager_refuses_is_refused(dtype, fn):
    x = torch.ones(4).to(dtype)
    for function in (fn, torch.compile(fn, backend="primfuse")):
        with pytest.raises(NotImplementedError, match="not implemented for"):
            function(x)
