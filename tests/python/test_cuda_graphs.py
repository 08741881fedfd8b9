"""What may be recorded as a CUDA graph, and what must leave a capture alone."""

import gc

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import primfuse
from primfuse._torch import graph_trees

CALLS = []


@torch.library.custom_op("primfuse_test::count_", mutates_args=("x",), tags=[torch.Tag.cudagraph_unsafe])
def count_(x: torch.Tensor) -> None:
    CALLS.append(None)
    x.add_(len(CALLS))


@torch.library.custom_op("primfuse_test::increment_", mutates_args=("x",))
def increment_(x: torch.Tensor) -> None:
    x.add_(1)


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1


def loop(x):
    return torch.while_loop(lambda x: x.abs().sum() < 100, lambda x: (x * 2,), (x + 0,))[0] + 1


def updating(op):
    def fn(x):
        y = x * 2
        op(y)
        return y + 1

    return fn


@pytest.mark.parametrize(
    ("fn", "is_capturable"), [(branch, False), (loop, False), (updating(count_), False), (updating(increment_), True)]
)
def test_what_is_capturable(fn, is_capturable):
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    module = make_fx(dispatch_functionalize(fn, FunctionalTensorMode()), tracing_mode="fake")(torch.ones(3))
    assert graph_trees.is_capturable(module) == is_capturable


def replayed(fn):
    return torch.compile(fn, backend="primfuse", mode="reduce-overhead", fullgraph=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("fn", "training"), [(branch, False), (branch, True), (loop, False)])
def test_control_flow_under_reduce_overhead(fn, training):
    compiled = replayed(fn)
    for step in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        x = (torch.rand(8, device="cuda") * (-1) ** step * (step + 1)).requires_grad_(training)
        got, want = compiled(x), fn(x)
        torch.testing.assert_close(got, want)
        if training:
            torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (got, want)))
    assert primfuse.stats().kernels_launched >= 6


@pytest.mark.cuda
@pytest.mark.parametrize("training", [False, True])
def test_an_unsafe_op_runs_at_every_call(training):
    weight = torch.ones(8, device="cuda", requires_grad=training)
    compiled = replayed(lambda x: updating(count_)(x) * weight)
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        result, expected = compiled(torch.zeros(8, device="cuda")), len(CALLS) + 1
        CALLS.append(None)
        assert result.eq(expected).all()
        assert not training or torch.autograd.grad(result.sum(), weight)[0].eq(expected).all()


@pytest.mark.cuda
def test_a_safe_op_that_mutates_is_replayed():
    compiled = replayed(updating(increment_))
    for step in range(5):
        primfuse.reset_stats()
        assert compiled(torch.full([8], float(step), device="cuda")).eq(2 * step + 2).all()
    assert primfuse.stats().kernels_launched == 0


@pytest.mark.cuda
def test_a_negated_gradient_between_replays():
    compiled, seed = replayed(lambda x: x.sin() * 2), torch.ones(8, device="cuda")
    for step in range(7):
        torch.compiler.cudagraph_mark_step_begin()
        x, sign = torch.randn(8, device="cuda", requires_grad=True), -1 if step == 4 else 1
        [gradient] = torch.autograd.grad(compiled(x), x, torch._neg_view(seed) if sign < 0 else seed)
        torch.testing.assert_close(gradient, x.cos() * 2 * sign)


def saved_layer(path, inputs, outputs, dtype=torch.float32, rows=4):
    layer = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False), torch.nn.Hardtanh(-1e4, 1e4))
    layer, x = layer.to("cuda", dtype), torch.randn(rows, inputs, device="cuda", dtype=dtype)
    primfuse.export(layer, (x,), path)
    return layer, x


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_dropping_a_saved_program_during_a_capture(tmp_path, mode):
    layer, x = saved_layer(tmp_path / "layer.pfx", 16, 16)
    program, graph = primfuse.load(tmp_path / "layer.pfx"), torch.cuda.CUDAGraph()
    result = program(x)
    with torch.cuda.graph(graph, capture_error_mode=mode):
        doubled = x * 2
        del program
        gc.collect()
        doubled += 1
    graph.replay()
    torch.testing.assert_close((result, doubled), (layer(x), x * 2 + 1))


@pytest.mark.cuda
def test_dropping_a_saved_program_waits_for_its_calls(tmp_path):
    layer, x = saved_layer(tmp_path / "layer.pfx", 512, 512)
    program, stream = primfuse.load(tmp_path / "layer.pfx"), torch.cuda.Stream()
    program(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        result = program(x)
    del program
    assert stream.query()
    torch.testing.assert_close(result, layer(x))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(8, 65536, 8), (64, 32768, 64), (16, 8192, 256)])
def test_a_saved_product_rounds_once(tmp_path, dtype, rows, depth, columns):
    layer, x = saved_layer(tmp_path / "layer.pfx", depth, columns, dtype, rows)
    exact = x.double() @ layer[0].weight.double().t()
    got = primfuse.load(tmp_path / "layer.pfx")(x)
    assert (got - exact).norm() <= 1.05 * (exact.to(dtype) - exact).norm()
