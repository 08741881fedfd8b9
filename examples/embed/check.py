"""Compares the Rust program's embeddings with PyTorch's, at several batch sizes and lengths."""

import argparse
import json
import subprocess
from pathlib import Path

import torch
import transformers
from export import MAX_TOKENS, MODEL, Embedder

TOLERANCE = 1e-4
SENTENCES = [
    "Yes.",
    "A compiler turns a model into a few fast kernels.",
    "Über den Wolken muss die Freiheit wohl grenzenlos sein, n'est-ce pas?",
    "The ferry was late, so we walked along the harbour and counted the boats until it came.",
]
BATCHES = [
    SENTENCES[:1],
    SENTENCES[1:2],
    SENTENCES,
    SENTENCES * 10,
    [SENTENCES[3] * 5, SENTENCES[0]],
    [" ".join(SENTENCES) * 20, *SENTENCES[1:3]],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built Rust program")
    parser.add_argument("folder", type=Path, help="what export.py wrote")
    args, flags = parser.parse_known_args()
    model, tokenizer = Embedder().eval(), transformers.AutoTokenizer.from_pretrained(MODEL)
    for batch in BATCHES:
        printed = subprocess.check_output([args.program, args.folder, *flags], input="\n".join(batch), encoding="utf-8")
        found = torch.tensor([json.loads(line) for line in printed.splitlines()])
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        with torch.no_grad():
            expected = model(tokens["input_ids"], tokens["attention_mask"])
        print(f"{list(tokens['input_ids'].shape)}: the largest difference is {(found - expected).abs().max():.1e}")
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)


if __name__ == "__main__":
    main()
