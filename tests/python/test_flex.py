"""`flex_attention` is generated, forward and backward, whatever its functions do."""

import functools
import math
import re

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import primfuse
from flex_cases import Case, row_major_gradients
from harness import PLACES, check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
CPU = PLACES[0]
F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _gradients_on_the_cpu(monkeypatch):
    """PyTorch refuses them before any back end is asked, and these tests must run without a GPU."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def causal(_b, _h, m, n, *_):
    return m >= n


def window(_b, _h, m, n, *_):
    return (m >= n) & (m - n < 20)


def soft_cap(score, *_):
    return 3 * torch.tanh(score / 3)


def updated_in_place(_b, _h, m, n):
    shown = m >= n
    shown &= (m + n) % 3 != 0
    return shown


def learned(*shapes, dtype=F32):
    return lambda: [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


CASES = {
    "plain": Case(),
    "double": Case(soft_cap, causal, dtype=F64),
    "capped_window": Case(soft_cap, window, lengths=(131, 131)),
    # A query with one key would have a gradient of rounding noise alone, and zeros of either sign.
    "blocks_of_128": Case(
        mask=lambda b, h, m, n: m + 3 >= n, dtype=F16, lengths=(257, 140), heads=(1, 1), widths=(64, 64), block=128
    ),
    "oblong_blocks": Case(mask=causal, lengths=(140, 140), heads=(1, 1), block=(128, 64), trains=False),
    "documents": Case(
        mask=lambda b, h, m, n, ids: ids[b, m] == ids[b, n],
        captures=lambda: [torch.arange(160).view(2, 80) // 70],
        batches=(2, 2),
        lengths=(80, 80),
        masks_each_head=True,
    ),
    "mask_of_each_head": Case(mask=lambda b, h, m, n: n // 8 <= (m + 64 * h) // 8, masks_each_head=True, trains=False),
    "mask_updated_in_place": Case(mask=updated_in_place, trains=False),
    "hidden_rows": Case(mask=lambda b, h, m, n: (m % 5 != 0) & (m < 64), lengths=(70, 33), log_sum=True),
    "rows_hidden_by_scores": Case(lambda s, b, h, m, n: torch.where(m > n + 3, s, -math.inf), dtype=F32),
    "log_sum": Case(soft_cap, causal, dtype=F32, log_sum=True, options={"scale": 0.1}),
    "grouped_heads": Case(lambda s, b, h, m, n: s + (n - m) * torch.exp2(-1.0 - h), causal, heads=(4, 2)),
    "shared_batch": Case(mask=causal, batches=(2, 1), heads=(2, 1), masks_each_head=True),
    "one_query": Case(soft_cap, lengths=(1, 70), heads=(4, 1)),
    "bias": Case(lambda s, b, h, m, n, bias: s + bias[h, m, n], causal, learned((2, 37, 70), dtype=BF16)),
    "relative_bias": Case(lambda s, b, h, m, n, t: s + t[m - n + 69] + t[n - m], window, learned((106,)), dtype=F32),
    "bucketed_bias": Case(lambda s, b, h, m, n, t: s + (2 * t)[((m - n).abs() / 10).long()], None, learned((8,))),
    "gated": Case(lambda s, b, h, m, n: torch.sigmoid(s) * s / (1 + s * s).sqrt() + torch.where(m > n, s, 0.1)),
    "scores_ignored": Case(lambda s, b, h, m, n: (m - n) / 30, trains=False),
    "few_queries_many_keys": Case(soft_cap, lambda b, h, m, n: n % 600 < m, lengths=(20, 1100), log_sum=True),
    "decoding": Case(mask=lambda b, h, m, n: n > 130 + m, lengths=(2, 200), heads=(4, 2), trains=False),
    "several_tokens": Case(
        mask=lambda b, h, m, n: n > 700 + m + h, lengths=(6, 1030), heads=(4, 2), masks_each_head=True
    ),
    "aligned_bias": Case(lambda s, b, h, m, n, t: s + t[m, n], None, learned((40, 72)), lengths=(40, 72)),
    "width_256": Case(widths=(256, 256), heads=(1, 1), lengths=(20, 33)),
    "unequal_widths": Case(widths=(40, 128), heads=(1, 1), lengths=(20, 33), dtype=F16),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(place, name):
    CASES[name].check(place)


def test_gradients_of_slopes_and_of_a_scalar(place):
    """Each is one sum that cancels, whose error is any multiple of eager's by chance. So many are judged together."""

    def for_each_draw(attend):
        return lambda q, k, v, *draws: torch.stack([attend(q, k, v, *own) for own in zip(*draws, strict=True)])

    def sloped(s, _b, h, m, n, slopes, scale):
        return s * (scale + slopes[0]) + slopes[h] * (m - n) / 50

    case = Case(sloped, causal, learned((24, 2), (24,)), dtype=F32)
    compiled = functools.partial(place.compile(case.flex), case.block_mask(place.device, ()))
    eager = row_major_gradients(for_each_draw(case.written_out))
    check(place, eager, *case.arguments(), compiled=for_each_draw(compiled))


def test_a_gradient_of_vectors_for_each_score_goes_through_the_library(place):
    case = Case(lambda s, b, h, m, n, x, y: s + (x[m] * y[n]).sum(-1), causal, learned((37, 3), (70, 3)))
    case.check(place, left={"aten.bmm.dtype" if place.name == "cuda" else "aten.bmm"})


