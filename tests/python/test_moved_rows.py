"""Norms and scans whose rows are rolled, padded, shifted or shuffled before they are stored."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from harness import PLACES, check

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..24").split("..")))


def in_windows(x, side):
    return x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3).flatten(0, 2)


MOVES = {
    "rolled into windows": lambda x: in_windows(x.roll((-2, 1), (1, 2)), 4),
    "padded into windows": lambda x: in_windows(F.pad(x, (0, 0, 0, 1, 0, 1)), 3),
    "mirrored": lambda x: F.pad(x, (0, 0, 1, 2, 2, 1), "reflect"),
    "mixed with the token before": lambda x: torch.lerp(x, F.pad(x, (0, 0, 1, -1)), 0.3),
    "dealt into halves": lambda x: x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_norm_and_its_move_are_one_kernel(place, move):
    def fn(x, weight):
        return move(F.layer_norm(x, weight.shape, weight))

    check(place, fn, torch.randn(3, 8, 8, 48), torch.randn(48), launches=1)


def test_rows_that_are_each_taken_once_still_save_their_statistics(place):
    def fn(x):
        top = x.amax(-1, keepdim=True)
        return in_windows((x - top).roll((3, 1), (1, 2)).flip(0), 2), top

    check(place, fn, torch.randn(3, 8, 6, 40), launches=1)


def test_rows_that_padding_repeats_or_drops_save_their_statistics_first(place):
    def fn(x):
        top = x.amax(-1, keepdim=True)
        return F.pad(x - top, (0, 0, 1, -1)), top

    check(place, fn, torch.randn(3, 8, 40), launches=2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shifts", [(3, 1), (-2, 5), (0, 47)])
def test_a_roll_along_the_rows_of_a_scan_moves_to_the_store(place, shifts, dynamic):
    def fn(x, residual):
        return x.cumsum(-1).roll(shifts, (1, 2)) + residual

    args = torch.randn(2, 3, 7, 48)
    check(place, fn, *args, launches=(1, 2) if dynamic else 1, compiled=place.compile(fn, dynamic=dynamic))


def test_a_roll_that_is_read_beside_its_source_waits_for_it(place):
    def fn(x):
        sums = x.cumsum(-1)
        return sums.roll(3, -1) + sums

    check(place, fn, torch.randn(7, 48), launches=2)


def test_a_bad_index_is_found_in_a_row_that_is_dropped():
    def fn(table, ids):
        return F.pad(table[ids].softmax(-1), (0, 0, 1, -1))

    with pytest.raises((IndexError, RuntimeError), match="ind"):
        PLACES[0].compile(fn)(torch.randn(5, 40), torch.tensor([0, 1, 2, 9]))


def random_program(seed):
    rng = random.Random(seed)
    pick = lambda *choices: rng.choice(choices)  # noqa: E731
    norm = pick(
        lambda x, w: F.layer_norm(x, w.shape, w),
        lambda x, w: F.rms_norm(x * w, w.shape),
        lambda x, w: (x + w).softmax(-1),
        lambda x, w: F.normalize(x.tanh() + x.flip(1) * w, dim=-1),
        lambda x, w: (x * w).softmax(-1).cumsum(-1),
    )

    def random_move():
        dim, by, mode = pick(0, 1, 2, 2, 3), pick(-3, -1, 1, 2), pick("constant", "constant", "replicate")
        return pick(
            lambda x: x.roll(by, dim),
            lambda x: x.roll((by, 1), (1, 2)),
            lambda x: x.flip(dim),
            lambda x: x.transpose(1, 2).contiguous(),
            lambda x: x.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1),
            lambda x: F.pad(x, (0, 0, 2, 0, 1, 1), mode),
            lambda x: F.pad(x, (0, 0, by, -by), value=0.5),
            lambda x: x - x.roll(by, dim) / 2,
            lambda x: x.repeat_interleave(2, 1),
            lambda x: x[:, :, 1:-1] if x.shape[2] > 4 else x,
        )

    moves = [random_move() for _ in range(pick(1, 1, 2, 3))]
    ending = pick(lambda x, _: x * 2, lambda x, _: x + 1, lambda x, _: x.softmax(-1), lambda x, y: (x.sin(), y))

    def fn(x, w):
        x = normed = norm(x, w)
        for move in moves:
            x = move(x)
        return ending(x, normed)

    width, trains = pick(16, 24, 50, 96, 258), rng.random() < 0.4
    return fn, [torch.randn(shape, requires_grad=trains) for shape in [(2, pick(4, 6), pick(6, 10), width), (width,)]]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_moves(place, seed):
    fn, args = random_program(seed)
    check(place, fn, *args, compiled=place.compile(fn, dynamic=seed % 4 == 3))
