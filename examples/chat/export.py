"""Saves HuggingFaceTB/SmolLM2-135M-Instruct and its tokenizer to a folder, for the Rust program beside this file."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch.export import Dim

import primfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The tokens of a conversation, and of one call. The Rust program has the same two numbers.
CONTEXT, CHUNK = 2048, 512
CANDIDATES = 40
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


class Matrix(torch.nn.Module):
    """A linear layer whose weights are stored narrow and used in float32. Bytes have a scale for each row."""

    weight: torch.Tensor
    scale: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        scale = weight.abs().amax(1) / 127 if dtype == torch.int8 else None
        self.register_buffer("scale", scale)
        self.register_buffer("weight", (weight if scale is None else (weight / scale[:, None]).round()).to(dtype))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sums = F.linear(x, self.weight.float())
        return sums if self.scale is None else sums * self.scale

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.weight[ids].float()
        return rows if self.scale is None else rows * self.scale[ids, None]


class Chat(torch.nn.Module):
    """Takes the next tokens of a conversation, and draws the one after them. The cache is its state."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        for parent in list(self.model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, Matrix(child.weight.detach(), dtype))
        config = self.model.config
        self.cache = transformers.StaticCache(config, CONTEXT)
        self.cache.early_initialization(
            1, config.num_key_value_heads, config.head_dim, torch.float32, self.model.device
        )
        for at, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{at}", getattr(layer, name))

    def forward(self, ids: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
        # The model's table of embeddings is its last layer's matrix.
        embedded = self.model.lm_head.rows(ids)[None]
        logits = self.model(inputs_embeds=embedded, cache=self.cache, logits_to_keep=1).logits[0, -1]
        # The largest logit under Gumbel noise is a sample of the softmax. With no temperature it is the greedy token.
        best, tokens = logits.topk(CANDIDATES)
        noise = -torch.rand_like(best).clamp(min=1e-20).log().neg().log()
        return torch.gather(tokens, 0, (best + temperature * noise).argmax(0, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", choices=DTYPES, default="bfloat16")
    parser.add_argument("--target", action="append", help="cpu, x86-64-v3, sm_90, ...; may be repeated")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    examples, dims = (torch.ones(64, dtype=torch.int64), torch.zeros(())), ({0: Dim.DYNAMIC(min=1, max=CHUNK)}, None)
    primfuse.export(Chat(DTYPES[args.weights]).eval(), examples, args.folder / "model.pfx", dims, target=args.target)
    transformers.AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.save(str(args.folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
