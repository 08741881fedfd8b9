"""PyTorch's operator database against eager: results, gradients, updates, TorchScript traces and refused dtypes.

By default a seeded slice runs. `PRIMFUSE_OPINFO=all` runs every op in every dtype on all its samples, and
`PRIMFUSE_OPINFO=3` does so on three samples each; `-k` picks from those, as in `-k "cuda and bfloat16"`.
`PRIMFUSE_SHARD=2/16` runs the third sixteenth of the cases.
"""

import functools
import itertools
import os
import random
import re
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from functorch.compile import aot_function, nop
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # PyTorch 2.16 no longer offers it as torch.jit.trace.
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import primfuse
from harness import PLACES, Place, assert_same, relocate, seed_for
from opinfo_exceptions import EXCEPTIONS, is_excused
from opinfo_samples import calls, describe, in_dtype, tensors
from primfuse._capture import executors
from primfuse._torch.spelling import DTYPES
from primfuse._torch.tensors import is_addressable, storage_id

SCOPE = os.environ.get("PRIMFUSE_OPINFO", "")
SHARD, SHARDS = map(int, os.environ.get("PRIMFUSE_SHARD", "0/1").split("/"))
QUICK_CASES, QUICK_COMPLEX_CASES, QUICK_SAMPLES = 320, 60, 3
# The database says little about the 8-bit floats and the wide unsigned integers, which test_float8.py covers.
GENERAL_DTYPES = [dtype for name, dtype in DTYPES.items() if not re.match(r"f8|u\d\d|c", name)]
COMPLEX_DTYPES = [torch.complex64, torch.complex128]
UPDATED_SAMPLES = 12
LARGEST_SIMULATED = 5000
LONGEST_UNSTABLE_SORT = 32
TRACES = ("forward", "gradient", "torchscript", "update")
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
        return is_excused(check, str(self), detail)


def all_cases(dtypes):
    for op, dtype, place in itertools.product(op_db, dtypes, PLACES):
        is_supported, is_real = dtype in op.supported_dtypes(place.device), place.name != "simulator"
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(place.device)
        modes = ["forward"] + ["gradient"] * differentiable + ["torchscript"] * is_real
        modes = (modes + ["update"] * bool(op.inplace_variant)) * is_supported + ["refusal"] * is_real
        yield from (case for mode in modes if not (case := Case(op, dtype, mode, place)).excused("all"))


def chosen_cases():
    chosen = []
    for dtypes, quick in ((GENERAL_DTYPES, QUICK_CASES), (COMPLEX_DTYPES, QUICK_COMPLEX_CASES)):
        cases = list(all_cases(dtypes))
        random.Random(0).shuffle(cases)
        chosen += cases[: None if SCOPE else quick]
    return chosen[SHARD::SHARDS]


def samples(case):
    if case.mode == "refusal":
        return in_dtype(case.op, case.place.device, case.dtype, str(case))
    count = None if SCOPE == "all" else int(SCOPE or QUICK_SAMPLES)
    if case.mode == "update":  # The same refs do the work as in "forward", so it is for the layouts.
        count = min(count or UPDATED_SAMPLES, UPDATED_SAMPLES)
    usable = calls(case.op, case.place.device, case.dtype, case.mode == "gradient", str(case), (count or 4) > 3)
    if case.place.name == "simulator":
        usable = (call for call in usable if sum(x.numel() for x in tensors(call)) <= LARGEST_SIMULATED)
    return itertools.islice(usable, count)


def on_tensors(case, sample):
    """The op as a function of the sample's tensors, and those."""
    leaves, structure = tree_flatten(sample)

    def function(*given):
        supply = iter(given)
        args, kwargs = tree_unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves], structure)
        if case.mode == "update":
            return (case.op.inplace_variant(args[0].clone(), *args[1:], **kwargs),)
        return tuple(tensors(case.op.op(*args, **kwargs)))

    return function, tensors(leaves)


def observe(function, inputs, case, widen=False):
    """The results, their gradients if the inputs ask for any, and the inputs after the call."""
    inputs = relocate(inputs, case.place.device, widen) if all(map(is_addressable, inputs)) else inputs
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    gradients = []
    if differentiable := [result for result in results if result.requires_grad]:
        seeds = [seed_for(result) for result in differentiable]
        wanted = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(differentiable, wanted, seeds, allow_unused=True, materialize_grads=True)
    return results, list(gradients), inputs


def in_float64(function, inputs, case):
    """Eager's answer at full precision, if it has one."""
    torch.set_default_dtype(torch.float64)
    try:
        return observe(function, inputs, case, widen=True)
    except (RuntimeError, TypeError):
        return None
    finally:
        torch.set_default_dtype(torch.float32)


def compiled(function, inputs, case):
    """What runs the function in primfuse, and what traces and runs it with PyTorch alone."""
    if case.mode == "torchscript":
        script = trace(function, tuple(relocate(inputs, case.place.device)), check_trace=False)
        return lambda *given: primfuse.Kernel(script.graph, given).run(given), script
    if case.mode in ("gradient", "update"):
        return primfuse.make_traced(function), aot_function(function, nop)
    alone = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
    return primfuse.make_traced(function), lambda *given: alone(*given)(*given)


def fails(action):
    try:
        action()
    except Exception:
        return True
    return False


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True)


