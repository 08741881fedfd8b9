"""One program for many sizes."""

import torch
import torch.nn.functional as F

import primfuse
from harness import check


def test_a_new_batch_size_compiles_nothing(place):
    def fn(x, weight):
        return F.layer_norm(x, (48,), weight).relu()

    def batch(rows):
        return torch.randn(rows, 48, device=place.device), torch.ones(48, device=place.device)

    compiled, first = place.compile(fn), batch(6)
    torch._dynamo.mark_dynamic(first[0], 0)
    compiled(*first)
    primfuse.reset_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in (batch(7), batch(9)):
            torch.testing.assert_close(compiled(*args), fn(*args))
    assert primfuse.stats() == primfuse.Stats(kernels_compiled=0, kernels_launched=2, cache_hits=0, fallback_ops={})


def test_every_size_class_of_a_reduction(place):
    def fn(x):
        return x.softmax(-1)

    compiled = place.compile(fn, dynamic=True)
    for shape in [(3, 8), (5, 2), (2, 129), (4, 1024), (2, 5003), (7, 8)]:
        check(place, fn, torch.randn(shape), compiled=compiled)


def test_sizes_as_values_and_results(place):
    def fn(x, count):
        halves = x.reshape(x.shape[0] * 2, -1)[:count]
        return halves * x.shape[1] + torch.arange(count, device=x.device)[:, None], x.shape[0] * 3 + count

    compiled = place.compile(fn, dynamic=True)
    for rows, width, count in [(4, 6, 3), (7, 10, 5)]:
        check(place, fn, torch.randn(rows, width), count, compiled=compiled, launches=1)


def test_sizes_computed_from_floats(place):
    def fn(x):
        return F.interpolate(x.relu(), scale_factor=1.5) + 1

    compiled = place.compile(fn, dynamic=True)
    for side in (8, 11):
        check(place, fn, torch.randn(2, 3, side, side + 2), compiled=compiled, exact=True)


def test_a_float_that_changes(place):
    def fn(x, scale):
        return x * scale + 1

    compiled = place.compile(fn, dynamic=True)
    for scale in (0.5, 0.3, -7.0):
        check(place, fn, torch.randn(10), scale, compiled=compiled)


def test_concatenation_that_grows(place):
    def fn(cache, step):
        return torch.cat([cache, step * 2], dim=1)

    compiled = place.compile(fn)
    for length in (2, 3, 4, 17):
        check(place, fn, torch.randn(3, length, 8), torch.randn(3, 1, 8), compiled=compiled, launches=1)


def test_training(place):
    def fn(x, weight):
        return (x * weight).tanh().mean(0)

    compiled = place.compile(fn, dynamic=True)
    for rows, width in [(4, 6), (9, 33)]:
        args = torch.randn(rows, width, requires_grad=True), torch.randn(width, requires_grad=True)
        check(place, fn, *args, compiled=compiled)
