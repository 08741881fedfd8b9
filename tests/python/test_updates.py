"""Small updates of a large tensor cost what they touch, and kernels that differ only in an offset share their code."""

import math
import os
import random
import re

import pytest
import torch

import primfuse
from harness import check, relocate

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))
COLUMNS = 64


def arguments(place, dtype=torch.float32):
    """A table, indices that repeat, and a row for each. Small whole numbers keep every result exact."""
    rows = 1 << 15 if place.device == "cuda" else 1 << 9
    return (
        torch.randint(-4, 5, (rows, COLUMNS)).to(dtype),
        torch.tensor([4, 7, 4, 100, 0]),
        torch.ones(5, COLUMNS, dtype=dtype),
    )


def largest_domain(place, fn, args):
    return max(domains(place, fn, args))


def domains(place, fn, args):
    """The points of each kernel."""
    report = primfuse.explain(fn, *relocate(args, place.device), options={"simulate": place.name == "simulator"})
    texts = re.findall(r"domain\((.*)\)", report.ir("fused"))
    return [math.prod(map(int, re.findall(r"\d+", text))) for text in texts]


def rows(w, i, g):
    w[i] = w[i] * 2 + g


def shifted_rows(w, i, g):
    w[i + 1] = w[i] + g


def twice(w, i, g):
    w[i] = g
    w[i + 1] += g


def diagonal(w, _i, _g):
    w.diagonal().add_(1)


def mixed(w, i, g):
    w[0] += g[0]
    w[5] = w[0] * 2
    w[i] += g
    w[:, 2] = 0


def old_and_new(w, i, g):
    before = w[3:8] * 2
    w[i] = g
    return before + w[:5]


def columns(w, _i, g):
    torch._foreach_add_([w[:5, 0], w[:5, 1], w[:5, 2]], [g[:, 0], g[:, 1], g[:, 2]])


def overlapping(w, _i, g):
    w[0:5] += g
    w[2:7] *= g + 1
    w[4:9] -= g


def layers(w, i, g):
    cache = w.view(4, -1, COLUMNS)
    for layer in range(3):
        cache[layer].index_copy_(0, i, g)
        g = g + cache[layer, 7]
    return g


def transposed(w, i, g):
    w.t()[:, i] += g.t()
    w.t()[:, i + 1] *= 2


def rewritten(w, _i, g):
    w[3:8] += g
    w[3:8] *= 2
    return w[3:8] - g


def borders(w, _i, _g):
    w[0] = w[1]
    w[:, 0] = w[:, 1]
    w[-1] = w[-2]


UPDATES = {
    rewritten: 1,
    borders: 5,
    rows: 2,
    shifted_rows: 2,
    twice: 3,
    diagonal: 1,
    mixed: 6,
    old_and_new: 3,
    columns: 1,
    overlapping: 2,
    layers: 6,
    transposed: 4,
}


@pytest.mark.parametrize("update", UPDATES, ids=lambda update: update.__name__)
def test_an_update_costs_what_it_touches(place, update):
    args = arguments(place)
    check(place, update, *args, exact=True, launches=range(1, UPDATES[update] + 1))
    assert largest_domain(place, update, args) <= args[0].numel() // 32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_narrow_sums_widen_only_what_they_touch(place, dtype):
    def add(w, i, g):
        w.index_add_(0, i, g)

    args = arguments(place, dtype)
    check(place, add, *args, exact=True, launches=3)
    assert largest_domain(place, add, args) == args[2].numel()


@pytest.mark.parametrize("padding", [-1, 7])
def test_the_gradient_of_a_narrow_embedding_widens_only_its_rows(place, padding):
    table, rows, gradient = arguments(place, torch.bfloat16)

    def backward(gradient, rows):
        return torch.ops.aten.embedding_dense_backward(gradient, rows, len(table), padding, False)

    check(place, backward, gradient, rows, exact=True)
    # Only the zeros cover the table.
    assert domains(place, backward, (gradient, rows)).count(table.numel()) == 1


def test_narrow_sums_round_once(place):
    table = torch.full_like(arguments(place, torch.bfloat16)[0], 256, device=place.device)
    index, ones = torch.zeros(8, dtype=torch.int64, device=place.device), table.new_ones(8, COLUMNS)
    place.compile(lambda w: w.index_add_(0, index, ones))(table)
    assert table[0].eq(264).all() and table[1:].eq(256).all()


def test_a_library_reads_each_version_in_place(place):
    def between_products(w, i, g):
        w[3:8] *= g + 1
        first = w @ w[:COLUMNS]
        w[i] = first[1].expand(5, -1).sign()
        return first, w @ w[:COLUMNS]

    args = arguments(place)
    check(place, between_products, *args, exact=True, left=["aten.mm"], launches=2)
    assert largest_domain(place, between_products, args) == args[2].numel()


def test_an_old_version_that_is_needed_whole_survives(place):
    def difference(w, i, g):
        before = w.clone()
        w[i] = g
        return before, before.flip(0) - w

    check(place, difference, *arguments(place), exact=True)


def assigned(table, at, values):
    table[at] = values


