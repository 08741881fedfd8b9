"""The runtime runs large products itself, as PyTorch would have, and small temporaries share one allocation."""

import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import primfuse
from harness import Place, check
from primfuse._options import Settings
from primfuse._torch import products

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..12").split("..")))


@pytest.fixture(autouse=True)
def runtime_multiplies_on_any_cpu(monkeypatch):
    monkeypatch.setattr(Settings, "multiplies_on_cpu", True)
    monkeypatch.setattr(Settings, "has_tuned_library", False)


@pytest.fixture
def place(device):
    return Place(device, device)


def pytorchs_products(call, endings="mm"):
    """The ranges that stand for the runtime's products have no shapes."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        call()
    return [event.name for event in trace.events() if event.name.endswith(endings) and event.input_shapes]


def randn(*shape, dtype=torch.float32, start=0):
    return torch.randn(start + torch.Size(shape).numel()).to(dtype)[start:].view(shape)


CASES = {
    "plain": (lambda x, w, b: x @ w.T, "aten.mm"),
    "transposed": (lambda x, w, b: x.T.contiguous().T @ w.T, "aten.mm"),
    "bias": (F.linear, "aten.addmm"),
    "slices": (lambda x, w, b: F.linear(x[1:, 3:], w[2:, :-3], b[2:]), "aten.addmm"),
    "batch": (lambda x, w, b: torch.bmm(x.unflatten(0, (2, -1)), w.T.expand(2, -1, -1)), "aten.bmm"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("sides", "start"), [((256, 104, 128), 0), ((38, 131, 277), 1), ((40, 2000, 104), 0)], ids=str)
def test_products(place, name, dtype, sides, start):
    if place.device == "cpu" and dtype.itemsize == 2:
        pytest.skip("the runtime has no 16-bit products on a CPU")
    (product, op), (rows, depth, columns) = CASES[name], sides
    args = [randn(*shape, dtype=dtype, start=start) for shape in ((rows, depth), (columns, depth), (columns,))]

    def fn(*args):
        return product(*args) * 2

    compiled = place.compile(fn)
    check(place, fn, *args, left={op}, compiled=compiled)
    assert not pytorchs_products(lambda: compiled(*(x.to(place.device) for x in args)))


@pytest.mark.parametrize(
    ("sides", "is_taken"),
    [((40, 512, 640), True), ((4096, 64, 96), True), ((512, 64, 4096), False), ((100, 5000, 100), False)],
    ids=str,
)
def test_a_tuned_library_keeps_the_products_that_do_not_wait_for_memory(sides, is_taken, monkeypatch):
    monkeypatch.setattr(Settings, "has_tuned_library", True)
    place, (rows, depth, columns) = Place("cpu", "cpu"), sides
    args = randn(rows, depth), randn(columns, depth)

    def fn(x, w):
        return F.linear(x, w) * 2

    compiled = place.compile(fn)
    check(place, fn, *args, left={"aten.mm"}, compiled=compiled)
    assert pytorchs_products(lambda: compiled(*args)) == ([] if is_taken else ["aten::mm"])


@pytest.mark.parametrize(
    ("vendor", "vectors", "threads", "is_slower"),
    [
        ("GenuineIntel", "AVX512", 4, True),
        ("GenuineIntel", "AVX512", 5, False),
        ("GenuineIntel", "AVX2", 4, False),
        ("AuthenticAMD", "AVX2", 16, True),
        ("", "DEFAULT", 4, False),
    ],
)
def test_which_cpus_have_a_slower_library(vendor, vectors, threads, is_slower, monkeypatch):
    monkeypatch.setattr(products, "_cpu_vendor", lambda: vendor)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert products.has_slower_library() == is_slower


@pytest.mark.parametrize("is_last", [False, True], ids=["row_major", "channels_last"])
@pytest.mark.parametrize(
    ("images", "sides", "stride", "has_bias"),
    [
        (2, (7, 9), 1, False),
        (1, (9, 12), 2, True),
        (3, (40,), 1, True),
        (2, (3, 6, 5), (1, 2, 3), False),
        (5, (4, 5), 1, True),
        (5, (3, 1), 1, False),
    ],
)
def test_a_convolution_of_one_tap_is_a_product(images, sides, stride, has_bias, is_last):
    x = randn(images, *sides, 96).movedim(-1, 1)
    args = [x if is_last else x.contiguous(), randn(104, 96, *(1 for _ in sides)), *[randn(104)] * has_bias]

    def fn(*args):
        return getattr(F, f"conv{len(sides)}d")(*args, stride=stride).tanh()

    check(Place("cpu", "cpu"), fn, *(x.requires_grad_() for x in args), ignored={"aten.mm", "aten.bmm"})


def random_convolution(seed):
    """Images, weights and settings that suit products of patches. Each tensor has a layout of its own."""
    choose = random.Random(seed).choice
    rank = choose([1, 2, 2, 2, 3])
    taps = [choose([[2, 3, 7], [1, 2, 3, 4], [1, 2, 3]][rank - 1]) for _ in range(rank)]
    taps[-1] = max(taps[-1], 2)
    stride = [choose([1, 1, 2, 3]) for _ in taps]
    dilation = [choose([1, 2]) if step == 1 else 1 for step in stride]
    padding = [choose([0, 1, 2][: side + 1]) for side in taps]
    sides = [(side - 1) * apart + choose([1, 3, 4, 5]) for side, apart in zip(taps, dilation, strict=True)]
    channels, outputs = choose([32, 37]), 640
    shapes = (choose([1, 2]), channels, *sides), (outputs, channels, *taps)
    args = [choose([x, x.movedim(1, -1).contiguous().movedim(-1, 1)]) for x in map(torch.randn, shapes)]
    return [*args, *[torch.randn(outputs)] * choose([0, 1])], {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_a_convolution_of_a_small_batch_is_a_product_of_patches(seed):
    args, settings = random_convolution(seed)

    def fn(*args):
        return getattr(F, f"conv{args[0].ndim - 2}d")(*args, **settings)

    check(Place("cpu", "cpu"), fn, *(x.requires_grad_() for x in args), ignored={"aten.mm"})


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)], ids=["both", "images", "weights"])
@pytest.mark.parametrize(("images", "sides", "dynamic"), [(3, (7, 9), True), (1, (1, 1), False), (2, (3, 6, 5), False)])
def test_one_tap_over_channels_last_images_is_a_product(images, sides, dynamic, wanted, dtype):
    place, x = Place("cuda", "cuda"), randn(images, *sides, 96, dtype=dtype).movedim(-1, 1)
    args = [
        x.requires_grad_(wanted[0]),
        (randn(104, 96, *(1 for _ in sides), dtype=dtype) / 8).requires_grad_(wanted[1]),
    ]

    def fn(*args):
        return getattr(F, f"conv{len(sides)}d")(*args).tanh()

    compiled = place.compile(fn, dynamic=dynamic)
    check(place, fn, *args, left={"aten.convolution", "aten.convolution_backward"}, compiled=compiled)
    args = [x.detach().cuda().requires_grad_(x.requires_grad) for x in args]
    assert not pytorchs_products(lambda: compiled(*args).sum().backward(), ("convolution", "convolution_backward"))


def layers(x, weight, bias):
    for _ in range(4):
        x = F.layer_norm(F.linear(x, weight, bias).relu() + x, x.shape[-1:])
    return x


def test_layers_at_many_sizes_with_gradients(place):
    compiled = place.compile(layers, dynamic=True)
    for rows in (40, 333, 41, 2000):
        args = [x.requires_grad_() for x in (randn(rows, 96), randn(96, 96) / 10, randn(96))]
        check(place, layers, *args, left={"aten.addmm", "aten.mm"}, compiled=compiled)


def test_results_that_view_all_of_a_product(place):
    def fn(x, w):
        product, other = x @ w, (x.sin() @ w).T
        return product.view(4, -1, 96), product[1:], product.T, other, other.exp().flatten(), (x @ w.T)[:, 1:]

    compiled = place.compile(fn, dynamic=True)
    for rows in (40, 72):
        check(place, fn, randn(rows, 96), randn(96, 96) / 10, left={"aten.mm"}, compiled=compiled)


def test_small_temporaries_are_allocated_together(place):
    compiled, args = place.compile(layers), [x.to(place.device) for x in (randn(40, 96), randn(96, 96), randn(96))]
    torch.testing.assert_close(compiled(*args), layers(*args))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        compiled(*args)
    allocations = [event for event in trace.profiler.kineto_results.events() if event.nbytes() > 0]
    # The block and the result, and on a GPU the library's workspace.
    assert len(allocations) in (2, 3)


def test_the_profiler_sees_every_step(place):
    compiled, args = place.compile(layers), [x.to(place.device) for x in (randn(40, 96), randn(96, 96), randn(96))]
    compiled(*args)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        compiled(*args)
    names = [event.name for event in trace.events()]
    assert (names.count("aten::addmm"), sum("layer_norm" in name for name in names)) == (4, 4)


def test_a_dispatch_mode_sees_the_products(place):
    x = randn(40, 96).to(place.device).requires_grad_()
    result = place.compile(lambda x: (x.sin() @ x.T).sum())(x)
    with FlopCounterMode(display=False) as counter:
        result.backward()
    assert counter.get_total_flops() == 2 * (2 * 40 * 40 * 96)


def test_factors_that_the_library_must_copy_stay_with_pytorch(place):
    def fn(x):
        return (x[:, ::2] @ x[::2, ::2].T) * 2

    check(place, fn, randn(256, 256), left={"aten.mm"})


def test_threads_do_not_share_a_bias(place):
    # With `fullgraph`, threads race for a global switch of Dynamo, which may then skip frames for good.
    compiled = place.compile(F.linear, fullgraph=False)
    x, weight = (torch.ones(96, 96, device=place.device) for _ in range(2))
    compiled(x, weight, x[0].clone())
    wrong = []

    def work(value):
        bias = torch.full((96,), value, device=place.device)
        wrong.extend(value for _ in range(200) if not (compiled(x, weight, bias) == 96 + value).all())

    threads = [threading.Thread(target=work, args=(float(value),)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert primfuse.stats().fallback_ops == {"aten.addmm": 801}


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_tf32_switch_is_followed(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    x = torch.randn(256, 256, device="cuda")
    truth = x.double() @ x.double() * 2
    error = (torch.compile(lambda x: x @ x * 2, backend="primfuse")(x) - truth).norm() / truth.norm()
    assert error < 1e-6 if precision == "ieee" else 1e-5 < error < 1e-3


@pytest.mark.cuda
def test_products_join_the_users_stream_and_capture():
    compiled, args = (
        torch.compile(layers, backend="primfuse"),
        [x.cuda() for x in (randn(40, 96), randn(96, 96), randn(96))],
    )
    compiled(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(*args)
    args[0].normal_()
    graph.replay()
    torch.testing.assert_close(result, layers(*args), rtol=1e-4, atol=1e-4)


def test_a_layers_weights_are_not_converted_before_the_layers_ahead_of_it_have_run():
    """The first sums are stacked at the end, which must not make all other work come before them."""

    def fn(x, *weights):
        sums = []
        for weight in weights:
            sums.append(x.sum(1))
            x = (x - sums[-1][:, None]) @ weight.float()
        return x, torch.stack(sums)

    steps = primfuse.explain(fn, randn(80, 320), *(randn(320, 320, dtype=torch.half) for _ in range(6))).ir("fused")
    assert steps[: steps.index("aten.mm")].count("kernel.alloc() : tensor<320x320xf32") == 1
