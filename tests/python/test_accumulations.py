"""`logcumsumexp`, `histc` and `embedding_bag`, where the operator suite's samples do not reach."""

import pytest
import torch
import torch.nn.functional as F

from harness import check


@pytest.mark.parametrize("dynamic", [False, True])
def test_logcumsumexp_over_a_range_that_no_one_shift_covers(place, dynamic):
    def fn(x):
        return x.logcumsumexp(1)

    compiled = place.compile(fn, dynamic=dynamic)
    for length in (9, 65, 530):
        x = torch.randn(4, length)
        x[0] += torch.arange(length) * 100.0
        x[1, :8], x[2, -3], x[3, 5] = -torch.inf, torch.nan, torch.inf
        check(place, fn, x, compiled=compiled)


@pytest.mark.parametrize("ends", [(0, 0), (-1.5, 0.7)], ids=str)
def test_histc(place, ends):
    x = torch.randn(3000)
    x[:3] = torch.tensor([*ends, torch.nan if any(ends) else 0])
    check(place, lambda x: x.histc(37, *ends), x, exact=True)


def test_histc_refuses_a_range_that_is_not_finite():
    with pytest.raises(RuntimeError, match="outside"):
        torch.compile(torch.histc, backend="primfuse")(torch.tensor([1, torch.inf]))


@pytest.mark.parametrize("has_last", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_empty_or_hold_only_padding(place, mode, has_last):
    def fn(indices, table, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2, include_last_offset=has_last)

    indices, offsets = torch.tensor([1, 4, 1, 2, 2, 0, 2, 3]), torch.tensor([0, 0, 3, 5, 8])
    check(place, fn, indices, torch.randn(5, 6, requires_grad=True), offsets)


@pytest.mark.parametrize(("indices", "offsets"), [([0, 9], [0]), ([0, 1], [1]), ([0, 1], [0, 3])], ids=str)
def test_bags_refuse_positions_out_of_range(indices, offsets):
    with pytest.raises(RuntimeError, match="out"):
        torch.compile(F.embedding_bag, backend="primfuse")(
            torch.tensor(indices), torch.ones(3, 2), torch.tensor(offsets)
        )


@pytest.mark.parametrize("width", [64, 77])
def test_the_gradient_of_a_gather_is_added_by_the_rows_that_make_it(place, width):
    def fn(table, rows):
        return table[rows].softmax(-1)

    table, rows = torch.randn(9, width, requires_grad=True), torch.randint(9, (40,))
    # Forward, the zeros and the rows. A CPU's sums take one thread, and so a launch of their own.
    check(place, fn, table, rows, launches=range(3, 5) if place.name == "cpu" else 3)


@pytest.mark.parametrize("width", [1, 8, 77])
def test_both_ends_of_an_edge_get_their_gradients_from_one_kernel(place, width):
    def fn(senders, receivers, edges, ends):
        return (senders[ends[0]] - receivers[ends[1]]) * edges

    tensors = [torch.randint(-3, 4, (rows, width)).float().requires_grad_() for rows in (9, 11, 300)]
    # Forward, the zeros and the edges.
    launches = range(3, 7) if place.name == "cpu" else 3
    check(place, fn, *tensors, torch.randint(9, (2, 300)), launches=launches, exact=True)
