"""Graphs that run in stages: after a size that depends on data, and around an op that mutates."""

import pytest
import torch

import primfuse
from harness import BOOKKEEPING, check, scenario


def check_sizes(place, fn, calls, left=(), **settings):
    compiled = place.compile(fn, **settings)
    for args in calls:
        primfuse.reset_stats()
        check(place, fn, *args, compiled=compiled, left=left, ignored=BOOKKEEPING, launches=range(100))
    assert primfuse.stats().kernels_launched


def with_positives(count, grad=False):
    return (torch.rand(300, 1) + 0.1).where(torch.randperm(300)[:, None] < count, -1).repeat(1, 5).requires_grad_(grad)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("first", [0, 1, 40])
def test_the_length_of_nonzero(place, first, grad):
    def fn(x):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        chosen = x[rows].exp()
        return chosen * chosen.sum(0), x.index_add(0, rows, chosen.softmax(-1))

    check_sizes(place, fn, [[with_positives(count, grad)] for count in (first, 0, 1, 2, 300, 41)], ["aten.nonzero"])


@pytest.mark.parametrize("first", [0, 40])
def test_the_gradient_of_a_selection_that_may_be_empty(place, first):
    def fn(x):
        return x.masked_select(x > 0).exp()

    calls = [[with_positives(count, grad=True)] for count in (first, 0, 1, 41, 0)]
    check_sizes(place, fn, calls, ["aten.masked_select"])


