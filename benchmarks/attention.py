#!/usr/bin/env python3
"""`flex_attention` in TFLOP/s on a GPU, beside Inductor's and cuDNN's attention.

    attention.py [--backends inductor,cudnn,primfuse] [--only REGEX]

The data is bfloat16. Only the pairs that a mask shows count as work: 4 operations for each pair and element of a head
forward, and 14 forward and backward. cuDNN knows a causal mask, and gets the others as a tensor.
A result is wrong if its error against float64, on the first head, is above twice cuDNN's.
The last line is the peak memory of a training step at two lengths, beyond that of its inputs.
"""

import argparse
import functools
import re
import sys
from collections.abc import Callable

import compare  # First: it empties the compile caches before torch reads their locations.
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import Workload

BATCH, LENGTH, MODEL_WIDTH, WINDOW, DOCUMENTS = 4, 4096, 2048, 1024, 8
LONG_LENGTHS = (16_384, 65_536)
STARTS = torch.randperm(LENGTH, generator=torch.Generator().manual_seed(0))[: DOCUMENTS - 1]
DOCUMENT_OF = (torch.arange(LENGTH)[:, None] >= STARTS).sum(1).int().cuda()


def causal(_batch, _head, query, key):
    return query >= key


def window(_batch, _head, query, key):
    return (query >= key) & (query - key < WINDOW)


def document(_batch, _head, query, key):
    return (query >= key) & (DOCUMENT_OF[query] == DOCUMENT_OF[key])


def flex(backend: str, mask_mod: Callable, length: int) -> Callable:
    mask = create_block_mask(mask_mod, None, None, length, length, "cuda")
    torch.compiler.reset()
    return compare.compiled(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), backend, fullgraph=True)


def library(kernel: SDPBackend, shown: torch.Tensor | None) -> Callable:
    def attend(q, k, v):
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v, shown, is_causal=shown is None)

    return attend


def heads(batch: int, count: int, length: int, width: int) -> tuple:
    return tuple(torch.randn(batch, count, length, width, device="cuda", dtype=torch.bfloat16) for _ in range(3))


def measure(mask_mod: Callable, width: int, backends: list[str]) -> bool:
    at = torch.arange(LENGTH, device="cuda")
    shown, args = mask_mod(0, 0, at[:, None], at), heads(BATCH, MODEL_WIDTH // width, LENGTH, width)
    pairs = BATCH * MODEL_WIDTH * shown.sum().item()
    cudnn = library(SDPBackend.CUDNN_ATTENTION, None if mask_mod is causal else shown)
    is_right = True
    for backward, operations in ((False, 4), (True, 14)):
        work = Workload("attention", "attention", cudnn, lambda _: args, backward)
        error = functools.partial(error_of_first_head, exact=exact_first_head(shown, args, backward))
        bound = 2 * error(compare.bind(work, cudnn, args)())
        line = f"{mask_mod.__name__:9} {width:5} {'train' if backward else 'infer':6}"
        for backend in backends:
            call = compare.bind(work, cudnn if backend == "cudnn" else flex(backend, mask_mod, LENGTH), args)
            is_accurate = error(call()) <= bound
            seconds = compare.device_time(call, compare.wall_time(call, "cuda"))
            line += f" {operations * pairs / seconds / 1e12:9.0f}{'' if is_accurate else ' WRONG'}"
            is_right &= is_accurate
        print(line, flush=True)
    return is_right


def exact_first_head(shown: torch.Tensor, args: tuple, backward: bool) -> list[torch.Tensor]:
    """The seeds of the gradient are those of the whole, so the result is padded to its shape."""

    def padded(q, k, v):
        first = library(SDPBackend.MATH, shown)(q[:1, :1], k[:1, :1], v[:1, :1])
        return F.pad(first, (0, 0, 0, 0, 0, q.shape[1] - 1, 0, q.shape[0] - 1))

    work = Workload("attention", "attention", padded, lambda _: args, backward)
    return [t.detach()[0, 0].clone() for t in compare.tensors(compare.bind(work, padded, args, wide=True)())]


def error_of_first_head(results, exact: list[torch.Tensor]) -> float:
    return compare.errors([t[0, 0] for t in compare.tensors(results)], exact)[0]


def peak_bytes(length: int) -> int:
    attend, args = flex("primfuse", window, length), heads(1, 8, length, 64)
    call = compare.bind(Workload("attention", "attention", attend, lambda _: args, True), attend, args)
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", default="inductor,cudnn,primfuse")
    parser.add_argument("--only", default="", help="regular expression over 'mask/width' and 'memory'")
    options = parser.parse_args()
    backends = options.backends.split(",")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'mask':9} width {'':6}", *(f"{backend:>9}" for backend in backends))
    cases = [(mask_mod, width) for mask_mod in (causal, window, document) for width in (64, 128)]
    chosen = [case for case in cases if re.search(options.only, f"{case[0].__name__}/{case[1]}")]
    verdicts = [measure(*case, backends) for case in chosen]
    if re.search(options.only, "memory"):
        print(", ".join(f"{length} tokens: {peak_bytes(length) / 2**20:.0f} MiB" for length in LONG_LENGTHS))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
