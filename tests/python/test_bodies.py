"""Control flow and repeated regions, whose bodies are programs of their own."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, foreach_map, scan, while_loop
from torch._higher_order_ops import map as map_rows

import primfuse
from harness import BOOKKEEPING, check, run_script

gradients = pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])


def check_against(place, plain, fn, *args, dynamic=None, **expectations):
    """`plain` spells `fn` in Python. In eager, a higher-order op would start Dynamo itself."""
    check(place, plain, *args, compiled=place.compile(fn, dynamic=dynamic), **expectations)


@gradients
@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(place, grad, dynamic):
    def if_true(x, y):
        return (x * y).softmax(-1)

    def if_false(x, y):
        return x.cos() + y

    compiled = place.compile(lambda x, y: torch.cond(x.sum() > 0, if_true, if_false, (x * 2, y)) + 1, dynamic=dynamic)
    for sign, branch, rows in [(1, if_true, 5), (-1, if_false, 5), (1, if_true, 70)]:
        args = [(torch.rand(rows, 9) * sign).requires_grad_(grad), torch.randn(9, requires_grad=grad)]
        check(place, lambda x, y, branch=branch: branch(x * 2, y) + 1, *args, compiled=compiled)


@gradients
@pytest.mark.parametrize("steps", [1, 3])
def test_while_loop(place, grad, steps):
    def plain(count, x, w):
        for _ in range(count):
            x = (x * w).tanh()
        return x * 2

    def fn(count, x, w):
        return while_loop(lambda i, _: i > 0, lambda i, x: (i - 1, (x * w).tanh()), (count, x))[1] * 2

    args = torch.tensor(steps), torch.randn(4, 6, requires_grad=grad), torch.randn(6, requires_grad=grad)
    # Backward takes a view of each step's state.
    check_against(place, plain, fn, *args, left=["aten.select.int"] * grad, ignored=BOOKKEEPING)


def test_a_loop_that_never_runs_returns_copies(place):
    def fn(x):
        return while_loop(lambda x: x.sum() > 100, lambda x: (x / 2,), (x,))[0]

    check_against(place, torch.clone, fn, torch.rand(5))


def test_a_loop_that_counts_in_python(place):
    def fn(x):
        return while_loop(lambda i, _: i < 4, lambda i, x: (i + 1, x * 0.5 + i), (0, x))[1]

    check_against(place, lambda x: ((x * 0.25 + 1) * 0.5 + 2) * 0.5 + 3, fn, torch.rand(5), launches=4, left=["lt"])


def recurrence(state, xs, w):
    states = []
    for x in xs:
        states.append(state := (state * w + x).tanh())
    return state, torch.stack(states) * 2


@gradients
@pytest.mark.parametrize("dynamic", [False, True])
def test_scan(place, grad, dynamic):
    def fn(state, xs, w):
        return scan(lambda state, x: (new := (state * w + x).tanh(), new * 2), state, xs)

    args = [torch.randn(shape, requires_grad=grad) for shape in [(3, 7), (5, 3, 7), (7,)]]
    check_against(place, recurrence, fn, *args, dynamic=dynamic)


def test_a_gradient_that_starts_expanded(place):
    def fn(state, xs, w):
        return scan(lambda state, x: (new := (state * w + x).tanh(), new * 2), state, xs)[0].sum()

    args = [torch.randn(shape, requires_grad=True) for shape in [(7,), (4, 7), (7,)]]
    check_against(place, lambda *args: recurrence(*args)[0].sum(), fn, *args)


@gradients
def test_map(place, grad):
    def row(x, y):
        return (x * y).softmax(-1)

    check_against(
        place,
        row,
        lambda xs, y: map_rows(row, xs, y),
        *(torch.randn(shape, requires_grad=grad) for shape in [(4, 9), (9,)]),
    )


def test_bodies_nest(place):
    def fn(xs):
        return map_rows(lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,)), xs)

    check_against(place, lambda xs: torch.where(xs[:, :1] > 0, xs.sin(), xs.cos()), fn, torch.randn(6, 5))


def layer(x, weight):
    return x + F.silu(F.rms_norm(x, x.shape[-1:], weight))


def layers(x, weights, layer=layer):
    for weight in weights:
        x = layer(x, weight)
    return x


@gradients
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region(place, grad, dynamic):
    region = torch.compiler.nested_compile_region(layer)
    args = torch.randn(6, 16, requires_grad=grad), [torch.randn(16, requires_grad=grad) for _ in range(3)]
    check_against(place, layers, lambda x, weights: layers(x, weights, region), *args, dynamic=dynamic)


@gradients
def test_a_repeated_region_compiles_once(grad):
    region = torch.compiler.nested_compile_region(layer)
    weights = [torch.randn(16, requires_grad=grad) for _ in range(5)]
    text = str(primfuse.explain(lambda x: layers(x, weights, region), torch.randn(6, 16, requires_grad=grad)))
    assert "invoke_subgraph calls compiled bodies" in text
    assert primfuse.stats().kernels_launched == 5
    assert text.count(", body ") == 1 + grad
    assert "PyTorch runs" not in text


def test_a_region_that_updates_its_operand(place):
    def step(x, cache):
        cache.add_(x.sin())
        return x * cache

    def fn(x, first, second, step=step):
        return step(step(x, first), second)

    region = torch.compiler.nested_compile_region(step)
    with torch.no_grad():
        check_against(place, fn, lambda *args: fn(*args, step=region), *(torch.randn(8) for _ in range(3)), launches=2)


def test_a_body_takes_an_unusual_gradient():
    x = torch.rand(5, requires_grad=True)
    result = torch.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), backend="primfuse")(x)
    torch.testing.assert_close(torch.autograd.grad(result, x, torch._neg_view(torch.ones(5)))[0], -x.cos())
    assert primfuse.stats().kernels_launched


def test_a_second_process_loads_bodies_and_stages():
    script = """
