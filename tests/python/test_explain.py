"""`explain`, and the dump of every stage."""

import copy
import inspect
import re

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
    return primfuse.explain(program, torch.randn(40, 8), torch.randn(8, 300))


def test_the_text_lists_kernels_fallbacks_and_refusals(report):
    text = str(report)
    reason = "it orders more than 256 elements"
    assert f"PyTorch runs aten.sort\n        reason   {reason}\n        source   {line_of('sort')}" in text
    assert "reduce max" in text
    assert "48000 read, 48000 written" in text
    assert f"not fused at {line_of('sum')}" in text
    assert "kernel fused_softmax" in text


def test_a_refusal_names_both_sides_and_what_stands_between():
    def fn(x):
        y = x.exp()
        z = y.sort().values
        return y, y.sin() * z

    text = str(primfuse.explain(fn, torch.randn(4, 300)))
    assert re.search(r"not fused at \S+ \(mul\) with \S+ \(exp\): another step .*, at \S+ \(sort\)", text)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10_000, 64)
        layer = torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)
        self.layers = torch.nn.Sequential(*(copy.deepcopy(torch.nn.Sequential(*layer)) for _ in range(6)))

    def forward(self, ids):
        hidden = self.layers(self.table(ids))
        print(end="")
        return hidden.T.sort().values.sum()


def test_a_profile_opens_with_the_times_and_what_to_change(device, tmp_path):
    model, ids = Model().to(device), torch.arange(1100, device=device)
    report = primfuse.explain(model, ids, profile=True)
    opening, advice, forward, *others = str(report).split("\n\n")[1:]
    assert re.match(r"A call takes [\d.]+ [mµ]?s: \d+% ", str(report))
    assert re.search(r"\d+% +[\d.]+ [mµ]s +\d+%  a library runs aten.addmm .6 +layers\.\*\.0\n", opening)
    assert re.search(rf"breaks the graph at {__file__}:\d+: .*builtin", advice)
    assert re.search(r"PyTorch runs aten.sort at .*, for \d+% of the time: it orders more", advice)
    assert f"{1100 * (8 + 64 * 4)} read, {1100 * 64 * 4} written" in forward
    assert forward.count("a library runs") == 1
    assert "each, at" in next(text for text in others if "(backward)" in text)
    assert model.table.weight.grad is None
    report.save(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<i style") > 30


def test_recompilations_are_named():
    def fn(x, kind):
        return x.sin() if kind == "sin" else x.cos()

    for kind in ("sin", "cos"):
        torch.compile(fn, backend="primfuse")(torch.ones(3), kind)
    assert re.search(
        r"compiled fn at \S+ again, last because this failed: kind == 'sin'",
        str(primfuse.explain(fn, torch.ones(3), "sin")),
    )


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
