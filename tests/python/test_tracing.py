"""Programs that PyTorch's own tracing changes, with no compiler involved."""

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import channels_last, scenario

NAN = float("nan")


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(("side", "factor"), [(4, 1.2), (4, 2.1), (4, 1.7), (9, 0.6), (70, 1.01)])
@scenario
def test_resizing_by_a_fraction(compile, device, mode, side, factor):
    x = torch.randn(1, 2, side, side, device=device, dtype=torch.float64, requires_grad=True)
    result = compile(lambda x: F.interpolate(x, scale_factor=factor, mode=mode) * 2)(x)
    return result, torch.autograd.grad(result.square().sum(), x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("last", [False, True])
@scenario
def test_resizing_bytes(compile, mode, last):
    image = (channels_last(1, 3, 9, 7) if last else torch.randn(1, 3, 9, 7)).mul(90).abs().byte()
    return compile(lambda x: F.interpolate(x, (13, 5), mode=mode) + 1)(image)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
@scenario
def test_a_pixel_outside_the_image_is_not_read(compile, device, mode, padding, align):
    image = torch.rand(1, 2, 9, 9, device=device)
    image[0, 0, 0, 0], image[0, 1, 0, 0] = NAN, float("inf")
    points = torch.tensor([5.03, -5.03, 1.17, 0.31, -1.07, 301.1], device=device)
    grid = torch.cartesian_prod(points, points).view(1, 6, 6, 2).double()
    return compile(lambda x, grid: F.grid_sample(x, grid, mode, padding, align) * 2)(image.double(), grid)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@scenario
def test_a_list_of_labels_ends_at_its_first_negative(compile, device, reduction):
    scores = torch.tensor([[0.1, 0.2, 0.4, 0.8]] * 3, device=device, requires_grad=True)
    labels = torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 0, 2]], device=device)
    loss = compile(lambda x, labels: F.multilabel_margin_loss(x, labels, reduction=reduction))(scores, labels)
    return loss, torch.autograd.grad(loss.sum(), scores)


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("front_end", ["compile", "make_traced"])
def test_a_class_out_of_range(label, front_end):
    def fn(labels):
        return F.one_hot(labels, 3)

    compiled = torch.compile(fn, backend="primfuse") if front_end == "compile" else primfuse.make_traced(fn)
    assert torch.equal(compiled(torch.tensor([0, 2])), fn(torch.tensor([0, 2])))
    assert primfuse.stats().kernels_launched >= 1
    with pytest.raises(RuntimeError):
        compiled(torch.tensor([0, label]))


@pytest.mark.parametrize(
    "idle", [lambda x: F.dropout(x, training=False), lambda x: F.dropout(x, 0.0), torch.nn.Dropout1d().eval()]
)
@scenario
def test_idle_dropout_returns_its_input(compile, device, idle):
    x = torch.ones(2, 4, device=device)
    compile(lambda x: idle(x).mul_(3))(x)
    return x


def gate(finish):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return finish(a * b, a)

        @staticmethod
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient * (b + 1), gradient * a

    return Gate


@pytest.mark.parametrize(
    "function",
    [gate(lambda out, a: out.add_(a)), gate(lambda out, a: (out + a).contiguous().float())],
    ids=["updated", "unchanged"],
)
@scenario
def test_a_custom_function_whose_result_is_an_earlier_tensor(compile, device, function):
    a, b = (torch.randn(5, device=device, requires_grad=True) for _ in range(2))
    return torch.autograd.grad(compile(lambda a, b: function.apply(a, b).sin())(a, b).sum(), (a, b))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("message", [(), ("not positive",)])
@scenario(raises="nonzero|not positive")
def test_an_assertion_is_kept(compile, training, message):
    def fn(x):
        torch._assert_async((x > 0).all(), *message)
        return x + 1

    fn = compile(fn)
    fn(torch.ones(2, requires_grad=training))
    fn(torch.zeros(2, requires_grad=training))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("factorise", [torch.linalg.cholesky, torch.linalg.inv])
@scenario(raises="could not be completed")
def test_a_failed_factorisation_is_reported(compile, device, factorise, training):
    fn = compile(lambda x: factorise(x * 2) + 1)
    fn(torch.eye(3, device=device, requires_grad=training))
    fn(torch.zeros(3, 3, device=device, requires_grad=training))


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
    "uniform": lambda x: x * torch.empty_like(x).uniform_(),
}


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("name", NOISES)
def test_backward_sees_the_draws_of_forward_under_a_memory_budget(device, name, budget):
    x, identity = torch.ones(64, 64, device=device, requires_grad=True), torch.eye(64, device=device)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = torch.compile(lambda x: NOISES[name](NOISES[name](x @ identity) @ identity), backend="primfuse")(x)
        assert result.unique().numel() > 1
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], result.detach())


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: x.detach().clone().exponential_()])
def test_two_draws_in_a_training_graph_differ(device, draw):
    x = torch.ones(100, device=device, requires_grad=True)
    assert torch.compile(lambda x: x * (draw(x) - draw(x)), backend="primfuse")(x).ne(0).all()


@scenario
def test_repeated_calls_in_a_training_graph_stay_apart_where_it_shows(compile, device):
    def fn(x):
        return x.sort().values, x.sort().values, 1 / (x * 0.0) - 1 / (x * -0.0)

    first, second, infinite = compile(fn)(torch.rand(5, device=device, requires_grad=True))
    first.detach().zero_()
    return second, infinite


REFUSED = {
    "integer_pooling": (lambda x: F.adaptive_avg_pool2d(x, 2), torch.int64),
    "integer_resizing": (lambda x: F.interpolate(x[None], scale_factor=2), torch.int32),
    "boolean_difference": (lambda x: x - x.float(), torch.bool),
    "boolean_relu": (torch.relu, torch.bool),
    "mixed_index_add": (lambda x: x.index_add(0, torch.zeros(1).long(), x.float()), torch.float64),
    "mixed_norm": (lambda x: F.layer_norm(x, (3,), torch.ones(3)), torch.float64),
    "mixed_cross_product": (lambda x: torch.linalg.cross(x, x.float()), torch.float64),
    "overflowing_fill": (lambda x: x.masked_fill(x > 0, -1e9), torch.float16),
    "narrow_special_function": (torch.special.ndtri, torch.bfloat16),
}


@pytest.mark.parametrize("name", REFUSED)
@scenario(raises="(?s).", generated=None)
def test_a_dtype_that_eager_refuses(compile, name):
    fn, dtype = REFUSED[name]
    compile(fn)(torch.ones(1, 3, 3, dtype=dtype))
