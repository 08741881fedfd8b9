#!/usr/bin/env python3
"""One step of a language model's decoding, beside the time that reading its weights takes.

    decode.py --device cuda --backends inductor,inductor-tuned,primfuse [--only REGEX] [--json FILE]

The model is plain PyTorch with a Llama's shape and random weights: 1.2B parameters on a GPU, 135M on a CPU.
`stock` is the same size from transformers, unchanged, with its static cache. The cache is half full.
  floor  the weights and the cache's filled half, each read once at the measured copy bandwidth.
  step   GPU: between CUDA events, with the host running ahead, and every back end in CUDA graphs. CPU: wall.
  wall   host clock per step, steps issued back to back.
`inductor-tuned` adds coordinate descent, with which Inductor generates its own matrix-vector products.
`saved` is an exported program, which the runtime runs by itself. It cannot run `stock`.
Logits are wrong above twice eager's own error against float32, on any of three steps in a row.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import compare  # First: it empties the compile caches before torch reads their locations.
import torch
import torch.nn.functional as F
from torch import nn

CACHE, GROUP, STEPS = 1024, 64, 3


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int


SHAPES = {"cuda": Shape(2048, 8192, 16, 32, 8, 128256), "cpu": Shape(576, 1536, 30, 9, 3, 49152)}


class Int8Linear(nn.Module):
    """One scale for each output."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
        self.register_buffer("scale", (torch.rand(outputs) + 0.5) / (127 * inputs**0.5))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Two weights a byte, and one scale for each group of inputs."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.register_buffer("weight", torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8))
        self.register_buffer("scale", (torch.rand(outputs, inputs // GROUP, 1) + 0.5) / (8 * inputs**0.5))

    def forward(self, x):
        levels = torch.stack((self.weight & 15, self.weight >> 4), -1).view(len(self.weight), -1, GROUP)
        return F.linear(x, ((levels.to(x.dtype) - 8) * self.scale).flatten(1))


def dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


class Layer(nn.Module):
    def __init__(self, shape: Shape, batch: int, linear):
        super().__init__()
        self.head = shape.width // shape.heads
        keys = shape.key_heads * self.head
        self.query, self.key, self.value = (linear(shape.width, n) for n in (shape.width, keys, keys))
        self.out = linear(shape.width, shape.width)
        self.gate, self.up = linear(shape.width, shape.hidden), linear(shape.width, shape.hidden)
        self.down = linear(shape.hidden, shape.width)
        self.first_norm, self.second_norm = nn.RMSNorm(shape.width, 1e-5), nn.RMSNorm(shape.width, 1e-5)
        for name in ("cached_keys", "cached_values"):
            self.register_buffer(name, torch.randn(batch, shape.key_heads, CACHE, self.head))

    def forward(self, x, position, cos, sin, mask):
        h = self.first_norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.query, self.key, self.value))
        self.cached_keys.index_copy_(2, position, rotate(k, cos, sin))
        self.cached_values.index_copy_(2, position, v)
        q = rotate(q, cos, sin)
        seen = F.scaled_dot_product_attention(q, self.cached_keys, self.cached_values, mask, enable_gqa=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, shape: Shape, batch: int, linear):
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape, batch, linear) for _ in range(shape.layers))
        self.norm, self.logits = nn.RMSNorm(shape.width, 1e-5), linear(shape.width, shape.vocabulary)
        half = shape.width // shape.heads // 2
        angles = torch.outer(torch.arange(CACHE), 1e4 ** (-torch.arange(half) / half))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens, position):
        mask = torch.arange(CACHE, device=tokens.device) <= position.view(1, 1, -1, 1)
        x, cos, sin = self.embedding(tokens), self.cos[position], self.sin[position]
        for layer in self.layers:
            x = layer(x, position, cos, sin, mask)
        return self.logits(self.norm(x))


