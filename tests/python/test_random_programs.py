"""Seeded random programs must give eager's results: in the interpreter, as CPU code, in the simulator and on a GPU.

`PRIMFUSE_SEEDS=1000..5000 pytest tests/python/test_random_programs.py -k cuda` searches other seeds.
"""

import os
import sys

import pytest
import torch

import primfuse
from harness import PLACES, Place, relocate
from primfuse import _primfuse
from primfuse._options import Settings

SEEDS = range(*map(int, os.environ.get("PRIMFUSE_SEEDS", "100..160").split("..")))
INTERPRETER = Place("interpreter", "cpu")
TOOL_DEVICES = {"interpreter": "reference", "simulator": "sim"}


class EagerRefusesError(Exception):
    """primfuse accepts a few calls that eager does not, such as some ops on `bool`."""


def load(program, engine, device):
    """A function from inputs to `program`'s results and then its inputs, on the CPU."""
    loaded = _primfuse.Program.from_text(program.text(cuda=device == "cuda"), Settings(engine))

    def run(pristine):
        inputs = relocate(pristine, device)
        return relocate([*loaded.run(list(inputs)), *inputs], "cpu")

    return run


def find_problem(program, place):
    engine = place.name if place.name in TOOL_DEVICES else "native"
    compiled, eager = load(program, engine, place.device), load(program, "pytorch", "cpu")
    for number, trial in enumerate(program.trials()[: 1 if place == INTERPRETER else None]):
        inputs = trial.inputs()
        try:
            # An index out of range is an exception on the CPU, and would end the process on a GPU.
            expected_on_cpu = eager(inputs)
            expected = load(program, "pytorch", "cuda")(inputs) if place.device == "cuda" else expected_on_cpu
        except (RuntimeError, IndexError) as refusal:
            if number == 0:
                raise EagerRefusesError(refusal) from refusal
            continue
        try:
            actual = compiled(inputs)
        except primfuse.Error as error:
            return f"{place.name} fails: {error}"
        difference = trial.difference(actual, expected)
        # On a GPU eager accumulates some 16-bit scans and scatters in 16 bits. Being more accurate is right.
        if difference and ("not within" not in difference or trial.difference(actual, expected_on_cpu)):
            return f"{place.name} differs from eager: {difference}"
    return None


def report(program, place):
    """The smallest program that fails as `program` does, as a lit test."""

    def fails(candidate):
        try:
            return find_problem(candidate, place) is not None
        except EagerRefusesError:
            return False

    smallest = program.shrink(fails)
    problem = find_problem(smallest, place) or "it fails only now and then"
    return smallest.lit_test(TOOL_DEVICES.get(place.name, place.name), problem)


@pytest.mark.parametrize("place", [INTERPRETER, *PLACES], ids=lambda place: place.name)
def test_programs_give_eagers_results(place):
    failed, refused = [], []
    for seed in SEEDS:
        program = _primfuse.RandomProgram(seed)
        try:
            if find_problem(program, place):
                failed.append(seed)
                print(report(program, place), flush=True)
        except EagerRefusesError as refusal:
            refused.append(seed)
            print(f"// eager refuses seed {seed}: {str(refusal).splitlines()[0]}")
    print(f"// {place.name}: {len(SEEDS) - len(refused)} programs compared, {len(failed)} failed")
    assert not failed, "the failures are printed as lit tests"
    assert len(refused) <= 1 + len(SEEDS) // 20
    assert place == INTERPRETER or primfuse.stats().kernels_launched >= len(SEEDS) // 2


def test_a_report_is_a_command_that_runs(tmp_path, monkeypatch, capfd):
    smallest = _primfuse.RandomProgram(3).shrink(lambda candidate: "aten." in candidate.text(cuda=False))
    path, test = tmp_path / "shrunk.mlir", smallest.lit_test("sim", "no problem")
    assert test.count("aten.") == 1
    path.write_text(test)
    command = next(line for line in test.splitlines() if line.startswith("// RUN: ")).split()[2:]
    monkeypatch.setattr(sys, "argv", [str(path) if word == "%s" else word for word in command])
    assert _primfuse.run_main() == 0
    assert "check: passed" in capfd.readouterr().out


def test_a_call_without_an_overload_reaches_the_tensor_op():
    text = "func @main(%x: tensor<1xf32>) {\n %0 = aten.add(%x, %x)\n return %0\n}"
    [doubled] = _primfuse.Program.from_text(text, Settings("pytorch")).run([torch.ones(1)])
    assert torch.equal(doubled, torch.full([1], 2.0))


def test_an_expanded_input_that_is_empty_at_some_sizes_is_not_read():
    text = """func @main[n = 3 from 0](%x: tensor<(n)xf32, strides [0]>) {
      %0 = aten.sum(%x)
      return %0
    }"""
    program = _primfuse.Program.from_text(text, Settings())
    for length in (3, 0):
        assert program.run([torch.empty_strided([length], [0]).fill_(2)]) == [2 * length]
