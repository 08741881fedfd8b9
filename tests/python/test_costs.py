"""The benchmarks' kernels keep to limits on what the simulator counts, and the search for slow programs works."""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import counts
import graphs
import plausible
from workloads import WORKLOADS, Inputs


@dataclasses.dataclass
class Limits:
    instructions: float
    launches: int = 1
    passes: float = 1.03
    """The bytes that all launches need, over those of the tensors that they are given and return."""
    moved: float = 1.1
    requested: float = 2.2
    idle_lanes: float = 0.1
    idle_threads: float = 0.1
    conflicts: float = 0.05


LIMITS = {
    "bias_gelu": Limits(20),
    "swiglu": Limits(17),
    "rope": Limits(22, idle_lanes=0.2),
    "add_transposed": Limits(10),
    "normalize_images": Limits(16),
    "rms_norm_4096": Limits(13),
    # Every row reads the weights, or the mask, which are too large for a multiprocessor's cache.
    "rms_norm_65536": Limits(17, moved=1.55),
    "masked_softmax": Limits(20, moved=1.3),
    "residual_layer_norm": Limits(20),
    "softmax_49": Limits(17, idle_lanes=0.25),
    "softmax_131072": Limits(25),
    "cross_entropy_50257": Limits(11, launches=2),
    "greedy_token": Limits(15, launches=2),
    # Joining the threads of a column has conflicts, once for each block.
    "column_sum": Limits(4, launches=2, conflicts=0.45),
    "batch_norm_nhwc": Limits(11, launches=3, passes=1.55, requested=3.5, conflicts=0.45),
    "mean_square_error": Limits(12, launches=2),
    "batch_norm_nchw": Limits(25),
    "group_norm_silu": Limits(29),
    "swiglu_train": Limits(30, launches=2),
    "rms_norm_train": Limits(28, launches=4),
    "layer_norm_train": Limits(28, launches=4, passes=1.05),
    "cross_entropy_train": Limits(33, launches=3),
    "adamw": Limits(35),
    "gradient_norm": Limits(6, launches=3),
}
THREADS_TO_FILL = 132 * 512


@pytest.mark.parametrize("work", [work for work in WORKLOADS if work.family != "latency"], ids=lambda work: work.name)
def test_a_benchmark_keeps_to_its_limits(work):
    limits = LIMITS[work.name]
    args = graphs.stand_ins(lambda: work.args(Inputs("cuda")), work.backward)
    launches = counts.launches(work.fn, args)
    assert 1 <= len(launches) <= limits.launches

    with torch._subclasses.FakeTensorMode():
        fakes = work.args(Inputs("cuda"))
        read, written = counts.size(fakes), counts.size([work.fn(*fakes), [fakes[at] for at in work.mutates]])
    floor = read + written + (2 * read + written) * work.backward
    assert 0.95 <= sum(launch["bytes"] for launch in launches) / floor <= limits.passes

    # The small launches that finish a reduction cost what any launch does.
    for launch in (launch for launch in launches if launch["bytes"] > floor / 20):
        assert launch["in_flight"] * launch["threads"] >= THREADS_TO_FILL, launch
        for count in ("moved", "requested", "idle_lanes", "idle_threads", "conflicts", "instructions"):
            assert launch[count] <= getattr(limits, count), (count, launch)


def test_the_lines_of_a_strided_gradient_leave_one_kernel():
    def fn(gradient, weight):
        return torch.nn.grad.conv2d_input((2560, 24, 58, 58), weight, gradient * 2, 2, 1, groups=24)

    args = graphs.stand_ins(lambda: (torch.empty(2560, 24, 29, 29).half(), torch.empty(24, 1, 3, 3).half()), False)
    assert len(counts.launches(fn, args)) == 1


def test_generated_programs_repeat_and_run():
    families = set()
    for seed in range(60):
        program = plausible.generate(seed, "cuda")
        assert program == plausible.generate(seed, "cuda")
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(program.script("meta"), scope)
        scope["program"](*(scope[argument.name] for argument in program.arguments))
        families.add(program.steps[0])
    assert len(families) == len(plausible.families.FAMILIES)


def test_a_generated_program_is_counted():
    row = counts.count_seed(4)
    assert row["launches"], row
    assert 0 < row["of_floor"] < 1.05
