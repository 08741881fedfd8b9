"""Inputs of any layout, alignment and aliasing, read and written."""

import pytest
import torch

from harness import check

LAYOUTS = {
    "transposed": lambda: torch.randn(24, 8).t(),
    "sliced": lambda: torch.randn(16, 50)[::2, 1:49:2],
    "expanded": lambda: torch.randn(24).expand(8, 24),
    "misaligned": lambda: torch.randn(8 * 24 + 1)[1:].view(8, 24),
    "padded_rows": lambda: torch.randn(8, 27)[:, :24],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_compiled_function_meets_another_layout(place, layout):
    def fn(x):
        return (x * 2).softmax(-1), x[1:]

    compiled = place.compile(fn, dynamic=False)
    for x in (torch.randn(8, 24), LAYOUTS[layout](), torch.randn(8, 24)):
        check(place, fn, x, compiled=compiled)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "expanded"])
def test_an_update_in_place_is_one_kernel(place, layout):
    def fn(x, y):
        return x.mul_(2).add_(y)

    compiled = place.compile(fn, dynamic=False)
    for x in (torch.randn(8, 24), LAYOUTS[layout]()):
        check(place, fn, x, torch.randn(24), compiled=compiled, launches=1, exact=True)


def test_a_view_at_an_absolute_offset(place):
    def fn(x):
        return x.as_strided((4,), (2,), 6) + 1

    compiled, base = place.compile(fn), torch.randn(40)
    check(place, fn, base[:20], compiled=compiled, exact=True, launches=1)
    check(place, fn, base[4:24], compiled=compiled, exact=True, launches=0)


def test_writes_through_views(place):
    def fn(x):
        before = x + 0
        x[1:3].zero_()
        x[:, 0] += 5
        return before, x * 2

    check(place, fn, torch.randn(5, 7), exact=True)


@pytest.mark.parametrize("reorder", [lambda x: x.flip(1), lambda x: x.t().clone(), lambda x: x.roll(1, 0)])
def test_an_update_reads_old_values(place, reorder):
    check(place, lambda x: x.add_(reorder(x)), torch.randn(70, 70), exact=True)


def update_then_read(a, b):
    a.add_(1)
    return b * 2


def test_inputs_that_overlap_when_traced(place):
    base = torch.randn(40)
    check(place, update_then_read, base[:30], base[10:], exact=True)


def test_inputs_that_overlap_only_later(place):
    compiled, base = place.compile(update_then_read), torch.randn(40)
    check(place, update_then_read, torch.randn(30), torch.randn(30), compiled=compiled, exact=True)
    check(place, update_then_read, base[:30], base[10:], compiled=compiled, exact=True, launches=0)


def test_disjoint_parts_of_one_tensor_stay_compiled(place):
    check(place, update_then_read, *torch.randn(8, 8).chunk(2), exact=True)


def test_saved_tensors_that_come_back_with_other_strides(place):
    def fn(x):
        return x.sin().exp()

    compiled = place.compile(fn)

    def with_hooks(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.t().contiguous().t(), lambda saved: saved):
            return compiled(x)

    check(place, fn, torch.randn(6, 9, requires_grad=True), compiled=with_hooks)
