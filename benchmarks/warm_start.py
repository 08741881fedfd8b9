#!/usr/bin/env python3
"""The first result of bert_batch1 in a new process with empty caches: compiled there, or loaded from a saved function.

    warm_start.py [--device cuda] [--backends inductor,primfuse]

Each process has imported PyTorch, transformers and the back end, and has run the model once in eager, which starts the
libraries and gives the result to compare with.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import compare  # First: it empties the compile caches before torch reads their locations.
import torch
import transformers as hf

TOLERANCE = 2e-2


def encode(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).last_hidden_state


def savable_guards(guards: list) -> list[bool]:
    unsavable = set(torch._dynamo.guards.CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
    return [not own.is_global and not unsavable & {own.guard_type, *own.derived_guard_types} for own in guards]


def first_result(role: str, backend: str, device: str, file: Path) -> float:
    torch.manual_seed(0)
    args = hf.BertModel(hf.BertConfig()).to(device).eval(), torch.randint(30000, (1, 128), device=device)
    compare.warm_up([backend], device)
    torch._dynamo.config.enable_aot_compile = role != "cold"
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        expected = encode(*args)
        compare.synchronize(device)
        start = time.perf_counter()
        if role == "load":
            with file.open("rb") as saved:
                compiled = torch.compiler.load_compiled_function(saved, f_globals=globals())
        else:
            # transformers' own guards on the identity of objects cannot be saved, under any back end.
            options = {"guard_filter_fn": savable_guards} if role == "save" else None
            compiled = torch.compile(encode, backend=backend, fullgraph=True, options=options)
        if role == "save":
            compiled = compiled.aot_compile((args, {}))
            compiled.save_compiled_function(file)
        result = compiled(*args)
        compare.synchronize(device)
        seconds = time.perf_counter() - start
    assert compare.errors([result], [expected])[0] < TOLERANCE
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backends", default="primfuse")
    parser.add_argument("--role", choices=["cold", "save", "load"], help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        print(first_result(options.role, options.backends, options.device, options.file))
        return
    for backend in options.backends.split(","):
        with tempfile.NamedTemporaryFile() as file:
            command = [sys.executable, __file__, "--device", options.device, "--backends", backend, "--file", file.name]
            cold, _, warm = (
                float(subprocess.check_output([*command, "--role", role])) for role in ("cold", "save", "load")
            )
            size = Path(file.name).stat().st_size
        print(f"{backend}: cold {cold:.2f} s, loaded {warm:.2f} s ({warm / cold:.2f}), from {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
