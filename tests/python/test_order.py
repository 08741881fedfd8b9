"""Sorting and selecting, on ties, special values and long rows. The operator suite has the ordinary cases."""

import pytest
import torch

import primfuse
from harness import check

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.int32, torch.int64]


def awkward(dtype, *shape):
    """Many ties, and the ends of the dtype's range."""
    if dtype.is_floating_point:
        special = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0]
    else:
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    choices = torch.cat([torch.tensor(special, dtype=dtype), torch.arange(-9, 9).to(dtype)])
    return choices[torch.randint(len(choices), shape)]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sort_is_stable(place, dtype, descending):
    x = awkward(dtype, 37, 5)
    # On a GPU, eager sorts a NaN by its sign.
    x = x.masked_fill(x.isnan(), torch.nan) if place.device == "cuda" and dtype.is_floating_point else x
    check(place, lambda x: x.sort(dim=0, descending=descending, stable=True), x, exact=True)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_very_short_rows_are_sorted_in_the_kernel_of_their_users(place, dtype, length):
    def fn(x):
        values, positions = x.sort(stable=True, descending=length % 2 == 0)
        return values, positions * 2

    x = awkward(dtype, 300, length)
    check(place, fn, x.masked_fill(x.isnan(), torch.nan) if dtype.is_floating_point else x, exact=True, launches=1)


def test_a_median_filter_is_one_kernel(place):
    def fn(x):
        return x.unfold(1, 3, 1).unfold(2, 3, 1).flatten(-2).median(-1).values

    check(place, fn, torch.randn(2, 20, 34), exact=True, launches=1)


def check_top(place, x, k, largest, compiled=None):
    x = x.to(place.device)
    primfuse.reset_stats()
    values, positions = (compiled or place.compile(lambda x: x.topk(k, largest=largest)))(x)
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops
    for found in (values, x.gather(-1, positions)):
        torch.testing.assert_close(found, x.topk(k, largest=largest).values, rtol=0, atol=0, equal_nan=True)
    assert positions.sort().values.diff().all(), "a position is taken twice"


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [3, 30])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_top_of_a_short_row(place, dtype, k, largest):
    check_top(place, awkward(dtype, 4, 30), k, largest)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("k", "length"), [(9, 1001), (5, 9001)])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_top_of_a_long_row(place, dtype, k, length, largest):
    x = torch.randn(3, length, dtype=dtype)
    x[1], x[2, -12:] = -torch.inf if largest else torch.nan, awkward(dtype, 12)
    check_top(place, x, k, largest)


@pytest.mark.parametrize("k", [1, 4, 50, 64])
def test_the_top_of_a_vocabulary_takes_the_first_of_equals(device, k):
    compiled = torch.compile(lambda x: x.topk(k), backend="primfuse", dynamic=True)
    for length in (50257, 50000, 4100):
        x = torch.randint(1, length // 20, (3, length), device=device).float()
        assert torch.equal(compiled(x).indices, x.sort(descending=True, stable=True).indices[:, :k])
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops


@pytest.mark.parametrize("grad", [False, True])
def test_routing_fuses_with_its_softmax(place, grad):
    def route(logits):
        weights, experts = logits.softmax(-1).topk(4)
        return weights / weights.sum(-1, keepdim=True), logits.gather(-1, experts)

    check(place, route, torch.randn(20, 64, requires_grad=grad), launches=None if grad else 2)


@pytest.mark.parametrize("op", [torch.median, torch.nanmedian, torch.mode, lambda x, dim: x.kthvalue(5, dim)])
@pytest.mark.parametrize("length", [6, 20])
def test_one_element_among_ties(place, op, length):
    x = torch.randint(1, 6, (8, length), device=place.device).float()
    if op is not torch.mode:
        x[0, 3], x[1] = torch.nan, torch.nan
    values, positions = place.compile(lambda x: op(x, 1))(x)
    for found in (values, x.gather(1, positions[:, None])[:, 0]):
        torch.testing.assert_close(found.cpu(), op(x.cpu(), 1).values, equal_nan=True)
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops


def test_a_long_sort_stays_with_the_library(place):
    check(place, lambda x: (x + 1).sort(), torch.randperm(500).float(), left=["aten.sort"])


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (3, True)])
def test_multinomial_has_eagers_distribution(device, count, replacement):
    def frequencies(draw):
        samples = draw(torch.tensor([0, 5, 1, 0, 2, 0.5, 0], device=device).repeat(40000, 1))
        assert replacement or samples.sort().values.diff().all()
        return torch.nn.functional.one_hot(samples, 7).double().mean(0)

    def draw(weights):
        return weights.multinomial(count, replacement)

    found = frequencies(torch.compile(draw, backend="primfuse"))
    assert set(primfuse.stats().fallback_ops) == {"aten.randint.low"}
    assert not found[:, [0, 3, 6]].any()
    # Five standard deviations of the difference.
    torch.testing.assert_close(found, frequencies(draw), rtol=0, atol=5 * (0.5 / 40000) ** 0.5)


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, torch.nan], [1, torch.inf]], ids=str)
def test_multinomial_refuses_what_is_no_distribution(weights):
    with pytest.raises(primfuse.Error, match="outside"):
        torch.compile(lambda x: x.multinomial(1), backend="primfuse")(torch.tensor(weights, dtype=torch.float32))
