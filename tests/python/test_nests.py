"""Attention as people write it, and other products that feed products, as one kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import primfuse
from harness import check, relocate
from primfuse._torch.products import has_wide_x86_vectors

BF16 = torch.bfloat16


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def heads(rows=80, columns=96, depth=32, width=32, dtype=BF16, batch=(1, 2)):
    return [randn(*batch, *sides, dtype=dtype) for sides in [(rows, depth), (columns, depth), (columns, width)]]


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


def plain(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def causal(q, k, v):
    row, column = positions(q, k)
    return (q @ k.mT / 8).masked_fill(column > row, -torch.inf).softmax(-1) @ v


def banded(q, k, v):
    row, column = positions(q, k)
    return torch.where((column >= row - 9) & (column <= row + 20), q @ k.mT / 8, -torch.inf).softmax(-1) @ v


def with_sinks(q, k, v):
    row, column = positions(q, k)
    return torch.where((column < 3) | (column >= row + 70), q @ k.mT / 8, -torch.inf).softmax(-1) @ v


def capped(q, k, v):
    return (5 * torch.tanh(q @ k.mT / 20)).softmax(-1) @ v


def widened(q, k, v):
    wide = torch.promote_types(q.dtype, torch.float32)
    return (q.to(wide) @ k.to(wide).mT / 8).softmax(-1).to(v.dtype) @ v


def sigmoid(q, k, v):
    return (q @ k.mT / 8 - 3).sigmoid() @ v


def linearly_normalised(q, k, v):
    weights = (q @ k.mT).square() + 1
    return weights / weights.sum(-1, keepdim=True) @ v


def second_value(q, k, v):
    weights = (q @ k.mT / 8).softmax(-1)
    return weights @ v, weights @ k


def transposed(q, k, v):
    return (v.mT @ (k @ q.mT / 8).softmax(-2)).mT


def by_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", (torch.einsum("bhqd,bhkd->bhqk", q, k) / 8).softmax(-1), v)


def gated(q, k, v):
    return plain(q, k, v) * q.sigmoid()


def with_row_results(q, k, v):
    scores = q @ k.mT / 8
    return scores.softmax(-1) @ v, scores.float().amin(-1)


FORMS = [plain, causal, banded, with_sinks, capped, widened, sigmoid, linearly_normalised, second_value, transposed]


@pytest.mark.parametrize("fn", [*FORMS, by_einsum, gated], ids=lambda fn: fn.__name__)
def test_one_kernel(place, fn):
    check(place, fn, *heads(columns=200), launches=1)


def test_rows_give_numbers_too(place):
    check(place, with_row_results, *heads(), launches=range(1, 3))


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "width", "dtype"),
    [
        (49, 49, 32, 32, BF16),
        (17, 129, 16, 24, torch.float16),
        (128, 64, 40, 7, BF16),
        (65, 33, 3, 80, torch.float16),
        (20, 70, 256, 256, BF16),
    ],
    ids=str,
)
def test_sizes(place, rows, columns, depth, width, dtype):
    args = *heads(rows, columns, depth, width, dtype, batch=(2, 2)), randn(2, rows, columns, dtype=dtype)
    check(place, lambda q, k, v, bias: (q @ k.mT / 8 + bias).softmax(-1) @ v, *args, launches=1)


@pytest.mark.parametrize(
    ("fn", "columns"), [(plain, 1024), (banded, 1100), (sigmoid, 1057)], ids=["whole", "hidden", "odd"]
)
def test_few_rows_share_out_their_columns(place, fn, columns):
    check(place, fn, *heads(20, columns, 16, 24), launches=2)


def test_heads_that_share_keys_share_a_block(place):
    def attend(q, k, v):
        return causal(q, *(x.repeat_interleave(3, 1) for x in (k, v)))

    check(place, attend, randn(2, 6, 18, 16), randn(2, 2, 70, 16), randn(2, 2, 70, 16), launches=1)
    # Without tensor cores these are products of few rows, each by itself.
    check(
        place,
        attend,
        torch.randn(2, 6, 18, 16),
        torch.randn(2, 2, 70, 16),
        torch.randn(2, 2, 70, 16),
        ignored=["aten.bmm"],
    )


def test_heads_stay_where_they_are_in_memory(place):
    def attend(x):
        q, k, v = x.view(2, 40, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return plain(q, k, v).transpose(1, 2).reshape(2, 40, 32)

    check(place, attend, randn(2, 40, 96), launches=1)


def test_normalised_queries_and_shared_heads(place):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (F.normalize(k, dim=-1), v))
        return (F.normalize(q, dim=-1) @ k.mT * 10).softmax(-1) @ v

    check(place, attend, randn(2, 4, 40, 32), randn(2, 2, 50, 32), randn(2, 2, 50, 32), launches=range(2, 4))


def test_an_input_may_take_the_result(place):
    check(place, lambda x: x.copy_(plain(x, x, x)), randn(2, 200, 16), launches=2)


def test_special_values_stay_in_their_rows(place):
    q, k, v = heads()
    bias = randn(80, 96)
    bias[3], bias[5, 90], bias[7, 2], bias[9, :70] = -torch.inf, torch.inf, torch.nan, -torch.inf
    bias[11], bias[13, 1:] = torch.finfo(BF16).min, torch.finfo(BF16).min
    check(place, lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, q, k, v, bias, launches=1)


@pytest.mark.parametrize("start", [0, 70, 500, -9, 2**63 - 20, -(2**63) + 5])
def test_a_mask_that_moves_with_a_number_in_memory(place, start):
    def attend(q, k, v, start):
        row, column = torch.arange(80, device=q.device)[:, None] + start, torch.arange(300, device=q.device)
        shown = (column <= row) & (row - column < 90) | (column - start > 250) | (column >= 298)
        return (q @ k.mT).masked_fill(~shown, -torch.inf).softmax(-1) @ v

    check(place, attend, *heads(80, 300), torch.tensor(start), launches=1)


def test_dynamic_sizes(place):
    compiled = place.compile(causal, dynamic=True)
    for rows, columns in [(64, 128), (70, 90), (33, 130), (20, 1030), (21, 1290)]:
        launches = 1 if columns < 1024 else 2
        check(place, causal, *heads(rows, columns, batch=(2, 2)), launches=launches, compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_gpu_leaves_exact_wide_products_to_the_library(place, dtype):
    left = () if place.name == "cpu" else {"aten.bmm"}
    check(place, causal, *heads(width=48, dtype=dtype), launches=1, left=left)


@pytest.fixture
def _tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.usefixtures("_tf32")
def test_tf32_follows_the_switch(place):
    args = relocate(heads(depth=20, width=12, dtype=torch.float32), place.device)
    truth = causal(*(x.double() for x in args))
    error = (place.compile(causal)(*args) - truth).norm() / truth.norm()
    assert not primfuse.stats().fallback_ops
    assert error < 1e-6 if place.name == "cpu" else 1e-5 < error < 2**-11


def test_scores_that_are_returned_stay_with_the_library(place):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    check(place, attend, *heads(), launches=1, left={"aten.bmm"})


@pytest.mark.parametrize("name", ["three_dimensions", "causal", "boolean_mask", "bias", "shared_heads"])
def test_attention_that_pytorch_would_write_out(place, name):
    def attend(q, k, v, bias):
        if name == "three_dimensions":
            return F.scaled_dot_product_attention(q[0], k[0], v[0])
        mask = {"boolean_mask": (bias > -1) & (bias[:, :1] > -1), "bias": bias}.get(name)
        k, v = (x[:, :1] if name == "shared_heads" else x for x in (k, v))
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "causal", enable_gqa=True)

    check(place, attend, *heads(), randn(80, 96), launches=range(1, 3))


@pytest.mark.parametrize("name", ["plain", "causal", "hidden_rows", "bias", "shared_heads"])
def test_brief_attention_does_not_wait_for_a_library(place, name):
    def attend(q, k, v, bias):
        mask = {"hidden_rows": (bias > -1) & (bias[:, :1] > -1), "bias": bias}.get(name)
        k, v = (x[:, :1] if name == "shared_heads" else x for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "causal", enable_gqa=True)

    if place.name == "cpu":
        pytest.skip("only a GPU can be left waiting")
    check(place, attend, *heads(), randn(80, 96), launches=range(1, 3))


@pytest.mark.skipif(not has_wide_x86_vectors(), reason="elsewhere it stays with the library")
@pytest.mark.parametrize(("rows", "columns"), [(77, 77), (40, 130), (130, 40)])
def test_causal_attention_on_a_cpu_is_generated(place, rows, columns):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)

    if place.name != "cpu":
        pytest.skip("a GPU's library skips hidden tiles too")
    check(place, attend, *heads(rows, columns, dtype=torch.float32), launches=1)
