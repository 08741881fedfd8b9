"""What the tests of saved programs share."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import primfuse
from harness import assert_same


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


@torch.no_grad()
def check(program, eager, *args):
    """Holds `program` to the numerics contract, and asserts that generated code and nothing of PyTorch's ran."""
    wide_args = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    wide = (copy.deepcopy(eager).double() if isinstance(eager, torch.nn.Module) else eager)(*wide_args)
    primfuse.reset_stats()
    results = program(*args)
    counts = primfuse.stats()
    assert counts.kernels_launched > 0
    assert (counts.kernels_compiled, counts.fallback_ops) == (0, {})
    for got, want, truth in zip(*map(tree_leaves, (results, eager(*args), wide)), strict=True):
        assert_same(got, want.contiguous(), truth)
