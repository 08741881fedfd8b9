"""`check`: compiles a function, holds it to the numerics contract against eager, and asserts what ran."""

import functools
import inspect
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import primfuse


@dataclass(frozen=True)
class Place:
    name: str
    device: str

    def compile(self, fn, **settings):
        options = {"simulate": self.name == "simulator"}
        return torch.compile(fn, backend=primfuse.backend, options=options, **{"fullgraph": True, **settings})


PLACES = [Place("cpu", "cpu"), Place("simulator", "cpu"), Place("cuda", "cuda")]
# What reads and checks sizes that depend on data, on the host.
BOOKKEEPING = {"eq", "ge", "le", "sym_sum", "aten._assert_scalar", "aten._local_scalar_dense"}
BOOKKEEPING |= {"aten.sym_size.int", "aten.sym_storage_offset"}


def check(place, fn, *args, launches=None, left=(), ignored=(), exact=False, compiled=None):
    """Runs `fn` on copies of `args`, with a backward pass if any requires a gradient.

    `launches` is how many kernels a call launches, or a range of counts; by default, at least one. `left` names every
    op that PyTorch runs, but for those `ignored`. With `exact`, floats must equal eager's. `compiled` stands in for a
    fresh compilation.
    """
    compiled = compiled or place.compile(fn)
    expected, expected_sharing = observe(fn, relocate(args, place.device))
    wide = None if exact else observe(fn, relocate(args, place.device, widen=True))[0]
    for _call in ("compiling", "cached"):
        primfuse.reset_stats()
        actual, sharing = observe(compiled, relocate(args, place.device))
        counts = primfuse.stats()
        assert sharing == expected_sharing, "results share storage with inputs differently"
        assert len(actual) == len(expected)
        for position, (got, want) in enumerate(zip(actual, expected, strict=True)):
            assert_same(got, want, None if exact else wide[position])
        assert set(counts.fallback_ops) - set(ignored) == set(left), counts
        allowed = range(1, 1 << 30) if launches is None else [launches] if isinstance(launches, int) else launches
        assert counts.kernels_launched in allowed, counts
    assert counts.kernels_compiled == 0


def check_scenario(scenario, *args, generated=True, raises=None):
    """Runs `scenario(compile, *args)` in eager and compiled, and compares what it returns, strides included.

    With `raises`, a pattern, both must fail instead. `generated` says whether generated code runs.
    """

    def run(compile):
        torch.manual_seed(0)
        if raises is None:
            return tree_leaves(scenario(compile, *args))
        with pytest.raises((RuntimeError, IndexError), match=raises):
            scenario(compile, *args)
        return []

    expected = run(lambda fn, **_: fn)
    primfuse.reset_stats()
    actual = run(functools.partial(torch.compile, backend="primfuse"))
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(got, want, equal_nan=True)
            assert significant_strides(got) == significant_strides(want) or not want.numel()
            assert got.requires_grad == want.requires_grad
        else:
            assert got == want
    assert generated is None or (primfuse.stats().kernels_launched > 0) == generated, primfuse.stats()


def scenario(function=None, **expectations):
    """Makes a test of a function that takes `compile`, and then fixtures and parameters. See `check_scenario`."""
    if function is None:
        return functools.partial(scenario, **expectations)
    parameters = list(inspect.signature(function).parameters.values())[1:]

    def test(**given):
        check_scenario(function, *(given[parameter.name] for parameter in parameters), **expectations)

    test.__signature__ = inspect.Signature(parameters)
    return test


def channels_last(*shape, **options):
    memory_format = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.randn(shape, **options).contiguous(memory_format=memory_format)


def observe(fn, args):
    """The results, the gradients and the inputs after a call; and which input each result shares storage with."""
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    results = tree_leaves(fn(*args))
    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    dense = [r for r in results if isinstance(r, torch.Tensor) and r.layout == torch.strided and r.numel()]
    sharing = [[storage == result.untyped_storage().data_ptr() for storage in storages] for result in dense]
    gradients = []
    if differentiable := [result for result in dense if result.requires_grad]:
        seeds = [seed_for(result) for result in differentiable]
        gradients = torch.autograd.grad(differentiable, [tensor for tensor in inputs if tensor.requires_grad], seeds)
    return [*results, *gradients, *inputs], sharing


def seed_for(result):
    """A gradient for `result`, laid out as it is, with values that every float dtype holds exactly."""
    values = torch.arange(result.numel(), device=result.device).cos().bfloat16().view(result.shape)
    values = torch.complex(values.float(), 1 - values.float()) if result.is_complex() else values
    return torch.empty_like(result).copy_(values)


def relocate(args, device, widen=False):
    """Copies on `device`, in float64 if `widen`, with the same strides, offsets and aliasing."""
    storages = {}

    def copy(tensor):
        key = tensor.untyped_storage()._cdata
        if key not in storages:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            wide = torch.complex128 if whole.is_complex() else torch.float64 if whole.is_floating_point() else None
            storages[key] = whole.to(device, wide if widen else None, copy=True)
        view = torch.empty(0, dtype=storages[key].dtype, device=device)
        view.set_(storages[key].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return view.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, args)


def assert_same(got, want, wide=None):
    """Everything equals eager's `want`; but given `wide`, finite floats need only be about as near to it."""
    if not isinstance(want, torch.Tensor):
        assert got == want
        return
    got, want = got.detach(), want.detach()
    assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device), f"{got!r} for {want!r}"
    same_strides = not want.numel() or significant_strides(got) == significant_strides(want)
    assert same_strides, f"the strides are {got.stride()}, not {want.stride()}"
    got, want, wide = got.cpu(), want.cpu(), None if wide is None else wide.cpu()
    if want.is_complex():
        got, want, wide = (x if x is None else torch.view_as_real(x.resolve_conj()) for x in (got, want, wide))
    if want.is_floating_point() and want.itemsize == 1:  # Eager can do little else with these.
        got, want, wide = got.float(), want.float(), None
    if want.is_floating_point():
        zeros = (got == 0) & (want == 0)
        assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), "a zero has the wrong sign"
    if wide is not None and want.is_floating_point():
        finite = want.isfinite() & wide.isfinite()
        truth = wide.detach()[finite].double()
        error, eager_error = ((tensor[finite].double() - truth).norm() for tensor in (got, want))
        bound = 2 * eager_error + 4 * torch.finfo(want.dtype).eps * truth.norm()
        assert error <= bound, f"an error of {error:.2e} where eager has {eager_error:.2e}, in {truth.norm():.2e}"
        got, want = got[~finite], want[~finite]
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def significant_strides(tensor):
    return [stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1]


def run_script(source, **environment):
    """Runs Python source in a new process and returns what it printed."""
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout
