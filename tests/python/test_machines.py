"""Machines with older instructions, less shared memory, no memory pools, or a stub beside the driver."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import exporting
import primfuse
from harness import PLACES, check, run_script

ROOT = Path(__file__).parents[2]


def mixed(x, weight, heads):
    """A product of few rows, attention, a reduction of long rows, and conversions."""
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return F.linear(x[:3, :256], weight).tanh(), attended, x.softmax(-1), x.to(torch.float8_e4m3fn).float()


def arguments(dtype, device):
    return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in ((4, 20000), (64, 256), (1, 2, 70, 128)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gpu", ["sm_75", "sm_80"])
@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
def test_compiling_for_an_older_gpu(place, gpu, dtype, monkeypatch):
    def fn(x, weight, _):
        return F.linear(x[:3, :256], weight).tanh(), x.softmax(-1)

    monkeypatch.setenv("PRIMFUSE_GPU", gpu)
    check(place, fn, *arguments(dtype, "cpu"))


@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
def test_a_nan_survives_rounding_in_integers(place, monkeypatch):
    monkeypatch.setenv("PRIMFUSE_GPU", "sm_75")
    x = torch.tensor([torch.inf, torch.nan, 1.5], dtype=torch.bfloat16).repeat(41)
    check(place, lambda x: x * 3 - x, x, exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gpu", ["sm_75", "sm_80"])
def test_saving_for_an_older_gpu(saved, tmp_path, gpu, dtype, monkeypatch):
    monkeypatch.setenv("PRIMFUSE_GPU", gpu)
    program = saved(mixed, arguments(dtype, "cpu"), target=[gpu])
    code = (tmp_path / "model.pfx").read_bytes()
    assert set(re.findall(rb"\.target (\w+)", code)) == {gpu.encode()}
    assert (b"mma.sync" in code, b"cp.async" in code) == (gpu == "sm_80",) * 2
    if torch.cuda.is_available():
        exporting.check(program, mixed, *arguments(dtype, "cuda"))


@pytest.mark.cuda
def test_a_build_for_a_later_gpu_is_refused(saved, monkeypatch):
    monkeypatch.setenv("PRIMFUSE_GPU", "sm_75")
    with pytest.raises(primfuse.Error, match="has code for sm_80, but this device has only the instructions of sm_75"):
        saved(torch.neg, (torch.ones(3),), target="sm_80")(torch.ones(3, device="cuda"))


@pytest.mark.cuda
def test_the_runtime_needs_no_memory_pools():
    folder = Path(__file__).parent
    arguments = [str(folder / "test_export.py"), str(folder / "test_export_state.py"), "-q", "-p", "no:cacheprovider"]
    arguments += ["-k", "captured or current_stream or (cuda and (take_turns or made_without_one or forks))"]
    assert "5 passed" in run_script(f"import pytest; pytest.main({arguments})", PRIMFUSE_MEMORY_POOLS="0")


def test_the_driver_is_preferred_to_a_stub(tmp_path):
    no_device, stub_library = 100, 34
    functions = set(re.findall(r"\bcu[A-Z]\w+", (ROOT / "runtime/src/cuda/driver.rs").read_text()))
    for name, status in (("libcuda.so.1", no_device), ("libcuda.so", stub_library)):
        source = "".join(f"int {function}() {{ return {status}; }}" for function in functions)
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / name], input=source, text=True, check=True)
    arguments = [str(ROOT / "runtime/tests/data/version2.pfx"), "--device=cuda"]
    source = f"import os, sys; from primfuse._primfuse import *; sys.argv[1:] = {arguments}; os.dup2(1, 2); run_main()"
    assert "the NVIDIA driver found no GPU" in run_script(source, LD_LIBRARY_PATH=str(tmp_path))
