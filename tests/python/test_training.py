"""Forward and backward graphs."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import primfuse
from harness import Place, channels_last, check, relocate
from primfuse._rewrites.decompositions import decomposition_table


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_swiglu_is_one_kernel_each_way(place, dtype):
    check(place, lambda gate, up: F.silu(gate) * up, leaf(5, 33, dtype=dtype), leaf(5, 33, dtype=dtype), launches=2)


def test_layer_norm(place):
    check(place, lambda x, weight, bias: F.layer_norm(x, (33,), weight, bias), leaf(7, 33), leaf(33), leaf(33))


def test_cross_entropy(place):
    check(place, F.cross_entropy, leaf(6, 101), torch.tensor([3, 100, -100, 0, 50, 7]))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(5,), (1, 5), (3, 5), (3, 5, 2, 4)], ids=str)
def test_weighted_cross_entropy(place, shape, reduction):
    samples = torch.Size(shape[:1] + shape[2:] if len(shape) > 1 else ())
    labels = (torch.arange(samples.numel()) % 5).view(samples)

    def loss(scores, labels, weights):
        return F.cross_entropy(scores, labels, weights, ignore_index=2, reduction=reduction)

    check(place, loss, leaf(*shape), labels, torch.rand(5))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(6, 101), (6, 101, 2, 3)], ids=str)
def test_cross_entropy_saves_no_probabilities(shape, dynamic):
    scores, labels, saved = leaf(*shape, dtype=torch.bfloat16), torch.randint(101, shape[:1] + shape[2:]), []
    compiled = torch.compile(lambda x, labels: F.cross_entropy(x.float(), labels), backend="primfuse", dynamic=dynamic)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        losses = [compiled(scores, labels)]
    assert [x.data_ptr() for x in saved if x.numel() > labels.numel()] == [scores.data_ptr()]
    losses.append(F.cross_entropy(scores.float(), labels))
    torch.testing.assert_close(*(torch.autograd.grad(loss, scores) for loss in losses))
    assert not primfuse.stats().fallback_ops


def test_a_product_is_saved_rather_than_what_many_cheap_ops_make_of_it():
    def loss(x, weight, labels):
        scores = (x @ weight)[:, :101].contiguous().view(2, 3, -1).view(-1, 101)
        return F.nll_loss(scores.log_softmax(1).float(), labels)

    args = leaf(6, 8, dtype=torch.bfloat16), leaf(8, 104, dtype=torch.bfloat16), torch.randint(101, (6,))
    result = torch.compile(loss, backend="primfuse")(*args)
    shapes = [saved.shape for saved in result.grad_fn.saved_tensors]
    assert (6, 104) in shapes
    assert (6, 101) not in shapes


def test_an_activation_is_computed_again_rather_than_saved():
    x, scale, saved = leaf(64, 48), leaf(48), []
    compiled = torch.compile(lambda x, scale: F.leaky_relu(x * scale) * scale, backend="primfuse")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(x, scale)
    assert {own.data_ptr() for own in saved} == {x.data_ptr(), scale.data_ptr()}


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        torch.compile(fn, backend="primfuse", fullgraph=True)(*args)
    return saved


def large_saved(fn, *args):
    """The addresses of the tensors that a compiled `fn` saves and that are as large as its first argument."""
    return {own.data_ptr() for own in saved_by(fn, *args) if own.numel() >= args[0].numel() // 2}


MOVES = {
    "cat": lambda x: torch.cat((x, -x), 1),
    "stack": lambda x: torch.stack((x, x * x), 2),
    "unbind": lambda x: torch.mul(*x.unflatten(-1, (-1, 2)).sigmoid().unbind(-1)),
    "flip": lambda x: x.flip(3).transpose(1, 2),
    "pad": lambda x: F.pad(F.pad(x, (1, 2)), (1, 1, 2, 2), "reflect"),
    "shuffle": lambda x: F.pixel_unshuffle(F.interpolate(x, scale_factor=2), 2),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES.keys())
def test_moved_elements_are_not_saved(place, move):
    x = leaf(3, 4, 6, 8)
    assert large_saved(lambda x: F.silu(move(x)), x) == {x.data_ptr()}
    check(place, lambda x: F.silu(move(x)), x)


def test_a_short_filter_is_run_again_rather_than_saved(place):
    def fn(x, weight):
        return F.silu(F.conv1d(x, weight, padding=3, groups=6)[..., :40])

    x, weight = leaf(3, 6, 40), leaf(6, 1, 4)
    assert large_saved(fn, x, weight) == {x.data_ptr()}
    check(place, fn, x, weight)


def test_complex_views_are_not_saved(place):
    def fn(x, turns):
        pairs, turns = (torch.view_as_complex(own.float().unflatten(-1, (-1, 2))) for own in (x, turns))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    x, turns = leaf(8, 5, 16, dtype=torch.bfloat16), leaf(5, 16, dtype=torch.bfloat16)
    assert large_saved(fn, x, turns) == {x.data_ptr()}
    check(place, fn, x, turns)


LOSSES = {
    "one_hot": lambda x, labels: x.sin() * F.one_hot(labels, 40),
    "smoothed": lambda x, labels: x.sin() * torch.full_like(x, 0.01).scatter(1, labels[:, None], 0.6),
    "log_sigmoid": lambda x, labels: F.logsigmoid(x - labels[:, None] / 40) * x,
    "huber": lambda x, labels: F.smooth_l1_loss(x, (labels[:, None] / 40).expand_as(x), reduction="none") * x,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES.keys())
def test_elementwise_losses_and_their_targets_are_not_saved(place, loss):
    x, labels = leaf(6, 40), torch.randint(40, (6,))
    assert large_saved(loss, x, labels) == {x.data_ptr()}
    check(place, loss, x, labels)


@pytest.mark.cuda
def test_a_gpu_computes_a_cross_entropy_again_rather_than_save_it():
    def fn(x):
        return F.binary_cross_entropy_with_logits(x, x.sigmoid(), reduction="none") * x

    x = torch.randn(6, 40, device="cuda", requires_grad=True)
    assert large_saved(fn, x) == {x.data_ptr()}
    check(Place("cuda", "cuda"), fn, x)


NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, (8,), weight, bias),
    "bare": lambda x, _weight, _bias: F.layer_norm(x, (6, 8)),
    "rms": lambda x, weight, _bias: torch.ops.aten._fused_rms_norm(x, (8,), weight, 1e-5)[0],
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    "instance": lambda x, _weight, _bias: F.instance_norm(x),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS.keys())
def test_the_result_of_a_norm_is_not_saved(place, norm, dynamic):
    def fn(x, weight, bias):
        return F.silu(norm(x, weight, bias)) + weight + bias

    x, params = leaf(3, 8, 6, 8), (leaf(8), leaf(8))
    check(place, fn, x, *params, compiled=place.compile(fn, dynamic=dynamic))
    assert large_saved(fn, x, *params) == {x.data_ptr()}


@pytest.mark.parametrize("name", ["layer", "rms", "group"])
def test_the_input_of_a_norm_is_computed_again(place, name):
    def fn(x, weight, bias):
        return NORMS[name](F.leaky_relu(x * weight), weight, bias) * bias

    x, params = leaf(3, 8, 6, 8), (leaf(8), leaf(8))
    check(place, fn, x, *params)
    assert large_saved(fn, x, *params) == {x.data_ptr()}


def test_a_residual_stream_is_saved_rather_than_its_terms():
    def fn(x, matrix):
        for _ in range(4):
            x = x + F.layer_norm(x, (32,)) @ matrix
        return x

    backward = primfuse.explain(fn, leaf(1 << 15, 32), leaf(32, 32)).ir("aten").split("// -----")[1]
    assert "%add" in backward
    assert "%mm" not in backward


def test_a_result_is_computed_again_from_operands_that_backward_reads_anyway(place):
    def fn(x, scale):
        return (x * scale).sigmoid()

    x, scale = leaf(24, 32), leaf(32)
    check(place, fn, x, scale)
    assert "%sigmoid" not in primfuse.explain(fn, x, scale).ir("aten").split("// -----")[1]
    result = torch.compile(fn, backend="primfuse")(x, scale).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize(("shape", "dims"), [((5, 40), (1,)), ((3, 20001), (1,)), ((70, 3, 301), (0, 2))], ids=str)
@pytest.mark.parametrize("extremum", [torch.amax, torch.amin])
def test_forward_counts_the_ties_of_an_extremum(place, extremum, shape, dims, dtype, dynamic):
    def fn(x):
        return extremum(x * 2, dims)

    x = torch.randn(shape).round().to(dtype)
    x[0, 1], x[-1, 2] = float("nan"), float("inf")
    check(place, fn, x.requires_grad_(), compiled=place.compile(fn, dynamic=dynamic))
    forward, backward = primfuse.explain(fn, x).ir("aten").split("// -----")
    assert "aten.sum" in forward
    assert "aten.sum" not in backward


@pytest.mark.parametrize("reduce", [torch.amax, torch.logsumexp])
def test_a_long_row_is_not_read_again_for_something_to_save(place, reduce):
    def fn(x, y):
        return reduce(x * y, 1)

    x, y = leaf(2, 20000), leaf(2, 20000)
    check(place, fn, x, y)
    forward = primfuse.explain(fn, x, y).ir("aten").split("// -----")[0]
    assert "aten.exp." not in forward
    assert all(own.dtype == x.dtype for own in saved_by(fn, x, y) if own.numel() > 2)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS.keys())
def test_backward_has_the_very_result_of_a_norm(place, norm):
    """Otherwise a `relu` could pass an element forward and drop its gradient."""
    x, weight, bias = (torch.randn(shape, device=place.device, requires_grad=True) for shape in [(3, 8, 6, 8), 8, 8])
    factor = torch.ones_like(x, requires_grad=True)
    product = place.compile(lambda x, factor: norm(x, weight, bias) * factor)(x, factor)
    seed = torch.ones_like(x)
    assert torch.equal(torch.autograd.grad(product, (factor, x), seed, retain_graph=True)[0], product)
    # PyTorch runs the backward graph for a batch of gradients.
    (batched,) = torch.autograd.grad(product, factor, seed[None], is_grads_batched=True)
    torch.testing.assert_close(batched[0], product)


def test_a_relu_between_layers_is_not_read_by_the_norm(place):
    def fn(x, weight, bias, matrix):
        return F.batch_norm(x, None, None, weight, bias, training=True).relu() @ matrix

    args = leaf(40, 48), leaf(48), leaf(48), leaf(48, 40)
    check(place, fn, *args, ignored={"aten.mm"})
    forward, backward = primfuse.explain(fn, *args).ir("aten").split("// -----")
    assert "primfuse.normalized" not in forward
    assert re.search(r"(%\d+) = primfuse.normalized.*threshold_backward.default\(%\d+, \1,", backward, re.DOTALL)


POOLS = {
    "average": lambda x: F.avg_pool2d(x, 4),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (5, 3)),
    "maximum": lambda x: F.max_pool2d(x, 4),
    "volumes": lambda x: F.avg_pool3d(x, (1, 4, 4)),
    "mirrored": lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),
}


@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_an_image_is_not_saved_for_its_shape(place, pool, last):
    def fn(x):
        return pool(x.cumsum(1))

    x = (channels_last(2, 3, 12, 16) if last else torch.randn(2, 3, 12, 16)).requires_grad_()
    assert not large_saved(fn, x)
    check(place, fn, x)
    dynamic = place.compile(fn, dynamic=True)
    for shape in (2, 3, 12, 16), (5, 4, 20, 9):
        x = (channels_last(*shape) if last else torch.randn(shape)).requires_grad_()
        check(place, fn, x, compiled=dynamic)


@pytest.mark.parametrize(("side", "dtype"), [(12, torch.int16), (200, torch.int32)])
def test_a_max_pool_saves_narrow_positions(side, dtype):
    def fn(x):
        return F.max_pool2d(x.relu(), 3, 2, 1)

    x, saved = leaf(2, 3, side, side), []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        result = torch.compile(fn, backend="primfuse")(x)
    assert [own.dtype for own in saved if not own.is_floating_point()] == [dtype]
    torch.testing.assert_close(*(torch.autograd.grad(own, x, own) for own in (result, fn(x))))
    assert not primfuse.stats().fallback_ops


def saved_sizes(compiled, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        compiled(*args)
    inputs = {arg.data_ptr() for arg in args}
    return [own.numel() for own in saved if own.data_ptr() not in inputs]


RECOMPUTED = {
    "entropy": lambda x: (x.softmax(1) * x).sum(1),
    "largest probability": lambda x: x.T.softmax(0).amax(0),
    "identity": lambda x: F.logsigmoid((2 * torch.eye(*x.shape, device=x.device, dtype=x.dtype) - 1) * x).sum(1),
}


@pytest.mark.parametrize("name", RECOMPUTED)
def test_only_numbers_for_each_row_are_saved(place, name):
    (x,) = relocate([leaf(30, 200)], place.device)
    check(place, RECOMPUTED[name], x)
    # On a GPU, `logsigmoid` saves an empty buffer.
    assert set(saved_sizes(place.compile(RECOMPUTED[name]), x)) <= {0, 30}


@pytest.mark.parametrize("statistic", [torch.var, torch.std])
@pytest.mark.parametrize(("dims", "keepdim"), [((0, 2), False), (None, False), (1, True), ((), True)])
def test_backward_takes_the_mean_from_a_variance(place, statistic, dims, keepdim):
    def fn(x):
        return statistic(x, dims, keepdim=keepdim)

    (x,) = relocate([leaf(30, 7, 20)], place.device)
    check(place, fn, x, launches=range(2, 5))
    report = primfuse.explain(fn, x, options={"simulate": place.name == "simulator"})
    assert "_mean.correction" in report.ir("aten") and "aten.mean" not in report.ir("aten")


def test_small_tensors_are_saved_as_one(place):
    def fn(x, weight, matrix):
        for _ in range(6):
            x = F.layer_norm(x, (40,), weight) @ matrix
        return x

    args = leaf(500, 40), leaf(40), leaf(40, 40)
    check(place, fn, *args, ignored={"aten.mm"})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        torch.compile(fn, backend="primfuse")(*args)
    assert [own.numel() for own in saved if own.shape[-1] != 40] == [6 * 2 * 500]


def narrow_layers(x, *weights):
    for weight in weights[:-2]:
        x = F.linear(x, weight.to(x.dtype)).tanh()
    x = x @ F.pad(weights[-2].to(x.dtype), (0, 2))
    return x @ weights[-1].T.to(x.dtype), weights[0].to(x.dtype)[1:]


def test_copies_of_weights_are_saved_as_one(place, monkeypatch):
    monkeypatch.setattr("primfuse._rewrites.saved_together._MOST_BYTES", 0)
    weights = [(torch.randn(16, width) / 4).requires_grad_() for width in (*[16] * 9, 14, 16)]
    args = relocate((torch.randn(160, 16).bfloat16().requires_grad_(), *weights), place.device)
    check(place, narrow_layers, *args, ignored={"aten.mm"})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, torch.clone):
        result = place.compile(narrow_layers)(*args)[0]
    assert [own.numel() for own in saved if own.ndim == 1] == ([] if place.name == "cpu" else [11 * 256])
    gradients = [torch.autograd.grad(own.sum(), args) for own in (result, place.compile(narrow_layers)(*args)[0])]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_copies_of_weights_serve_any_batch(place):
    weights = [(torch.randn(16, width) / 4).requires_grad_() for width in (*[16] * 9, 14, 16)]
    compiled = place.compile(narrow_layers)
    for rows in (170, 190, 33):
        x = torch.randn(rows, 16).bfloat16().requires_grad_()
        check(place, narrow_layers, x, *weights, ignored={"aten.mm"}, compiled=compiled)


def test_batch_norm_updates_its_statistics(place):
    def fn(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, training=True).relu()

    check(place, fn, leaf(4, 3, 5, 5), torch.zeros(3), torch.ones(3), leaf(3))


def test_tied_weights(place):
    def fn(tokens, table):
        return F.embedding(tokens, table).tanh() @ table.t()

    check(place, fn, torch.tensor([1, 4, 1, 0]), leaf(5, 8))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_sees_the_mask_of_dropout(device, checkpointed):
    def drop(x):
        return F.dropout(x, 0.25)

    fn = (lambda x: checkpoint(drop, x, use_reentrant=False)) if checkpointed else drop
    compiled, x = torch.compile(fn, backend="primfuse"), torch.ones(4000, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    assert 0.2 < (first == 0).float().mean() < 0.3
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert primfuse.stats().kernels_launched > 0
    assert set(primfuse.stats().fallback_ops) == {"aten.randint.low"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpoint_draws_each_mask_again_from_one_seed(device, dynamic):
    def fn(x):
        return checkpoint(lambda x: F.dropout(F.dropout(x.t(), 0.5), 0.5), x, use_reentrant=False)

    x, saved = torch.ones(50, 80, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = torch.compile(fn, backend="primfuse", dynamic=dynamic)(x)
    assert [own.numel() for own in saved] == [1]
    assert 0.7 < (result == 0).float().mean() < 0.8
    assert result.stride() == fn(x).stride()
    # PyTorch runs the backward graph for a negated view.
    for gradient in (torch.ones_like(result), torch._neg_view(-torch.ones_like(result))):
        assert torch.equal(torch.autograd.grad(result, x, gradient, retain_graph=True)[0], result.t())


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_twice(device, dynamic):
    x = torch.randn(9, device=device, requires_grad=True)
    loss = torch.compile(lambda x: (x.exp() @ x.sin()).tanh(), backend="primfuse", dynamic=dynamic)(x * 0.1)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_autocast(device):
    eager = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.GELU()).to(device)
    fused, x = copy.deepcopy(eager), torch.randn(8, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = [model(x) for model in (torch.compile(fused, backend="primfuse"), eager)]
    for result in results:
        result.sum().backward()
    assert results[0].dtype == results[1].dtype
    for got, want in [results, (fused[0].weight.grad, eager[0].weight.grad)]:
        assert (got - want).norm() <= 2 * torch.finfo(torch.bfloat16).eps * want.norm()
    assert set(primfuse.stats().fallback_ops) <= {"aten.addmm", "aten.mm"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(place, mode):
    with mode():
        check(place, lambda x, y: x.add_(y.cos()).t(), torch.randn(3, 4), leaf(4), launches=1)


@pytest.mark.parametrize(("transposed", "padded"), [(False, (1025, 520, 3008)), (True, (1032, 515, 3008))])
def test_padding_keeps_a_product_as_it_was(transposed, padded):
    """On fake tensors, which need no GPU."""
    with FakeTensorMode():
        left = torch.empty_strided((1025, 515), (1, 1025) if transposed else (515, 1), dtype=torch.half, device="cuda")
        right = torch.empty(515, 3001, dtype=torch.half, device="cuda")
        graph = make_fx(lambda left, right: left.mm(right), decomposition_table(training=True))(left, right).graph
    (product,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [operand.meta["val"].shape for operand in product.args] == [padded[:2], padded[1:]]
    result = graph.output_node().args[0].meta["val"]
    assert (result.shape, result.stride()) == ((1025, 3001), (3001, 1))


def test_an_unaligned_product_is_padded(place):
    if place.device != "cuda":
        pytest.skip("only a GPU's matrix products are padded")

    def loss(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).float().logsumexp(-1)

    args = [
        torch.randn(shape, dtype=torch.bfloat16).div(8).requires_grad_() for shape in [(1024, 515), (3001, 515), 3001]
    ]
    check(place, loss, *args, left={"aten.addmm", "aten.mm"})
    assert "3008" in primfuse.explain(loss, *(arg.cuda() for arg in args)).ir("aten")


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_the_gradient_of_cumprod_takes_few_kernels(place, dim, dtype):
    x = torch.rand(70, 90, dtype=dtype) + 0.5
    x[0, 0] = x[3, 7] = x[3, 40] = x[9, 7] = x[69, 89] = 0
    check(place, lambda x: x.cumprod(dim), x.requires_grad_(), launches=range(2, 6))


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_of_weight_normalization_is_generated(place, dim, dtype):
    v = torch.randn(12, 5, 33).to(dtype).requires_grad_()
    g = torch.norm_except_dim(v.detach(), 2, dim).sqrt().requires_grad_()
    check(place, lambda v, g: torch._weight_norm(v, g, dim), v, g)


@pytest.mark.parametrize("last", [False, True], ids=["row-major", "channels-last"])
def test_a_max_pool_takes_a_gradient_of_the_other_format(place, last):
    def fn(grad, x, indices):
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [1, 1], [1, 1], [1, 1], False, indices)

    images = torch.randn(2, 24, 20, 19), channels_last(2, 24, 20, 19)
    grad, x = images if last else reversed(images)
    check(place, fn, grad, x, F.max_pool2d(x, 3, 1, 1, return_indices=True)[1])
