"""Gradients of any kind, and saved tensors that change before backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import primfuse
from harness import channels_last, scenario


def wave(x):
    return x.sin() * x


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


@scenario
def test_a_gradient_that_is_negated_by_a_complex_op(compile, device):
    x = leaf(device=device)
    return torch.autograd.grad((torch.complex(x.new_ones(()), compile(wave)(x)).conj() * (2 + 3j)).real, x)


@pytest.mark.parametrize("seed", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)])
@scenario
def test_a_lazy_gradient_and_then_a_plain_one(compile, device, seed):
    x, plain, fn = leaf(5, device=device), torch.randn(5, device=device), compile(wave)
    return [torch.autograd.grad(fn(x), x, given)[0] + 0 for given in (plain, seed(plain), plain)]


@pytest.mark.parametrize(
    "fn",
    [wave, lambda x: F.layer_norm(x @ x.t(), (3,)).log_softmax(-1), lambda x: x[1:, ::2].exp().t().reshape(-1)],
    ids=["pointwise", "norms", "views"],
)
@scenario
def test_batched_gradients(compile, device, fn):
    x = leaf(3, 4, device=device)
    result = compile(fn)(x)
    seeds = torch.randn(2, *result.shape, device=device)
    return torch.autograd.grad(result, x, seeds, is_grads_batched=True)[0].contiguous()


@pytest.mark.parametrize("training", [False, True])
@scenario
def test_forward_mode(compile, device, training):
    fn, x = compile(wave), torch.randn(5, device=device, requires_grad=training)
    with forward_ad.dual_level():
        return fn(x), *forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones_like(x))))


@scenario
def test_a_dual_gradient(compile, device):
    x = leaf(5, device=device)
    result = compile(wave)(x)
    with forward_ad.dual_level():
        seed = forward_ad.make_dual(torch.ones_like(x), torch.arange(5.0, device=device))
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(result, x, seed)[0]))


def test_a_traced_function_under_transforms():
    traced, x = primfuse.make_traced(wave), torch.randn(2, 5)
    traced(x[0])
    torch.testing.assert_close(torch.vmap(traced)(x), wave(x))
    torch.testing.assert_close(*(torch.func.jvp(fn, (x[0],), (x[1],)) for fn in (traced, wave)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(*x.clone())
        torch.testing.assert_close(*(forward_ad.unpack_dual(fn(dual)).tangent for fn in (traced, wave)))


@pytest.mark.parametrize("fn", [wave, lambda x: (2 * x @ torch.eye(4)).tanh()], ids=["saves_input", "saves_activation"])
def test_a_second_derivative_is_refused_aloud(fn):
    x = leaf(4)
    result = torch.compile(lambda x: fn(x).sum(), backend="primfuse")(x)
    [gradient] = torch.autograd.grad(result, x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="double backward"):
        (result + gradient.square().sum()).backward()


MODIFIED = "modified by an inplace operation"
READERS = {
    "transposed": lambda x, weight: (x @ weight).sin(),
    "sliced": lambda x, weight: x[:2].sin() * weight[:2],
    "only_compared": lambda x, weight: x.clamp(-1, 1).sum(0) + weight,
    "checkpointed": lambda x, weight: checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", READERS)
@scenario(raises=MODIFIED)
def test_a_saved_input_that_was_changed(compile, device, name):
    x, weight = leaf(3, 4, device=device) * 1, leaf(4, 4, device=device)
    result = compile(READERS[name])(x, weight)
    x.detach().zero_()
    result.sum().backward()


@pytest.mark.parametrize(
    "fn", [torch.exp, lambda x: (x @ x).softmax(-1), lambda x: (x @ x).tanh().view(-1), lambda x: (x @ x).relu().t()]
)
@scenario(raises=MODIFIED)
def test_a_saved_result_that_was_changed(compile, device, fn):
    result = compile(fn)(leaf(4, 4, device=device))
    result.detach().add_(1)
    result.sum().backward()


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return x * gate.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        x, gate = ctx.saved_tensors
        return gradient * gate.sigmoid(), gradient * x


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()], ids=["whole", "view"])
@scenario(raises=MODIFIED)
def test_a_changed_input_that_a_custom_function_saved_for_no_wanted_gradient(compile, device, view):
    x, gate = leaf(4, 4, device=device) * 1, torch.randn(4, 4, device=device)
    result = compile(lambda x, gate: Gate.apply(view(x), gate))(x, gate)
    x.detach().zero_()
    result.sum().backward()


def test_a_kernel_that_updates_a_saved_tensor_is_noticed():
    x = torch.ones(3)
    loss = (x * leaf(3)).sum()
    primfuse.Kernel("graph(%x : Float(3)):\n  %y : Tensor = aten::neg_(%x)\n  return (%y)\n").run([x])
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


@scenario
def test_what_is_not_saved_may_change(compile, device):
    norm, x, shift = torch.nn.BatchNorm1d(4, device=device), leaf(3, 4, device=device), torch.ones(4, device=device)
    fn = compile(lambda x, shift: (norm(x * 2) + shift).view(-1))
    first, second = fn(x, shift), fn(x, shift)
    shift.zero_()
    return torch.autograd.grad((first.mul_(3) * second).sum(), norm.weight), norm.running_mean


@scenario
def test_gradients_that_share_a_seed_do_not_share_a_grad(compile, device):
    x, y = leaf(6, device=device), leaf(2, 3, device=device)
    compile(lambda x, y: (x.view(2, 3) + y).sin())(x, y).sum().backward()
    x.grad.zero_()
    return y.grad


@scenario
def test_equal_gradients_are_separate_tensors(compile, device):
    x, y = leaf(6, device=device), leaf(6, device=device)
    first, second = torch.autograd.grad(compile(lambda x, y: x * 2 + y * 2)(x, y).sum(), (x, y))
    first.zero_()
    return second


LAYOUT_KEEPERS = {
    "resize": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "roll": lambda x: x.roll(1, 0),
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "copysign": lambda x: x.copysign(torch.ones(x.shape, device=x.device)),
    "power_of_two": lambda x: 2**x,
    "shuffle": lambda x: F.channel_shuffle(x, 2).sin(),
    "then_contiguous": lambda x: x.roll(1, 1).contiguous() + 1,
}


@pytest.mark.parametrize("name", LAYOUT_KEEPERS)
@scenario
def test_results_and_gradients_keep_eagers_layout(compile, device, name):
    x = channels_last(2, 4, 3, 5, device=device).requires_grad_()
    result = compile(LAYOUT_KEEPERS[name])(x)
    return result, torch.autograd.grad(result, x, torch.ones_like(result))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@scenario
def test_an_expanded_operand_of_16_bits_has_no_say_in_the_layout(compile, device, dtype, dynamic):
    def fn(x, plane):
        spread = plane.expand_as(x)
        return (x * x).sum(1), spread - x, spread < x, torch.maximum(spread, x)

    x = (channels_last(2, 4, 3, 5, device=device) * 4).round().to(dtype).requires_grad_()
    results = compile(fn, dynamic=dynamic)(x, torch.ones(2, 1, 3, 5, dtype=dtype, device=device))
    return results, torch.autograd.grad(results[0], x, torch.ones_like(results[0]))
