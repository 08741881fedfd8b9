#!/usr/bin/env python3
"""Shows that a change leaves every generated kernel as it was.

    same_kernels.py collect FOLDER                 write the programs: benchmarks, lit tests and random ones
    same_kernels.py record FOLDER NAME [--opt X]   compile them with a primfuse-opt, into FOLDER/NAME
    same_kernels.py compare FOLDER BEFORE AFTER    exit 1 if two recordings differ

A recording has each program's scheduled IR, and its PTX or assembly without line information.
"""

import argparse
import filecmp
import functools
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SEPARATOR = "// -----\n"
RANDOM_PROGRAMS = 150
TARGETS = {"cuda": ["sm_90", "sm_80"], "cpu": ["x86-64-v4", "x86-64-v3"]}
LINE_INFORMATION = re.compile(r"\s*(\.loc\s|\.file\s|\.section\s+\.debug|\$L__(tmp|func_begin|func_end)\d+:|$)")


def benchmark_programs() -> Iterator[tuple[str, str]]:
    import models
    import torch
    from graphs import on_gpu, stand_ins, trace
    from workloads import WORKLOADS, Inputs

    for work in WORKLOADS:
        for device, dynamic in (("cuda", False), ("cuda", True), ("cpu", False)):
            if not (dynamic and work.family == "foreach"):
                args = stand_ins(functools.partial(work.args, Inputs(device)), work.backward)
                text = SEPARATOR.join(trace(work.fn, args, dynamic))
                yield f"{work.name}{'-dynamic' * dynamic}.{device}", on_gpu(text) if device == "cuda" else text
    for name, (build, trains) in models.MODELS.items():
        model, forward = build("cpu")
        model.train(trains)
        with torch.set_grad_enabled(trains):
            text = SEPARATOR.join(trace(forward, ()))
        yield f"{name}.cpu", text
        yield f"{name}.cuda", on_gpu(text)


def collect(folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from graphs import on_gpu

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
