"""The global switches that change what a trace holds."""

from collections.abc import Callable

import torch
import torch.utils._device
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource

from .products import multiplies_in_tf32

_ATTENTION_SWITCHES = (
    "_get_flash_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_overrideable_sdp_enabled",
    "_get_math_sdp_allow_fp16_bf16_reduction",
    "_get_sdp_priority_order",
)
_SWITCHES: list[Callable[[], object]] = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch._C._get_deterministic_algorithms,
    torch._C._get_deterministic_algorithms_warn_only,
    torch._C._get_deterministic_fill_uninitialized_memory,
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    multiplies_in_tf32,
    torch.backends.mha.get_fastpath_enabled,
    lambda: [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
    lambda: getattr(torch.utils._device, "CURRENT_DEVICE", None),
    *(getattr(torch._C, name) for name in _ATTENTION_SWITCHES),
]


def global_state() -> tuple[object, ...]:
    """The switches of PyTorch that change what a trace holds. Every cache of traces has them in its key."""
    values = [read() for read in _SWITCHES]
    return tuple([tuple(value) if isinstance(value, list) else value for value in values])


def attention_switches() -> list[object]:
    return [getattr(torch._C, name)() for name in _ATTENTION_SWITCHES]


def guard_attention_switches() -> None:
    """Has Dynamo compile the current frame again when another attention kernel would be chosen."""
    if torch._guards.CompileContext.try_get() is None or torch._guards.TracingContext.try_get() is None:
        return
    for name in _ATTENTION_SWITCHES:
        switch = CallFunctionNoArgsSource(AttrSource(AttrSource(ImportSource("torch"), "_C"), name))
        install_guard(switch.make_guard(GuardBuilder.EQUALS_MATCH))


def convolves_in_tf32() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()
