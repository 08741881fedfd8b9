"""Seeded attention, written out or through `flex_attention`, is generated and agrees with eager.

`PRIMFUSE_SEEDS=0..500 pytest tests/python/test_random_attention.py -k simulator` searches other seeds.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.attention.flex_attention as flex

from flex_cases import Case
from harness import check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))


def random_mask(draw, rows, columns):
    """Comparisons of positions, whose edges fall anywhere in a tile, and lookups. Two keys are always shown."""

    def part():
        a, b, edge = draw.choice([-2, -1, 1, 2]), draw.choice([-1, 1]), draw.randint(-columns, rows + columns)
        period = draw.choice([3, 32, 50, 64])
        return draw.choice([
            lambda b_, h, m, n: a * m + b * n <= edge,
            lambda b_, h, m, n: m + edge // 2 + 7 * h >= n,
            lambda b_, h, m, n: (m - n).abs() < period,
            lambda b_, h, m, n: m // period == n // period,
            lambda b_, h, m, n: (n + b_) % period > 1,
        ])  # fmt: skip

    first, second, last = part(), part(), draw.choice([0, columns - 2])
    join = draw.choice([torch.bitwise_and, torch.bitwise_or, lambda x, y: x & ~y, lambda x, _: x])
    return lambda b, h, m, n, *_: join(first(b, h, m, n), second(b, h, m, n)) | ((n >= last) & (n < last + 2))


def random_case(draw):
    is_long = draw.random() < 0.2
    rows = draw.randint(5, 40) if is_long else draw.choice([64, 128, draw.randint(17, 150)])
    columns = draw.randint(1024, 1400) if is_long else draw.choice([64, 128, draw.randint(17, 200)])
    widths = [draw.choice([16, 24] if is_long else [16, 20, 32, 48, 64, 96]) for _ in range(2)]
    key_heads, dtype = draw.randint(1, 2), draw.choice([torch.bfloat16, torch.float16])
    score = draw.choice([
        None,
        lambda s, b, h, m, n, t: 4 * torch.tanh(s / 4),
        lambda s, b, h, m, n, t: s + t[m, n],
        lambda s, b, h, m, n, t: s - (m - n).abs() / (50 + h),
        lambda s, b, h, m, n, t: s * t[m, 0] + t[0, n],
    ])  # fmt: skip
    mask = draw.choice([None, *[random_mask(draw, rows, columns)] * 3])
    return Case(
        score,
        mask,
        lambda: [torch.randn(rows, columns, dtype=dtype)],
        dtype,
        batches=(1, 1) if is_long else draw.choice([(1, 1), (2, 2), (2, 1 if mask else 2)]),
        heads=(key_heads * draw.randint(1, 2), key_heads),
        lengths=(rows, columns),
        widths=tuple(widths),
        block=draw.choice([16, 64, 128]),
        masks_each_head=True,
        trains=draw.random() < 0.5,
        log_sum=draw.random() < 0.3,
    )


def written_out(case, normalise):
    def attend(q, k, v, table):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        at = [torch.arange(extent, device=q.device) for extent in scores.shape]
        at = [line.view(-1, *[1] * (3 - dim)) for dim, line in enumerate(at)]
        scores = case.score(scores, *at, table) if case.score else scores
        scores = scores.masked_fill(~case.mask(*at), -math.inf) if case.mask else scores
        return normalise(scores).to(v.dtype) @ v

    return attend


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(place, seed, monkeypatch):
    draw = random.Random(seed)
    case = random_case(draw)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setenv("PRIMFUSE_WARP_GROUPS", draw.choice("01"))
    if draw.random() < 0.5:
        case.check(place, place.compile(case.flex, dynamic=draw.random() < 0.3))
    else:
        case.trains = False
        normalise = draw.choice([lambda x: x.softmax(-1), lambda x: x.float().softmax(-1), torch.sigmoid])
        check(place, written_out(case, normalise), *case.arguments())
