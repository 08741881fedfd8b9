"""Lists of tensors share a launch."""

import copy

import pytest
import torch

import primfuse
from harness import PLACES, check

SHAPES = [(10, 10), (3,), (2, 5, 7), (260,)]


def members(shapes=SHAPES, dtype=torch.float32):
    return [(torch.rand(shape) * 4 + 0.5).to(dtype) for shape in shapes]


def foreach(name):
    return getattr(torch, f"_foreach_{name}")


@pytest.mark.parametrize("name", ["reciprocal", "neg", "sign", "abs", "sqrt", "exp", "log", "sigmoid", "floor"])
def test_unary(place, name):
    check(place, lambda xs: foreach(name)(xs), members(), launches=1)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max", "pow"])
@pytest.mark.parametrize("other", [members, lambda: 2.5, lambda: [1.5, 2, -1.0, 3]], ids=["list", "scalar", "scalars"])
def test_binary(place, name, other):
    check(place, lambda xs, other: foreach(name)(xs, other), members(), other(), launches=1)


CALLS = {
    "scalar_tensor": lambda a, b, c: torch._foreach_mul(a, b[1][0]),
    "alpha": lambda a, b, c: torch._foreach_add(a, b, alpha=-0.5),
    "lerp": lambda a, b, c: torch._foreach_lerp(a, b, 0.3),
    "lerp_by_list": lambda a, b, c: torch._foreach_lerp(a, b, c),
    "addcmul": lambda a, b, c: torch._foreach_addcmul(a, b, c, value=0.5),
    "addcdiv_by_scalars": lambda a, b, c: torch._foreach_addcdiv(a, b, c, [0.1, 0.2, 0.3, 0.4]),
    "chain": lambda a, b, c: (sums := torch._foreach_add(a, b), torch._foreach_mul(sums, c)),
    "one_tensor_in_several_members": lambda a, b, c: torch._foreach_add([a[0], a[0], b[0]], [b[0], c[0], c[0]]),
    "producers_and_consumers": lambda a, b, c: [x.cos() for x in torch._foreach_add([a[0].sin(), a[1]], b[:2])],
    "no_foreach_op": lambda a, b, c: [a[0] + 1, b[1].exp(), c[2] * a[2]],
    "copy_": lambda a, b, c: torch._foreach_copy_(a, b),
    "add_": lambda a, b, c: torch._foreach_add_(a, b),
    "chain_in_place": lambda a, b, c: (torch._foreach_mul_(a, 0.9), torch._foreach_addcdiv_(b, a, c, value=2)),
    "mutated_before": lambda a, b, c: (a[0].add_(1), torch._foreach_mul_(a, b)),
    "mutated_after": lambda a, b, c: (torch._foreach_mul_(a, b), a[2].sub_(1)),
}


@pytest.mark.parametrize("case", CALLS)
def test_one_launch(place, case):
    check(place, CALLS[case], members(), members(), members(), launches=1)


LISTS = {
    "one_member": lambda: (members([(9,)]), members([(9,)])),
    "broadcast": lambda: (members([(5, 1), (4, 6)]), members([(1, 7), (6,)])),
    "empty_members": lambda: (members([(0,), (5,), (3, 0)]), members([(0,), (5,), (3, 0)])),
    "int32_with_int64": lambda: (members(dtype=torch.int32), members(dtype=torch.int64)),
    "mixed_dtypes": lambda: (members(SHAPES[:2], torch.bfloat16) + members(SHAPES[2:]), members()),
}


@pytest.mark.parametrize("case", LISTS)
def test_kinds_of_list(place, case):
    check(place, lambda xs, ys: torch._foreach_add(xs, ys), *LISTS[case](), launches=1, exact=True)


def test_dynamic_shapes(place):
    def fn(xs, ys):
        return torch._foreach_mul(xs, ys)

    compiled = place.compile(fn, dynamic=True)
    for shapes in ([(4, 6), (9,)], [(7, 3), (300,)]):
        check(place, fn, members(shapes), members(shapes), compiled=compiled, launches=1, exact=True)


def test_in_place_needs_no_temporary():
    options = {"simulate": True}
    report = primfuse.explain(lambda xs, ys: torch._foreach_add_(xs, ys), members(), members(), options=options)
    assert "kernel.launch" in report.ir("kernel")
    assert "kernel.alloc" not in report.ir("kernel")


def test_transposed_members(place):
    xs, ys = members([(40, 70), (64, 33), (8,)]), [y.t() for y in members([(70, 40), (33, 64), (8,)])]
    check(place, lambda xs, ys: torch._foreach_add(xs, ys), xs, ys, launches=range(1, 3), exact=True)


