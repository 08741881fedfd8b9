"""One program for many sizes."""

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import PLACES, check, scenario


def test_a_new_batch_size_compiles_nothing(place):
    def fn(x, weight):
        return F.layer_norm(x, (48,), weight).relu()

    def batch(rows):
        return torch.randn(rows, 48, device=place.device), torch.ones(48, device=place.device)

    compiled, first = place.compile(fn), batch(6)
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled(*first)
    primfuse.reset_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in (batch(7), batch(9)):
            torch.testing.assert_close(compiled(*args), fn(*args))
    assert primfuse.stats() == primfuse.Stats(kernels_compiled=0, kernels_launched=2, cache_hits=0, fallback_ops={})


def test_every_size_class_of_a_reduction(place):
    def fn(x):
        return x.softmax(-1)

    compiled = place.compile(fn, dynamic=True)
    for shape in [(3, 8), (5, 2), (2, 129), (4, 1024), (2, 5003), (7, 8)]:
        check(place, fn, torch.randn(shape), compiled=compiled)


def test_few_fields_get_code_of_their_own(device):
    def fn(x):
        return x * x.sum(-1, keepdim=True)

    compiled = torch.compile(fn, backend="primfuse", dynamic=True)
    for rows, fields, is_new in [(22000, 3, True), (22016, 3, False), (22000, 5, True), (22032, 3, False)]:
        x = torch.randint(-4, 5, (rows, fields), device=device).float()
        primfuse.reset_stats()
        assert torch.equal(compiled(x), fn(x))
        counts = primfuse.stats()
        assert (counts.kernels_compiled + counts.cache_hits > 0, counts.kernels_launched) == (is_new, 1)


def test_a_dynamic_result_is_dynamic_in_the_next_graph():
    first = torch.compile(lambda x: x + 1, backend="primfuse", dynamic=True)
    second = torch.compile(lambda x: x * 2, backend="primfuse")
    second(first(torch.ones(20)))
    longer = first(torch.ones(30))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(second(longer), torch.full((30,), 4.0))


def test_sizes_as_values_and_results(place):
    def fn(x, count):
        halves = x.reshape(x.shape[0] * 2, -1)[:count]
        return halves * x.shape[1] + torch.arange(count, device=x.device)[:, None], x.shape[0] * 3 + count

    compiled = place.compile(fn, dynamic=True)
    for rows, width, count in [(4, 6, 3), (7, 10, 5)]:
        check(place, fn, torch.randn(rows, width), count, compiled=compiled, launches=1)


def test_sizes_computed_from_floats(place):
    def fn(x):
        return F.interpolate(x.relu(), scale_factor=1.5) + 1

    compiled = place.compile(fn, dynamic=True)
    for side in (8, 11):
        check(place, fn, torch.randn(2, 3, side, side + 2), compiled=compiled, exact=True)


def test_a_float_that_changes(place):
    def fn(x, scale):
        return x * scale + 1

    compiled = place.compile(fn, dynamic=True)
    for scale in (0.5, 0.3, -7.0):
        check(place, fn, torch.randn(10), scale, compiled=compiled)


def test_concatenation_that_grows(place):
    def fn(cache, step):
        return torch.cat([cache, step * 2], dim=1)

    compiled = place.compile(fn)
    for length in (2, 3, 4, 17):
        check(place, fn, torch.randn(3, length, 8), torch.randn(3, 1, 8), compiled=compiled, launches=1)


def test_training(place):
    def fn(x, weight):
        return (x * weight).tanh().mean(0)

    compiled = place.compile(fn, dynamic=True)
    for rows, width in [(4, 6), (9, 33)]:
        args = torch.randn(rows, width, requires_grad=True), torch.randn(width, requires_grad=True)
        check(place, fn, *args, compiled=compiled)


ARITHMETIC = {
    "hash": lambda n: n * 6364136223846793005 % 1000003,
    "power": lambda n: n**7 // 10**40 % 97,
    "shift": lambda n: (n << 62) % 11,
    "square": lambda n: n * n % 1009,
    "large_modulus": lambda n: (n + 5) % 2**55 // 2**50,
    "comparison": lambda n: min(n * n * n, 77),
}


@pytest.mark.parametrize("steps", [(2, 3, 2**21 + 1, 2**33, 2**56, -(2**40), 2**70, 5), (2**33, 2**34, 7, 2**70)])
@pytest.mark.parametrize("name", ARITHMETIC)
@scenario
def test_python_integers_do_not_wrap(compile, device, name, steps):
    fn = compile(lambda x, n: x + ARITHMETIC[name](abs(n)))
    return [fn(torch.zeros(3, dtype=torch.int64, device=device), step) for step in steps]


@scenario
def test_an_integer_beyond_64_bits_is_returned_whole(compile):
    fn = compile(lambda x, n: (x + 1, n * n * n, x.shape[0] ** 12), dynamic=True)
    return [fn(torch.zeros(length), n) for length, n in [(2, 3), (100, 2**30), (3, 2**70)]]


def test_a_hash_stays_in_generated_code():
    fn = torch.compile(lambda x, n: x + n * 6364136223846793005 % 1000003, backend="primfuse")
    for step in range(2, 7):
        assert fn(torch.zeros(1, dtype=torch.int64), step).item() == step * 6364136223846793005 % 1000003
    assert (primfuse.stats().kernels_launched, primfuse.stats().fallback_ops) == (5, {})


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@scenario
def test_resizing_and_its_gradient_at_any_size(compile, device, mode):
    fn, results = compile(lambda x: F.interpolate(x, scale_factor=(2, 1.5), mode=mode).sin(), dynamic=True), []
    for side in (6, 9):
        x = torch.randn(2, 3, side, side + 2, device=device, dtype=torch.float64, requires_grad=True)
        results += [result := fn(x), *torch.autograd.grad(result.sum(), x)]
    return results


@pytest.mark.parametrize("training", [False, True])
@scenario
def test_jagged_rows(compile, device, training):
    norm, results = torch.nn.LayerNorm(4, device=device), []
    fn = compile(lambda rows: norm(rows.sin() * 2) + rows)
    for offsets in ([0, 3, 4, 9], [0, 5, 7], [0, 1, 2, 3, 12]):
        values = torch.randn(offsets[-1], 4, device=device, requires_grad=training)
        with torch.set_grad_enabled(training):
            result = fn(torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets, device=device)))
        results += [result.values().detach(), result.offsets()]
        results += torch.autograd.grad(result.values().square().sum(), values) if training else []
    return results


@pytest.mark.cuda
def test_the_last_of_two_billion_positions_finds_its_row():
    def fn(rows, columns):
        return rows[:, None] + columns

    compiled = torch.compile(fn, backend="primfuse", dynamic=True)
    for counts in [(46341, 45961), (3, 709_999_999), (709_999_999, 3)]:
        rows, columns = (torch.randint(100, (count,), dtype=torch.uint8, device="cuda") for count in counts)
        assert torch.equal(compiled(rows, columns), fn(rows, columns))
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops


def test_batch_norm_over_many_small_planes():
    def normalized(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    cpu = PLACES[0]
    compiled = cpu.compile(normalized, dynamic=True)
    for shape in [(700, 12, 11, 13), (1500, 10, 9, 10), (300, 12, 17, 19)]:
        check(cpu, normalized, torch.randn(shape, requires_grad=True), compiled=compiled)
