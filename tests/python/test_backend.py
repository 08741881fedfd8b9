"""Options, failures, threads, streams and CUDA graphs."""

import copy
import gc
import multiprocessing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import primfuse
from harness import run_script


def normalize(x):
    return (x * 2).softmax(-1)


def test_the_entry_point_needs_no_import():
    script = """
import sys, torch
print(torch.compile(lambda x: x + 1, backend="primfuse")(torch.ones(2)).tolist())
print(sys.modules["primfuse"].stats().kernels_launched)
"""
    assert run_script(script) == "[2.0, 2.0]\n1\n"


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_inductors_modes(device, mode):
    x = torch.randn(3, 5, device=device)
    torch.testing.assert_close(torch.compile(normalize, backend="primfuse", mode=mode)(x), normalize(x))
    assert primfuse.stats().kernels_launched == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "turbo"}, "unknown mode 'turbo'"),
        ({"options": {"fastmath": True}}, "the options are fast_math, cuda_graphs, eager_random, simulate"),
        ({"options": {"fast_math": "no"}}, "must be True or False"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(normalize, backend="primfuse", **settings)(torch.ones(2))


@pytest.mark.parametrize("fast_math", [False, True])
def test_fast_math_is_opt_in(fast_math):
    compiled = torch.compile(lambda x: x * 0, backend="primfuse", options={"fast_math": fast_math})
    assert compiled(torch.tensor([float("inf")])).isnan().item() != fast_math


def faulty_kernel():
    text = "graph(%x : Float(3)):\n  %y : Float(3) = aten::neg(%x)\n  return (%y)\n"
    return primfuse.Kernel(text, lowerings={"aten::neg": lambda x: 1 / 0})


def test_a_failure_of_the_compiler_is_an_error_if_strict():
    with pytest.raises(primfuse.Error, match="ZeroDivisionError"):
        faulty_kernel()


def test_a_failure_of_the_compiler_otherwise_warns_once(monkeypatch):
    monkeypatch.delenv("PRIMFUSE_STRICT")
    with pytest.warns(primfuse.FallbackWarning, match="ZeroDivisionError") as caught:
        kernel = faulty_kernel()
        results = [kernel.run([torch.ones(3)]).tolist() for _ in range(2)]
    assert len(caught) == 1
    assert results == [[-1, -1, -1]] * 2
    assert primfuse.stats().fallback_ops == {"aten.neg": 2}


@pytest.mark.parametrize("training", [False, True])
def test_the_first_inputs_are_not_kept_alive(training):
    compiled, x = torch.compile(normalize, backend="primfuse"), torch.randn(4, 9, requires_grad=training)
    result, alive = compiled(x), weakref.ref(x)
    if training:
        result.sum().backward()
    del x, result
    gc.collect()
    assert alive() is None


def test_threads_share_a_program(device):
    compiled = torch.compile(normalize, backend="primfuse")
    inputs = [torch.randn(40, width, device=device) for width in (8, 100, 3000, 20_000)] * 4
    # Not `dynamic=True`: Dynamo's patch of its settings races between threads, and may outlast the calls.
    torch._dynamo.mark_dynamic(inputs[0], 1)
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    torch.testing.assert_close(results, [normalize(x) for x in inputs])
    assert primfuse.stats().kernels_launched > len(inputs)


def test_results_do_not_depend_on_the_number_of_threads():
    compiled, x = torch.compile(lambda x: x.sum(), backend="primfuse"), torch.randn(3_000_000)
    threads, first = torch.get_num_threads(), compiled(x)
    try:
        torch.set_num_threads(1 if threads > 1 else 2)
        assert torch.equal(compiled(x), first)
    finally:
        torch.set_num_threads(threads)


def test_a_forked_process_does_not_hang():
    traced, x = primfuse.make_traced(lambda x: x + 1), torch.zeros(1 << 21)
    traced(x)

    def child():
        assert traced(x)[-1].item() == 1

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking a process that has threads.
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
    process.join(120)
    assert process.exitcode == 0


def test_kernels_have_readable_names():
    report = primfuse.explain(lambda x: x.tanh() + 1, torch.ones(8))
    assert "primfuse_fused_tanh_add" in report.ir("mlir")


@pytest.mark.cuda
def test_kernels_follow_the_current_stream():
    compiled, x = torch.compile(normalize, backend="primfuse"), torch.zeros(64, 64, device="cuda")
    compiled(x)
    fresh = torch.randn_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        got = compiled(x.copy_(fresh))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, normalize(fresh))


@pytest.mark.cuda
def test_a_users_own_cuda_graph_keeps_a_table_of_members():
    compiled = torch.compile(lambda xs: torch._foreach_mul(xs, 2), backend="primfuse")
    xs, graph = [torch.zeros(size, device="cuda") for size in (5, 300, 70)], torch.cuda.CUDAGraph()
    compiled(xs)
    with torch.cuda.graph(graph):
        doubled = compiled(xs)
    compiled([x.clone() for x in xs])
    torch._foreach_add_(xs, 1)
    graph.replay()
    assert all(member.eq(2).all() for member in doubled)


@pytest.mark.cuda
@pytest.mark.parametrize("training", [False, True])
def test_reduce_overhead_replays(training):
    eager = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.GELU()).cuda()
    fused = copy.deepcopy(eager)
    compiled = torch.compile(fused, backend="primfuse", mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        primfuse.reset_stats()
        x = torch.randn(4, 16, device="cuda")
        with torch.set_grad_enabled(training):
            got, want = compiled(x), eager(x)
        torch.testing.assert_close(got, want)
        if training:
            gradients = [torch.autograd.grad(y.sum(), m.parameters()) for y, m in ((got, fused), (want, eager))]
            torch.testing.assert_close(*gradients)
    assert primfuse.stats().kernels_launched == 0