def added(table, at, values):
    table.index_add_(0, at, values)


@pytest.mark.parametrize("update", [rows, assigned, added])
def test_an_index_out_of_range_changes_nothing(update):
    table = torch.arange(4096.0).view(-1, COLUMNS)
    with pytest.raises(IndexError):
        torch.compile(update, backend="primfuse")(table, torch.tensor([9999]), torch.ones(1, COLUMNS))
    assert torch.equal(table.flatten(), torch.arange(4096.0))


STEPS = [
    "w[i] = w[i] * 2 + r",
    "w[i + {a}] = w[i] - w[{b}]",
    "w[i] = r.expand(5, -1)",
    "w.index_add_(0, i, g + r)",
    "w[{a}] += r",
    "w[{a}] = w[{b}] * 2",
    "w[{a} : {a} + 5] -= g",
    "w[{a} : {a} + 20 : 4] = w[{b} : {b} + 5] + 1",
    "w[:, {a}] += w[:, {b}] * 2",
    "w.diagonal({a}).mul_(-1)",
    "w.view(4, -1, COLUMNS)[{a} % 4].index_add_(0, i, g)",
    "w.view(-1)[{a} : {a} + COLUMNS] = r",
    "w.t()[{a}, i] += 1",
    "r = w[{a}] + 1",
    "r = r - w[i].amax(0)",
    "r = w.amin(0) + r",
    "kept.append(w[{a} : {a} + 5] - r)",
    "kept.append(w @ w[:COLUMNS].sign())",
    "kept.append(w.view(-1).sort().values[:99])",
    "w = w + 0 if {a} == 0 else w",
]


def test_random_sequences_of_updates(place):
    for seed in SEEDS:
        draw = random.Random(seed)
        steps = [
            step.format(a=draw.randrange(8), b=draw.randrange(8)) for step in draw.choices(STEPS, k=draw.randint(2, 7))
        ]
        source = "\n    ".join(["def fn(w, i, g):", "r, kept = g[0] * 3, []", *steps, "return r, w[:9] * 1, kept"])
        exec(source, scope := {"COLUMNS": COLUMNS})
        args = arguments(place)
        expected_args, actual_args = relocate(args, place.device), relocate(args, place.device)
        expected = scope["fn"](*expected_args)
        torch.compiler.reset()
        actual = place.compile(scope["fn"], dynamic=seed % 5 == 4)(*actual_args)
        torch.testing.assert_close(
            (actual, actual_args), (expected, expected_args), rtol=0, atol=0, msg=f"{seed}: {source}"
        )
        assert primfuse.stats().kernels_launched


@pytest.mark.parametrize(("width", "kernels"), [(8, 1), (7, 4)], ids=["aligned", "unaligned"])
def test_the_slices_of_a_cat_share_their_code(place, width, kernels):
    def gather(x):
        return torch.cat([x[at * 3 * width : (at * 3 + 1) * width] * 2 for at in range(100)])

    report = primfuse.explain(
        gather, x := torch.randn(300 * width, device=place.device), options={"simulate": place.name == "simulator"}
    )
    assert report.ir("fused").count("\ngroup ") == kernels
    if place.name != "cpu" and width == 8:
        assert "align = 16" in report.ir("kernel")
    check(place, gather, x.cpu(), exact=True)


def tied_gradient(a, b, i, g):
    return a @ b + torch.zeros(len(a), COLUMNS, device=a.device).index_add(0, i, g)


def tied_arguments():
    a, b = torch.randint(-4, 5, (1 << 12, 32)).float(), torch.randint(-4, 5, (32, COLUMNS)).float()
    return a, b, torch.tensor([4, 7, 4, 100, 0]), torch.ones(5, COLUMNS)


def test_rows_are_added_straight_into_a_product(place):
    check(place, tied_gradient, *tied_arguments(), launches=1, left={"aten.mm"}, exact=True)
    assert largest_domain(place, tied_gradient, tied_arguments()) == 5 * COLUMNS


@pytest.mark.parametrize(
    "other", [lambda p: p, lambda p: p * 2, lambda p: p.sum(0)], ids=["returned", "scaled", "summed"]
)
def test_a_product_that_is_needed_elsewhere_is_not_updated(place, other):
    def fn(a, b, i, g):
        product = a @ b
        return product.index_add(0, i, g), other(product)

    check(place, fn, *tied_arguments(), left={"aten.mm"}, exact=True)


def test_a_saved_program_adds_rows_into_a_product(saved):
    args = tied_arguments()
    torch.testing.assert_close(saved(tied_gradient, args)(*args), tied_gradient(*args), rtol=0, atol=0)


@pytest.mark.parametrize("scatters", [False, True])
def test_a_column_sum_replaces_an_input_that_its_rows_read(place, scatters):
    def fn(x, totals, index):
        weights = (x * totals[:, None]).softmax(-1)
        sums = weights.sum(1)
        totals.copy_(sums.index_fill(0, index, 1.0) if scatters else sums)
        return weights

    check(place, fn, torch.randn(40, 12, 112), torch.randn(40, 112), torch.tensor([3]))
