"""Long reductions that also read or write a transposed tensor. If once, a GPU takes them in tiles, with no copy."""

import pytest
import torch

from harness import PLACES, check

SHAPES = [(2, 70, 8192), (1, 140, 8209), (3, 128, 3136)]
PROGRAMS = {
    "sum": lambda x, y: (x * y).sum(2),
    "sum and product": lambda x, y: ((x * y).sum(2), x * 3),
    "transposed product": lambda x, y: (x.square().sum(2), (x * 3).mT.contiguous()),
    "position": lambda x, y: (x + y).argmax(2),
}


@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_chunks_and_their_join_are_the_only_kernels(place, fn, shape):
    x, y = torch.randint(-9, 9, (2, *shape)).float()
    check(place, fn, x.clone(), y.mT.contiguous().mT, launches=2, exact=True)


@pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)
def test_rows_that_are_read_twice_still_copy_what_crosses_them(place):
    x, y = torch.randint(-9, 9, (2, *SHAPES[0])).float()
    check(place, lambda x, y: x + y - (x + y).amax(2, True), x.clone(), y.mT.contiguous().mT, launches=2, exact=True)
