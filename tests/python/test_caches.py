"""Kernels and traces are reused, within a process and between processes."""

import contextlib
import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import primfuse
from harness import run_script
from primfuse._capture import trace_cache

TRAIN = """
import json, torch, primfuse
layers = [layer for _ in range(20) for layer in (torch.nn.Linear(8, 8), torch.nn.Softsign())]
model, x = torch.nn.Sequential(*layers), torch.randn(3, 8)
losses = torch.compile(model, backend="primfuse")(x).sum(), model(x).sum()
torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in losses))
traces = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps([primfuse.stats().kernels_compiled, primfuse.stats().cache_hits, traces]))
"""


def test_equal_structure_compiles_once(device):
    x = torch.randn(3, 977, device=device)
    torch.compile(lambda x: x.sin() * 1.25, backend="primfuse")(x)
    torch.compile(lambda other: torch.mul(torch.sin(other), 1.25), backend="primfuse")(x)
    assert primfuse.stats() == primfuse.Stats(kernels_compiled=1, kernels_launched=2, cache_hits=1, fallback_ops={})


def test_later_processes_reuse_what_is_intact(tmp_path):
    def train():
        folders = {"PRIMFUSE_CACHE_DIR": str(tmp_path / "own"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
        return json.loads(run_script(TRAIN, **folders))

    kernels, hits, traces = train()
    assert 2 <= kernels < 10
    assert traces == 0
    assert train() == [0, kernels + hits, 1]

    truncated, corrupt, *_ = (path for path in (tmp_path / "own").rglob("*") if path.is_file())
    truncated.write_bytes(truncated.read_bytes()[:20])
    corrupt.write_bytes(corrupt.read_bytes()[:-9] + b"corrupted")
    assert train() == [2, kernels + hits - 2, 1]


@pytest.mark.filterwarnings("error::primfuse.FallbackWarning")
def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PRIMFUSE_CACHE_DIR", str(tmp_path / "file"))
    assert torch.compile(lambda x: x + 978, backend="primfuse")(torch.ones(978)).eq(979).all()
    assert primfuse.stats().kernels_compiled == 1


def scaling_by(factor, device):
    return primfuse.Kernel(f"""
graph(%x : Float(983, device={device})):
  %factor : int = prim::Constant[value={factor}]()
  %y : Tensor = aten::mul(%x, %factor)
  return (%y)
""")


def test_only_idle_kernels_are_unloaded(device, tmp_path, monkeypatch):
    x, kept = torch.ones(983, device=device), scaling_by(2, device)
    scaling_by(3, device)
    if device == "cuda":
        graph, dropped = torch.cuda.CUDAGraph(), scaling_by(4, device)
        with torch.cuda.graph(graph):
            replayed = dropped.run([x])
        del dropped
    for factor in range(5, 140):
        scaling_by(factor, device)

    monkeypatch.setenv("PRIMFUSE_CACHE_DIR", str(tmp_path))
    for factor, compiles in [(2, 0), (139, 0), (3, 1)]:
        primfuse.reset_stats()
        assert scaling_by(factor, device).run([x]).eq(factor).all()
        assert primfuse.stats().kernels_compiled == compiles
    assert kept.run([x]).eq(2).all()
    if device == "cuda":
        graph.replay()
        assert replayed.eq(4).all()


def long_enough_to_cache(x):
    for _ in range(35):
        x = (x @ x).tanh()
    return x


def test_a_trace_is_not_reused_once_a_module_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "traces"))

    def finds_a_trace():
        monkeypatch.setattr(trace_cache, "SOURCES", trace_cache._digest(tmp_path / "package"))
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(long_enough_to_cache, backend="primfuse")(torch.eye(3))
        return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1

    module = tmp_path / "package" / "layer" / "module.py"
    module.parent.mkdir(parents=True)
    module.write_text("class Pickled: ...")
    assert not finds_a_trace()
    assert finds_a_trace()
    module.write_text("class Renamed: ...")
    assert not finds_a_trace()
    module.rename(module.with_stem("moved"))
    assert not finds_a_trace()


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def attend(x):
    """The fused kernel's result is laid out as the queries are, and the plain one's is row-major."""
    q = long_enough_to_cache(x).view(1, 4, 2, 8).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q)


SWITCHES = {
    "autocast": (long_enough_to_cache, lambda dtype: torch.autocast("cpu", dtype), [torch.bfloat16, torch.float16]),
    "default_dtype": (
        lambda x: (long_enough_to_cache(x).gt(0) + 2**24 > 2**24 + 0.5) * 0.1,
        default_dtype,
        [torch.float32, torch.float64],
    ),
    "attention": (attend, sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
}


@pytest.mark.parametrize("cache", ["dynamo", "disk", "make_traced"])
@pytest.mark.parametrize("switch", SWITCHES)
def test_every_cache_follows_the_switches_that_change_a_trace(switch, cache):
    fn, context, values = SWITCHES[switch]
    x, seen = torch.eye(8), set()
    compiled = primfuse.make_traced(fn) if cache == "make_traced" else torch.compile(fn, backend="primfuse")
    for value in values:
        if cache == "disk":
            torch.compiler.reset()
        primfuse.reset_stats()
        with context(value):
            got, want = compiled(x), fn(x)
        torch.testing.assert_close(got, want, check_stride=True)
        assert primfuse.stats().kernels_launched > 0
        seen.add((want.dtype, want.stride()))
    assert len(seen) == len(values)
