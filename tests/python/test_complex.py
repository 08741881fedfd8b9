"""Complex numbers: formulas, lazy signs, views between them and their parts, updates, and gradients."""

import itertools

import pytest
import torch

import primfuse
from harness import assert_same, check, scenario

COMPLEX = [torch.complex64, torch.complex128]
FUNCTIONS = """
    abs angle sgn neg reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin
    acos atan asinh acosh atanh sigmoid conj_physical isnan isinf isfinite isreal
"""


def numbers(*shape, dtype=torch.complex64, **options):
    return torch.randn(shape, dtype=dtype, **options)


def grid(magnitudes, dtype=torch.complex64):
    parts = [sign * magnitude for magnitude in magnitudes for sign in (1, -1)]
    return torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)], dtype=dtype)


def rope(x, angles):
    pairs = torch.view_as_complex(x.to(angles.dtype).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(x.dtype)


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_functions_on_axes_cuts_and_near_zero(place, name):
    """Each result by itself, where the contract's norm would let the large hide the small."""
    function, z = getattr(torch, name), grid([0.0, 1e-6, 0.3, 0.999, 1.5, 7.0, 30.0])
    z = z[z != 0] if name in ("reciprocal", "rsqrt") or name.startswith("log") else z
    for dtype in COMPLEX:
        got = place.compile(lambda z: function(z))(z.to(place.device, dtype)).cpu()
        truth = function(z.to(torch.complex128)).to(got.dtype)
        torch.testing.assert_close(got, truth, rtol=2e-6 if dtype == torch.complex64 else 1e-13, atol=0)
    assert primfuse.stats().kernels_launched == 2
    assert not primfuse.stats().fallback_ops


def test_infinities_and_signs_of_zero(place):
    def fn(z):
        return (
            z.abs(),
            z.angle(),
            z.conj_physical(),
            z * z,
            z.isnan(),
            z.isinf(),
            z.isfinite(),
            z.bool(),
            z == z.flip(0),
        )

    check(place, fn, grid([0.0, 1.0, torch.inf, torch.nan]))
    # Eager's GPU gives some of these zeros other signs, so the CPU is the reference everywhere.
    z, functions = grid([0.0, 2.0]), lambda z: (z.log(), z.sqrt(), 1 / z, z.exp())
    for got, want, wide in zip(
        place.compile(functions)(z.to(place.device)), functions(z), functions(z.cdouble()), strict=True
    ):
        assert_same(got.cpu(), want, wide)
    # It also overflows in the first of these, whose real part is finite.
    z = torch.tensor([89 + 1j, 200 + 0j, -200 + 1j, complex(-torch.inf, 0)])
    assert_same(place.compile(lambda z: z.exp())(z.to(place.device)).cpu(), z.exp(), z.cdouble().exp())


def test_no_square_overflows_or_underflows(place):
    z = grid([1e-30, 1e30])
    for got, want in zip(*(fn(z.to(place.device)) for fn in (place.compile(_scaled), _scaled)), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-37)
    assert primfuse.stats().kernels_launched == 1


def _scaled(z):
    return z.abs(), z.sqrt(), z.log(), z / z.conj()


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_arithmetic_promotes(place, dtype):
    def fn(z, w, x, count):
        mixed = z * w + x / z - count, (2 - 1j) * x, x.double() + z, count * 1j, torch.add(z, w, alpha=2j)
        return *mixed, z**2, z**-1, torch.where(x > 0, z, 1j), torch.complex(x, x * 2), torch.full_like(z, 3 - 4j)

    check(place, fn, numbers(5, 33, dtype=dtype), numbers(33), torch.randn(5, 1), torch.arange(33))


def test_reductions(place):
    def fn(z):
        sums = z.sum(), z.sum(0), z.mean(1, keepdim=True), z.cumsum(1), z[0] @ z[1], torch.vdot(z[0], z[1])
        return *sums, torch.linalg.vector_norm(z, dim=1), torch.linalg.vector_norm(z, 1), *torch.var_mean(z, 1)

    check(place, fn, numbers(7, 300))


def test_elements_move(place):
    def fn(z, at):
        moved = torch.cat([z, z.flip(0)], 1), z.t().contiguous(), z[at], z.tril(), z.index_add(0, at, z[:3])
        return *moved, z[1:, ::2], z.t(), z.diagonal()

    check(place, fn, numbers(9, 12)[1:], torch.tensor([4, 0, 4]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel(place, dynamic):
    compiled = place.compile(rope, dynamic=dynamic)
    for length in (24, 40):
        x, angles = torch.randn(3, length, 64, dtype=torch.bfloat16), torch.randn(length, 32)
        check(place, rope, x, angles, launches=1, compiled=compiled)


def test_dynamic_sizes(place):
    def fn(z):
        return (z[1:] * z[:-1].conj()).t(), z.abs().sum(1)

    compiled = place.compile(fn, dynamic=True)
    for rows in (5, 18):
        check(place, fn, numbers(rows, rows + 2), compiled=compiled)


@pytest.mark.parametrize(
    "fn",
    [
        lambda z, x: (z * z.exp() / (z + 3j)) * x,
        lambda z, x: z.abs() + z.angle() * x,
        lambda z, x: torch.polar(x.exp(), z.real) + torch.complex(z.imag, x),
        lambda z, x: (z.conj() * x * z).sum(0),
        lambda z, x: torch.view_as_real(z * torch.view_as_complex(torch.stack([x, x * x], -1))),
        lambda z, x: z.conj().imag * x,
    ],
    ids=["arithmetic", "polar_parts", "constructors", "conjugate", "views", "negated"],
)
def test_gradients(place, fn):
    check(place, fn, numbers(6, 20, requires_grad=True), torch.randn(6, 20, requires_grad=True))


def test_updates_through_parts_and_conjugates(place):
    def fn(z, x):
        z.real.mul_(2)
        z[1:3].imag.copy_(x[:2, :, 0])
        z.conj()[4].add_(1j)
        torch.view_as_complex(x).mul_(1 + 2j)
        return z + 1

    check(place, fn, numbers(6, 20), torch.randn(6, 20, 2))


LAZY = {
    "conj": torch.conj,
    "adjoint": lambda z: z.mH,
    "imag": lambda z: z.conj().imag,
    "twice": lambda z: z.conj().conj(),
}


@pytest.mark.parametrize("name", LAZY)
@scenario
def test_a_lazy_result_stays_a_view(compile, device, name):
    z = numbers(3, 4, device=device)
    of_input, y, of_result = compile(lambda z: (LAZY[name](z), (y := z * 2), LAZY[name](y)))(z)
    z.add_(1j), y.add_(1j)
    return [(view.is_conj(), view.is_neg(), view.resolve_conj().resolve_neg()) for view in (of_input, of_result)]


@scenario
def test_a_conjugated_input(compile, device):
    compiled, z = compile(lambda z: (z * 2j + z.conj(), z.imag + 1)), numbers(3, 4, device=device)
    return compiled(z), compiled(z.conj()), compiled(z)


def test_the_library_takes_a_conjugated_factor_as_it_lies(place):
    check(place, lambda z: (z + 1).mH @ z * 2, numbers(8, 8), launches=2, left=["aten._conj", "aten.mm"])


def test_work_between_transforms(place):
    def fn(x, response):
        return torch.fft.irfft(torch.fft.rfft(x) * response.exp()) + 1

    check(place, fn, torch.randn(3, 16), numbers(9), left=["aten._fft_r2c", "aten._fft_c2r"])


def test_what_has_no_formula_runs_in_pytorch(place):
    check(place, lambda z: (z + 1) ** (1 + 2j) * z.prod(), numbers(5), left=["aten.pow.Tensor_Scalar", "aten.prod"])


@pytest.mark.parametrize("fn", [torch.floor, torch.relu, lambda z: z < z, lambda z: z.amax(), lambda z: z // z])
def test_what_eager_refuses_is_refused(fn):
    for function in (fn, torch.compile(lambda z: fn(z), backend="primfuse")):
        with pytest.raises((RuntimeError, TypeError)):
            function(numbers(4))


def test_the_interpreter_takes_complex_tensors():
    def fn(z):
        z[0] = 1j
        return z.exp()[1:], torch.view_as_real(z)

    z = numbers(4, 3)
    for got, want in zip(primfuse.make_traced(fn)(z.clone(), executor="reference"), fn(z), strict=True):
        torch.testing.assert_close(got, want)


def test_a_saved_program_holds_complex_weights(tmp_path):
    class Rotation(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", numbers(8, 4))

        def forward(self, x):
            return torch.view_as_real(torch.view_as_complex(x) * self.turns)

    module, x = Rotation(), torch.randn(8, 4, 2)
    primfuse.export(module, (x,), tmp_path / "rotation.pfx")
    assert_same(primfuse.load(tmp_path / "rotation.pfx")(x), module(x), module(x.double()))


VIEWED = [torch.uint8, torch.float8_e5m2, torch.int16, torch.bfloat16, torch.float32, torch.int64, *COMPLEX]


@pytest.mark.parametrize("source", VIEWED, ids=str)
def test_bytes_are_viewed_as_any_dtype(place, source):
    def fn(x):
        return [x[1:].view(dtype)[:, 1:].repeat(1, 2) for dtype in VIEWED], [x[2].view(dtype) for dtype in VIEWED]

    x = torch.randint(0, 256, (4, 96), dtype=torch.uint8) & 0xB7  # No exponent is all ones.
    check(place, fn, x.view(source), exact=True)


def test_a_gradient_that_eager_leaves_conjugated_is_marked_by_pytorch(place):
    z, x = numbers(6, 20, requires_grad=True), torch.randn(6, 20, requires_grad=True)
    check(place, lambda z, x: (z.conj() * x).sum(0), z, x, left={"aten._conj"})


def test_the_first_call_sees_conjugated_factors(place):
    z = numbers(2, 5, 5, requires_grad=True, device=place.device)
    gradients = (
        torch.autograd.grad(fn(z).abs().sum(), z) for fn in (place.compile(lambda z: z.mH @ z), lambda z: z.mH @ z)
    )
    torch.testing.assert_close(*gradients)
