"""`make_traced` and `execute`."""

import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import primfuse
from harness import assert_same

EXECUTORS = pytest.mark.parametrize("executor", ["fused", "strict", "aten", "reference"])


def assert_ran(executor, launches=1):
    counts = primfuse.stats()
    assert counts.kernels_launched == (launches if executor in ("fused", "strict") else 0)
    assert bool(counts.fallback_ops) == (executor == "aten")


@EXECUTORS
def test_nested_arguments_and_results(device, executor):
    def fn(pair, *, scales, offset=0):
        total = pair[0] * scales["first"] + pair[1][0] + offset
        return {"total": total, "rest": (total > 0, [None, 7])}

    x, y = torch.randn(2, 3, 5, device=device)
    got = primfuse.make_traced(fn)((x, [y]), scales={"first": 2}, offset=0.5, executor=executor)
    assert_ran(executor)
    torch.testing.assert_close(got, fn((x, [y]), scales={"first": 2}, offset=0.5), rtol=0, atol=0)


def test_traces_are_cached_by_all_that_they_assume(device):
    traced_with = []

    def fn(x, scale):
        traced_with.append(scale)
        return x * scale

    traced, x = primfuse.make_traced(fn), torch.randn(4, 6, device=device)
    calls = [(x, 0.0), (x + 1, 0.0), (x, -0.0), (x.long(), 1), (x.long(), 1.0), (x[:2], 0.0), (x[2:], 0.0)]
    for args in calls:
        assert_same(traced(*args), args[0] * args[1])
    assert len(traced_with) == 5


@EXECUTORS
def test_other_layouts(device, executor):
    traced = primfuse.make_traced(lambda x: x.reshape(2, -1) + 1)
    base = torch.randn(100, device=device)
    for x in (base[:16].view(4, 4), base[:16].view(4, 4).t(), base.view(10, 10)[:8:2, 3:7], base[:4].expand(4, 4)):
        assert_same(traced(x, executor=executor), x.reshape(2, -1) + 1)
    assert_same(traced(base[1:17].view(4, 4), executor=executor), base[1:17].view(2, 8) + 1)


@EXECUTORS
def test_mutation_and_views(device, executor):
    x = torch.zeros(3, 4, device=device)
    column = primfuse.make_traced(lambda x: x.add_(2)[:, 1])(x, executor=executor)
    assert_ran(executor)
    assert x.eq(2).all()
    assert column.data_ptr() == x[:, 1].data_ptr()


def test_aliased_arguments(device):
    traced = primfuse.make_traced(lambda a, b: a.add_(1) * b)
    a, b = torch.ones(2, 5, device=device)
    assert traced(a.clone(), b.clone()).eq(2).all()
    assert traced(a, a).eq(4).all()


def test_gradients_reach_arguments_and_captured_weights(device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    norm, x = torch.nn.LayerNorm(6, device=device), torch.randn(3, 6, device=device, requires_grad=True)

    def fn(x):
        return norm(Reversed.apply(x)).sin().sum()

    got, want = (torch.autograd.grad(f(x), [x, norm.weight]) for f in (primfuse.make_traced(fn), fn))
    torch.testing.assert_close(got, want)
    assert primfuse.stats().fallback_ops == {}


@pytest.mark.parametrize(("executor", "launches"), [("fused", 2), ("reference", 0)])
def test_an_opaque_op_in_the_middle(device, executor, launches):
    def fn(x):
        return (x + 1).sort().values * 2

    x = torch.randn(3, 2000, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", primfuse.FallbackWarning)
        assert_same(primfuse.make_traced(fn)(x, executor=executor), fn(x))
    assert (primfuse.stats().kernels_launched, primfuse.stats().fallback_ops) == (launches, {"aten.sort": 1})


def test_strict_refuses_an_opaque_op():
    with pytest.raises(primfuse.UnsupportedError, match=r"aten\.sort"):
        primfuse.make_traced(lambda x: (x + 1).sort())(torch.randn(2000), executor="strict")


def test_strict_takes_random_ops(device):
    kept = primfuse.make_traced(torch.nn.functional.dropout)(torch.ones(4000, device=device), executor="strict")
    assert 0.45 < kept.eq(2).float().mean() < 0.55


def test_results_whose_shapes_depend_on_data(device):
    def fn(x):
        return (x * 3).floor().unique(return_counts=True)

    x = torch.rand(30, device=device).bfloat16()
    torch.testing.assert_close(primfuse.make_traced(fn)(x), fn(x))


def test_one_warning_when_nothing_is_compiled():
    traced, x = primfuse.make_traced(lambda x: x.sort().values), torch.randn(2000)
    with pytest.warns(primfuse.FallbackWarning, match=r"aten\.sort") as caught:
        results = [traced(x), traced(x)]
    assert len(caught) == 1
    assert all(torch.equal(result, x.sort().values) for result in results)


@EXECUTORS
def test_execute_takes_a_graph_of_prims(device, executor):
    def fn(x, row):
        ops = torch.ops.prims
        return ops.add(x, ops.convert_element_type(ops.broadcast_in_dim(row, [3, 4], [1]), torch.float32))

    args = torch.randn(3, 4, device=device), torch.arange(4, device=device)
    got = primfuse.execute(make_fx(fn)(*args), *args, executor=executor)
    assert_ran(executor)
    assert_same(got, fn(*args))


@EXECUTORS
def test_execute_treats_view_as_reshape(device, executor):
    x = torch.randn(4, 4, device=device)
    module = make_fx(lambda pair: {"sum": pair[0].reshape(-1) + pair[1]})((x, x.flatten()))
    assert_same(primfuse.execute(module, (x.t(), x.flatten()), executor=executor)["sum"], (x.t() + x).flatten())


def test_misuse():
    with pytest.raises(primfuse.UnsupportedError, match="control flow"):
        primfuse.make_traced(lambda x: x if x.sum() > 0 else -x)(torch.ones(1))
    with pytest.raises(primfuse.Error, match="the executors are fused, strict, aten, reference"):
        primfuse.make_traced(torch.neg)(torch.ones(1), executor="fast")
    with pytest.raises(primfuse.Error, match="GraphModule"):
        primfuse.execute(torch.neg, torch.ones(1))


def test_gradients_through_a_sparse_input_are_left_to_pytorch():
    sparse, dense = torch.eye(3).to_sparse_csr(), torch.randn(3, 2, requires_grad=True)
    traced = primfuse.make_traced(lambda sparse, dense: sparse.to_dense() @ dense)
    with pytest.warns(primfuse.FallbackWarning, match="sparse"):
        traced(sparse, dense).sum().backward()
    assert torch.equal(dense.grad, torch.ones(3, 2))
    with pytest.raises(primfuse.UnsupportedError, match="sparse"):
        traced(sparse, dense, executor="strict")
