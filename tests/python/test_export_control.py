"""Branches and loops in saved programs."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import primfuse
from exporting import check

ROWS = ({0: Dim("rows", min=2, max=70)},)


def test_only_the_chosen_branch_runs(saved, device):
    def look_up(table, ids):
        is_valid = (ids < table.shape[0]).all()
        found, total = torch.cond(is_valid, lambda t, i: (t[i], t.sum()), lambda t, i: (-t[:3], t.amax()), (table, ids))
        return found + 1, total

    table = torch.randn(6, 5, device=device)
    program = saved(look_up, (table, torch.tensor([1, 2, 3], device=device)))
    for ids in ([5, 0, 1], [1, 99, 2]):
        check(program, look_up, table, torch.tensor(ids, device=device))


def test_a_branch_on_a_size(saved, device):
    def choose(x):
        return torch.cond(x.shape[0] > 9, lambda x: x.softmax(0), lambda x: x * x.shape[0], (x,))

    program = saved(choose, (torch.randn(4, 3, device=device),), ROWS)
    for count in (2, 9, 10, 70):
        check(program, choose, torch.randn(count, 3, device=device))


def test_a_loop_with_a_product_and_a_branch_inside(saved, device):
    class Settle(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(24, 24)

        def forward(self, x, steps):
            def step(count, a, b):
                mixed = torch.cond(count % 2 == 0, lambda a: self.layer(a).tanh(), lambda a: a.flip(0) + x[1], (a,))
                return count + 1, b.clone(), mixed

            return while_loop(lambda count, *_: count < steps, step, (torch.zeros_like(steps), x.sin(), x.cos()))

    module = Settle().to(device)
    program = saved(module, (torch.randn(20, 24, device=device), torch.tensor(3, device=device)), (*ROWS, None))
    for count, steps in ((20, 3), (2, 0), (70, 6)):
        check(program, module, torch.randn(count, 24, device=device), torch.tensor(steps, device=device))


def test_scan_and_map(saved, device):
    def smooth(xs):
        def step(mean, x):
            mean = 0.75 * mean + x
            return mean, (mean.clone(), mean.amax())

        return scan(step, xs[0].cos(), xs), map_rows(lambda row, first: row.cumsum(0) * first, xs, xs[1] * 2)

    program = saved(smooth, (torch.randn(5, 7, device=device),), ROWS)
    for count in (2, 5, 33):
        check(program, smooth, torch.randn(count, 7, device=device))


def test_a_fault_in_a_body_names_its_line(saved):
    def look_up(table, ids):
        return torch.cond(table.sum() > 0, lambda t, i: t[i], lambda t, i: t[:2] * 2, (table, ids))

    program = saved(look_up, (torch.ones(4), torch.tensor([1, 2])))
    with pytest.raises(IndexError, match=r"(exporting|test_export_control).py:\d+: index out of range"):
        program(torch.ones(4), torch.tensor([1, 4]))


def test_random_numbers_in_a_body_are_refused(saved):
    def jitter(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.rand_like(x), lambda x: -x, (x,))

    with pytest.raises(primfuse.UnsupportedError, match="inside a branch or a loop: draw them before it"):
        saved(jitter, (torch.ones(4),))


@pytest.mark.cuda
def test_capturing_a_branch_is_refused(saved):
    x = torch.ones(4, device="cuda")
    program = saved(lambda x: torch.cond(x.sum() > 0, torch.neg, torch.exp, (x,)), (x,))
    program(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(primfuse.Error, match="cannot be captured"):
        program(x)
