"""Times all-MiniLM-L6-v2 on the CPU: the Rust program of examples/embed, PyTorch eager and ONNX Runtime.

saved.py examples/embed/target/release/embed FOLDER

FOLDER is what examples/embed/export.py wrote. Each engine is a process that reads sentences and prints embeddings. The
two in Python are this file again, and import only what they need.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The sentences of a batch, and the tokens of each.
SHAPES = [(1, 8), (1, 32), (1, 128), (8, 32), (32, 64), (16, 256)]
ONNX_MODEL = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

# From token ids and their mask to embeddings, all NumPy arrays.
Model = Callable[[Any, Any], Any]


def pytorch_model() -> Model:
    import torch

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "embed"))
    from export import Embedder

    model = torch.inference_mode()(Embedder().eval().forward)
    return lambda ids, mask: model(torch.from_numpy(ids), torch.from_numpy(mask)).numpy()


def onnx_model(path: str) -> Model:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0"))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def embed(ids: Any, mask: Any) -> Any:
        tokens = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        total = (mask[:, None].astype(np.float32) @ tokens)[:, 0]
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return embed


def serve(model: Model, folder: Path, timed: bool) -> None:
    """Does what the Rust program does."""
    import numpy as np
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for batch in sys.stdin.read().split("\n\n"):
        encodings = tokenizer.encode_batch(batch.splitlines())
        ids, mask = (np.array([getattr(own, field) for own in encodings]) for field in ("ids", "attention_mask"))
        print(*model(ids, mask).tolist(), sep="\n", flush=True)
        times: list[float] = []
        while timed and (len(times) < 5 or sum(times) < 1):
            start = time.perf_counter()
            model(ids, mask)
            times.append(time.perf_counter() - start)
        if timed:
            print(f"{list(ids.shape)}: {statistics.median(times) * 1e3:.3f} ms", file=sys.stderr)


def sentences(count: int, tokens: int) -> str:
    """Each of these words is one token, and the tokenizer adds two."""
    words = ["the", "river", "runs", "past", "an", "old", "mill"]
    return "\n".join(" ".join(words[(row + at) % len(words)] for at in range(tokens - 2)) for row in range(count))


def first_result(command: list[str]) -> tuple[float, list[float]]:
    """The milliseconds from starting the process to reading an embedding, and that embedding."""
    start = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdin and process.stdout
        process.stdin.write(sentences(1, 16))
        process.stdin.close()
        line = process.stdout.readline()
        return (time.perf_counter() - start) * 1e3, json.loads(line)


def latencies(command: list[str]) -> list[float]:
    """The median milliseconds of a call at each of the shapes, without tokenizing."""
    text = "\n\n".join(sentences(*shape) for shape in SHAPES)
    report = subprocess.run([*command, "--time"], input=text, capture_output=True, text=True, check=True).stderr
    found = {
        (int(rows), int(length)): float(ms) for rows, length, ms in re.findall(r"\[(\d+), (\d+)]: (\S+) ms", report)
    }
    return [found[shape] for shape in SHAPES]


def compare(program: Path, folder: Path, rounds: int) -> None:
    import huggingface_hub

    # The models come from the disk, so that no engine's start includes the network.
    own = [sys.executable, __file__, str(program), str(folder), "--serve"]
    engines = {
        "primfuse": [str(program), str(folder)],
        "PyTorch eager": ["env", "HF_HUB_OFFLINE=1", *own, "pytorch"],
        "ONNX Runtime": [*own, huggingface_hub.hf_hub_download(*ONNX_MODEL)],
    }
    # This also brings every file into the page cache.
    reference, *others = (first_result(command)[1] for command in engines.values())
    assert all(abs(a - b) < 1e-4 for other in others for a, b in zip(reference, other, strict=True))
    measured: dict[str, list[list[float]]] = {name: [] for name in engines}
    for _round in range(rounds):
        for name, command in engines.items():
            measured[name].append([first_result(command)[0], *latencies(command)])
    print(f"| ms | {' | '.join(engines)} |\n| --- |{' ---: |' * len(engines)}")
    for row, title in enumerate(
        ["Process start to first result", *(f"{rows} x {length} tokens" for rows, length in SHAPES)]
    ):
        cells = (f"{statistics.median(run[row] for run in runs):.1f}" for runs in measured.values())
        print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="the engines take turns, and each figure is the median")
    parser.add_argument("--threads", type=int, help="for each engine; by default, its own choice")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--time", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.threads:
        os.environ.update(dict.fromkeys(["RAYON_NUM_THREADS", "OMP_NUM_THREADS"], str(args.threads)))
    if args.serve:
        serve(pytorch_model() if args.serve == "pytorch" else onnx_model(args.serve), args.folder, args.time)
    else:
        compare(args.program.resolve(), args.folder, args.rounds)


if __name__ == "__main__":
    main()