def test_a_new_length_of_the_same_class_compiles_nothing(device):
    compiled = torch.compile(lambda x: x[x > 0].exp() + 1, backend="primfuse", fullgraph=True)
    compiled(with_positives(41).to(device))
    primfuse.reset_stats()
    torch.testing.assert_close(compiled(x := with_positives(43).to(device)), x[x > 0].exp() + 1)
    assert (primfuse.stats().kernels_compiled, primfuse.stats().kernels_launched) == (0, 2)
    assert set(primfuse.stats().fallback_ops) - BOOKKEEPING == {"aten.index.Tensor"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_from_item(place, dynamic):
    def fn(x, count):
        n = count.item()
        return torch.arange(n, device=x.device)[:, None] * x.sin() + x.new_ones(2 * n, 1).sum()

    check_sizes(place, fn, [(torch.randn(7), torch.tensor(n)) for n in (3, 0, 1, 50)], dynamic=dynamic)


def test_parts_of_lengths_that_depend_on_data(place):
    def fn(x, lengths):
        return torch.cat([part.softmax(0) * (at + 1) for at, part in enumerate(x.split(lengths.tolist()))])

    check_sizes(place, fn, [(torch.randn(9, 4), torch.tensor(own)) for own in ([2, 3, 4], [0, 8, 1], [9, 0, 0])])


def test_arithmetic_on_an_item_is_exact(place):
    def fn(x, seed):
        return x + (seed.item() * 1000003 + 1) % 7

    check_sizes(place, fn, [(torch.randn(5), torch.tensor(seed)) for seed in (3, 2**62 + 1, -(2**61))])


def test_an_input_is_updated_in_a_later_stage_than_its_view_is_taken(place):
    def fn(x, count):
        row = x[0]
        total = torch.arange(count.item(), device=x.device).sum() + row
        x.add_(1)
        return total, row

    check_sizes(place, fn, [(torch.randn(3, 4), torch.tensor(5))])


def test_inputs_that_begin_to_overlap_across_stages():
    def fn(a, b, count):
        b.add_(torch.ones(count.item()).sum())
        return a * 2

    compiled, x = torch.compile(fn, backend="primfuse", fullgraph=True), torch.zeros(5)
    compiled(torch.zeros(4), torch.zeros(4), torch.tensor(3))
    assert primfuse.stats().kernels_launched
    assert compiled(x[:4], x[1:], torch.tensor(3)).tolist() == [0, 6, 6, 6]


seen = []


@torch.library.custom_op("primfuse_test::add_to_total", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    seen.append(total.data_ptr())
    return total.add_(x).sum()


accumulate.register_fake(lambda total, _: total.new_empty(()))
ACCUMULATE = ["primfuse_test.add_to_total"]


def once(total, x):
    return accumulate(total, x.sin()) + total


def rows(total, x):
    return accumulate(total[1], x[0]) + accumulate(total[0], total[1] * 2)


def read_before(total, x):
    before = total.flip(0) * 2
    accumulate(total, x)
    return before + total


def updated_after(total, x):
    accumulate(total, x)
    total.copy_(total.flip(0) + 1)


def overwritten_after(total, x):
    result = accumulate(total, x)
    total.zero_()
    return result


def updated_before(total, x):
    total[0] += 1
    return accumulate(total, x) + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [once, rows, read_before, updated_after, overwritten_after, updated_before])
def test_a_mutating_op_gets_the_callers_tensor(place, fn, dynamic):
    compiled = place.compile(fn, dynamic=dynamic)
    check(place, fn, torch.randn(3, 8), torch.randn(3, 8), compiled=compiled, left=ACCUMULATE)
    total, x, addresses = torch.randn(3, 8, device=place.device), torch.randn(3, 8, device=place.device), []
    for run in (fn, compiled):
        seen.clear()
        run(total, x)
        addresses.append([*seen])
    assert addresses[0] == addresses[1]


def test_a_result_that_is_also_copied_to_an_input_keeps_its_own_memory(place):
    def fn(total, x):
        accumulate(fresh := total + 1, x)
        total.copy_(fresh)
        return fresh

    check(place, fn, torch.randn(8), torch.randn(8), left=ACCUMULATE)


def test_a_mutating_op_alone_launches_nothing(place):
    check(place, accumulate, torch.randn(8), torch.randn(8), left=ACCUMULATE, launches=0)


def test_a_mutating_op_gets_a_copy_if_the_old_elements_are_read_later(place):
    def fn(x, w):
        # Training merges the two equal calls.
        total, kept = x.exp(), x.exp()
        accumulate(total, x)
        return (total - kept) * w

    check(place, fn, torch.randn(8), torch.randn(8, requires_grad=True), left=ACCUMULATE)


@scenario
def test_a_second_call_leaves_what_the_first_saved_of_an_updated_input(compile, device):
    def fn(total, x, w):
        accumulate(total, x)
        return (total + 1) * w

    total, x, w = torch.zeros(8, device=device), torch.randn(8, device=device), torch.ones(8, device=device)
    compiled, w = compile(fn), w.requires_grad_()
    return torch.autograd.grad((compiled(total, x, w) + compiled(total, x, w)).sum(), w), total


def test_a_mutating_op_gets_an_intermediate_result(place):
    def fn(x, w):
        total = x @ w
        accumulate(total, x)
        accumulate(total, x)
        return total

    check(place, fn, torch.randn(40, 40), torch.randn(40, 40), left=[*ACCUMULATE, "aten.mm"], launches=0)


@pytest.mark.cuda
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_triton_kernel_runs_between_generated_ones(cuda_graphs):
    triton = pytest.importorskip("triton")
    from user_triton import add_into

    def fn(x, total):
        fresh = x.cos()
        for target in (fresh, total):
            add_into[(triton.cdiv(x.numel(), 128),)](target, x.sin(), x.numel(), BLOCK=128)
        return fresh * total

    compiled = torch.compile(fn, backend="primfuse", fullgraph=True, options={"cuda_graphs": cuda_graphs})
    x, totals = torch.randn(1000, device="cuda"), [torch.zeros(1000, device="cuda") for _ in range(2)]
    for _ in range(4):
        torch.testing.assert_close(compiled(x, totals[0]), fn(x, totals[1]))
        torch.testing.assert_close(*totals)
    assert primfuse.stats().kernels_launched
    assert set(primfuse.stats().fallback_ops) == {"triton_kernel"}
