"""The samples of an OpInfo, and their variants in other layouts and dtypes."""

import contextlib
import itertools
import random
import re

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# How many of an op's samples, those with the most dimensions, are also tried in each layout and with a NaN.
VARIED_SAMPLES = 3
IMAGE_RANK = 4
MULTI_HEAD_DROPOUT = 10
FACTORISATIONS = re.compile(r"eig|svd|lstsq|pinv|matrix_(rank|exp|norm)|cond|^(linalg\.)?norm$")


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def arguments(sample):
    """Attention loses its dropout, whose draws are not eager's."""
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    if "q_proj_weight" in kwargs:
        args = (*args[:MULTI_HEAD_DROPOUT], 0.0, *args[MULTI_HEAD_DROPOUT + 1 :])
    return args, kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {})


def describe(call):
    return repr(tree_map_only(torch.Tensor, Brief, call))[:400]


class Brief:
    def __init__(self, x):
        self.text = f"{x.dtype}{list(x.shape)}" + (f"{x.stride()}" if x.layout == torch.strided else "")

    def __repr__(self):
        return self.text


def calls(op, device, dtype, requires_grad, seed, with_references):
    """The arguments of each kind of sample in turn: variants, ordinary, non-contiguous, and the references."""
    generator = random.Random(seed)
    ordinary, references = list(op.sample_inputs(device, dtype, requires_grad)), []
    generator.shuffle(ordinary)
    dense = [s for s in reversed(ordinary) if all(t.layout == torch.strided for t in tensors(arguments(s)))]
    if op.reference_inputs_func and with_references:
        # Some reference sets fail part of the way, by asking for the gradient of an integer.
        with contextlib.suppress(ValueError):
            references.extend(op.reference_inputs(device, dtype, requires_grad))
    generator.shuffle(references)
    richest = with_most_dimensions(map(arguments, dense))
    # A NaN may end the process: by an assertion on a GPU, or inside LAPACK.
    survives_nan = device == "cpu" and not FACTORISATIONS.search(op.name)
    variants = [*in_other_layouts(richest), *(with_a_nan(richest) if survives_nan and not requires_grad else ())]
    generator.shuffle(variants)
    kinds = (map(arguments, kind) for kind in (ordinary, (sample.noncontiguous() for sample in dense), references))
    return (call for turn in itertools.zip_longest(variants, *kinds) for call in turn if call is not None)


def row_major(rank):
    return range(rank)


def transposed(rank):
    return range(rank)[::-1]


def channels_last(rank):
    return [0, *range(2, rank), 1] if rank > 2 else transposed(rank)


def with_most_dimensions(given):
    def dimensions(call):
        return max((sum(extent > 1 for extent in x.shape) for x in tensors(call) if x.numel()), default=0)

    return [call for call in sorted(given, key=dimensions, reverse=True)[:VARIED_SAMPLES] if dimensions(call)]


def with_a_nan(richest):
    """A NaN in the first element, which is the one that gets read in place of any that an op hides."""
    for call in richest:
        first = tensors(call)[0]
        if first.is_floating_point() and first.numel():
            spoilt = first.clone(memory_format=torch.contiguous_format)
            spoilt.view(-1)[0] = torch.nan
            yield tree_map_only(torch.Tensor, lambda x, old=first, new=spoilt: new if x is old else x, call)


def in_other_layouts(richest):
    """Samples with all their tensors transposed or channels-last, and with only the first or only the others so."""
    for call in [*richest, *as_image(richest[:1])]:
        pairs = [(transposed, transposed), (channels_last, channels_last)]
        if sum(x.dim() > 1 for x in tensors(call)) > 1:
            pairs += [(channels_last, row_major), (row_major, transposed)]
        for first, others in pairs if any(x.dim() > 1 for x in tensors(call)) else ():
            orders = itertools.chain([first], itertools.repeat(others))
            yield tree_map_only(torch.Tensor, lambda x, orders=orders: nested(x, next(orders)(x.dim())), call)


def nested(x, order):
    relaid = torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device)
    return relaid.copy_(x.detach()).requires_grad_(x.requires_grad)


def as_image(given):
    """Samples with leading dimensions added, as only images have a channels-last format that ops keep.

    Those with indices are left out: they could then be out of range, which not every kernel of eager checks.
    """
    for call in given:
        rank = tensors(call)[0].dim()
        if 0 < rank < IMAGE_RANK and all(x.dtype == tensors(call)[0].dtype != torch.int64 for x in tensors(call)):

            def widen(x, rank=rank):
                wide = x.detach().expand(*(2, 3, 2)[: IMAGE_RANK - rank], *x.shape) if x.dim() == rank else x.detach()
                return wide.contiguous().requires_grad_(x.requires_grad)

            yield tree_map_only(torch.Tensor, widen, call)


def in_dtype(op, device, dtype, seed):
    """Samples with all their values converted to `dtype`, and with each tensor alone converted, fullest first."""
    usual = torch.float32 if torch.float32 in op.supported_dtypes(device) else torch.int64
    if usual not in op.supported_dtypes(device):
        return
    ordinary = [arguments(sample) for sample in itertools.islice(op.sample_inputs(device, usual), 40)]
    random.Random(seed).shuffle(ordinary)
    ordinary.sort(key=lambda call: -sum(x.numel() > 1 for x in tensors(call)))
    for call in ordinary[:2]:
        if all(x.layout == torch.strided and x.numel() for x in tensors(call)):
            yield tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype == usual else x, call)
            leaves, structure = tree_flatten(call)
            positions = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.dtype != dtype]
            for at in positions[:5] if len(tensors(call)) > 1 else ():
                yield tree_unflatten([*leaves[:at], leaves[at].to(dtype), *leaves[at + 1 :]], structure)
