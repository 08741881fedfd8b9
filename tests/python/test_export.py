"""`primfuse.export` and `primfuse.load`: saved programs give eager's answers over their whole range, or say why not."""

import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import primfuse
from exporting import Function, check
from harness import run_script


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_products_in_every_layout(saved, device, dtype):
    def products(a, b, bias, batch):
        return (
            a @ b,
            b.T @ a.T,
            a[1:, 1:] @ b[1:, ::2],
            a[:1] @ b,
            a @ b[:, :1],
            a[:1].expand(3, -1) @ b,
            torch.addmm(bias, a, b, beta=0.5, alpha=2),
            F.linear(batch, b.T, bias),
            batch.mT @ batch,
            torch.baddbmm(bias, batch, b.expand(3, -1, -1), beta=0),
        )

    args = [torch.randn(shape, dtype=dtype, device=device) for shape in [(33, 40), (40, 24), (24,), (3, 7, 40)]]
    check(saved(products, tuple(args)), products, *args)


def test_products_of_integers_and_of_nothing(saved):
    def products(a, x):
        return a @ a.T, x[:, :0] @ x[:0]

    args = torch.randint(-9, 9, (5, 6)), torch.randn(4, 4)
    check(saved(products, args), products, *args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention(saved, device, dtype):
    def attend(q, k, v, kept, bias):
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
            F.scaled_dot_product_attention(q, k, v, kept, scale=0.1),
            F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], bias, enable_gqa=True),
        )

    q, k, v = (torch.randn(2, length, 4, 16, dtype=dtype, device=device).transpose(1, 2) for length in (9, 24, 24))
    kept = (torch.rand(2, 1, 9, 24, device=device) > 0.3) | (torch.arange(24, device=device) == 0)
    args = q, k, v, kept, torch.randn(9, 24, dtype=dtype, device=device)
    check(saved(attend, args), attend, *args)


def test_attention_stores_no_scores(saved, device):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def heads(length):
        return tuple(torch.randn(1, 2, length, 16, device=device) for _ in range(3))

    program = saved(attend, heads(40), ({2: Dim("length", max=600)},) * 3)
    for length in (1, 9, 40, 600):
        primfuse.reset_stats()
        check(program, attend, *heads(length))
    assert primfuse.stats().kernels_launched == 1


def test_one_file_serves_every_size_class(saved, device):
    def statistics(x):
        return x.softmax(1), x.sum(0)

    dims = ({0: Dim("rows", max=5000), 1: Dim("width", max=200)},)
    program = saved(statistics, (torch.randn(8, 32, device=device),), dims)
    for shape in [(1, 1), (8, 32), (3, 64), (33, 65), (1, 199), (700, 3), (5000, 200)]:
        check(program, statistics, torch.randn(shape, device=device))
    with pytest.raises(primfuse.Error, match="exported for width from 0 to 200, but was given rows = 2, width = 201"):
        program(torch.randn(2, 201, device=device))


