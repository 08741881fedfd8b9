"""Generates text with distilgpt2, in eager PyTorch and through primfuse, and compares the two."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import primfuse

MODEL = "distilbert/distilgpt2"
Forward = Callable[[torch.Tensor], torch.Tensor]


def load(prompt: str) -> tuple[Any, list[int], Callable[[list[int]], str]]:
    """The model, the prompt's tokens, and a way to show tokens."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError:
        print(f"Cannot download {MODEL}: using random weights, and showing token numbers for text.")
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), list(prompt.encode()), str
    return model, tokenizer.encode(prompt), tokenizer.decode


def generate(forward: Forward, tokens: torch.Tensor, count: int) -> torch.Tensor:
    for _ in range(count):
        tokens = torch.cat([tokens, forward(tokens).argmax(-1, keepdim=True)], dim=1)
    return tokens


def seconds(forward: Forward, tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    forward(tokens).cpu()  # Waits for a GPU.
    return time.perf_counter() - start


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The compiler looked at the program and")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {MODEL}, which the first run downloads...", flush=True)
    model, prompt, decode = load(options.prompt)
    if not prompt:
        parser.error("the prompt is empty")
    model.to(options.device).eval()
    tokens = torch.tensor([prompt], device=options.device)

    def eager(tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(tokens, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1]

    fused = torch.compile(eager, backend="primfuse")
    torch._dynamo.maybe_mark_dynamic(tokens, 1)  # One program serves every length.
    print(f"Compiling {MODEL} for {options.device}...", flush=True)
    first_call = seconds(fused, tokens)
    print(f"Generating {options.tokens} tokens, in eager and through primfuse...", flush=True)
    expected, actual = generate(eager, tokens, options.tokens), generate(fused, tokens, options.tokens)
    compiled = primfuse.stats().kernels_compiled

    primfuse.reset_stats()
    exact = eager(expected)
    error = (fused(expected) - exact).norm() / exact.norm()
    counts = primfuse.stats()
    eager_time, fused_time = (statistics.median(seconds(f, expected) for _ in range(21)) for f in (eager, fused))
    same = torch.equal(actual, expected)

    print(f"\n{' '.join(decode(actual[0].tolist()).split())}\n")
    print("text           ", "the same as eager's" if same else f"DIFFERS from eager's: {decode(expected[0].tolist())}")
    print("kernels        ", f"{compiled} compiled, {counts.kernels_launched} launches a step")
    print("left to PyTorch", ", ".join(f"{count} {name}" for name, count in counts.fallback_ops.items()))
    print("first call     ", f"{first_call:.1f} s, tracing included")
    print("a step         ", f"{fused_time * 1e3:.2f} ms (eager: {eager_time * 1e3:.2f} ms)")
    print("error          ", f"{error:.1e} of the logits, relative to eager")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
