#!/usr/bin/env python3
"""Shows that a change leaves every generated kernel as it was.

    same_kernels.py collect FOLDER                 write the programs: benchmarks, lit tests and random ones
    same_kernels.py record FOLDER NAME [--opt X]   compile them with a primfuse-opt, into FOLDER/NAME
    same_kernels.py compare FOLDER BEFORE AFTER    exit 1 if two recordings differ

A recording has each program's scheduled IR, and its PTX or assembly without line information.
"""

import argparse
import contextlib
import filecmp
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SEPARATOR = "// -----\n"
RANDOM_PROGRAMS = 150
TARGETS = {"cuda": ["sm_90", "sm_80"], "cpu": ["x86-64-v4", "x86-64-v3"]}
LINE_INFORMATION = re.compile(r"\s*(\.loc\s|\.file\s|\.section\s+\.debug|\$L__(tmp|func_begin|func_end)\d+:|$)")


class TracedError(Exception):
    """Ends a call once its graph is captured, so that nothing runs."""


def trace(function: Callable[..., Any], args: Sequence[object], dynamic: bool) -> str:
    import torch

    from primfuse._capture.backend import compile_graph
    from primfuse._options import Options
    from primfuse._torch.aot import backward_graphs_at_once

    graphs: list[Any] = []

    def stop(*_: object) -> None:
        raise TracedError

    def backend(module: Any, examples: Sequence[object]) -> Callable[..., Any]:
        compile_graph(module, examples, Options.parse(None, None), graphs)
        return stop

    torch.compiler.reset()
    with backward_graphs_at_once(), contextlib.suppress(TracedError):
        torch.compile(function, backend=backend, dynamic=dynamic)(*args)
    return SEPARATOR.join(graph.program.explain().ir("aten") for graph in graphs)


def on_gpu(text: str) -> str:
    text = re.sub(r"(tensor<[^<>]*?(?:bool|b?[fiu]\d+))(?=[,>])", r"\1, cuda:0", text)
    return text.replace("device = cpu", "device = cuda:0")


def benchmark_programs() -> Iterator[tuple[str, str]]:
    sys.path.insert(0, str(ROOT / "benchmarks"))
    import models
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._pytree import tree_map_only
    from workloads import WORKLOADS, Inputs

    for work in WORKLOADS:

        def stand_in(fake: Any, trains: bool = work.backward) -> Any:
            tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)
            return tensor.requires_grad_(trains and tensor.is_floating_point())

        for device, dynamic in (("cuda", False), ("cuda", True), ("cpu", False)):
            with FakeTensorMode():
                fakes = work.args(Inputs(device))
            if not (dynamic and work.family == "foreach"):
                text = trace(work.fn, tree_map_only(torch.Tensor, stand_in, fakes), dynamic)
                yield f"{work.name}{'-dynamic' * dynamic}.{device}", on_gpu(text) if device == "cuda" else text
    for name, (build, trains) in models.MODELS.items():
        model, forward = build("cpu")
        model.train(trains)
        with torch.set_grad_enabled(trains):
            text = trace(forward, (), False)
        yield f"{name}.cpu", text
        yield f"{name}.cuda", on_gpu(text)


def collect(folder: Path) -> None:
    from primfuse._primfuse import RandomProgram

    programs = folder / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    for device in TARGETS:
        random = (RandomProgram(seed).text(device == "cuda") for seed in range(RANDOM_PROGRAMS))
        (programs / f"random.{device}.mlir").write_text(SEPARATOR.join(random))
        for test in (ROOT / "tests" / "lit").rglob("*.mlir"):
            text = re.sub(r"(?m)^//--- .*\n", SEPARATOR, test.read_text())
            text = text if device == "cpu" or "cuda:" in text else on_gpu(text)
            (programs / f"lit-{test.parent.name}-{test.stem}.{device}.mlir").write_text(text)
    for name, text in benchmark_programs():
        (programs / f"{name}.mlir").write_text(text)


def record(folder: Path, name: str, opt: list[str], only: str) -> None:
    def compile_program(program: Path) -> None:
        def run(target: str, *flags: str) -> str:
            command = [*opt, str(program), "--split-input-file", f"--target={target}", *flags]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            return done.stdout + done.stderr

        targets = TARGETS[program.suffixes[-2][1:]]
        for target in targets:
            scheduled = run(target, "--decompose", "--simplify", "--fuse", "--schedule")
            (folder / name / f"{program.stem}.{target}.ir").write_text(scheduled)
        code = (line for line in run(targets[0], "--emit=asm").splitlines(True) if not LINE_INFORMATION.match(line))
        (folder / name / f"{program.stem}.{targets[0]}.s").write_text("".join(code))

    (folder / name).mkdir(exist_ok=True)
    programs = [path for path in sorted((folder / "programs").iterdir()) if re.search(only, path.name)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_program, programs))


def compare(before: Path, after: Path) -> int:
    names = sorted(path.name for path in after.iterdir())
    same, different, missing = filecmp.cmpfiles(before, after, names, shallow=False)
    for name in (*different, *missing):
        print(f"diff {before / name} {after / name}")
    print(f"{len(same)} of {len(names)} files are the same")
    return 0 if names and len(same) == len(names) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["collect", "record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--opt", default="primfuse-opt", help="the command that compiles")
    parser.add_argument("--only", default="", help="record only the programs whose names match")
    args = parser.parse_args()
    match args.command, args.names:
        case "collect", []:
            collect(args.folder)
        case "record", [name]:
            record(args.folder, name, shlex.split(args.opt), args.only)
        case "compare", [before, after]:
            return compare(args.folder / before, args.folder / after)
        case _:
            parser.error("collect takes no name, record one, and compare two")
    return 0


if __name__ == "__main__":
    sys.exit(main())