def embedder(device):
    """The architecture of all-MiniLM-L6-v2, with random weights. The CPU, which the example covers, gets one layer."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(num_hidden_layers=6 if device == "cuda" else 1, vocab_size=1000, **sizes)

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = transformers.BertModel(config)

        def forward(self, ids, mask):
            tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
            return F.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)), tokens

    return Embedder().to(device).eval()


@pytest.mark.parametrize(("device", "traced_on"), [("cpu", "cpu"), ("cuda", "cuda"), ("cuda", "cpu")])
def test_minilm(saved, device, traced_on):
    def batch(rows, length):
        lengths = torch.randint(1, length + 1, (rows, 1), device=device)
        return torch.randint(1000, (rows, length), device=device), (
            torch.arange(length, device=device) < lengths
        ).long()

    model, dims = embedder(device).to(traced_on), {0: Dim("batch", max=64), 1: Dim("length", max=128)}
    examples = tuple(x.to(traced_on) for x in batch(4, 16))
    program = saved(model, examples, (dims, dims), target=None if traced_on == device else "sm_80")
    model.to(device)
    for shape in [(1, 1), (1, 9), (4, 16), (3, 77), (64, 5), (2, 128)]:
        args = batch(*shape)
        primfuse.reset_stats()
        with torch.no_grad():
            torch.testing.assert_close(program(*args), model(*args), rtol=0, atol=1e-4)
        assert primfuse.stats().kernels_launched > 0


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8))


def test_code_for_a_gpu_is_made_without_one(saved, device):
    model = mlp()
    program = saved(model, (torch.randn(4, 32),), ({0: Dim("batch", max=512)},), target=["cpu", "sm_80"])
    assert program.targets[1] == "sm_80"
    model.to(device)
    # Transposed and misaligned inputs are copied.
    inputs = torch.randn(32, 300, device=device).T, torch.randn(161, device=device)[1:].view(5, 32)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(program, inputs * 4))
    for x, result in zip(inputs * 4, results, strict=True):
        assert torch.equal(result, program(x))
    for x in inputs:
        check(program, model, x)


@pytest.mark.cuda
def test_work_is_queued_on_the_current_stream(saved):
    model, x = mlp().cuda(), torch.randn(256, 32, device="cuda")
    program = saved(model, (x,))
    expected, late = program(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = program(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@pytest.mark.cuda
def test_a_call_can_be_captured(saved):
    model, x = mlp().cuda(), torch.randn(256, 32, device="cuda")
    program, graph = saved(model, (x,)), torch.cuda.CUDAGraph()
    program(x)
    with torch.cuda.graph(graph):
        result = program(x)
    x.normal_()
    graph.replay()
    assert torch.equal(result, program(x))


def test_arguments_and_results_keep_their_nesting(saved):
    class Nested(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = (torch.nn.Linear(4, 4) for _ in range(3))
            self.second.weight = self.first.weight
            self.register_buffer("offset", torch.randn(4, 3).T[1], persistent=False)

        def forward(self, pair, factor, *, extra):
            y = self.second(self.first(pair[0])) * factor + self.offset + torch.tensor([1.0, 2.0, 3.0, 4.0])
            return {"y": y, "same": [y, pair[1], extra.T], "nothing": None, "count": 3}

    model, x, y, z = Nested(), *torch.randn(3, 2, 4)
    program = saved(model, ([x, x], 2), kwargs={"extra": x})
    torch.testing.assert_close(program([x, y], 2, extra=z), model([x, y], 2, extra=z))
    with pytest.raises(primfuse.Error, match="exported for the argument 2, but was given 3"):
        program([x, y], 3, extra=z)
    with pytest.raises(primfuse.Error, match=r"takes the arguments \(\[_, _\], _, extra=_\), but was given \(_\)"):
        program(x)
    with pytest.raises(primfuse.Error, match=r"input `extra` must be f32\[2, 4\], but is f64\[2, 4\]"):
        program([x, y], 2, extra=z.double())


def test_what_the_trace_assumed_of_sizes_is_checked(saved):
    def branch(x):
        return x + 1 if x.shape[0] % 3 else x - 1

    program = saved(branch, (torch.randn(4),), ({0: Dim.AUTO},))
    check(program, branch, torch.randn(50_000))
    with pytest.raises(primfuse.Error, match=r"exported for sizes at which .*, but was given args_0_dim0 = 6"):
        program(torch.randn(6))


def test_an_extent_may_be_a_multiple_of_a_dimension(saved):
    def pairs(x):
        return x.view(-1, 2).sum(1)

    program = saved(pairs, (torch.randn(8),), ({0: 2 * Dim("k", max=9)},))
    for length in (2, 18):
        check(program, pairs, torch.randn(length))
    with pytest.raises(primfuse.Error, match=r"must be f32\[2\*k\], but is f32\[7\]"):
        program(torch.randn(7))


def test_extents_that_depend_on_each_other(saved):
    def both(x, y):
        return x.view(-1, 2).sum(1) + y[1:]

    n = Dim("n", max=40)
    for dims in (({0: 2 * n}, {0: n + 1}), ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})):
        program = saved(both, (torch.randn(8), torch.randn(5)), dims)
        for count in (2, 3, 40):
            check(program, both, torch.randn(2 * count), torch.randn(count + 1))
        with pytest.raises(primfuse.Error, match=r"must be|exported for"):
            program(torch.randn(8), torch.randn(6))


def test_dynamic_extents_that_must_be_equal(saved):
    def joined(x, y):
        return x + y, torch.cat([x, y], 1)

    program = saved(joined, (torch.randn(5, 3), torch.randn(5, 3)), ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    for count in (1, 300):
        check(program, joined, torch.randn(count, 3), torch.randn(count, 3))
    with pytest.raises(primfuse.Error, match=r"must be|exported for"):
        program(torch.randn(4, 3), torch.randn(6, 3))


def test_three_dimensions_with_no_maximum_and_borders(saved):
    def fn(x):
        return torch.nn.functional.pad(x.roll(3, -1), (2, 2, 1, 1)).softmax(-1)

    program = saved(fn, (torch.randn(4, 50, 70),), ({0: Dim("b"), 1: Dim("h"), 2: Dim("w", min=4)},))
    for shape in [(2, 3, 4), (3, 5, 21), (2, 9, 300)]:
        check(program, fn, torch.randn(shape))


def test_results_with_named_fields(saved):
    def extremes(x):
        return x.max(-1), {"best": x.topk(2)}

    x = torch.randn(4, 9)
    got, want = saved(extremes, (x,))(x), extremes(x)
    torch.testing.assert_close(got, want)
    assert (type(got[0]), type(got[1]["best"])) == (type(want[0]), type(want[1]["best"]))


def test_one_query_reads_no_hidden_key(saved, device):
    def attend(q, k, shown):
        return F.scaled_dot_product_attention(q, k, k, shown)

    q, k, shown = (
        x.to(device) for x in (torch.randn(1, 2, 9, 16), torch.randn(1, 2, 64, 16), torch.arange(64)[None] < 9)
    )
    program = saved(attend, (q, k, shown), ({2: Dim("n", min=1, max=40)}, None, None))
    spoilt = k.masked_fill(~shown.T, torch.nan)
    torch.testing.assert_close(program(q[:, :, :1], spoilt, shown), attend(q[:, :, :1], k, shown))


def test_a_size_of_zero_is_served_where_the_module_takes_it(saved, device):
    def pooled(x):
        return (x @ x.new_ones(32, 40)).softmax(1), x.sum(0), x.mean(0)

    program = saved(pooled, (torch.randn(4, 32, device=device),), ({0: Dim("n", min=0, max=99)},))
    for count in (0, 1, 50):
        check(program, pooled, torch.randn(count, 32, device=device))
    assert "range: n from 1 to 99" in str(saved(lambda x: x.amax(0), (torch.ones(4),), ({0: Dim("n", max=99)},)))
    with pytest.warns(UserWarning, match="will not take n = 0, where the module differs"):
        saved(lambda x: x.sum() + (1 if x.shape[0] else 2), (torch.ones(4),), ({0: Dim("n", max=99)},))


@pytest.mark.parametrize(("factor", "mode"), [(2.0, "nearest"), (1.5, "bilinear"), (0.5, "bicubic"), (1.3, "bilinear")])
def test_resizing_a_dynamic_size_by_a_float(saved, device, factor, mode):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    side = Dim.DYNAMIC(min=4, max=64)
    program = saved(resize, (torch.randn(1, 2, 16, 12, device=device),), ({2: side, 3: side},))
    for sides in ((16, 12), (5, 64), (30, 7)):
        check(program, resize, torch.randn(1, 2, *sides, device=device))


def test_a_factor_that_no_fraction_matches_is_refused(saved):
    with pytest.raises(primfuse.UnsupportedError, match=r"90 \* 0.7 rounds to 62 .* write `size \* 7 // 10`"):
        saved(lambda x: F.interpolate(x, scale_factor=0.7), (torch.ones(1, 1, 9),), ({2: Dim.DYNAMIC(max=99)},))


def test_large_weights_are_mapped_and_outlive_a_new_export(saved, tmp_path):
    module, x = torch.nn.Linear(2100, 2100), torch.randn(40, 2100)
    program = saved(module, (x,))
    assert str(tmp_path / "model.pfx") in Path("/proc/self/maps").read_text()
    saved(torch.neg, (x,))
    check(program, module, x)


def test_a_size_of_one_is_served_only_where_the_trace_holds(saved):
    def branch(x):
        return x + 1 if x.shape[0] == 1 else x - 1

    with pytest.warns(UserWarning, match="will not take rows = 1"):
        program = saved(
            branch, (torch.randn(4, 4, 4),), ({0: Dim("rows"), 1: Dim("any", max=8), 2: Dim("two", min=2, max=8)},)
        )
    check(program, branch, torch.randn(2, 1, 2))
    with pytest.raises(primfuse.Error, match="exported for rows of at least 2"):
        program(torch.randn(1, 4, 4))
    with pytest.raises(primfuse.Error, match="exported for two from 2 to 8"):
        program(torch.randn(4, 4, 1))


def test_a_fault_names_its_line(saved):
    program = saved(lambda table, ids: F.embedding(ids, table), (torch.randn(5, 3), torch.tensor([1, 2])))
    with pytest.raises(IndexError, match=r"exporting.py:\d+: index out of range"):
        program(torch.randn(5, 3), torch.tensor([1, 5]))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(lambda x: x.repeat(1, 500).sort().values), r"exporting.py:\d+ .*cannot export `aten.sort"),
        (Function(lambda x: x.nonzero()), r"exporting.py:\d+ .*cannot export `aten.nonzero"),
        (Function(lambda x: x.add_(1)), "cannot export a module that updates `args_0`"),
    ],
    ids=["opaque", "data-dependent", "update"],
)
def test_refusals_name_their_cause_and_keep_the_old_file(tmp_path, module, message):
    path = tmp_path / "model.pfx"
    path.write_text("old")
    with pytest.raises(primfuse.UnsupportedError, match=message):
        primfuse.export(module, (torch.randn(3, 4),), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one instruction set")
def test_a_cpu_that_lacks_the_instructions_is_named(saved, tmp_path):
    saved(torch.neg, (torch.randn(3),), target="x86-64-v4")
    source = f"import sys; from primfuse._primfuse import *; sys.argv[1:] = [{str(tmp_path / 'model.pfx')!r}]"
    printed = run_script(f"{source}; import os; os.dup2(1, 2); run_main()", PRIMFUSE_VECTOR_BYTES="16")
    assert "has code for x86-64-v4, but this device has only the instructions of x86-64-v2" in printed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["version1-branches", "version2"])
def test_a_stored_file_of_each_version_runs(device, name):
    if device == "cpu" and platform.machine() != "x86_64":
        pytest.skip("the file has code for x86-64 and sm_80")
    program = primfuse.load(Path(__file__).parents[2] / f"runtime/tests/data/{name}.pfx")
    weight = torch.tensor([[1.0, 2.0], [-1.0, 3.0]], device=device)
    for rows in range(1, 25):
        x, y = torch.randint(9, (rows, 3), device=device).float(), torch.arange(2 * rows + 1, device=device)
        torch.testing.assert_close(tuple(program(x, y)), ((x[:, 1:] @ weight).sum(0), -x, y + y), rtol=0, atol=0)
