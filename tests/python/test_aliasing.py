"""Results that share memory, views that only PyTorch can make, and ops whose names mislead."""

import pytest
import torch

import primfuse
from harness import channels_last, scenario

VIEWS = {
    "dtype": lambda y: y.view(torch.int32),
    "sliced_dtype": lambda y: y[1:].view(torch.int32)[:, 1],
    "bytes": lambda y: y.view(torch.uint8),
    "complex": lambda y: torch.view_as_complex(y.view(-1, 2)),
    "detach": torch.detach,
    "data": lambda y: y.data,
    "same_shape": lambda y: y.view_as(y),
    "transposed": lambda y: y.t(),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", VIEWS)
@scenario
def test_a_result_and_its_view(compile, device, name, training):
    x = torch.randn(3, 4, device=device, requires_grad=training)
    y, view = compile(lambda x: ((y := x * 2), VIEWS[name](y)))(x)
    view.detach().zero_()
    return y, view, view is y, torch.autograd.grad(y.sum(), x) if training else None


@pytest.mark.parametrize("front_end", ["compile", "make_traced"])
@pytest.mark.parametrize("name", VIEWS)
@scenario
def test_a_view_of_an_input(compile, device, name, front_end):
    if front_end == "make_traced" and compile(abs) is not abs:
        compile = primfuse.make_traced
    x = torch.randn(3, 4, device=device)
    view, total = compile(lambda x: (VIEWS[name](x), x.sum()))(x)
    view.zero_()
    return x, view is x, total


@pytest.mark.parametrize("name", ["detach", "same_shape", "transposed"])
@scenario(raises="modified by an inplace operation")
def test_a_result_and_its_view_share_a_version(compile, device, name):
    y, view = compile(lambda x: ((y := x * 2), VIEWS[name](y)))(torch.randn(3, 4, device=device))
    loss = (y * torch.ones((), device=device, requires_grad=True)).sum()
    view.zero_()
    loss.backward()


@scenario(raises="modified by an inplace operation")
def test_an_updated_input_gets_a_new_version(compile, device):
    def update(x):
        x[1] += 1

    x, compiled = torch.randn(3, 4, device=device), compile(update)
    compiled(x)
    loss = (x * torch.ones((), device=device, requires_grad=True)).sum()
    compiled(x)
    loss.backward()


@scenario
def test_a_detached_result_takes_no_gradient(compile, device):
    x = torch.randn(4, device=device, requires_grad=True)
    frozen, y = compile(lambda x: ((y := x.sin()).detach(), y))(x)
    return frozen, y, torch.autograd.grad((y * frozen).sum(), x)


@pytest.mark.parametrize("name", ["dtype", "bytes", "complex"])
@scenario
def test_a_view_is_read_before_its_base_is_updated(compile, device, name):
    def fn(x):
        old = VIEWS[name](x).flip(0) + 1
        x.mul_(3)
        return old

    x = torch.randn(70, 64, device=device)
    return compile(fn)(x), x


@pytest.mark.parametrize("name", ["dtype", "sliced_dtype", "bytes"])
@scenario
def test_an_update_through_a_view_of_another_dtype(compile, device, name):
    x = torch.randn(3, 4, device=device)
    return compile(lambda x: (VIEWS[name](x).bitwise_and_(0x70), x + 1)[1])(x), x


@scenario
def test_real_parts_are_read_before_a_complex_input_is_updated(compile, device):
    def fn(z):
        old = torch.view_as_real(z) * 2
        z.mul_(3j)
        return old

    z = torch.randn(5, dtype=torch.complex64, device=device)
    return compile(fn)(z), z


UPDATES = {
    "masked_fill_": lambda y: y.masked_fill_(y > 0, 0),
    "zero_": torch.Tensor.zero_,
    "tril_": torch.Tensor.tril_,
    "through_a_view": lambda y: y.transpose(0, 1).cumsum_(0),
}


@pytest.mark.parametrize("name", UPDATES)
@scenario
def test_an_update_in_place_keeps_the_layout(compile, device, name):
    return compile(lambda x: (UPDATES[name](y := x * 2), y)[1])(channels_last(2, 3, 4, 5, device=device))


def update_then_read(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("dynamic", [False, True])
@scenario
def test_an_overlap_that_moves(compile, device, dynamic):
    fn, results = compile(update_then_read, dynamic=dynamic), []
    for length, first, second in [(12, 0, 1), (12, 0, 3), (12, 2, 3), (20, 0, 1), (12, 0, 6), (12, 0, 1)]:
        base = torch.arange(float(length), device=device)
        results += [fn(base[first : first + 6], base[second : second + 6]), base]
    return *results, fn(torch.ones(6, device=device), torch.ones(6, device=device))


@pytest.mark.parametrize("name", ["dtype", "detach", "transposed"])
@scenario
def test_a_view_of_an_input_that_overlaps_an_updated_one(compile, device, name):
    base = torch.arange(20.0, device=device)
    view = compile(lambda a, b: (a.add_(1), VIEWS[name](b))[1])(base[:12].view(3, 4), base[4:16].view(3, 4))
    return view, view.data_ptr() - base.data_ptr(), base


@scenario(generated=None)
def test_overlapping_inputs_that_are_no_views(compile, device):
    base = torch.arange(12.0, device=device)
    return compile(update_then_read)(base[:6].detach(), base[1:7].detach()), base


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("training", [False, True])
@scenario(generated=None)
def test_inputs_that_begin_to_overlap(compile, device, training, dtype):
    fn, results = compile(update_then_read), []
    for overlaps in (False, True):
        base, other = torch.randn(2, 12, device=device, dtype=dtype, requires_grad=training)
        base, other = base * 1, other * 1
        results += [fn(base[:6], (base if overlaps else other)[3:9]), base]
    return results


@torch.library.custom_op("primfuse_test::triple_", mutates_args=())
def triple_(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("primfuse_test::plus", mutates_args=())
def plus(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return x + out


@torch.library.custom_op("primfuse_test::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x
    return x * 5


@torch.library.custom_op("primfuse_test::swap", mutates_args=("a", "b"))
def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    held = a.clone()
    a.copy_(b)
    b.copy_(held)


triple_.register_fake(torch.empty_like)
plus.register_fake(lambda x, out: torch.empty_like(x))
accumulate.register_fake(lambda x, total: torch.empty_like(x))

MISLEADING = {
    "pure_with_an_underscore": lambda x, y: triple_(x) + x,
    "pure_with_out": lambda x, y: plus(x, out=y) * y,
    "writes_its_second": lambda x, y: (y * 2, accumulate(x, y) + y),
    "writes_and_returns_nothing": lambda x, y: (x * 2, swap(x, y), x - y)[::2],
}


@pytest.mark.parametrize("name", MISLEADING)
@scenario
def test_the_schema_says_what_is_written(compile, device, name):
    x, y = torch.randn(5, device=device), torch.randn(5, device=device)
    return compile(MISLEADING[name])(x, y), x, y


def torchscript(body):
    return f"graph(%x : Float(4), %y : Float(4)):\n  %one : int = prim::Constant[value=1]()\n{body}\n  return (%r)\n"


SCRIPTS = {
    "pure_with_an_underscore": """
        %t : Float(4) = primfuse_test::triple_(%x)
        %r : Float(4) = aten::add(%t, %x, %one)""",
    "writes_its_second": """
        %t : Float(4) = primfuse_test::accumulate(%x, %y)
        %r : Float(4) = aten::add(%t, %y, %one)""",
    "writes_and_returns_nothing": """
        = primfuse_test::swap(%x, %y)
        %r : Float(4) = aten::sub(%x, %y, %one)""",
    "out_by_position": """
        %t : Float(4) = aten::add(%x, %x, %one, %y)
        %r : Float(4) = aten::mul(%y, %x)""",
    "through_a_dtype_view": """
        %int : int = prim::Constant[value=3]()
        %bits : Int(4) = aten::view(%x, %int)
        %t : Int(4) = aten::zero_(%bits)
        %r : Float(4) = aten::add(%x, %y, %one)""",
}
MEANINGS = {
    **MISLEADING,
    "writes_its_second": lambda x, y: accumulate(x, y) + y,
    "writes_and_returns_nothing": lambda x, y: (swap(x, y), x - y)[1],
    "out_by_position": lambda x, y: torch.add(x, x, out=y) * x,
    "through_a_dtype_view": lambda x, y: (x.view(torch.int32).zero_(), x + y)[1],
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_torchscript_takes_its_writes_from_schemas_too(name):
    got, want = ([torch.arange(4.0), torch.full([4], 7.0)] for _ in range(2))
    result = primfuse.Kernel(torchscript(SCRIPTS[name])).run(got)
    torch.testing.assert_close([result, *got], [MEANINGS[name](*want), *want])
    assert primfuse.stats().kernels_launched > 0


torch.library.define("primfuse_test::same", "(Tensor(a) x) -> Tensor(a)")
torch.library.impl("primfuse_test::same", "CompositeExplicitAutograd", lambda x: x[:])


@pytest.mark.parametrize(
    ("update", "problem"), [("aten::zero_(%view)", "it is updated"), ("aten::zero_(%x)", "after its base is updated")]
)
def test_a_view_that_only_pytorch_can_follow_is_not_updated_in_silence(update, problem):
    body = f"""
        %view : Float(4) = primfuse_test::same(%x)
        %t : Tensor = {update}
        %r : Float(4) = aten::add(%view, %view, %one)"""
    with pytest.raises(primfuse.UnsupportedError, match=problem):
        primfuse.Kernel(torchscript(body))


IDLE = {
    "contiguous": lambda x: x.contiguous(),
    "dropout": lambda x: torch.nn.functional.dropout(x, training=False),
    "conversion": lambda x: x.float(),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", IDLE)
@scenario
def test_an_idle_op_returns_its_operand(compile, device, name, training):
    def fn(x):
        view = (x * 2).detach().view(torch.int32)
        return view, IDLE[name](y := view.view(torch.float32)), y, IDLE[name](x), x.sin()

    x = torch.randn(3, 4, device=device, requires_grad=training)
    _, again, y, same, sine = compile(fn)(x)
    return again is y, same is x, torch.autograd.grad((same * sine).sum(), x) if training else None


@pytest.mark.parametrize("name", IDLE)
@scenario
def test_an_idle_op_on_an_updated_input_that_overlaps(compile, device, name):
    def fn(a, b):
        b.mul_(-1)
        a.add_(0.5)
        return IDLE[name](b)

    base = torch.randn(13, device=device)
    b = base[1:].view(3, 4)
    result = compile(fn)(base[:12].view(3, 4), b)
    return result, result is b, base


@scenario
def test_an_update_leaves_another_view_of_the_base_usable_in_backward(compile, device):
    compiled, leaf = compile(lambda a, b: a.add_(1) * b), torch.randn(2, 4, device=device, requires_grad=True)
    separate = compiled(leaf[0] * 1, leaf[1] * 1)
    base = leaf * 1
    return [torch.autograd.grad(result.sum(), leaf) for result in (separate, compiled(base[0], base[1]))]
