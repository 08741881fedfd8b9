"""Unrolled loops: what is made of them grows no faster than their steps."""

import pytest
import torch

import primfuse
from harness import check


def unrolled(step, count):
    def loop(*state):
        for _ in range(count):
            state = step(*state)
        return state

    return loop


STEPS = {
    "pointer_jumping": lambda x, p: (x[p] + x, p[p]),
    "chosen_gathers": lambda x, p: (torch.where(x > 0, x[p], x.roll(1)), torch.where(x < 1, p.gather(0, p), p)),
    "overlapping_parts": lambda x, p: (torch.cat([-x, x.abs()])[::2], torch.cat([p, p])[1::2]),
}


@pytest.mark.parametrize("name", STEPS)
def test_values_that_each_step_needs_at_several_indices(place, name):
    check(place, unrolled(STEPS[name], 24), torch.randn(61), torch.randperm(61), launches=range(1, 49), exact=True)


def test_backward_through_many_costly_steps():
    def pendulum(x, v, k):
        v = v - 0.01 * k * x.sin()
        return x + 0.01 * v, v, k

    state = [torch.randn(64, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    loop = unrolled(pendulum, 60)
    results = torch.compile(loop, backend="primfuse")(*state), loop(*state)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), state) for x, _, _ in results))
    kernels = primfuse.explain(loop, *state).ir("fused").split("group @")[1:]
    assert 0 < max(kernel.count("prims.sin(") + kernel.count("prims.cos(") for kernel in kernels) <= 52


def test_a_dynamic_length_whose_formula_doubles_at_each_step(place):
    loop = unrolled(lambda x: (torch.cat([x[::2], x[1::2]]) + 1,), 7)
    compiled = place.compile(loop, dynamic=True)
    for length in 101, 64:
        check(place, loop, torch.randn(length), exact=True, compiled=compiled)
