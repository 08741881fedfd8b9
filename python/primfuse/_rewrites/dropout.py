"""Dropout inside an activation checkpoint, as a pure function of a seed.

Backward then draws the mask again in its own kernels. Otherwise PyTorch would run the op twice, and save and restore
its generator around that.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._graphs.writer import Writer, example
from .._torch.partitioner import is_recomputed, mark_saved
from .._torch.tensors import is_plain_fake
from .._torch.tracers import on_fakes_like

_aten = torch.ops.aten
_WORD = 2**32 - 1


@torch.library.custom_op("primfuse::seeded_mask", mutates_args=())
def _seeded_mask(seed: torch.Tensor, stream: int, size: Sequence[int], p: float) -> torch.Tensor:
    """True with probability `p`. This repeats the op's ref bit for bit, for when PyTorch runs one of the two graphs."""
    position = torch.arange(math.prod(size), device=seed.device).view(size)
    counter = [half & _WORD for whole in (position, seed) for half in (whole, whole >> 32)]
    for step in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        highs = (
            (second >> 32) ^ counter[1] ^ (stream + step * 0x9E3779B9),
            (first >> 32) ^ counter[3] ^ step * 0xBB67AE85,
        )
        counter = [word & _WORD for word in (highs[0], second, highs[1], first)]
    return (counter[0] & (2**24 - 1)).float() * 2**-24 < p


_seeded_mask.register_fake(lambda seed, _stream, size, _p: seed.new_empty(size, dtype=torch.bool))


def seed_checkpointed_dropout(joint: fx.GraphModule) -> None:
    """Rewrites each dropout of a joint graph that backward is to repeat. Those of one device share a seed."""
    seeds: dict[torch.device, fx.Node] = {}
    for stream, node in enumerate(joint.graph.find_nodes(op="call_function", target=_aten.native_dropout.default)):
        args: Any = node.args
        x, p, train = args
        takes_items = all(user.target is operator.getitem for user in node.users)
        if not (is_recomputed(node) and train and isinstance(p, float) and takes_items and is_plain_fake(example(x))):
            continue
        write, device = Writer(joint, node), example(x).device
        with on_fakes_like(example(x)):
            seed = seeds.get(device) or write(_aten.randint.low, -(2**63), 2**63 - 1, [], device=device)
            size = [
                own if isinstance(own, int) else write(_aten.sym_size.int, x, dim)
                for dim, own in enumerate(example(x).shape)
            ]
            mask = write.like(
                write(torch.ops.primfuse.seeded_mask.default, seed, stream, size, 1 - p), example(node)[1]
            )
            scaled = write(_aten.native_dropout_backward.default, x, mask, 1 / (1 - p) if p < 1 else 0.0)
        results = scaled, mask
        scaled.meta["val"] = example(node)[0]
        for written in write.written:
            written.meta = node.meta | written.meta
        for saved in (seeds.setdefault(device, seed), *(own for own in size if isinstance(own, fx.Node))):
            mark_saved(saved)
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            joint.graph.erase_node(item)
        joint.graph.erase_node(node)
