"""A GPU's divisions and square roots, which start from the hardware's estimates and must end on eager's bits."""

import pytest
import torch

import primfuse

pytestmark = pytest.mark.cuda

COUNT = 1 << 26
MANTISSAS = 1 << 23


def floats(bits):
    return bits.to(torch.int32).view(torch.float32)


def assert_same_bits(function, batches):
    compiled = torch.compile(function, backend="primfuse", dynamic=False)
    for operands in batches:
        got, wanted = compiled(*operands), function(*operands)
        is_same = (got.view(torch.int32) == wanted.view(torch.int32)) | (got.isnan() & wanted.isnan())
        assert is_same.all(), [operand[~is_same][:4].tolist() for operand in operands]
    assert primfuse.stats().kernels_launched and not primfuse.stats().fallback_ops


@pytest.mark.parametrize("function", [torch.sqrt, torch.reciprocal])
def test_every_float(function):
    numbers = torch.arange(COUNT, device="cuda")
    assert_same_bits(lambda x: function(x), ([floats(numbers + first)] for first in range(0, 1 << 32, COUNT)))


def test_every_mantissa_of_a_divisor():
    one = 127 << 23
    divisors = floats(one + torch.arange(COUNT, device="cuda") % MANTISSAS)
    dividends = (floats(one + torch.randint(MANTISSAS, (COUNT,), device="cuda")) for _ in range(64))
    assert_same_bits(lambda x, y: x / y, ([x, divisors] for x in dividends))


def test_every_pair_of_exponents():
    lows = torch.cat([torch.tensor([0, 1, 2, MANTISSAS - 2, MANTISSAS - 1]), torch.randint(MANTISSAS, (11,))])
    numbers = floats(torch.arange(512)[:, None] << 23 | lows).flatten().cuda()
    # One odd lane would send a whole vector the slow way, so each pair fills one.
    pairs = [side.flatten().repeat_interleave(4) for side in torch.meshgrid(numbers, numbers, indexing="ij")]
    assert_same_bits(lambda x, y: x / y, [pairs])
