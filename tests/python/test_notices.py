"""The warning for a body of code or a costly op that is left to PyTorch."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import primfuse

LARGE = (300, 300)


def notices(fn, *args, **settings):
    """What two compilations, each called twice, warn of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", primfuse.FallbackWarning)
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(fn, backend="primfuse", fullgraph=True, **settings)
            compiled(*args), compiled(*args)
    assert primfuse.stats().kernels_launched and primfuse.stats().fallback_ops
    return [str(own.message) for own in caught if own.category is primfuse.FallbackWarning]


def place_of(fn, below=0):
    return f"{__file__}:{fn.__code__.co_firstlineno + below}"


@pytest.mark.parametrize(
    ("fn", "name", "reason"),
    [
        (lambda x: torch.igamma(x, x).igamma(x) + 1, "aten.igamma", "it has no ref"),
        (lambda x: x[x > 0.5] + 1, "aten.index.Tensor", "the size of its result depends on data"),
        (
            lambda x: x.half().histc(4, 0, 1),
            "aten.histc",
            "its ref takes floats of 32 or 64 bits, and at least one bin",
        ),
    ],
)
def test_a_costly_op_is_named_once(fn, name, reason):
    assert notices(fn, torch.rand(LARGE)) == [f"primfuse left {name} at {place_of(fn)} to PyTorch: {reason}"]


def test_a_body_is_named_at_any_size():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.as_strided((2,), (1,), 1) + 1, lambda x: x[:2] * 2, (x,))

    reason = "it calls as_strided, which depends on where its operands lie"
    assert notices(fn, torch.rand(4)) == [f"primfuse left the body of cond at {place_of(fn, 1)} to PyTorch: {reason}"]


def test_an_op_inside_a_body_is_named():
    def branch(x):
        return torch.igammac(x, x)

    [notice] = notices(lambda x: torch.cond(x.sum() > 0, branch, torch.sin, (x,)), torch.rand(LARGE))
    assert f"aten.igammac at {place_of(branch, 1)}" in notice


def test_library_calls_and_small_ops_are_not():
    def fn(x):
        image = F.conv2d(x[None, None], x[:3, :3].expand(2, 1, 3, 3))
        return F.scaled_dot_product_attention(image, image, image), (x @ x).relu(), torch.igamma(x[0] + 1, x[1] + 1)

    assert notices(fn, torch.rand(LARGE)) == []


def test_random_ops_that_were_asked_of_pytorch_are_not():
    assert notices(lambda x: F.dropout(x) + 1, torch.rand(LARGE), options={"eager_random": True}) == []
