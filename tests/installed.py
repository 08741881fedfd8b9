"""What a user does with an installed primfuse. `make dist-test` runs this in fresh environments."""

import importlib.resources
import re
import subprocess
import sys
from pathlib import Path

import torch

import primfuse


def model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32))


def trains_through_the_entry_point() -> None:
    eager, x = model(), torch.randn(8, 16, requires_grad=True)
    results = [run(x).sin().sum() for run in (torch.compile(eager, backend="primfuse"), eager)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))
    assert primfuse.stats().kernels_launched >= 2


def exports_for_the_cpu_and_a_gpu() -> None:
    """The GPU's code for GELU calls libdevice, which has to be found without help."""
    eager, x = model(), torch.randn(5, 16)
    batch = ({0: torch.export.Dim("batch", max=64)},)
    primfuse.export(eager, (torch.randn(8, 16),), "model.pfx", batch, target=["cpu", "sm_90"])
    torch.testing.assert_close(primfuse.load("model.pfx")(x), eager(x))


def has_the_tools() -> None:
    source = "func @f(%x: tensor<4xf32>) {\n  %0 = aten.tan(%x)\n  return %0\n}\n"
    assert ".entry" in subprocess.check_output(["primfuse-opt", "-", "--emit=ptx"], input=source, text=True)
    assert "tensor<8x32xf32" in subprocess.check_output(["primfuse-run", "model.pfx"], text=True)


def is_typed_and_self_contained() -> None:
    assert Path(primfuse.__file__).is_relative_to(sys.prefix)
    assert all((importlib.resources.files(primfuse) / name).is_file() for name in ("py.typed", "_primfuse.pyi"))
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    assert not [path for path in mapped if re.search("llvm|mlir", path, re.IGNORECASE)]


if __name__ == "__main__":
    trains_through_the_entry_point()
    exports_for_the_cpu_and_a_gpu()
    has_the_tools()
    is_typed_and_self_contained()
    print(f"primfuse works with PyTorch {torch.__version__}")
