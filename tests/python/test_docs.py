"""The examples in the README and under docs/ run as they are written. tests/docs/mod.rs holds those in Rust."""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.numpy import save_file

import primfuse
from primfuse import _primfuse

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
TOOLS = {"primfuse-opt": _primfuse.opt_main, "primfuse-run": _primfuse.run_main}
MODEL = """
func @model[n = 4](%x: tensor<(n)x8xf32>, %w: tensor<8xf32>) {
  %0 = aten.mul(%x, %w)
  %1 = aten.softmax(%0, -1)
  return %1
}
"""

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def blocks(page, language):
    return [textwrap.dedent(code) for code in re.findall(rf"```{language}\n(.*?) *```", page.read_text(), re.DOTALL)]


def tool_commands(page):
    lines = (line for code in blocks(page, "(?:sh|bash)") for line in code.splitlines())
    commands = (shlex.split(line.split("|")[0].removeprefix(".venv/bin/"), comments=True) for line in lines)
    return [command for command in commands if command and command[0] in TOOLS]


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.name)


@pytest.fixture
def run_tool(tmp_path, monkeypatch):
    """Runs a command where the files lie that the pages take for granted, and asserts that it succeeds."""
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(MODEL)
    numpy.save("batch.npy", numpy.ones((3, 8), "f4"))
    save_file({"w": numpy.ones(8, "f4")}, "weights.safetensors")
    for folder in ("examples", "tests"):
        Path(folder).symlink_to(ROOT / folder)

    def run(command):
        monkeypatch.setattr(sys, "argv", command)
        assert TOOLS[command[0]]() == 0, shlex.join(command)

    return run


@pages_with(lambda page: blocks(page, "python") and page.name != "recipes.md")
def test_python(page, tmp_path, monkeypatch):
    """A page's blocks run in order, and may take a `model` and its input `x` for granted. Recipes run apart."""
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    # Pickling a function looks it up in its module.
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    names = vars(sys.modules["example"])
    names |= {"torch": torch, "primfuse": primfuse, "model": model, "x": torch.randn(4, 8)}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)
    assert primfuse.stats().kernels_launched


@pages_with(lambda page: blocks(page, "mlir"))
def test_ir(page, run_tool):
    for code in blocks(page, "mlir"):
        Path("example.mlir").write_text(code)
        run_tool(
            ["primfuse-run", "--device=sim", "example.mlir"] if "func @" in code else ["primfuse-opt", "example.mlir"]
        )


@pages_with(tool_commands)
def test_tools(page, run_tool):
    for command in tool_commands(page):
        run_tool(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
