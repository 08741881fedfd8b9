"""Pretrained SmolLM2 through transformers' `generate()`, in eager and through primfuse, with each kind of cache.

With `--int8`, torchao's weight-only quantisation of it is timed too. Exits 1 if any greedy tokens differ from eager's.
"""

import argparse
import copy
import sys
import time
from typing import Any

import torch
import transformers

import primfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def generate(model: Any, prompt: Any, cache: str, count: int) -> tuple[torch.Tensor, float]:
    """The greedy tokens, and the seconds that each took."""
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "disable_compile": True}
    start = time.perf_counter()
    tokens = model.generate(**prompt, **settings, cache_implementation=cache).cpu()
    return tokens, (time.perf_counter() - start) / count


def compare(name: str, model: Any, prompt: Any, cache: str, count: int) -> bool:
    expected, eager_seconds = generate(model, prompt, cache, count)
    torch.compiler.reset()
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend="primfuse")
    generate(compiled, prompt, cache, count)
    primfuse.reset_stats()
    runs = [generate(compiled, prompt, cache, count) for _ in range(3)]
    is_same, seconds = all(torch.equal(tokens, expected) for tokens, _ in runs), min(took for _, took in runs)
    left = {op: calls // len(runs) for op, calls in primfuse.stats().fallback_ops.items()}
    verdict = "eager's tokens" if is_same else "DIFFERENT tokens"
    print(f"{name:6} {cache:8} {eager_seconds * 1e3:7.1f} {seconds * 1e3:8.1f}  {verdict}; left to PyTorch: {left}")
    return is_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--caches", default="static,dynamic", type=lambda text: text.split(","))
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--int8", action="store_true", help="needs the package torchao")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt = prompt.to(options.device)

    print("ms a token        eager primfuse")
    verdicts = [compare("dense", model, prompt, cache, options.tokens) for cache in options.caches]
    if options.int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
        verdicts.append(compare("int8", model, prompt, options.caches[0], options.tokens))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
