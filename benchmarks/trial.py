"""Checks and times one generated program, using the device for as short a time as will do."""

import contextlib
import dataclasses
import gc
import os
import time
from collections.abc import Callable

import compare
import torch
from plausible import Program, generate
from workers import Row, Turns
from workloads import Workload

import primfuse

BATCHES = 5
BATCH_SECONDS = {"cuda": 1e-3, "cpu": 5e-3}
SECONDS_FOR_BATCHES = {"cuda": 0.04, "cpu": 0.3}
CYCLES_PER_SECOND = 2e9
LONGEST_SPIN_SECONDS = 4e-3


def best_time(call: Callable[[], object], device: str) -> float:
    """The best of a few short batches: other workers can only slow one down."""
    compare.synchronize(device)
    start = time.perf_counter()
    call()
    issuing = time.perf_counter() - start
    compare.synchronize(device)
    once = time.perf_counter() - start
    calls = min(max(int(BATCH_SECONDS[device] / once), 1), 4)

    def on_host() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    def on_gpu(spin: float = min(1.5 * calls * issuing + 2e-4, 5e-3)) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The calls queue behind a spinning kernel, so that the GPU does not wait for the host.
        torch.cuda._sleep(int(spin * CYCLES_PER_SECOND))
        start.record()
        for _ in range(calls):
            call()
        end.record()
        may_have_waited = start.query() and spin < LONGEST_SPIN_SECONDS
        end.synchronize()
        return on_gpu(4 * spin) if may_have_waited else start.elapsed_time(end) / calls / 1e3

    batches = min(max(int(SECONDS_FOR_BATCHES[device] / once), 2), BATCHES)
    return min((on_gpu if device == "cuda" else on_host)() for _ in range(batches))


def workload(program: Program) -> Workload:
    mutates = () if program.updated_bytes is None else (0,)
    return Workload("program", program.steps[0], program.function(), lambda _: (), program.backward, mutates)


def exact_results(work: Workload, args: tuple) -> list[torch.Tensor]:
    return [t.detach() for t in compare.tensors(compare.bind(work, work.fn, args, wide=True)())]


def is_row_major_result(work: Workload, compiled: Callable, args: tuple) -> bool:
    """Judges by eager's results for row-major copies, since on a GPU it gets some channels-last gradients wrong."""
    copies = tuple(argument.contiguous() for argument in args)
    exact = exact_results(work, copies)
    calls = compare.bind(work, compiled, args), compare.bind(work, work.fn, copies)
    return compare.is_accurate(*(compare.errors(call(), exact) for call in calls))