import torch, primfuse
from torch._dynamo.utils import counters
region = torch.compiler.nested_compile_region(lambda x: x.sin() + 1)
def fn(x):
    for _ in range(25):
        x = region(x) * 0.5
    return x[x > 0].exp().sum()
x = torch.randn(9)
torch.testing.assert_close(torch.compile(fn, backend="primfuse", fullgraph=True)(x), fn(x))
print(counters["aot_autograd"]["autograd_cache_hit"], primfuse.stats().kernels_launched > 25)
"""
    assert [run_script(script).split() for _ in range(2)] == [["0", "True"], ["1", "True"]]


@gradients
def test_foreach_map_fuses(place, grad):
    def step(x, y):
        return (x * y).sin() + 1

    def fn(xs, ys):
        return [x * 2 for x in foreach_map(step, xs, ys)]

    args = [[torch.randn(size, requires_grad=grad) for size in (5, 33)] for _ in range(2)]
    check_against(place, lambda xs, ys: [x * 2 for x in map(step, xs, ys)], fn, *args, launches=1 + grad)


@gradients
@pytest.mark.parametrize("mode", ["generic", "pointwise"])
def test_associative_scan(device, mode, grad):
    if (mode, device) == ("pointwise", "cpu"):
        pytest.skip("PyTorch refuses it")

    def fn(a, b):
        return associative_scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (a, b), 1, combine_mode=mode)[1]

    def plain(a, b):
        states = [b[:, 0]]
        for at in range(1, a.shape[1]):
            states.append(states[-1] * a[:, at] + b[:, at])
        return torch.stack(states, 1)

    args = [torch.rand(3, 11, device=device, requires_grad=grad) for _ in range(2)]
    # PyTorch's own gradient in the pointwise mode leaves out what passes from one tensor to the other.
    eager = fn if mode == "pointwise" else plain
    results = [run(*args) for run in (torch.compile(fn, backend="primfuse", fullgraph=True), eager)]
    torch.testing.assert_close(*results)
    if grad:
        torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), args) for result in results))
    assert primfuse.stats().kernels_launched
    assert not primfuse.stats().fallback_ops


@pytest.mark.parametrize("length", [1, 2, 11])
def test_the_op_of_a_pointwise_associative_scan(length):
    """On a CPU, only a graph can hold it."""

    def fn(x):
        return torch.ops.higher_order.associative_scan(lambda a, b: [torch.maximum(a, b)], [x.sin()], ())[0] + 1

    x = torch.randn(length, 3)
    torch.testing.assert_close(primfuse.make_traced(fn)(x, executor="strict"), x.sin().cummax(0).values + 1)
    assert primfuse.stats().kernels_launched
