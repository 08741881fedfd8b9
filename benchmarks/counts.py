"""What the simulator counts for a function's launches on a GPU, and the time that those counts suggest."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from graphs import on_gpu, stand_ins, trace
from plausible import generate
from torch.utils._pytree import tree_leaves
from workers import Row

from primfuse import _primfuse

Launch = dict[str, Any]
"""A row of `primfuse-run --costs`, by its headings."""

# What an H100 does in the time that memory moves one byte.
INSTRUCTIONS_A_BYTE = 10
REQUESTED_BYTES_A_BYTE = 4
THREADS_TO_FILL = 132 * 256
"""With fewer in flight, it waits for memory's latency."""
LAUNCH_BYTES = 6e6


def primfuse_run(*args: str) -> str:
    """What the tool prints. It runs in this process, since another would spend seconds on importing PyTorch."""
    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as output, mock.patch.object(sys, "argv", ["primfuse-run", *args]):
        os.dup2(output.fileno(), 1)
        try:
            status = _primfuse.run_main()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        if status != 0:
            raise RuntimeError("primfuse-run failed")
        output.seek(0)
        return output.read()


def launches(function: Callable[..., Any], args: Sequence[object]) -> list[Launch]:
    """Those of the forward graph, and then of the backward one. What is left to PyTorch does not count."""
    found = []
    for text in trace(function, args):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.mlir")
            path.write_text(on_gpu(text))
            headings, *rows = map(str.split, primfuse_run(str(path), "--costs").splitlines())
        found += [dict(zip(headings, [*map(float, row[:-1]), row[-1]], strict=True)) for row in rows]
    return found


def time_in_bytes(launch: Launch) -> float:
    """The bytes that a copy would move in the time that the launch's scarcest resource takes."""
    memory = launch["bytes"] * max(launch["moved"], launch["requested"] / REQUESTED_BYTES_A_BYTE)
    arithmetic = launch["elements"] * launch["instructions"] / INSTRUCTIONS_A_BYTE
    filled = min(max(launch["in_flight"], 1) * launch["threads"] / THREADS_TO_FILL, 1)
    return LAUNCH_BYTES + max(memory, arithmetic) / filled


def size(tree: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def count_seed(seed: int) -> Row:
    row: Row = {}
    try:
        program = generate(seed, "cuda")
        row.update(title=program.title(), one_pass=program.one_pass)
        found = launches(program.function(), stand_ins(lambda: program.inputs("cpu"), program.backward))
        inputs = program.inputs("meta")
        read, written = size(inputs), size(program.function()(*inputs))
    except Exception as failure:
        return {**row, "failed": f"{type(failure).__name__}: {failure}"[:400]}
    gradients = size([tensor for tensor in inputs if tensor.is_floating_point()])
    floor = program.update_floor() or read + written + (read + written + gradients) * program.backward
    if times := [time_in_bytes(launch) for launch in found]:
        row.update(launches=found, costliest=times.index(max(times)), of_floor=(LAUNCH_BYTES + floor) / sum(times))
    return row