class Trials:
    """One worker's means of turning a seed into a row."""

    def __init__(self, device: str, jobs: int, rival: str | None, dynamic: bool, turns: Turns) -> None:
        self.device, self.rival, self.dynamic, self.turns = device, rival, dynamic, turns
        if device == "cuda":
            torch.set_num_threads(1)
        elif jobs > 1:
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // jobs, 1))
        # Convolutions in TF32 would let eager's error excuse anything.
        torch.backends.cudnn.allow_tf32 = False
        compare.warm_up(["primfuse"], device)
        gc.freeze()
        self.bandwidth: float | None = None

    def __call__(self, seed: int) -> Row:
        row: Row = {"excused": True}
        try:
            program = generate(seed, self.device)
            row.update(title=program.title(), one_pass=program.one_pass)
            self.measure(program, row)
        except Exception as failure:
            # Only what primfuse alone cannot do counts against it.
            excused = isinstance(failure, torch.OutOfMemoryError) or row["excused"]
            row["skipped" if excused else "failed"] = f"{type(failure).__name__}: {failure}"[:400]
        del row["excused"]
        gc.collect()
        if self.device == "cuda":
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            except RuntimeError:
                row["poisoned"] = True
        return row

    def measure(self, program: Program, row: Row) -> None:
        work, device = workload(program), self.device
        torch.manual_seed(0)
        if device == "cuda":
            self.load_eager_kernels(program, work)
        args = program.inputs(device)
        eager = compare.bind(work, work.fn, args)
        # It may keep a GPU busy for seconds, and so slow all the batches of another worker.
        with self.turns.take():
            eager()
            compare.synchronize(device)
        row["excused"] = False

        # Compiling needs one call, and so a moment of the device, out of turn.
        torch.compiler.reset()
        primfuse.reset_stats()
        compiled = compare.compiled(work.fn, "primfuse", fullgraph=True, dynamic=self.dynamic)
        start = time.perf_counter()
        compare.bind(work, compiled, args)()
        stats = primfuse.stats()
        row.update(first=time.perf_counter() - start, kernels=stats.kernels_launched, fallbacks=stats.fallback_ops)
        row["excused"] = True
        rival = self.compile_rival(work, args)
        # A rival's bad access ends the GPU's context, and shows here.
        compare.synchronize(device)
        row["excused"] = False
        del eager
        if device == "cuda":
            torch.cuda.empty_cache()

        with self.turns.take():
            start = time.perf_counter()
            self.bandwidth = self.bandwidth or self.copy_bandwidth()
            self.judge(program, work, compiled, args, row)
            if rival:
                row["rival"] = best_time(compare.bind(work, rival, args), device)
            row.update(bandwidth=self.bandwidth, turn=time.perf_counter() - start)

    def compile_rival(self, work: Workload, args: tuple) -> Callable | None:
        """None if there is none, or if it fails. Its results are not checked."""
        if self.rival is None:
            return None
        try:
            compiled = compare.compiled(work.fn, self.rival, fullgraph=True, dynamic=self.dynamic)
            compare.bind(work, compiled, args)()
        except RuntimeError:
            return None
        return compiled

    def load_eager_kernels(self, program: Program, work: Workload) -> None:
        """PyTorch loads each kernel at its first use, which is slow. A miniature does that before the turn."""
        arguments = tuple(
            dataclasses.replace(argument, content="indices") if argument.content == "distinct indices" else argument
            for argument in program.arguments
        )
        with contextlib.suppress(RuntimeError):
            args = dataclasses.replace(program, arguments=arguments, batch=2).inputs(self.device)
            compare.errors(compare.bind(work, work.fn, args)(), exact_results(work, args))

    def copy_bandwidth(self) -> float:
        source = torch.ones(2**27 if self.device == "cuda" else 2**25, device=self.device)
        target = source.clone()
        copies = (lambda: target.copy_(source), lambda: torch.neg(source, out=target))
        return 2 * compare.size(source) / min(best_time(copy, self.device) for copy in copies)

    def judge(self, program: Program, work: Workload, compiled: Callable, args: tuple, row: Row) -> None:
        exact = exact_results(work, args)
        errors, layouts, functions = {}, {}, {"eager": work.fn, "primfuse": compiled}
        for name, function in functions.items():
            call = compare.bind(work, function, args)
            out = call()
            errors[name] = compare.errors(out, exact)
            layouts[name] = [compare.layout(t) for t in compare.tensors(out)]
            row["bytes"] = program.update_floor() or compare.floor_bytes(work, args, out)
            del out
            row[name] = best_time(call, self.device)
        if self.device == "cuda":
            # A worker that compiles uses the GPU out of turn, for long enough to spoil all the batches of one timing.
            for name, function in functions.items():
                row[name] = min(row[name], best_time(compare.bind(work, function, args), self.device))
        row["errors"] = errors
        if layouts["primfuse"] != layouts["eager"]:
            row["wrong"] = f"layouts {layouts['primfuse']}, not {layouts['eager']}"
        elif not (
            compare.is_accurate(errors["primfuse"], errors["eager"]) or is_row_major_result(work, compiled, args)
        ):
            row["wrong"] = "errors {:.1e} and {:.1e}, eager's {:.1e} and {:.1e}".format(
                *errors["primfuse"], *errors["eager"]
            )