def test_a_long_list_shares_its_code(place):
    shapes = [(size,) for size in range(2, 132)]
    args = members(shapes), members(shapes)
    check(place, lambda xs, ys: torch._foreach_add(xs, ys), *args, launches=range(1, 3), exact=True)
    report = primfuse.explain(lambda xs, ys: torch._foreach_add(xs, ys), *args, options={"simulate": True})
    assert report.ir("kernel").count("\nkernel @") <= 4


def test_a_list_past_the_parameter_limit(place):
    xs = members([(3 + position % 5,) for position in range(1100)])
    check(place, lambda xs: torch._foreach_neg(xs), xs, launches=1 if place.name == "cpu" else 2, exact=True)


@pytest.mark.cuda
def test_a_list_on_two_devices():
    xs = [torch.randn(9), torch.randn(5, device="cuda"), torch.randn(4), torch.randn(7, device="cuda")]
    got = PLACES[0].compile(lambda xs: torch._foreach_add(xs, 1))(xs)
    torch.testing.assert_close(got, torch._foreach_add(xs, 1))
    assert primfuse.stats().kernels_launched == 2


def test_three_views_of_one_tensor(place):
    def fn(x, ys):
        torch._foreach_add_([x.view(-1), x[:, :], x[1]], ys)

    # On a GPU, eager's own members race with each other.
    x, ys = torch.randn(3, 4), members([(12,), (3, 4), (4,)])
    moved = x.to(place.device, copy=True)
    place.compile(fn)(moved, [y.to(place.device) for y in ys])
    fn(x, ys)
    assert torch.equal(moved.cpu(), x)
    assert 1 <= primfuse.stats().kernels_launched <= 4


def test_an_update_from_another_index_map(place):
    check(place, lambda xs: torch._foreach_add_(xs, [x.flip(0) for x in xs]), members(), exact=True)


def test_stacks_feed_bmm(place):
    def fn(xs, ys):
        return torch.bmm(torch.stack(torch._foreach_add(xs, 1)), torch.stack([y.sin() for y in ys]))

    check(place, fn, members([(40, 12)] * 3), members([(12, 45)] * 3), launches=range(1, 3), left=["aten.bmm"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["norm", "max"])
def test_reductions(place, name, dynamic):
    def fn(xs):
        return getattr(torch.ops.aten, f"_foreach_{name}")(xs)

    if name == "max" and dynamic and torch.__version__ >= "2.16":
        pytest.skip("Dynamo cannot trace this op with dynamic shapes")
    compiled = place.compile(fn, dynamic=dynamic)
    check(place, fn, members([*SHAPES, (70_000,)]), compiled=compiled, launches=range(1, 3))


def parameters(device):
    return [torch.nn.Parameter(member.to(device)) for member in members()]


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01},
    "Adam": {},
    "AdamW": {"weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_of_an_optimizer(place, name):
    ours = parameters(place.device)
    theirs, rate = copy.deepcopy(ours), torch.tensor(0.01, device=place.device)
    # What Dynamo chooses by itself on a GPU.
    style = {"foreach": True} | ({} if name == "SGD" else {"capturable": True})
    fused = getattr(torch.optim, name)(ours, lr=rate, **style, **OPTIMIZERS[name])
    eager = getattr(torch.optim, name)(theirs, lr=0.01, **OPTIMIZERS[name])
    step = place.compile(fused.step, fullgraph=False)
    for count in range(20):
        eager.param_groups[0]["lr"] = fused.param_groups[0]["lr"].fill_(0.01 / (1 + count)).item()
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            own.grad = other.grad.clone() if own.grad is None else own.grad.copy_(other.grad)
        primfuse.reset_stats()
        # The first step creates the optimizer's state.
        with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
            step()
        eager.step()
    torch.testing.assert_close(ours, theirs)
    assert primfuse.stats().kernels_launched in (1, 2)
    assert primfuse.stats().fallback_ops == {}


def test_clipping_by_norm(place):
    ours = parameters(place.device)
    theirs = copy.deepcopy(ours)
    for own, other in zip(ours, theirs, strict=True):
        own.grad, other.grad = own.detach() * 3, own.detach() * 3
    norm = place.compile(lambda: torch.nn.utils.clip_grad_norm_(ours, 1.0, foreach=True))()
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 1.0))
    torch.testing.assert_close([own.grad for own in ours], [other.grad for other in theirs])
    assert 1 <= primfuse.stats().kernels_launched <= 4
    assert primfuse.stats().fallback_ops == {}
