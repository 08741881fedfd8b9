"""What the extension module calls. It reads these by name: see python/src/torch.rs."""

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .modes import outside_tracing
from .products import product_switches as product_switches
from .profiler import PROFILER as PROFILER
from .profiler import PROFILING_FLAG as PROFILING_FLAG
from .profiler import Ranges as Ranges
from .spelling import DTYPES as DTYPES
from .spelling import WORDS as WORDS

_guards: Any = torch._C._dynamo.guards
empty_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda
reinterpret = _guards._reinterpret_tensor
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
exchange_gpu = getattr(torch._C, "_cuda_exchangeDevice", None)
restore_gpu = getattr(torch._C, "_cuda_maybeExchangeDevice", None)
_matches_schema = torch._C._check_schema_allow_fake_script_object

# These have generated bindings with the operator's own signature, which skip the boxed dispatcher.
_BOUND_DIRECTLY = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten.convolution")


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """As `copy_`, but also into an expanded target, which takes the first element along each expanded dimension."""
    for dim, (extent, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and extent > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.data.copy_(source.detach())


def view_as_dtype(
    base: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """As `reinterpret`, for another dtype. `offset` counts elements of the narrower of the two."""
    start = int(base.storage_offset()) * base.itemsize + offset * min(base.itemsize, dtype.itemsize)
    if start % dtype.itemsize:
        raise RuntimeError(f"a view as {dtype} cannot start at byte {start} of its storage")
    view = torch.empty(0, dtype=dtype, device=base.device)
    return view.set_(base.untyped_storage(), start // dtype.itemsize, shape, strides)


def c_function(name: str) -> int:
    """The address of a function of PyTorch's stable C interface."""
    return ctypes.cast(getattr(_libtorch(), name), ctypes.c_void_p).value or 0


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


def handle_offset() -> int:
    """Where, in the Python object of a tensor, the `at::Tensor` lies that the C interface takes a pointer to."""
    probe, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, word)
    return next(at for at in offsets if ctypes.c_void_p.from_address(id(probe) + at).value == probe._cdata)


def key_set_offset() -> int:
    """Where, in what an `at::Tensor` points at, its dispatch keys lie."""
    with outside_tracing():
        probe, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_uint64)
    keys = torch._C._dispatch_keys(probe).raw_repr()
    return next(at for at in range(0, 256, word) if ctypes.c_uint64.from_address(probe._cdata + at).value == keys)


def lazy_keys() -> int:
    """The dispatch keys of a tensor that is more than its memory."""
    names = "Negative Conjugate ZeroTensor Batched FuncTorchBatched FuncTorchGradWrapper Functionalize Python"
    keys = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in names.split())
    return functools.reduce(operator.or_, keys)


def declared_effects(
    name: str, args: Sequence[Sequence[int]], results: int
) -> tuple[list[int], list[int | None]] | None:
    """The operands that a call of TorchScript writes, and the one that each result may be a view of.

    `args` has the operands in each argument. None if no schema fits.
    """
    try:
        packet = operator.attrgetter(name.replace("torch_prims.", "prims.", 1))(torch.ops)
        schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    except AttributeError:
        return None
    for schema in sorted(schemas, key=lambda schema: schema.is_mutable):
        formals = list(zip(schema.arguments, args, strict=False))
        if len(schema.arguments) != len(args) or not all(_fits(formal, operands) for formal, operands in formals):
            continue
        writes = [operand for formal, operands in formals if formal.is_write for operand in operands]
        shared = [(formal.alias_info.before_set, operands) for formal, operands in formals if formal.alias_info]
        aliases: list[int | None] = []
        for position in range(results if schema.returns else 0):
            info = schema.returns[min(position, len(schema.returns) - 1)].alias_info
            # The members of a list of views are not labelled.
            bases = (
                own for labels, own in shared if info and own and (not info.before_set or labels & info.before_set)
            )
            aliases.append(next(bases, [None])[0])
        return writes, aliases if any(base is not None for base in aliases) else []
    return None


def _fits(formal: Any, operands: Sequence[int]) -> bool:
    """A number may stand for a tensor that is only read, but no tensor for a number."""
    return "Tensor" in str(formal.type) if operands else not formal.is_write or "Optional" in str(formal.type)


def find_operator(name: str) -> Callable[..., object]:
    """The fastest callable for the operator that the aten dialect names so."""
    if name.endswith(".default") and name.removesuffix(".default") in _BOUND_DIRECTLY:
        bound: Callable[..., object] = getattr(torch, name.split(".")[1])
        return bound
    found = operator.attrgetter(name.replace("torch_prims.", "prims.", 1))(torch.ops)
    return _Unresolved(found) if isinstance(found, torch._ops.OpOverloadPacket) else _unwrap(found)


def _unwrap(overload: Any) -> Callable[..., object]:
    function: Callable[..., object] = overload._op if type(overload) is torch._ops.OpOverload else overload
    return function


class _Unresolved:
    """One call whose overload is not named, as in TorchScript, which passes even keyword-only arguments by position."""

    def __init__(self, packet: Any) -> None:
        self.packet = packet
        self.resolved: tuple[Callable[..., object], list[str]] | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.resolved = self.resolved or self._resolve(args, kwargs)
        function, keywords = self.resolved
        positional = len(args) - len(keywords)
        return function(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)), **kwargs)

    def _resolve(self, args: Sequence[object], kwargs: dict[str, object]) -> tuple[Callable[..., object], list[str]]:
        for overload in (getattr(self.packet, name) for name in self.packet.overloads()):
            formals = overload._schema.arguments
            keywords = [formal.name for formal in formals if formal.kwarg_only]
            # TorchScript's own overloads, such as `add` of two lists, would take a tensor as a list or a number.
            if not kwargs and len(formals) == len(args) and torch._C._dispatch_has_kernel(overload.name()):
                positional = len(args) - len(keywords)
                named = dict(zip(keywords, args[positional:], strict=True))
                with contextlib.suppress(RuntimeError):
                    if _matches_schema(overload._schema, *args[:positional], **named):
                        return _unwrap(overload), keywords
        return self.packet._op, []
