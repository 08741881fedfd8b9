"""Convolutions that stay with the library: their bias, and the layouts of what goes in and out."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import primfuse
from harness import PLACES, Place, channels_last, check

FORWARD, BACKWARD = "aten.convolution", "aten.convolution_backward"
PLAIN = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}

on_gpus = pytest.mark.parametrize("place", PLACES[1:], ids=lambda place: place.name)


def half(*shape, grad=False):
    return (torch.randn(shape) / 4).bfloat16().requires_grad_(grad)


class Calls(TorchDispatchMode):
    """Notes, for each convolution, whether each operand is channels-last and whether it deals with a bias."""

    def __init__(self):
        super().__init__()
        self.layouts, self.biases, self.copies = [], [], 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if str(op.overloadpacket) in (FORWARD, BACKWARD):
            is_forward = str(op.overloadpacket) == FORWARD
            self.layouts += [x.movedim(1, -1).is_contiguous() for x in args[: 2 if is_forward else 3]]
            self.biases.append(args[2] is not None if is_forward else args[-1][2])
        self.copies += op is torch.ops.aten.copy_.default
        return op(*args, **(kwargs or {}))


def calls_of(place, fn, *args, compiled=None, **expectations):
    """Checks `fn`, and returns what the library is then asked for."""
    compiled, trains = compiled or place.compile(fn), any(arg.requires_grad for arg in args)
    check(place, fn, *args, left=[FORWARD, BACKWARD][: 1 + trains], compiled=compiled, **expectations)
    moved = [arg.detach().to(place.device).requires_grad_(arg.requires_grad) for arg in args]
    with Calls() as calls:
        result = compiled(*moved)
        if trains:
            torch.autograd.grad(result, [arg for arg in moved if arg.requires_grad], torch.ones_like(result))
    # The CPU's kernels for small volumes ignore the layout, which the check of each result then mends.
    is_predictable = place.device == "cuda" or args[0].dim() < 5
    assert not (calls.copies and is_predictable), "the library returned another layout than was predicted"
    return calls


@on_gpus
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("kind", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_chain_is_channels_last_and_its_biases_are_generated(place, dims, kind, grad):
    def chain(x, first, second, bias):
        return kind[dims](kind[dims](x, first, bias, padding=1).tanh(), second, bias, stride=2, padding=1) * 2

    weights = [half(8, 8, *[3] * dims, grad=grad) for _ in range(2)]
    calls = calls_of(place, chain, half(2, 8, *[4] * dims, grad=grad), *weights, half(8, grad=grad))
    assert all(calls.layouts) and not any(calls.biases)


@on_gpus
def test_a_lone_convolution_with_nothing_to_fuse_is_eagers_call(place):
    calls = calls_of(place, F.conv2d, half(2, 8, 6, 6), half(8, 8, 3, 3), launches=0, exact=True)
    assert not any(calls.layouts)


@on_gpus
def test_a_matrix_product_in_disguise_keeps_its_layout(place):
    calls = calls_of(
        place, lambda *args: F.conv2d(*args).relu(), half(2, 8, 6, 6), half(8, 8, 1, 1), half(8), launches=1
    )
    assert not calls.layouts[0] and calls.biases == [False]


@on_gpus
def test_a_channels_last_model_gains_no_copies(place):
    args = channels_last(2, 8, 6, 6).bfloat16(), channels_last(8, 8, 3, 3).bfloat16(), half(8)
    assert all(calls_of(place, lambda *args: F.conv2d(*args).relu(), *args, launches=1).layouts)


@on_gpus
def test_no_kernel_runs_between_two_convolutions(place):
    def twice(x, weight):
        return F.conv2d(F.conv2d(x, weight), weight)

    assert all(calls_of(place, twice, half(2, 8, 8, 8), half(8, 8, 3, 3), launches=2).layouts)


@on_gpus
def test_what_others_see_keeps_eagers_strides(place):
    def shown(x, weight, total):
        first = F.conv2d(x * 2, weight, padding=1)
        second = F.conv2d(first.relu().flatten(2).view(x.shape)[:, :, 1:], weight)
        total += first
        return first, first[:, 2:].transpose(1, 2), second.flatten().sort().values

    check(place, shown, half(12, 8, 6, 6), half(8, 8, 3, 3), half(12, 8, 6, 6), left=[FORWARD, "aten.sort"])


@on_gpus
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_images_are_saved_as_backward_wants_them(place, dynamic):
    def block(x, first, second):
        hidden = F.batch_norm(F.conv2d(x * 2, first, padding=1), None, None, training=True).relu()
        return F.conv2d(F.max_pool2d(hidden, 2), second).mean((2, 3))

    compiled, saved = place.compile(block, dynamic=dynamic), []
    args = half(3, 8, 10, 12, grad=True), half(16, 8, 3, 3, grad=True), half(24, 16, 3, 3, grad=True)
    assert all(calls_of(place, block, *args, compiled=compiled).layouts)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(*(arg.detach().to(place.device).requires_grad_() for arg in args))
    images = [x for x in saved if x.dim() == 4 and len(x) == 3]
    assert images and all(x.is_contiguous(memory_format=torch.channels_last) for x in images)


@on_gpus
def test_the_gradient_of_a_bias_alone_needs_no_library(place):
    check(place, F.conv2d, half(2, 8, 6, 6), half(8, 8, 3, 3), half(8, grad=True), left=[FORWARD])


@on_gpus
def test_without_cudnn_the_calls_stay_whole(place):
    with torch.backends.cudnn.flags(enabled=False):
        calls = calls_of(place, lambda *args: F.conv2d(*args).relu(), half(2, 8, 6, 6), half(8, 8, 3, 3), half(8))
    assert not any(calls.layouts) and all(calls.biases)


def test_the_cpu_keeps_its_layout_and_its_bias():
    args = half(2, 8, 6, 6, grad=True), half(8, 8, 3, 3, grad=True), half(8, grad=True)
    calls = calls_of(PLACES[0], lambda *args: F.conv2d(*args).tanh(), *args)
    assert not any(calls.layouts) and all(calls.biases)


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_cpu_enlarges_images_as_channels_last(stride, grad):
    args = [torch.randn(shape, requires_grad=grad) for shape in ((2, 8, 48, 48), (8, 16, 4, 4), (16,))]
    calls = calls_of(PLACES[0], lambda *args: F.conv_transpose2d(*args, stride=stride).tanh(), *args)
    assert calls.layouts == [stride > 1] * 2 + [False] * 3 * grad and all(calls.biases)


@pytest.mark.cuda
@pytest.mark.parametrize("tf32", [False, True])
def test_float32_is_channels_last_only_for_the_tensor_cores(tf32):
    def chain(x, weight, bias):
        return F.conv2d(F.conv2d(x, weight, bias, padding=1).tanh(), weight, bias, padding=1)

    args = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3) / 24, torch.randn(64)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        calls = calls_of(PLACES[2], chain, *(arg.requires_grad_() for arg in args))
    assert set(calls.layouts) == {tf32} and not any(calls.biases)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "taps"), [((32, 16, 128, 128), (64, 16, 3, 3)), ((128, 8, 128, 128), (16, 8, 5, 5))], ids=str
)
def test_few_channels_are_channels_last_only_if_eager_rounds_them(shape, taps):
    x, weight = torch.randn(shape), torch.randn(taps) / 8
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        eager, exact = (
            F.conv2d(x.to("cuda", dtype), weight.to("cuda", dtype)) for dtype in (torch.float, torch.double)
        )
        calls = calls_of(PLACES[2], lambda x, weight: F.conv2d(x.relu(), weight).amax(1), x, weight)
    eager_rounds = bool((eager - exact).norm() > 1e-5 * exact.norm())
    assert set(calls.layouts) == {eager_rounds}


def test_a_cpu_leaves_large_strided_filters_of_short_lines_to_the_library():
    def fn(x, weight):
        return F.conv2d(x, weight, stride=2, padding=3, groups=4).relu()

    weight, cpu = torch.randn(4, 1, 7, 7), Place("cpu", "cpu")
    check(cpu, fn, torch.randn(2, 4, 9, 70), weight)
    primfuse.reset_stats()
    x = torch.randn(2, 4, 9, 35)
    torch.testing.assert_close(torch.compile(fn, backend="primfuse", dynamic=False)(x, weight), fn(x, weight))
    assert list(primfuse.stats().fallback_ops) == ["aten.convolution"]
