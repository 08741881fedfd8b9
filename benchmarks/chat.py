#!/usr/bin/env python3
"""The chat example beside llama.cpp, on all of this CPU's cores, with 16-bit and 8-bit weights.

    chat.py CHAT_PROGRAM LLAMA_BENCH FOLDER

Needs `gguf`. FOLDER receives both engines' models, and keeps them for the next run. The engines take turns, each figure
is a median, and each run is a new process. llama.cpp has F16 or Q8_0 weights, and its default settings.
The first token is the wall time of a process that loads the model and reads the prompt.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gguf
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORT = Path(__file__).parents[1] / "examples/chat/export.py"
FORMATS = {"bfloat16": gguf.GGMLQuantizationType.F16, "int8": gguf.GGMLQuantizationType.Q8_0}
PROMPT = "Continue this story at length. " + "The river rose all night, and by morning the bridge was gone. " * 7
ROUNDS, TOKENS = 5, 128


def write_gguf(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    """Only what `llama-bench` needs: it has no vocabulary, and the rows of its heads are not reordered."""
    model = hf.AutoModel.from_pretrained(MODEL).float()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        own = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.numpy(), own)
        writer.add_tensor(names.get_name(f"model.{name}", try_suffixes=[".weight"]), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def timed(command: list, text: str = "") -> tuple[subprocess.CompletedProcess, float]:
    start = time.perf_counter()
    done = subprocess.run(command, input=text, text=True, capture_output=True, check=True)
    return done, (time.perf_counter() - start) * 1e3


def ours(program: str, folder: Path) -> tuple[int, int, list[float]]:
    """The tokens of the prompt and of the answer, and the three figures. The second conversation is warm."""
    log = timed([program, folder, "--time", f"--tokens={TOKENS + 1}"], f"{PROMPT}\n\n{PROMPT}")[0].stderr
    prompt, prefill, answer, decoding = map(float, re.findall(r"[\d.]+", log.splitlines()[-1]))
    first = timed([program, folder, "--tokens=1"], PROMPT)[1]
    return int(prompt), int(answer), [answer / decoding * 1e3, prompt / prefill * 1e3, first]


def theirs(program: str, file: Path, prompt: int, answer: int) -> list[float]:
    def bench(*flags: object) -> tuple[float, float]:
        common = ["-m", file, "-t", len(os.sched_getaffinity(0)), "-r", 1, "-o", "json"]
        done, milliseconds = timed([program, *map(str, [*common, *flags])])
        return json.loads(done.stdout)[0]["avg_ts"], milliseconds

    decoding, prefill = bench("-p", 0, "-d", prompt, "-n", answer)[0], bench("-p", prompt, "-n", 0)[0]
    return [decoding, prefill, bench("-p", prompt, "-n", 0, "--no-warmup")[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chat")
    parser.add_argument("llama_bench")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    for weights, kind in FORMATS.items():
        folder, file = args.folder / weights, args.folder / f"{weights}.gguf"
        if not (folder / "model.pfx").exists():
            subprocess.run([sys.executable, EXPORT, folder, f"--weights={weights}"], check=True)
        if not file.exists():
            write_gguf(file, kind)
        rounds = []
        for _ in range(ROUNDS):
            prompt, answer, figures = ours(args.chat, folder)
            rounds.append([figures, theirs(args.llama_bench, file, prompt, answer)])
        for engine, *runs in zip(("primfuse", "llama.cpp"), *rounds, strict=True):
            decoding, prefill, first = map(statistics.median, zip(*runs, strict=True))
            speeds = f"decoding {decoding:6.1f} and prefill {prefill:6.0f} tokens/s"
            print(f"{weights:8} {engine:9} {speeds}, first token {first:5.0f} ms ({prompt} + {answer} tokens)")


if __name__ == "__main__":
    main()
