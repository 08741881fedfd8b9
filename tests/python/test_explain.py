"""`explain`, and the dump of every stage."""

import inspect

import pytest
import torch

import primfuse


def program(x, w):
    hidden = (x @ w).relu()
    return hidden.sort().values.softmax(-1).sum(0)


def line_of(text):
    lines, first = inspect.getsourcelines(program)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


@pytest.fixture
def report():
    return primfuse.explain(program, torch.randn(40, 8), torch.randn(8, 160))


def test_the_text_lists_kernels_fallbacks_and_refusals(report):
    text = str(report)
    reason = "it orders more than 128 elements"
    assert f"PyTorch runs aten.sort\n        reason   {reason}\n        source   {line_of('sort')}" in text
    assert "reduce max" in text
    assert "25600 read, 25600 written" in text
    assert f"not fused at {line_of('sum')}" in text


def test_each_stage(report):
    marks = {"aten": "aten.relu", "prims": "prims.exp", "fused": "group @", "kernel": "kernel.store", "mlir": "llvm."}
    assert all(mark in report.ir(stage) for stage, mark in marks.items())
    with pytest.raises(primfuse.Error, match="the stages are aten, prims, fused, kernel, mlir"):
        report.ir("ptx")


def test_backward_graphs_are_included():
    text = str(primfuse.explain(torch.tanh, torch.ones(3, requires_grad=True)))
    assert "graph 1 (forward)" in text
    assert "graph 2 (backward)" in text


def test_the_page_escapes_names_and_loads_nothing(tmp_path):
    scope = {}
    exec(compile("def fn(x):\n    return x.exp()", "<b>&.py", "exec"), scope)
    primfuse.explain(scope["fn"], torch.ones(3)).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;&amp;.py:2" in page
    assert not any(text in page for text in ("<b>&.py", "<script", "src=", "href=", "url("))


def test_dumped_stages_replay(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PRIMFUSE_DUMP", str(tmp_path))
    torch.compile(lambda x: x.softmax(0), backend="primfuse")(torch.ones(9, 4))
    files = sorted(tmp_path.glob("*/*.mlir"))
    assert [file.stem for file in files] == ["1-aten", "2-prims", "3-simplified", "4-fused", "5-scheduled"]
    for file in files:
        monkeypatch.setattr("sys.argv", ["primfuse-opt", str(file)])
        assert primfuse._primfuse.opt_main() == 0
        assert capfd.readouterr().out == file.read_text()
    monkeypatch.setattr("sys.argv", ["primfuse-run", str(files[0]), "--check"])
    assert primfuse._primfuse.run_main() == 0
