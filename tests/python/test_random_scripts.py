"""Seeded scripts must observe the same through `torch.compile` as in eager.

`PRIMFUSE_SEEDS=0..5000 pytest -s tests/python/test_random_scripts.py -k 'eagers and cpu'` searches other seeds.
"""

import os
import warnings

import pytest
import torch

import primfuse
from harness import significant_strides
from primfuse._graphs.effects import Effects
from primfuse._rewrites import attention
from primfuse._running import donation
from random_scripts import generate, play

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "0..40").split("..")))
# Of the largest magnitude in a tensor. The faults sought here are gross; other tests hold the roundings.
TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-9}
CHANGED = "modified by an inplace operation"


class EagerRefusesError(Exception):
    """Eager fails on the script, and not because it changes a tensor that was saved."""


@pytest.fixture(autouse=True)
def _donate_small_tensors(monkeypatch):
    monkeypatch.setattr(donation, "_FEWEST_BYTES", 1)


def record(script, fn, device):
    """What the script observes, and the error that ends it early if there is one."""
    seen = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for label, value in play(script, fn, device):
                is_tensor = isinstance(value, torch.Tensor)
                facts = (
                    (value.dtype, value.shape, significant_strides(value), value.requires_grad) if is_tensor else value
                )
                seen.append((label, facts, value.detach().clone() if is_tensor else None))
    except Exception as failure:
        return seen, failure
    return seen, None


def find_problem(script, device):
    expected, refusal = record(script, script.function(), device)
    changes = any(call.backward == "changed" for call in script.calls)
    if refusal and not (changes and CHANGED in str(refusal)):
        raise EagerRefusesError(refusal)
    torch.compiler.reset()
    actual, failure = record(
        script, torch.compile(script.function(), backend="primfuse", dynamic=script.dynamic), device
    )
    for (label, facts, got), (_, wanted_facts, want) in zip(actual, expected, strict=False):
        if facts != wanted_facts:
            return f"{label} is {facts}, not {wanted_facts}"
        if want is not None:
            bound = TOLERANCE[want.dtype] * (1 + want.nan_to_num(0, 0, 0).abs().max().item())
            if not torch.allclose(got, want, rtol=0, atol=bound, equal_nan=True):
                return f"{label} is off by {(got - want).abs().max().item():.2g}"
    if refusal and len(actual) > len(expected):
        return f"no error, where eager says: {refusal}"
    # A backward graph may recompute from an input that eager does not save.
    if failure and not (changes and CHANGED in str(failure)):
        return f"it fails: {failure}"
    return None


def shrunk(script, device):
    def fails(candidate):
        try:
            return find_problem(candidate, device) is not None
        except EagerRefusesError:
            return False

    while smaller := next(filter(fails, script.smaller()), None):
        script = smaller
    return script


def test_scripts_observe_eagers_results(device):
    failed, refused, generated = [], [], 0
    for seed in SEEDS:
        primfuse.reset_stats()
        try:
            if find_problem(script := generate(seed), device):
                failed.append(seed)
                smallest = shrunk(script, device)
                print(f"\n{smallest}\n# {str(find_problem(smallest, device))[:300]}", flush=True)
        except EagerRefusesError:
            refused.append(seed)
        generated += primfuse.stats().kernels_launched > 0
    print(f"\n# {device}: {len(SEEDS) - len(refused)} scripts compared, {generated} ran kernels, {len(failed)} failed")
    assert not failed, "the failures are printed"
    assert generated >= 0.8 * len(SEEDS)


class TrustsVersionCounters(Effects):
    def keeps_elements(self, node):
        return node.meta["example_value"]._version == 0

    keeps_layout = keeps_elements


# Each puts back a fault, and names what a script needs to meet it.
PLANTED = {
    "donation_by_reference_count": (donation, "_is_ours", lambda _: True, ""),
    "mask_by_version_counter": (attention, "Effects", TrustsVersionCounters, ".data"),
    "mask_by_final_strides": (Effects, "keeps_layout", lambda *_: True, ".t_()"),
    "causal_at_any_scale": (attention, "_allows_causal_form", lambda _: True, "scale=-"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_search_finds_a_planted_fault(fault, monkeypatch):
    owner, name, faulty, needed = PLANTED[fault]

    def fails(script):
        try:
            return find_problem(script, "cpu") is not None
        except EagerRefusesError:
            return False

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, faulty)
        found = next(filter(fails, (script for script in map(generate, range(400)) if needed in script.source)))
    assert not fails(found)