def test_a_mask_costs_no_launch_beyond_its_table(place):
    Case(soft_cap, window, lengths=(131, 131), trains=False).check(place, launches=2)


def test_dynamic_lengths(place):
    case = Case(lambda s, b, h, m, n, t: soft_cap(s) + t[m, n], window, heads=(2, 1), block=16)
    compiled = place.compile(case.flex, dynamic=True)
    for call, lengths in enumerate([(70, 50), (131, 90), (33, 129)]):
        case.lengths, case.captures = lengths, learned(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            case.check(place, compiled)


def test_eager_itself_agrees_in_values_and_strides(place):
    def attend(q, k, v, bias):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        score_mod = lambda s, b, h, m, n: soft_cap(s) + bias[h, m, n]  # noqa: E731
        result, extra = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, extra.lse

    mask = create_block_mask(causal, None, None, 33, 40, place.device)
    check(place, attend, *learned((2, 33, 4, 16), (2, 40, 2, 16), (2, 40, 2, 16), (4, 33, 40))())


@pytest.mark.cuda
def test_maxima():
    def attend(q, k, v):
        return flex_attention(q, k, v, soft_cap, return_aux=AuxRequest(max_scores=True))[1].max_scores

    check(PLACES[2], attend, *Case(trains=False).arguments())


def test_a_table_indexed_row_by_row(place):
    case = Case(lambda s, b, h, m, n, t: s + t[h, m, n], captures=learned((2, 37, 70)), dtype=F32)
    chained = Case(lambda s, b, h, m, n, t: s + t[h][m][n])
    case.check(place, place.compile(chained.flex))


@pytest.mark.parametrize("blocks", [3, 130])
def test_blocks_that_are_not_listed_are_hidden_and_full_ones_skip_the_mask(place, blocks):
    """With many blocks, their table is filled by a scatter."""
    order = torch.rand(1, 1, blocks, blocks).argsort(-1).int()
    one = torch.ones(1, 1, blocks, dtype=torch.int32)
    lists = [x.to(place.device) for x in (one, order, one, order.roll(-1, -1))]
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=2, mask_mod=lambda b, h, m, n: n % 2 == 0)
    partial, full = (order[0, 0, :, at].to(place.device) for at in (0, 1))

    def shown(_b, _h, m, n):
        return ((n // 2 == partial[m // 2]) & (n % 2 == 0)) | (n // 2 == full[m // 2])

    case = Case(mask=shown, heads=(1, 1), lengths=(2 * blocks, 2 * blocks), trains=False)
    compiled = place.compile(case.flex)
    check(place, case.written_out, *case.arguments(), compiled=lambda *args: compiled(mask, *args))


def test_nothing_of_the_scores_size_is_saved():
    case, saved = Case(soft_cap, causal, lengths=(200, 200)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        CPU.compile(case.flex)(case.block_mask("cpu", ()), *case.arguments())
    assert max(saved) == 2 * 200 * 16


def test_positions_become_addresses_and_only_scores_are_approximated():
    def score(s, _b, h, m, n, bias):
        return soft_cap(s) + bias[h, m // 2, n % 7] + bias[h, 0, m - n + 69] + torch.sqrt(m / 3)

    case = Case(score, window, lambda: [torch.randn(2, 19, 106)], trains=False)
    text = primfuse.explain(case.flex, case.block_mask("cpu", ()), *case.arguments()).ir("fused")
    assert "kernel.check" not in text
    assert set(re.findall(r"prims\.(\w+)\(.*approx = true", text)) == {"tanh", "exp"}


def test_a_function_that_cannot_be_inlined_is_left_to_pytorch_with_a_warning(monkeypatch):
    monkeypatch.delenv("PRIMFUSE_STRICT")
    case = Case(lambda s, b, h, m, n, t: s + (t[h] * 2)[n], captures=learned((2, 70)))
    with pytest.warns(primfuse.FallbackWarning, match="left flex_attention to PyTorch.*whole table"):
        primfuse.explain(case.flex, None, *case.arguments())


def test_unusual_gradients_run_the_written_out_graph_in_pytorch():
    case = Case(soft_cap, causal, dtype=F32, lengths=(70, 70))
    args, seeds = case.arguments(), torch.randn(2, 1, 2, 70, 16)
    results = CPU.compile(case.flex)(case.block_mask("cpu", ()), *args), case.written_out(*args)
    torch.testing.assert_close(*(torch.autograd.grad(own, args, seeds, is_grads_batched=True) for own in results))


@pytest.mark.parametrize("trains", [False, True])
def test_make_traced(trains):
    case = Case(soft_cap, causal, trains=trains)
    mask = case.block_mask("cpu", ())
    traced = primfuse.make_traced(lambda *args: case.flex(mask, *args))
    case.check(CPU, lambda _, *args: traced(*args, executor="strict"))


def test_export(tmp_path):
    case = Case(lambda s, b, h, m, n, t: soft_cap(s) + t[h], causal, lambda: [torch.randn(2)], dtype=F32, trains=False)
    mask = case.block_mask("cpu", ())

    class Model(torch.nn.Module):
        def forward(self, *args):
            return case.flex(mask, *args)

    args = case.arguments()
    primfuse.export(Model(), tuple(args), tmp_path / "flex.pfx")
    torch.testing.assert_close(primfuse.load(tmp_path / "flex.pfx")(*args), case.written_out(*args))
