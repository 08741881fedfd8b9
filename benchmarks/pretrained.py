"""Pretrained distilgpt2 in eager and through primfuse: greedy tokens with a growing cache, then fine-tuning.

Exits 1 if the tokens differ, or if a loss strays from eager's by more than a thousandth.
"""

import argparse
import copy
import sys
from typing import Any

import torch
import transformers

import primfuse

MODEL = "distilbert/distilgpt2"
PROMPTS = ["A compiler is", "The first thing that a traveller notices about the harbour is"]
TEXT = (
    "A kernel that reads each number once is as fast as memory allows. Two such kernels in a row read it twice, "
    "so a compiler joins them, keeps what passes between them in registers, and writes only what the program returns. "
    "Reductions make this harder, because a whole row must be seen before any of its results is known."
)
WINDOW = 24


def same_tokens(model: Any, tokenizer: Any, count: int) -> bool:
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend="primfuse", dynamic=True)
    settings = {"max_new_tokens": count, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    prompts = [tokenizer(prompt, return_tensors="pt").to(model.device) for prompt in PROMPTS]
    return all(torch.equal(*(each.generate(**x, **settings) for each in (compiled, model))) for x in prompts)


def losses(model: Any, tokens: torch.Tensor, steps: int) -> torch.Tensor:
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-5), []
    for step in range(steps):
        batch = tokens[None, step % (len(tokens) - WINDOW) :][:, :WINDOW].clone()
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return torch.tensor(history)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    # Evaluation mode turns off dropout, whose numbers are not eager's.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(options.device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    same = same_tokens(model, tokenizer, options.tokens)
    print("greedy tokens:", "the same as eager's" if same else "DIFFERENT")
    tokens = torch.tensor(tokenizer.encode(TEXT), device=options.device)
    ours = losses(torch.compile(copy.deepcopy(model), backend="primfuse"), tokens, options.steps)
    eager = losses(model, tokens, options.steps)
    gap = ((ours - eager).abs() / eager).max().item()
    print(f"loss: {eager[0]:.3f} to {eager[-1]:.3f} in eager; the largest relative gap is {gap:.1e}")
    print(primfuse.stats())
    return 0 if same and gap <= 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
