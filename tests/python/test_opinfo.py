"""PyTorch's operator database against eager: results, gradients, and TorchScript traces.

By default a seeded slice runs. `PRIMFUSE_OPINFO=all` runs every op in every dtype on all its samples, and
`PRIMFUSE_OPINFO=3` does so on three samples each; `-k` picks from those, as in `-k "cuda and bfloat16"`.
"""

import contextlib
import itertools
import os
import random
import re
import traceback
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import primfuse
from harness import PLACES, Place, assert_same, relocate
from opinfo_exceptions import EXCEPTIONS
from primfuse import _executors, _torch

SCOPE = os.environ.get("PRIMFUSE_OPINFO", "")
QUICK_CASES, QUICK_SAMPLES = 240, 2
LARGEST_SIMULATED = 5000
# Distances from eager, where there is no wider answer to measure both against, or an exception says not to.
FLOAT64, LOOSE = 1e-11, 1e-5


@dataclass(frozen=True)
class Case:
    op: object
    dtype: torch.dtype
    mode: str
    place: Place

    def __str__(self):
        return f"{self.op.full_name}-{str(self.dtype).removeprefix('torch.')}-{self.mode}-{self.place.name}"

    def excused(self, check, detail=""):
        return any(rule.covers(check, str(self), detail) for rule in EXCEPTIONS)


def all_cases():
    for op, dtype, place in itertools.product(op_db, _torch.DTYPES.values(), PLACES):
        if dtype not in op.supported_dtypes(place.device):
            continue
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(place.device)
        modes = ["forward"] + ["gradient"] * differentiable + ["torchscript"] * (place.name != "simulator")
        yield from (case for mode in modes if not (case := Case(op, dtype, mode, place)).excused("all"))


def chosen_cases():
    cases = list(all_cases())
    return cases if SCOPE else random.Random(0).sample(cases, QUICK_CASES)


def samples(case):
    """Samples of each kind in turn: ordinary, non-contiguous, and from the larger reference set."""
    arguments = case.place.device, case.dtype, case.mode == "gradient"
    ordinary = list(case.op.sample_inputs(*arguments))
    random.Random(str(case)).shuffle(ordinary)
    dense = [s for s in reversed(ordinary) if all(t.layout == torch.strided for t in tensors((s.input, s.args)))]
    count, reference = None if SCOPE == "all" else int(SCOPE or QUICK_SAMPLES), []
    if case.op.reference_inputs_func and (count is None or count > 2):
        # Some reference sets fail part of the way, by asking for the gradient of an integer.
        with contextlib.suppress(ValueError):
            reference.extend(case.op.reference_inputs(*arguments))
    random.Random(str(case)).shuffle(reference)
    mixed = itertools.zip_longest(ordinary, (sample.noncontiguous() for sample in dense), reference)
    usable = (sample for kinds in mixed for sample in kinds if sample is not None)
    if case.place.name == "simulator":
        usable = (s for s in usable if sum(t.numel() for t in tensors((s.input, s.args))) <= LARGEST_SIMULATED)
    return itertools.islice(usable, count)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def on_tensors(case, sample):
    """The op as a function of the sample's tensors, and those."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def function(*given):
        supply = iter(given)
        args, kwargs = tree_unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves], structure)
        return tuple(tensors(case.op.op(*args, **kwargs)))

    return function, tensors(leaves)


def observe(function, inputs, case, widen=False):
    """The results, their gradients if the inputs ask for any, and the inputs after the call."""
    inputs = relocate(inputs, case.place.device, widen) if all(map(_torch.is_addressable, inputs)) else inputs
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    gradients = []
    if differentiable := [result for result in results if result.requires_grad]:
        seeds = [
            torch.arange(r.numel(), device=r.device).cos().bfloat16().to(r.dtype).view(r.shape) for r in differentiable
        ]
        wanted = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(differentiable, wanted, seeds, allow_unused=True, materialize_grads=True)
    return results, [gradient.contiguous() for gradient in gradients], inputs


def in_float64(function, inputs, case):
    """Eager's answer at full precision, if it has one."""
    torch.set_default_dtype(torch.float64)
    try:
        return observe(function, inputs, case, widen=True)
    except (RuntimeError, TypeError):
        return None
    finally:
        torch.set_default_dtype(torch.float32)


