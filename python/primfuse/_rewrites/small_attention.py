"""Keeps small attention whole, for primfuse to generate. Tracing would pick a library's kernel for it."""

from typing import Any

import torch
from torch import fx

from .. import _primfuse
from .._torch.products import has_wide_x86_vectors
from .._torch.tensors import is_plain_fake
from .attention import arguments_of, example_of, laid_out_as

_SCHEMA = "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, bool enable_gqa)"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _in_pytorch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa).contiguous()


def _result_like(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


# Dynamo's graph may also run in eager, so it calls the composite overload, through which tangents and batches pass.
_library = torch.library.Library("primfuse", "FRAGMENT")
for _overload, _key in (("", "CompositeImplicitAutograd"), (".whole", "CompositeExplicitAutograd")):
    _library.define(f"attention{_overload}{_SCHEMA} -> Tensor")
    _library.impl(f"attention{_overload}", _in_pytorch, _key)
_library.impl("attention.whole", _result_like, "Meta")
COMPOSITE: Any = torch.ops.primfuse.attention.default
WHOLE: Any = torch.ops.primfuse.attention.whole


def claim_small_attention(module: fx.GraphModule, simulates_gpu: bool) -> None:
    """Gives primfuse's own name to each attention that it runs faster than a library does."""
    calls = module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    claimed = [call for call in calls if _is_claimed(call, simulates_gpu)]
    for call in claimed:
        arguments, example = arguments_of(call), example_of(call)
        with module.graph.inserting_before(call):
            tensors = [_cast(arguments.get(name), example.dtype) for name in ("query", "key", "value", "attn_mask")]
            settings = arguments.get("is_causal", False), arguments.get("scale"), arguments.get("enable_gqa", False)
            result = module.graph.call_function(COMPOSITE, (*tensors, *settings))
            call.replace_all_uses_with(laid_out_as(fx.Proxy(result), example))
        result.meta["stack_trace"] = call.meta.get("stack_trace")
        module.graph.erase_node(call)
    if claimed:
        module.recompile()


def _is_claimed(call: fx.Node, simulates_gpu: bool) -> bool:
    arguments, result = arguments_of(call), example_of(call)
    names = [name for name in ("query", "key", "value", "attn_mask") if arguments.get(name) is not None]
    tensors = [example_of(arguments[name]) for name in names]
    if not all(map(is_plain_fake, (result, *tensors))) or result.requires_grad or result.dtype not in _DTYPES:
        return False
    query, key = tensors[:2]
    # Autocast would round such a mask, and the graph does not show whether it is on.
    if query.dtype == result.dtype and any(mask.dtype not in (torch.bool, result.dtype) for mask in tensors[3:]):
        return False
    settings = [arguments.get(name) for name in ("dropout_p", "is_causal", "scale", "enable_gqa")]
    if any(isinstance(setting, fx.Node) for setting in settings) or settings[0] or (settings[1] and len(tensors) > 3):
        return False
    if any(tensor.dim() != 4 for tensor in tensors[:3]) or _sizes(query, 3) != _sizes(result, 3):
        return False
    sizes = query.shape[2], query.shape[1], key.shape[1]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return False
    sides = [*query.shape, key.shape[2], result.shape[3]]
    if all(isinstance(side, int) for side in sides) and _nest_wins(result, sides, bool(settings[1]), simulates_gpu):
        return True
    return _primfuse.has_few_queries(sizes[0], sizes[1] // sizes[2])


def _nest_wins(result: torch.Tensor, sides: list[int], is_causal: bool, simulates_gpu: bool) -> bool:
    if result.is_cuda or simulates_gpu:
        return result.dtype.itemsize == 2 and _primfuse.is_brief_attention(sides)
    # A CPU's library is as fast at each score, but skips hidden ones only in blocks of hundreds of keys.
    is_measured = result.is_cpu and result.dtype == torch.float32 and has_wide_x86_vectors()
    return is_causal and is_measured and _primfuse.is_cached_attention(sides)


def _sizes(tensor: torch.Tensor, count: int) -> list[str]:
    """As text, since comparing symbolic sizes would add guards."""
    return [str(size) for size in tensor.shape[:count]]


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """What autocast, which does not know the new op, would have done."""
    if tensor is None or not example_of(tensor).is_floating_point() or example_of(tensor).dtype == dtype:
        return tensor
    return tensor.graph.call_method("to", (tensor, dtype))
