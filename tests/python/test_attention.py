"""Attention loses the masks that say nothing new, and keeps all others."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from harness import scenario

LENGTH = 16


def positions(like):
    return torch.arange(like.shape[2], device=like.device)


def changed_later(q, _keep):
    mask = positions(q)[:, None] >= positions(q)
    mask[0].fill_(True)
    return mask


# Each mask, and whether the kernel still gets one.
MASKS = {
    "open": (lambda q, _: (positions(q) >= 0)[:, None].expand(2, 1, LENGTH, LENGTH), False),
    "causal": (lambda q, _: positions(q)[:, None] >= positions(q), False),
    "hidden_queries": (lambda q, keep: keep[:, None].expand(LENGTH, LENGTH), False),
    "first_key_only": (lambda q, _: positions(q)[None] == 0, True),
    "window": (lambda q, _: (positions(q)[:, None] - positions(q)).abs() < 3, True),
    "hidden_keys": (lambda q, keep: keep.expand(LENGTH, LENGTH), True),
    "changed_later": (changed_later, True),
    "random": (lambda q, _: torch.rand(LENGTH, LENGTH, device=q.device) < 2, True),
}


class Attention(TorchDispatchMode):
    """Notes, for each fused attention kernel that runs, whether it has a mask."""

    def __init__(self):
        super().__init__()
        self.masked = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled_dot_product" in op.name() and "backward" not in op.name():
            self.masked.append(sum(isinstance(x, torch.Tensor) for x in (*args, *(kwargs or {}).values())) > 3)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MASKS)
def test_masks(device, name):
    make_mask, is_kept = MASKS[name]

    def attend(x, keep):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, make_mask(q, keep))

    x = torch.randn(2, LENGTH, 3, 4, 8, device=device, requires_grad=True)
    keep, seed = torch.arange(LENGTH, device=device) % 3 == 0, torch.randn(2, 4, LENGTH, 8, device=device)
    compiled = torch.compile(attend, backend="primfuse", fullgraph=True)
    got, want = compiled(x, keep), attend(x, keep)
    torch.testing.assert_close(got, want, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(result, x, seed) for result in (got, want)))
    with Attention() as kernels:
        compiled(x, keep)
    assert kernels.masked == [is_kept]


@torch.compiler.allow_in_graph
def hide_last_keys(mask):
    mask.data[:, 4:] = False


def through_data(mask):
    mask.data[:, 4:] = False


def through_a_detached_view(mask):
    mask.t().detach()[4:].fill_(False)


def through_out(mask):
    torch.eq(torch.arange(6, device=mask.device), 0, out=mask.data[5])


def through_an_operator(mask):
    keys = mask.data
    keys &= torch.arange(6, device=mask.device) < 4


@pytest.mark.parametrize("start", [lambda x: x, torch.tril], ids=["open", "causal"])
@pytest.mark.parametrize(
    "edit", [through_data, through_a_detached_view, through_out, through_an_operator, hide_last_keys]
)
@scenario(generated=None)
def test_an_edited_mask_is_kept(compile, device, start, edit):
    def attend(q):
        source = start(torch.ones(6, 6, dtype=torch.bool, device=device))
        mask = source[None]
        edit(source)
        return F.scaled_dot_product_attention(q, q, q, mask)

    return compile(attend, fullgraph=True)(torch.randn(1, 2, 6, 8, device=device))


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e-60, 0.4])
@scenario(generated=None)
def test_a_causal_mask_with_any_scale(compile, device, scale):
    def attend(q):
        mask = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
        return F.scaled_dot_product_attention(q, q, q, mask, scale=scale)

    return compile(attend)(torch.randn(1, 2, 8, 16, device=device))


@scenario(generated=None)
def test_a_mask_that_is_transposed_after_the_call(compile, device):
    def attend(q, keep):
        mask = keep.expand(6, 6)
        result = F.scaled_dot_product_attention(q, q, q, mask)
        mask.t_()
        return result

    return compile(attend)(torch.randn(1, 2, 6, 8, device=device), torch.arange(6, device=device) % 2 == 0)


@pytest.mark.parametrize("reshape", [lambda x: x.transpose_(1, 2), lambda x: x.squeeze_(0)])
@scenario(generated=None)
def test_a_result_that_is_reshaped_after_the_call(compile, device, reshape):
    def attend(q):
        return reshape(F.scaled_dot_product_attention(q, q, q, torch.ones(6, 6, dtype=torch.bool, device=device)))

    return compile(attend)(torch.randn(1, 2, 6, 8, device=device))
