"""Many threads, too little memory, and graphs at the limits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import primfuse
from harness import assert_same

THREADS = 8


def scaled_softmax(device, width, scale):
    return f"""
graph(%x : Float(5, {width}, device={device})):
  %scale : int = prim::Constant[value={scale}]()
  %last : int = prim::Constant[value=-1]()
  %none : NoneType = prim::Constant()
  %scaled : Tensor = aten::mul(%x, %scale)
  %y : Tensor = aten::softmax(%scaled, %last, %none)
  return (%y)
"""


def test_eight_threads_compile_and_run_at_once(device):
    start = threading.Barrier(THREADS)

    def work(number):
        start.wait()
        # First each compiles a kernel of its own, and then all want the same one.
        for width, scale in [(1031 + number, 2), (1049, 3)]:
            kernel, x = primfuse.Kernel(scaled_softmax(device, width, scale)), torch.randn(5, width, device=device)
            for _ in range(20):
                torch.testing.assert_close(kernel.run([x]), (x * scale).softmax(-1))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
    counts = primfuse.stats()
    assert (counts.kernels_compiled, counts.cache_hits) == (THREADS + 1, THREADS - 1)
    assert counts.kernels_launched == THREADS * 2 * 20


def test_eight_threads_enter_torch_compile_at_once(device):
    compiled = torch.compile(lambda x: (x * 2).softmax(-1), backend="primfuse", dynamic=True)
    # Without a GPU, PyTorch keeps a pointer into the first thread that traces, and crashes once that thread has ended.
    torch.compile(torch.neg, backend="eager")(torch.ones(1))
    inputs = [torch.randn(3, 5 << 2 * (number % 4), device=device) for number in range(THREADS)]
    together = threading.Barrier(THREADS)

    def enter(x):
        together.wait()  # PyTorch refuses a call that begins while another thread is already tracing.
        return compiled(x)

    # Dynamo's own patch of this setting races between threads, and may outlast the calls.
    with torch._dynamo.config.patch(assume_static_by_default=True), ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(enter, inputs))
    torch.testing.assert_close(results, [(x * 2).softmax(-1) for x in inputs])
    assert primfuse.stats().kernels_launched == THREADS


def test_out_of_memory_is_pytorchs_error_and_the_next_call_works(device):
    def outer_sum(x):
        return x.sin(), x[:, None] + x

    compiled, small = torch.compile(outer_sum, backend="primfuse", dynamic=True), torch.arange(9.0, device=device)
    # Its result would take 256 TiB, more than any address space.
    large = torch.zeros(1 << 23, device=device)
    with pytest.raises(RuntimeError) as eager:
        outer_sum(large)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"allocate") as raised:
            compiled(large)
        assert raised.type is eager.type
        primfuse.reset_stats()
        assert_same(compiled(small)[1], outer_sum(small)[1])
        assert primfuse.stats().kernels_launched


def test_many_dynamic_dimensions(device):
    x = torch.randn([2] * 12, device=device)
    compiled = torch.compile(lambda x: x.transpose(0, -1) + x, backend="primfuse", dynamic=True)
    assert_same(compiled(x), x.transpose(0, -1) + x)
    assert primfuse.stats().kernels_launched == 1


def test_a_limit_is_an_error_with_a_place():
    with pytest.raises(primfuse.Error, match=r"graph:1:\d+: error: a tensor has at most 64 dimensions"):
        primfuse.Kernel(f"graph(%x : Float({', '.join('1' * 65)})):\n  return (%x)")