def compare(case, actual, expected, wide):
    for position, (got, want) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if not is_addressable(want):
            torch.testing.assert_close(got, want, equal_nan=True)
            continue
        is_gradient = len(expected[0]) <= position < len(expected[0]) + len(expected[1])
        if case.excused("strides") or (is_gradient and case.excused("gradient strides")):
            got, want = got.contiguous(), want.contiguous()
        truth = tree_leaves(wide)[position]
        if want.is_complex():
            assert (got.dtype, got.is_conj()) == (want.dtype, False)
            got, want, truth = (torch.view_as_real(x.resolve_conj()) for x in (got, want, truth))
        if case.excused("zero signs") or position >= len(expected[0]):
            got, want = (x + 0 if x.is_floating_point() else x for x in (got, want))
        if case.excused("infinities") and want.is_floating_point():
            are_finite = got.isfinite() & want.isfinite()
            got, want = got.masked_fill(~are_finite, torch.nan), want.masked_fill(~are_finite, torch.nan)
        if case.excused("overflow"):
            want = want.where(~want.isnan(), truth.to(want.dtype))
        if want.dtype == torch.float64:
            assert_near(got, want, LOOSE if case.excused("accuracy") else FLOAT64)
        # An excuse is for what misses the contract. Being nearer to the truth than eager needs none.
        elif case.excused("accuracy") and fails(functools.partial(assert_same, got, want, truth)):
            assert_near(got, want, LOOSE)
        else:
            assert_same(got, want, truth)


def assert_near(got, want, tolerance):
    assert_same(got, want, wide=got.detach())  # All but the finite values.
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def sorts_unstably(case, sample):
    """Whether eager's sort on a GPU may exchange equal elements."""
    (x, *rest), kwargs = sample
    dim = 0 if case.op.name == "msort" else kwargs.get("dim", rest[0] if rest else -1)
    return not kwargs.get("stable") and x.dim() > 0 and x.shape[dim] <= LONGEST_UNSTABLE_SORT


def check_sample(case, sample):
    """Returns whether the sample tested anything: not if PyTorch fails on it, with no part of primfuse involved."""
    function, inputs = on_tensors(case, sample)
    if case.mode == "update" and not isinstance(sample[0][0], torch.Tensor):
        return False
    if not inputs and case.excused("numbers alone"):
        return False
    if case.excused("non-finite inputs") and not all(x.isfinite().all() for x in inputs):
        return False
    if case.excused("zero divisors") and not inputs[0 if case.op.name == "__rmod__" else -1].all():
        return False
    needs_distinct = case.excused("ties") or (case.excused("ties in short rows") and sorts_unstably(case, sample))
    if needs_distinct and inputs[0].nan_to_num().unique().numel() < inputs[0].numel():
        return False
    try:
        expected = observe(function, inputs, case)
        if not expected[0]:  # It gives no tensor.
            return False
        in_primfuse, alone = compiled(function, inputs, case)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        return False
    wide = in_float64(function, inputs, case) or expected
    primfuse.reset_stats()
    try:
        actual = observe(in_primfuse, inputs, case)
    except Exception as failure:
        is_expected = isinstance(failure, primfuse.UnsupportedError) and case.excused("support", str(failure))
        if is_expected or fails(lambda: observe(alone, inputs, case)):
            return False
        raise
    counts = primfuse.stats()
    try:
        compare(case, actual, expected, wide)
    except AssertionError:
        # A trace of TorchScript is the user's own program. The faults of any other trace reach our users.
        if case.mode == "torchscript" and fails(lambda: assert_equal(observe(alone, inputs, case), expected)):
            return False
        raise

    left = [name for name in counts.fallback_ops if not case.excused("fallback", name)]
    assert not left, f"{left} ran in PyTorch"
    computed = [x for x in actual[0] if x.numel() and not aliased(x, actual[2])]
    assert counts.kernels_launched or counts.fallback_ops or not computed, "no generated code ran"
    assert sharing(actual) == sharing(expected) or case.excused("aliasing"), "results share storage differently"
    return True


def check_refusal(case, sample):
    """Returns whether eager refuses the sample."""
    function, inputs = on_tensors(case, sample)
    if not fails(lambda: observe(function, inputs, case)):
        return False
    assert fails(lambda: observe(primfuse.make_traced(function), inputs, case)), "eager refuses these dtypes"
    return True


def aliased(tensor, others):
    return storage_id(tensor) in map(storage_id, others)


def sharing(observed):
    """For each result, whether it shares storage with an input, and with an earlier result."""
    results, _, inputs = observed
    return [(aliased(x, inputs), aliased(x, results[:at])) for at, x in enumerate(results) if x.numel()]


@pytest.mark.parametrize("case", chosen_cases(), ids=str)
def test_op(case, monkeypatch):
    if case.place.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if case.place.name == "simulator":
        monkeypatch.setitem(executors._ENGINES, "fused", "simulator")
    tested = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in samples(case):
            try:
                tested += (check_refusal if case.mode == "refusal" else check_sample)(case, sample)
            except Exception as failure:
                problem = str(failure) or traceback.extract_tb(failure.__traceback__)[-1].line
                raise AssertionError(f"{problem}\non {describe(sample)}") from failure
    if not tested:
        pytest.skip("eager refuses none" if case.mode == "refusal" else "PyTorch alone fails on every sample")


@pytest.mark.parametrize(("mode", "dtype"), [*((mode, torch.float32) for mode in TRACES), ("refusal", torch.bool)])
def test_no_mode_skips_what_pytorch_can_do(mode, dtype):
    case = Case(next(op for op in op_db if op.full_name == "sub"), dtype, mode, PLACES[0])
    check = check_refusal if mode == "refusal" else check_sample
    assert any(check(case, sample) for sample in samples(case))


def test_every_exception_stands_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text().lower()
    assert [rule.reason for rule in EXCEPTIONS if rule.reason.lower() not in manual] == []


def test_every_exception_names_some_case():
    names = [f"{op.full_name}-" for op in op_db]
    assert [rule for rule in EXCEPTIONS if not any(re.match(f"({rule.ops})-", name) for name in names)] == []
