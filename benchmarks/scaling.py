#!/usr/bin/env python3
"""How the time and memory of a compilation grow with the graph.

    scaling.py [--device cuda] [--ops 1000,10000,100000] [--only REGEX]

Each graph is compiled from TorchScript text to loaded kernels, in a process of its own with an empty cache.
  time     CPU seconds, of all threads.
  memory   the rise in the peak resident size.
Exits 1 if a figure grows by more than 1.2 times as much as the graph.
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import primfuse

ALLOWED_EXCESS = 1.2
WIDTH = 64


class Graph:
    """Writes TorchScript text."""

    def __init__(self, device: str) -> None:
        self.device, self.ops = device, 0
        self.inputs: list[str] = []
        self.lines: list[str] = []
        self.constants: dict[str, str] = {}

    def input(self, *shape: int, dtype: str = "Float") -> str:
        self.inputs.append(f"%x{len(self.inputs)} : {dtype}({', '.join(map(str, shape))}, device={self.device})")
        return f"%x{len(self.inputs) - 1}"

    def op(self, name: str, *args: object) -> str:
        operands = ", ".join(arg if isinstance(arg, str) else self._constant(arg) for arg in args)
        self.ops += 1
        return self._node("Tensor", f"aten::{name}({operands})")

    def pack(self, tensors: Sequence[str]) -> str:
        return self._node("Tensor[]", f"prim::ListConstruct({', '.join(tensors)})")

    def text(self, results: Sequence[str]) -> str:
        return "\n".join([f"graph({', '.join(self.inputs)}):", *self.lines, f"  return ({', '.join(results)})"])

    def _constant(self, value: object) -> str:
        if repr(value) not in self.constants:
            kind = "int[]" if isinstance(value, list) else type(value).__name__
            spelt = "" if value is None else f"[value={int(value) if isinstance(value, bool) else value}]"
            self.constants[repr(value)] = self._node(kind, f"prim::Constant{spelt}()")
        return self.constants[repr(value)]

    def _node(self, kind: str, call: str) -> str:
        self.lines.append(f"  %{len(self.lines)} : {kind} = {call}")
        return f"%{len(self.lines) - 1}"


def chain(graph: Graph, ops: int) -> list[str]:
    """Pointwise ops, each on the last. The constants differ, so no two kernels are alike."""
    x = graph.input(WIDTH, WIDTH)
    while graph.ops < ops:
        x = graph.op("abs", graph.op("add", graph.op("mul", x, 1 + graph.ops / ops), -0.5, 1))
    return [x]


def wide(graph: Graph, ops: int) -> list[str]:
    """Independent updates of many tensors, as in an optimiser."""
    while graph.ops < ops:
        weight, gradient = (graph.input(WIDTH + graph.ops % 1000) for _ in range(2))
        graph.op("add_", graph.op("mul_", weight, 0.99), graph.op("sign", gradient), -0.01)
    return []


def fan(graph: Graph, ops: int) -> list[str]:
    """Many users of one tensor, a stack of their results, and many users of that."""
    x, parts = graph.input(WIDTH, WIDTH), []
    while graph.ops < ops * 3 // 5:
        parts.append(graph.op("sum", graph.op("abs", graph.op("add", x, graph.ops / ops, 1)), [1], False, None))
    stacked = graph.op("stack", graph.pack(parts), 0)
    return [graph.op("neg", graph.op("select", stacked, 0, row)) for row in range(len(parts))]


def layers(graph: Graph, ops: int) -> list[str]:
    """Norms, matrix products and softmaxes on a residual stream."""
    x = graph.input(WIDTH, WIDTH)
    while graph.ops < ops:
        normed = graph.op("layer_norm", x, [WIDTH], graph.input(WIDTH), graph.input(WIDTH), 1e-5, False)
        scores = graph.op("softmax", graph.op("mm", normed, graph.input(WIDTH, WIDTH)), -1, None)
        x = graph.op("add", x, graph.op("t", scores), 1)
    return [x]


def updates(graph: Graph, ops: int) -> list[str]:
    """Rows of one input, each written in place from the one before, as in an unrolled recurrence."""
    x = graph.input(ops, WIDTH)
    for row in range(ops // 4):
        graph.op("copy_", graph.op("select", x, 0, row + 1), graph.op("neg", graph.op("select", x, 0, row)), False)
    return []


def jumps(graph: Graph, ops: int) -> list[str]:
    """Pointer jumping: `x, p = x[p] + x, p[p]`. Each step needs both values at two indices."""
    x, p = graph.input(WIDTH), graph.input(WIDTH, dtype="Long")
    while graph.ops < ops:
        x, p = graph.op("add", graph.op("index", x, graph.pack([p])), x, 1), graph.op("index", p, graph.pack([p]))
    return [x, p]


def adjoint(graph: Graph, ops: int) -> list[str]:
    """The steps `v -= 0.01 * k * sin(x); x += 0.01 * v`, and then their gradients, which need every `x` again."""
    x, v, k, x_grad, v_grad, k_grad = (graph.input(WIDTH, WIDTH) for _ in range(6))
    angles = []
    for _ in range(ops // 12):
        angles.append(x)
        v = graph.op("add", v, graph.op("mul", k, graph.op("sin", x)), -0.01)
        x = graph.op("add", x, v, 0.01)
    for angle in reversed(angles):
        v_grad = graph.op("add", v_grad, x_grad, 0.01)
        k_grad = graph.op("add", k_grad, graph.op("mul", v_grad, graph.op("sin", angle)), -0.01)
        x_grad = graph.op("add", x_grad, graph.op("mul", graph.op("mul", v_grad, k), graph.op("cos", angle)), -0.01)
    return [x, x_grad, v_grad, k_grad]


SHAPES: list[Callable[[Graph, int], list[str]]] = [chain, wide, fan, layers, updates, jumps, adjoint]


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    kernels: int


def text_of(shape: Callable[[Graph, int], list[str]], ops: int, device: str) -> str:
    graph = Graph(device)
    return graph.text(shape(graph, ops))


def measure(text: str, warm_up: str) -> Cost:
    with tempfile.TemporaryDirectory() as os.environ["PRIMFUSE_CACHE_DIR"]:
        primfuse.Kernel(warm_up)
        primfuse.reset_stats()
        resident, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        primfuse.Kernel(text)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Cost(seconds, (peak - resident) / 1024, primfuse.stats().kernels_compiled)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ops", default="1000,10000,100000", type=lambda text: [int(n) for n in text.split(",")])
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    os.environ["PRIMFUSE_STRICT"] = "1"
    _ = primfuse.Kernel  # Imports PyTorch once, before the forks.

    is_linear = True
    print(f"{'graph':8}{'ops':>8}{'kernels':>9}{'time, s':>10}{'growth':>8}{'memory, MiB':>13}{'growth':>8}")
    for shape in (shape for shape in SHAPES if re.search(args.only, shape.__name__)):
        last: tuple[int, Cost] | None = None
        for ops in args.ops:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                cost = child.submit(measure, text_of(shape, ops, args.device), text_of(chain, 1, args.device)).result()
            growths = [now / max(before, 1e-3) for now, before in zip(cost[:2], last[1], strict=False)] if last else []
            is_linear &= all(growth <= ALLOWED_EXCESS * ops / last[0] for growth in growths) if last else True
            time_growth, memory_growth = [f"{growth:.1f}x" for growth in growths] or ["", ""]
            figures = f"{cost.seconds:10.2f}{time_growth:>8}{cost.mebibytes:13.1f}{memory_growth:>8}"
            print(f"{shape.__name__:8}{ops:8}{cost.kernels:9}{figures}", flush=True)
            last = ops, cost
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
