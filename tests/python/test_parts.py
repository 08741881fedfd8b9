"""Random lines that are joined from parts, at sizes at which the parts get loops or points of their own."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import Place, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..16").split("..")))
FORMULAS = [lambda x: x, torch.neg, torch.sin, torch.cos, F.silu, torch.zeros_like, lambda x: x.flip(-1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_parts_of_a_line(seed):
    draw = random.Random(seed)
    count, inner = draw.randint(2, 5), draw.choice([(), (), (2,), (3,)])
    lengths = [draw.choice([2, 3, 6, 16, 21, 50, 130]) for _ in range(count)]
    lengths = lengths[:1] * count if draw.random() < 0.7 else lengths
    sources = [draw.choice([at for at in range(count) if lengths[at] == length]) for length in lengths]
    formulas, in_place = draw.choices(FORMULAS, k=count), draw.random() < 0.3
    x = torch.randn(20000 // sum(lengths) + 1, sum(lengths), *inner).to(draw.choice([torch.float32, torch.bfloat16]))

    def fn(x):
        parts = x.split(lengths, 1)
        joined = torch.cat([formula(parts[source]) for formula, source in zip(formulas, sources, strict=True)], 1)
        return x.add_(joined) if in_place else joined + x

    check(Place("cpu", "cpu"), fn, x)


def random_border(draw):
    before, after = (draw.choice([0, 1, 2, 3, 8, 9, 17]) for _ in range(2))
    mode, shift = draw.choice(["constant", "reflect", "replicate", "circular"]), draw.choice([-17, -3, -1, 1, 5, 16])
    return draw.choice(
        [
            lambda x, y: F.pad(x, (before, after), mode),
            lambda x, y: F.pad(x, (before, after), mode),
            lambda x, y: x.roll(shift, -1) + x,
            lambda x, y: x.roll(x.shape[-1] // 2, -1),
            lambda x, y: x - F.pad(x, (before, -before)),
            lambda x, y: torch.cat([x, y * 2], -1),
            lambda x, y: torch.cat([y[:, :before], x, -y], -1),
            lambda x, y: F.pad(x, (y.shape[-1] // 8, y.shape[-1] - y.shape[-1] // 2)),
            lambda x, y: x.flip(-1),
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_borders_of_lines_of_any_length(seed):
    draw, place = random.Random(seed), Place("cpu", "cpu")
    steps = [random_border(draw) for _ in range(draw.randint(1, 2))]
    finishes = [lambda x: x + 1] * 3 + [lambda x: x.sum(-1), lambda x: x.argmax(-1), lambda x: x.cumsum(-1)]
    finish = draw.choice([*finishes, lambda x: x - x.amax(-1, keepdim=True), None, None])
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.int64])

    def bordered(x, y):
        for step in steps:
            x = step(x, y)
        return x

    def fn(x, y, total):
        return finish(bordered(x, y)) if finish else total.add_(bordered(x, y))

    # The later lengths meet the code of the first, until they fail its guards.
    first = draw.choice([41, 70, 300, 300, 20011])
    lengths = [first, first + draw.randint(1, 33), first - draw.randint(1, 20), draw.randint(18, 40)]
    is_dynamic = seed % 4 != 3
    compiled = place.compile(fn, dynamic=is_dynamic)
    for length in lengths if is_dynamic else [20011]:
        x, y = (torch.randint(1, 4, (3, own)).to(dtype) for own in (length, draw.choice([19, 23, 77, 150])))
        check(place, fn, x, y, torch.ones_like(bordered(x, y)), compiled=compiled, exact=dtype != torch.bfloat16)


@pytest.mark.parametrize("seed", SEEDS)
def test_costly_parts_of_an_outer_axis(seed):
    draw, place = random.Random(seed), Place("cpu", "cpu")
    lengths = [draw.choice([1, 3, 10, 25]) for _ in range(draw.randint(2, 4))]
    formulas = draw.choices([torch.tanh, torch.sin, F.silu, F.gelu, torch.neg, torch.ones_like], k=len(lengths))
    finishes = [torch.neg, lambda x: x.softmax(-1), lambda x: x.sum(1), lambda x: x.cumsum(-1), lambda x: x.mT * 2]
    finish, shares, padding = draw.choice(finishes), draw.random() < 0.3, draw.choice([0, 0, 9])

    def fn(x, chosen):
        source = x.cos() if shares else x
        joined = torch.cat([formula(part) for formula, part in zip(formulas, source.split(lengths, 1), strict=True)], 1)
        joined = torch.where(chosen, joined, x.exp()) + (source if shares else 1)
        return finish(F.pad(joined, (0, 0, padding, 0), value=1))

    x, chosen = torch.randn(3, sum(lengths), draw.choice([5, 32, 75, 300])), torch.randn(3, sum(lengths), 1) > -0.5
    check(place, fn, x, chosen, compiled=place.compile(fn, dynamic=seed % 4 == 3))


def test_a_discarded_index_is_still_checked():
    def fn(table, rows, chosen):
        return torch.where(chosen, F.embedding(rows, table).tanh(), 0)

    compiled, table = Place("cpu", "cpu").compile(fn), torch.randn(10, 64)
    with pytest.raises((IndexError, RuntimeError), match="index"):
        compiled(table, torch.tensor([1, 10, 2]), torch.tensor([[True], [False], [True]]))
