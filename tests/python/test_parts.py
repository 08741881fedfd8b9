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
