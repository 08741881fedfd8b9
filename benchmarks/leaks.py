#!/usr/bin/env python3
"""Whether memory stays flat over many calls and many compilations.

    leaks.py [--device cuda] [--calls 100000] [--compilations 1000]

After a warm-up that fills the caches, each row gives the growth in MiB at every fifth of the run.
  host    the resident size, without the pages of files.
  device  what the GPU's driver has handed out, code included.
Exits 1 if anything grows by more than 16 MiB.
"""

import argparse
import ctypes
import gc
import itertools
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import primfuse

ALLOWED_MEBIBYTES = 16
READINGS = 5


def usage(device: str) -> dict[str, float]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    used = {"host": (resident - of_files) * resource.getpagesize()}
    if device != "cpu":
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        used["device"] = total - free
    return {place: size / 2**20 for place, size in used.items()}


def is_flat(name: str, step: Callable[[], object], count: int, device: str) -> bool:
    readings = []
    for _ in range(1 + READINGS):
        for _ in range(count // READINGS):
            step()
        readings.append(usage(device))
    growths = {place: [reading[place] - start for reading in readings[1:]] for place, start in readings[0].items()}
    for place, growth in growths.items():
        print(f"{count:>7} {name:22}{place:8}" + "".join(f"{size:+8.1f}" for size in growth), flush=True)
    return all(growth[-1] <= ALLOWED_MEBIBYTES for growth in growths.values())


def block(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x + torch.nn.functional.layer_norm(x, x.shape[1:]) @ weight).softmax(-1)


def calls(device: str) -> Callable[[], object]:
    """Kernels, a library call and a temporary, at sizes that keep changing."""
    compiled = torch.compile(block, backend="primfuse", dynamic=True)
    inputs = itertools.cycle([torch.randn(rows, 64, device=device) for rows in range(2, 40)])
    weight = torch.randn(64, 64, device=device)
    return lambda: compiled(next(inputs), weight)


def compilations(device: str) -> Callable[[], object]:
    """Each makes a kernel that no other has, runs it and drops it."""
    widths = itertools.count(100)

    def step() -> None:
        x, before = torch.randn(4, next(widths), device=device), primfuse.stats().kernels_compiled
        primfuse.make_traced(lambda x: (x * 2).softmax(-1))(x)
        assert primfuse.stats().kernels_compiled > before

    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", default=100_000, type=int)
    parser.add_argument("--compilations", default=1000, type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PRIMFUSE_STRICT="1", PRIMFUSE_CACHE_DIR=cache)
        runs = [(calls, args.calls), (compilations, args.compilations)]
        verdicts = [is_flat(make.__name__, make(args.device), count, args.device) for make, count in runs if count]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
