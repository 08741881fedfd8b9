"""Each GPU scheduler on a real GPU, at sizes too large for the simulator. docs/performance.md runs these under
compute-sanitizer."""

import pytest
import torch
import torch.nn.functional as F

import primfuse
from harness import assert_same

pytestmark = pytest.mark.cuda


def normalize(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + 1e-5).rsqrt()


def norm_backward(x):
    weighted = x * x.sum(1, keepdim=True)
    return weighted, weighted.sum(0), x.sum(0)


CASES = {
    "flat_with_tail": (lambda x: x.sigmoid() + x[0], (301, 197)),
    "register_tiles": (lambda x: x.t().contiguous(), (520, 264)),
    "boxes": (lambda x: x.t().contiguous(), (3333, 2571)),
    "crossed_rows": (lambda x: x.softmax(1).t().contiguous(), (9001, 96)),
    "crossed_chunks": (lambda x: (x.float() * x.t()).sum(1), (2050, 2050)),
    "columns_in_turns": (lambda x: x.float().sum(0), (200000, 13)),
    "turns_joined_twice": (lambda x: x.float().var(0), (1500000, 35)),
    "short_scans": (lambda x: x.float().cumsum(1), (400001, 7)),
    "narrow_tiles": (lambda x: x.t().contiguous(), (4096, 3)),
    "spans": (lambda x: x.softmax(1), (1001, 49)),
    "records": (lambda x: torch.stack([x[:, k] * x[:, k - 1] for k in range(7)], 1), (300001, 7)),
    "parts": (lambda x: torch.cat([x.float().tanh(), x.float().erf(), x.float().exp()], 1), (9001, 136)),
    "pieces": (lambda x: normalize(x.float(), [1, 3]), (7, 1033, 32, 10)),
    "warp_rows": (lambda x: x.softmax(1), (301, 768)),
    "peeled_rows": (lambda x: x.softmax(1), (301, 1025)),
    "block_rows": (lambda x: F.layer_norm(x, [12288]), (5, 12288)),
    "shared_rows": (lambda x: x.softmax(1), (3, 50257)),
    "cluster_rows": (lambda x: x.softmax(1), (3, 131072)),
    "large_cluster_rows": (lambda x: F.layer_norm(x, [400001]), (2, 400001)),
    "split_rows": (lambda x: x.softmax(1), (1, 1000003)),
    "positions": (lambda x: (x.argmax(1), x.argmin(0)), (70, 40001)),
    "columns": (lambda x: x.softmax(0), (100, 4096)),
    "split_columns": (lambda x: normalize(x.float(), [0]), (9001, 256)),
    "held_columns": (lambda x: x.softmax(1), (9, 3001, 136)),
    "held_columns_in_narrow_strips": (lambda x: normalize(x.float(), [1]), (2, 7001, 520)),
    "column_sums_in_rows": (lambda x: norm_backward(x.float()), (3301, 2048)),
    "scans": (lambda x: (x.float().cumsum(1), x.float().cumsum(0)), (700, 301)),
    "scans_by_teams": (lambda x: x.float().cumsum(1).tanh().cumsum(1), (9, 1001, 88)),
    "split_scan": (lambda x: x.float().cumsum(1), (2, 70001)),
    "scans_between_reductions": (lambda x: x.float().softmax(1).cumsum(1).log_softmax(1), (3001, 1500)),
    "split_by_lines": (lambda x: (x.float() * x[:, :, :1]).sum((0, 2)), (300, 5, 1027)),
    "vector_atomics": (lambda x: x[:9].float().index_add(0, x[:, 0].abs().long(), x.float()), (5000, 136)),
    "gather": (lambda x: x[torch.arange(90, device=x.device).square() % 50], (50, 136)),
    "scatter": (lambda x: x[:9].float().index_add(0, torch.arange(50, device=x.device) % 9, x.float()), (50, 136)),
    "tiles": (lambda x: x[:3] @ x.t(), (5003, 2056)),
    "tall_tiles": (lambda x: x[:16] @ x.t(), (9000, 1000)),
    "tiles_across_memory": (lambda x: x[:, :5].t() @ x, (777, 8200)),
    "staged_tiles": (lambda x: x[:2].softmax(1) @ x.t(), (300, 3001)),
    "split_tiles": (lambda x: x[:2] @ x.t(), (40, 70000)),
    "product_in_registers": (lambda x: x[:7].float() @ x.float().t(), (1001, 2000)),
    "packed": (lambda x: torch._foreach_neg(x.split([1, 7, 300, 92])), (400, 37)),
}


@pytest.mark.parametrize("name", CASES)
def test_scheduler(name):
    fn, shape = CASES[name]
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    results = [primfuse.make_traced(fn)(x, executor="strict"), fn(x), fn(x.double())]
    assert primfuse.stats().kernels_launched > 0
    leaves = [[result] if isinstance(result, torch.Tensor) else result for result in results]
    for got, want, wide in zip(*leaves, strict=True):
        assert_same(got, want, wide)


def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.uint8, device="cuda")
    x[-1, -3] = 7
    shifted, position, columns = primfuse.make_traced(lambda x: (x + 1, x.argmax(), x.amax(0)))(x, executor="strict")
    assert torch.equal(shifted, x + 1)
    assert position.item() == x.numel() - 3
    assert torch.equal(columns, x[-1])
