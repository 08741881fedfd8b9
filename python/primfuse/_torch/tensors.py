"""What a tensor, real or fake, is and where it lies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from .spelling import DTYPES

_DTYPES = frozenset(DTYPES.values())


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements are exactly what its strides find in its storage."""
    plain = tensor.layout == torch.strided and tensor.dtype in _DTYPES and tensor.device.type in ("cpu", "cuda")
    return plain and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors, real or fake, that share a storage."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_plain_fake(value: object) -> bool:
    """Whether an example stands for an ordinary dense tensor."""
    return type(value) is FakeTensor and is_addressable(value)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor, of any dtype, is real and has strides into a storage of its own."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_transformed(tensor))
    return is_plain and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether the tensor is batched, belongs to `torch.func`, or stands for zeros."""
    functorch = torch._C._functorch
    wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return wrapped or tensor._is_zerotensor()


def has_duals(values: Sequence[object]) -> bool:
    """Whether any of the values has a tangent, for forward-mode differentiation."""
    if forward_ad._current_level < 0:
        return False
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def was_written(fake: Any) -> bool:
    """Whether tracing has updated the fake tensor, or another view of its base."""
    return bool(fake._version)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
