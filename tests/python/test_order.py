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
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.int16, torch.uint8], ids=str)
def test_sort_is_stable(place, dtype, descending):
    def fn(x, y):
        values, positions = x.sort(dim=0, descending=descending, stable=True)
        return values, positions, values.signbit() & (values == 0), *y.sort(descending=descending, stable=True)

    x = awkward(dtype, 37, 20)
    # On a GPU, eager sorts a NaN by its sign.
    x = x.masked_fill(x.isnan(), torch.nan) if place.device == "cuda" and dtype.is_floating_point else x
    check(place, fn, x, x.clone(), exact=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_number_survives_the_tag_of_its_position(place, dtype):
    x = torch.randperm(1 << 16).to(torch.int16).view(dtype).nan_to_num(0, torch.inf, -torch.inf)
    check(place, lambda x: x.sort(stable=True, descending=True), x.view(-1, 64), exact=True, launches=1)


@pytest.mark.parametrize("length", [10, 50, 256])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elements_alone_are_sorted_in_the_kernel_of_their_users(place, dtype, length):
    x, y = (torch.randn(7, length).mul(40).to(dtype) for _ in range(2))
    check(place, lambda x, y: (x.sort().values - y.sort(descending=True).values).amax(1), x, y, exact=True, launches=1)


def test_a_gpu_sorts_longer_rows_than_a_cpu(place):
    left = ["aten.sort.stable"] if place.name == "cpu" else []
    check(place, lambda x: (x + 1).sort(stable=True), torch.randint(300, (3, 1000)).float(), exact=True, left=left)


def test_rows_of_changing_length_are_sorted(device):
    compiled = torch.compile(lambda x: (*x.sort(stable=True), x.median(1).values), backend="primfuse", dynamic=True)
    for length in (40, 11, 64, 65, 3):
        x = torch.randint(20, (5, length), device=device).float()
        assert all(map(torch.equal, compiled(x), (*x.sort(stable=True), x.median(1).values)))
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops


@pytest.mark.parametrize("length", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_very_short_rows_are_sorted_in_the_kernel_of_their_users(place, dtype, length):
    def fn(x):
        values, positions = x.sort(stable=True, descending=length % 2 == 0)
        return values, positions * 2

    x = awkward(dtype, 300, length)
    check(place, fn, x.masked_fill(x.isnan(), torch.nan) if dtype.is_floating_point else x, exact=True, launches=1)


@pytest.mark.parametrize("side", [3, 5])
def test_a_median_filter_is_one_kernel(place, side):
    def fn(x):
        return x.unfold(1, side, 1).unfold(2, side, 1).flatten(-2).median(-1).values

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
    check(place, lambda x: (x + 1).sort(), torch.randperm(1500).float(), left=["aten.sort"])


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
