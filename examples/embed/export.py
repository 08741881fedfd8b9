"""Saves sentence-transformers/all-MiniLM-L6-v2 and its tokenizer to a folder, for the Rust program beside this file."""

import argparse
from pathlib import Path

import torch
import transformers
from torch.export import Dim

import primfuse

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class Embedder(torch.nn.Module):
    """The encoder, the mean over each sentence's tokens, and a scaling to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append", help="cpu, x86-64-v3, sm_90, ...; may be repeated")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    ids = torch.ones(8, 32, dtype=torch.int64)
    dims = {0: Dim("batch", max=1024), 1: Dim("length", max=MAX_TOKENS)}
    primfuse.export(Embedder().eval(), (ids, ids), args.folder / "model.pfx", (dims, dims), target=args.target)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.save(str(args.folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