def prepare(function, inputs, case):
    """What runs the function in primfuse, and what runs the same trace in PyTorch."""
    if case.mode == "torchscript":
        trace = torch.jit.trace(function, tuple(relocate(inputs, case.place.device)), check_trace=False)
        return lambda *given: primfuse.Kernel(trace.graph, given).run(given), trace
    traced = primfuse.make_traced(function)
    return traced, lambda *given: traced(*given, executor="aten")


def compare(case, actual, expected, wide):
    for position, (got, want) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if not _torch.is_addressable(want):
            torch.testing.assert_close(got, want, equal_nan=True)
            continue
        if case.excused("strides"):
            got, want = got.contiguous(), want.contiguous()
        if case.excused("zero signs") or position >= len(expected[0]):
            got, want = (x + 0 if x.is_floating_point() else x for x in (got, want))
        if case.excused("overflow"):
            want = want.where(~want.isnan(), tree_leaves(wide)[position].to(want.dtype))
        tolerance = LOOSE if case.excused("accuracy") else FLOAT64 if want.dtype == torch.float64 else None
        if tolerance is None:
            assert_same(got, want, tree_leaves(wide)[position])
        else:
            assert_same(got, want, wide=got.detach())  # All but the finite values.
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_sample(case, sample):
    """Returns whether the sample tested anything: not if PyTorch cannot trace it, with no compiler involved."""
    function, inputs = on_tensors(case, sample)
    try:
        expected = observe(function, inputs, case)
        compiled, uncompiled = prepare(function, inputs, case)
    except Exception:
        return False
    wide = in_float64(function, inputs, case) or expected
    try:
        primfuse.reset_stats()
        actual = observe(compiled, inputs, case)
        counts = primfuse.stats()
        compare(case, actual, expected, wide)
    except Exception as failure:
        try:
            torch.testing.assert_close(observe(uncompiled, inputs, case), expected, equal_nan=True)
        except Exception:
            return False
        if isinstance(failure, primfuse.UnsupportedError) and case.excused("refusal", str(failure)):
            return False
        raise AssertionError(
            f"{str(failure) or traceback.extract_tb(failure.__traceback__)[-1].line}\non {sample.summary()}"
        ) from failure

    left = [name for name in counts.fallback_ops if not case.excused("fallback", name)]
    assert not left, f"{left} ran in PyTorch on {sample.summary()}"
    computed = [x for x in actual[0] if x.numel() and not aliased(x, actual[2])]
    assert counts.kernels_launched or counts.fallback_ops or not computed, "no generated code ran"
    sharing = [[aliased(x, given) for x in results if x.numel()] for results, _, given in (actual, expected)]
    assert sharing[0] == sharing[1] or case.excused("aliasing"), "results share storage with inputs differently"
    return True


def aliased(tensor, inputs):
    return _torch.storage_id(tensor) in map(_torch.storage_id, inputs)


@pytest.mark.parametrize("case", chosen_cases(), ids=str)
def test_op(case, monkeypatch):
    if case.place.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if case.place.name == "simulator":
        monkeypatch.setitem(_executors._ENGINES, "fused", "simulator")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tested = [check_sample(case, sample) for sample in samples(case)]
    if not any(tested):
        # PyTorch traces these, so a skip would hide a fault of the suite itself.
        assert case.op.name not in ("add", "exp", "sum") or case.mode != "forward"
        pytest.skip("PyTorch cannot trace it")


def test_every_exception_names_some_case():
    names = [f"{op.full_name}-" for op in op_db]
    assert [rule for rule in EXCEPTIONS if not any(re.match(f"({rule.ops})-", name) for name in names)] == []
