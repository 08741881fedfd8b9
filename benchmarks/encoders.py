#!/usr/bin/env python3
"""Pretrained vision and speech models as saved programs on the CPU, beside eager and ONNX Runtime.

    encoders.py [--only REGEX]

Needs `onnx` and `onnxruntime`, and downloads the models. The engines take turns in one process, on one input in
float32, and each figure is a median. The error is the largest difference from eager.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
import transformers as hf

import primfuse

MODELS = {
    "microsoft/resnet-50": (hf.AutoModelForImageClassification.from_pretrained, (1, 3, 224, 224)),
    "facebook/dinov2-small": (hf.AutoModel.from_pretrained, (1, 3, 224, 224)),
    "openai/whisper-tiny": (lambda name: hf.AutoModel.from_pretrained(name).encoder, (1, 80, 3000)),
}
ROUNDS, CALLS = 7, 3
# Long enough for the threads of the engine before to stop spinning.
PAUSE = 0.1


def engines(model: torch.nn.Module, x: torch.Tensor, folder: Path) -> dict[str, Callable[[], object]]:
    primfuse.export(model, (x,), folder / "model.pfx")
    saved = primfuse.load(folder / "model.pfx")
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return {
        "eager": lambda: model(x)[0],
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()})[0],
        "primfuse": lambda: saved(x)[0],
    }


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(PAUSE)
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    for name, (load, shape) in MODELS.items():
        if re.search(only, name):
            with tempfile.TemporaryDirectory() as folder:
                calls = engines(load(name).eval(), torch.randn(shape), Path(folder))
            error = (calls["primfuse"]() - calls["eager"]()).abs().max()
            rounds = [[milliseconds(call) for call in calls.values()] for _ in range(ROUNDS)]
            times = (f"{engine} {statistics.median(own):.1f} ms" for engine, *own in zip(calls, *rounds, strict=True))
            print(f"{name}: {', '.join(times)}; error {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
