"""Holds the Rust program to PyTorch's greedy tokens. The folder must have been exported with `--weights=float32`."""

import argparse
import subprocess
from typing import Any

import torch
import transformers
from export import MODEL

CONVERSATIONS = [
    ["What is the capital of France?", "And what is it known for?"],
    ["Write a Python function that reverses a string."],
    ["Summarise this: " + "The river rose all night, and by morning the bridge was gone. " * 45],
]
TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("folder")
    args, flags = parser.parse_known_args()
    text = "\n\n".join("\n".join(turns) for turns in CONVERSATIONS)
    command = [args.program, args.folder, "--ids", f"--tokens={TOKENS}", *flags]
    lines = iter(subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout.splitlines())

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, total = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), 0
    for turns in CONVERSATIONS:
        messages = []
        for question in turns:
            messages.append({"role": "user", "content": question.strip()})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            drawn = model.generate(**prompt, do_sample=False, max_new_tokens=TOKENS)[0, prompt["input_ids"].shape[1] :]
            expected = [token for token in drawn.tolist() if token != tokenizer.eos_token_id]
            if (got := [int(token) for token in next(lines).split()]) != expected:
                raise SystemExit(f"chat gave {tokenizer.decode(got)!r}, and PyTorch {tokenizer.decode(expected)!r}")
            messages.append({"role": "assistant", "content": tokenizer.decode(expected)})
            total += len(expected)
    print(f"all {total} tokens are PyTorch's")


if __name__ == "__main__":
    main()