class Stock(nn.Module):
    def __init__(self, shape: Shape, batch: int):
        super().__init__()
        import transformers as hf

        config = hf.LlamaConfig(
            hidden_size=shape.width, intermediate_size=shape.hidden, num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads, num_key_value_heads=shape.key_heads, vocab_size=shape.vocabulary,
        )  # fmt: skip
        self.model, self.cache = hf.LlamaForCausalLM(config), hf.StaticCache(config, CACHE)
        self.prompt = torch.randint(shape.vocabulary, (batch, CACHE // 2))

    def fill(self) -> None:
        self.cache.reset()
        self.model(self.prompt, past_key_values=self.cache, logits_to_keep=1)

    def forward(self, tokens, position):
        return self.model(tokens, position_ids=position[None], past_key_values=self.cache).logits


def plain(linear):
    return lambda shape, batch: Decoder(shape, batch, linear)


CASES = {
    "dense_batch1": (plain(dense), 1),
    "int8_batch1": (plain(Int8Linear), 1),
    "int4_batch1": (plain(Int4Linear), 1),
    "dense_batch8": (plain(dense), 8),
    "int8_batch8": (plain(Int8Linear), 8),
    "stock_batch1": (Stock, 1),
}


def saved(model: nn.Module, examples: tuple) -> Callable:
    import primfuse

    with tempfile.NamedTemporaryFile(suffix=".pfx") as file:
        primfuse.export(model, examples, file.name)
        return primfuse.load(file.name)


def compiled(model: nn.Module, backend: str, device: str):
    if backend == "eager":
        return model
    if backend == "inductor-tuned":
        options = {"coordinate_descent_tuning": True, "triton.cudagraphs": device == "cuda"}
        return torch.compile(model, fullgraph=True, options=options)
    return torch.compile(model, backend=backend, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)


def bytes_read(model: nn.Module, shape: Shape, batch: int, dtype: torch.dtype) -> int:
    weights = [t for name, t in model.state_dict().items() if not re.search("embed|cached|cos|sin", name)]
    cached = 2 * shape.layers * batch * shape.key_heads * (shape.width // shape.heads) * (CACHE // 2)
    return compare.size(weights) + cached * dtype.itemsize


@torch.no_grad()
def measure(build, batch: int, backend: str, options, exact: torch.Tensor | None):
    """With no `exact` to compare with, returns the float32 logits themselves."""
    device, shape = options.device, options.shapes[options.device]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        model = build(shape, batch).eval().to(dtype).to(torch.float32 if exact is None else dtype)
        tokens = torch.randint(shape.vocabulary, (STEPS, batch, 1)).unbind()
        positions = [torch.tensor([CACHE // 2 + i]) for i in range(STEPS)]
    fill = getattr(model, "fill", lambda: None)
    forward = saved(model, (tokens[0], positions[0])) if backend == "saved" else compiled(model, backend, device)

    def step(i: int = STEPS - 1) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return forward(tokens[i], positions[i])

    fill()
    start = time.perf_counter()
    step(0)
    compare.synchronize(device)
    row = {"first": time.perf_counter() - start, "bytes": bytes_read(model, shape, batch, dtype)}
    for i in range(STEPS):
        step(i)
    fill()
    logits = torch.stack([step(i).float().clone() for i in range(STEPS)])
    if exact is None:
        return logits
    row["error"] = max(compare.errors(got, [want])[0] for got, want in zip(logits, exact, strict=True))
    row["wall"] = compare.wall_time(step, device)
    row["time"] = compare.device_time(step, row["wall"]) if device == "cuda" and backend != "eager" else row["wall"]
    row["kernels"] = len(compare.launches(step, device)) if options.count else "-"
    return row


def main(cases: dict = CASES, shapes: dict = SHAPES) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backends", default="inductor,primfuse")
    parser.add_argument("--only", default="")
    parser.add_argument("--count", action="store_true", help="count kernels with the profiler")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    options.shapes, backends = shapes, options.backends.split(",")
    compare.keep_freed_memory()
    bandwidth = compare.copy_bandwidth(options.device)

    print(f"copy {bandwidth / 1e9:.0f} GB/s\n{'':29} {'step ms':>8} {'wall ms':>8}  floor kernels first s    error")
    results, sound = {}, True
    for name, (build, batch) in cases.items():
        if not re.search(options.only, name):
            continue
        exact = measure(build, batch, "eager", options, None)
        rows = results[name] = {}
        for backend in ["eager", *backends]:
            try:
                row = rows[backend] = measure(build, batch, backend, options, exact)
            except Exception as failure:
                print(f"{name:14} {backend:14} FAILED {str(failure)[:300]!r}", flush=True)
                sound = False
                continue
            row["of_floor"] = row["bytes"] / bandwidth / row["time"]
            row["right"] = row["error"] <= 2 * rows["eager"]["error"] + 1e-5
            sound &= row["right"]
            print(
                f"{name:14} {backend:14} {row['time'] * 1e3:8.3f} {row['wall'] * 1e3:8.3f} {row['of_floor']:6.0%}"
                f" {row['kernels']:>7} {row['first']:7.1f} {row['error']:8.1e} {'' if row['right'] else 'WRONG'}",
                flush=True,
            )
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    return 0 if results and sound else 1


if __name__ == "__main__":
    sys.exit(main())
