"""A function that one process compiled runs in another with no tracing, and with all of its checks."""

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import run_script
from primfuse._capture import trace_cache

pytestmark = pytest.mark.filterwarnings("error::primfuse.FallbackWarning")


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(fn, *args, **settings):
        with torch._dynamo.config.patch(enable_aot_compile=True):
            compiled = torch.compile(fn, backend="primfuse", fullgraph=True, **settings).aot_compile((args, {}))
        compiled.save_compiled_function(tmp_path / "saved")
        torch.compiler.reset()
        return load()

    def load():
        with open(tmp_path / "saved", "rb") as file:
            return torch.compiler.load_compiled_function(file)

    save_and_load.again = load
    return save_and_load


def block(x, weight):
    y = F.scaled_dot_product_attention(x, x, x)
    return F.layer_norm((y @ weight).sin(), weight.shape[1:])


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_and_gradients(reloaded, device, dynamic):
    def arguments(rows):
        return [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, rows, 16), (16, 16))]

    loaded, args = reloaded(block, *arguments(20), dynamic=dynamic), arguments(37 if dynamic else 20)
    got, want = loaded(*args), block(*args)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(result, args, want.detach().cos()) for result in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert primfuse.stats().kernels_launched


def update(x, y):
    x.add_(1)
    return x.contiguous(), y * 2


def test_inputs_that_begin_to_overlap_still_get_eagers_result(reloaded):
    loaded, x = reloaded(update, torch.zeros(8), torch.zeros(8)), torch.zeros(8)
    assert loaded(x, torch.ones(8))[0] is x
    assert primfuse.stats().kernels_launched == 1
    assert loaded(x, x[:])[1].tolist() == [4] * 8


def test_a_file_of_another_release_is_refused_by_name(reloaded, monkeypatch):
    reloaded(update, torch.zeros(8), torch.zeros(8))
    monkeypatch.setattr(trace_cache, "SOURCES", "0" * 64)
    with pytest.raises(primfuse.Error, match=r"saved by primfuse \S+ \(\w{12}\), not \S+ \(0{12}\): compile and save"):
        reloaded.again()


SCRIPT = """
import torch, primfuse
from torch._dynamo.utils import counters

def fn(x, y):
    x.mul_(2)
    return torch.nn.functional.scaled_dot_product_attention(x, x, y).softmax(-1)

x, y = (torch.ones(1, 2, 8, 8) for _ in range(2))
{}
assert run(x, y).eq(1 / 8).all() and x.eq(2).all()
torch.compiler.save_cache_artifacts()
stats = primfuse.stats()
print(counters["aot_autograd"]["total"], stats.kernels_compiled > 0, stats.kernels_launched > 0)
"""


def test_a_new_process_traces_and_compiles_nothing(tmp_path):
    def run(name, code):
        folders = dict.fromkeys(("PRIMFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path / name))
        return run_script(SCRIPT.format(code), **folders).strip()

    path = str(tmp_path / "saved")
    saving = f"""
torch._dynamo.config.enable_aot_compile = True
run = torch.compile(fn, backend="primfuse", fullgraph=True).aot_compile(((x, y), {{}}))
run.save_compiled_function({path!r})"""
    assert run("first", saving) == "1 True True"
    loading = f"run = torch.compiler.load_compiled_function(open({path!r}, 'rb'), f_globals=globals())"
    assert run("second", loading) == "0 False True"


def test_dynamos_precompile_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        SCRIPT.format('exec(__import__("os").environ["BEFORE"])\nrun = torch.compile(fn, backend="primfuse")')
    )

    def run(before=""):
        settings = {"TORCH_CACHING_PRECOMPILE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "BEFORE": before}
        return run_script(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", **settings).split()

    assert [run()[::2] for _ in range(2)] == [["1", "True"], ["0", "True"]]
    assert run("from primfuse._capture import trace_cache; trace_cache.SOURCES = 'other'")[::2] == ["1", "True"]
