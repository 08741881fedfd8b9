"""Ops that PyTorch runs, between generated kernels."""

import pytest
import torch
import torch.nn.functional as F

from harness import check


@torch.library.custom_op("primfuse_test::awkward_copy", mutates_args=())
def awkward_copy(x: torch.Tensor, transposed: bool) -> torch.Tensor:
    """Its result is transposed or misaligned, though its fake says neither."""
    if transposed:
        return x.t().contiguous().t()
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@awkward_copy.register_fake
def _(x, transposed):
    return x.new_empty(x.shape)


@torch.library.custom_op("primfuse_test::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("primfuse_test::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    raise KeyError("refused")


refuse.register_fake(torch.empty_like)


def test_matmuls_between_kernels(place):
    def fn(x, w, bias):
        return (F.linear(x.tanh(), w, bias).relu() @ w).sigmoid()

    args = torch.randn(45, 40), torch.randn(44, 40), torch.randn(44)
    check(place, fn, *args, launches=3, left=["aten.addmm", "aten.mm"])


def test_an_op_with_several_results(place):
    def fn(x):
        values, positions = (x * 2).sort(dim=0, descending=True)
        return values + positions

    check(place, fn, torch.randn(2000, 5), launches=2, left=["aten.sort"])


@pytest.mark.parametrize("transposed", [False, True])
def test_a_result_that_is_not_laid_out_as_promised(place, transposed):
    compiled = place.compile(lambda x: awkward_copy(x + 1, transposed) * 2)
    args = [torch.randn(8, 16)]
    check(place, lambda x: (x + 1) * 2, *args, compiled=compiled, launches=2, left=["primfuse_test.awkward_copy"])


def test_a_custom_op_that_mutates(place):
    def fn(x):
        y = x + 1
        double_(y)
        return y - x

    check(place, fn, torch.randn(9), left=["primfuse_test.double_"])


def test_complex_tensors(place):
    def fn(x):
        return (torch.fft.rfft(x * 2) * 1j).abs() + 1

    check(place, fn, torch.randn(3, 16), launches=2, left=["aten._fft_r2c"])


def test_a_shape_that_depends_on_data(device):
    def fn(x):
        return x[x.sin() > 0].sum() + x

    x = torch.randn(50, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="primfuse", fullgraph=True)(x), fn(x))


def test_an_error_in_pytorch_keeps_its_type(device):
    compiled = torch.compile(lambda x: refuse(x + 1) + 1, backend="primfuse")
    with pytest.raises(KeyError, match="refused"):
        compiled(torch.eye(3, device=device))


@pytest.mark.cuda
def test_a_cpu_scalar_tensor_joins_gpu_work():
    compiled = torch.compile(lambda x, scale: x * scale.exp(), backend="primfuse")
    x = torch.randn(100, device="cuda")
    for scale in (torch.tensor(0.5), torch.tensor(-2.0)):
        torch.testing.assert_close(compiled(x, scale), x * scale.exp())
