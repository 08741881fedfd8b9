"""Quantize and dequantize ops fuse with their neighbours, and give eager's bits."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed

from harness import check

OPS, INT8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)


def by_numbers(x, _scales, _zeros):
    whole = OPS.quantize_per_tensor(x, 0.013, 3, *INT8)
    return whole, OPS.dequantize_per_tensor(whole, 0.013, 3, *INT8, out_dtype=torch.bfloat16)


def by_tensor(x, scales, zeros):
    whole = OPS.quantize_per_tensor.tensor(x, scales[:1], zeros[0], *INT8)
    return whole, OPS.dequantize_per_tensor.tensor(whole, scales[0], zeros[:1], *INT8)


def by_channel(x, scales, zeros):
    whole = OPS.quantize_per_channel(x.T, scales, zeros, 1, *INT8)
    return whole, OPS.dequantize_per_channel(whole, scales, zeros, 1, *INT8)


def by_token(x, scales, zeros):
    whole = OPS.quantize_per_token(x, scales[:, None], zeros[:, None], *INT8)
    return whole, OPS.dequantize_per_token(whole, scales[:, None], zeros[:, None], *INT8, torch.float32)


def by_group(x, scales, zeros):
    groups = [own[:, None].repeat(1, 2) for own in (scales, zeros)]
    return OPS.dequantize_per_channel_group((x * 9).to(torch.int8), *groups, *INT8, 32, torch.float32)


@pytest.mark.parametrize("fn", [by_numbers, by_tensor, by_channel, by_token, by_group])
def test_round_trips(place, fn):
    args = torch.randn(24, 64), torch.rand(24) / 50 + 0.01, torch.randint(-5, 5, (24,))
    check(place, fn, *args, launches=1, exact=True)
