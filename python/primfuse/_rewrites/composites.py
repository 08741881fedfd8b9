"""Stand-ins for the definitions that PyTorch uses only while it traces, where those differ from eager's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._errors import Error
from .._torch.operators import native_definition
from .._torch.patches import keeping_unused, replaced_kernels, updating_through_copies
from .._torch.version import is_older_than
from . import image_formats, layouts, margin_losses, math_attention, running_products, small_attention
from .decompositions import eager_takes

_aten = torch.ops.aten

_RESIZING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""


@contextlib.contextmanager
def as_in_eager(values: Iterable[object] = ()) -> Iterator[None]:
    """Puts the stand-ins in place, for one trace. `values` are those that it is known to meet."""
    with (
        replaced_kernels(*_stand_ins(), image_formats.with_corrections(layouts.corrections(), values)),
        updating_through_copies(layouts.would_lose_layout),
        keeping_unused([_aten._assert_async.default, _aten._linalg_check_errors.default]),
    ):
        yield


@functools.cache
def _stand_ins() -> tuple[dict[Any, Callable[..., Any] | None], dict[Any, Callable[..., Any]]]:
    """Each op's definition, or None to keep it whole for its ref; and the shape rules that whole ops then need."""
    definitions: dict[Any, Callable[..., Any] | None] = {_aten.hardshrink.default: None, _aten.softshrink.default: None}
    definitions[small_attention.COMPOSITE] = small_attention.WHOLE
    definitions[_aten._pad_circular.default] = _pad_circular
    definitions[math_attention.OP] = math_attention.define
    definitions[running_products.OP] = running_products.gradient
    shape_rules: dict[Any, Callable[..., Any]] = {}
    for name in _RESIZING.split():
        packet = getattr(_aten, name)
        definitions |= {packet.default: None, packet.vec: functools.partial(_resize, packet.default)}
        shape_rules[getattr(_aten, f"{name}_backward").default] = _resized_gradient
    if is_older_than("2.16"):
        definitions |= {_aten.dropout.default: _dropout, _aten.one_hot.default: _one_hot}
    for op, definition in {**margin_losses.definitions(), _aten.max_pool1d.default: _max_pool1d}.items():
        definitions[op] = _refusing_dtypes(op, definition)
    return definitions, shape_rules


def _resize(op: Any, image: torch.Tensor, sizes: Sequence[int] | None, *options: Any) -> Any:
    """Only finds the sizes. The options end with the factors."""
    *corners, factors = options
    if (sizes is None) == (factors is None) or len(sizes or factors) != image.dim() - 2:
        raise RuntimeError("resizing takes either a size or a scale factor for each dimension after the channels")
    if sizes is None:
        pairs = zip(image.shape[2:], factors, strict=True)
        sizes = [extent * int(by) if int(by) == by else torch.sym_int(extent * by) for extent, by in pairs]
    return op(image, sizes, *corners, *(factors or ()))


def _resized_gradient(gradient: torch.Tensor, _sizes: Any, input_shape: Any, *_options: Any) -> torch.Tensor:
    return gradient.new_empty(input_shape)


def _dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    """When it drops nothing, eager returns the input itself."""
    if train and 0 < p <= 1:
        return torch.native_dropout(x, p, train)[0]
    return native_definition(_aten.dropout.default)(x, p, train)


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> Any:
    """Looks each label up among the classes, which checks its range."""
    if labels.dtype != torch.int64 or (isinstance(num_classes, int) and num_classes < 1):
        return native_definition(_aten.one_hot.default)(labels, num_classes)
    classes = torch.arange(num_classes, device=labels.device)
    checked = classes.index_select(0, labels.flatten()).view(labels.shape)
    return (checked.unsqueeze(-1) == classes).long()


def _pad_circular(x: torch.Tensor, widths: Sequence[int]) -> Any:
    """Joins slices, which become one read. PyTorch's definition is a chain of copies within the result."""
    sides = list(zip(range(-1, -x.dim(), -1), widths[::2], widths[1::2], strict=False))
    is_usual = 0 < len(widths) == 2 * len(sides) and x.dim() - len(sides) in (1, 2)
    if not (is_usual and all(0 <= width <= x.shape[dim] for dim, *both in sides for width in both)):
        return native_definition(_aten._pad_circular.default)(x, widths)
    if x.requires_grad:
        x = x.narrow(0, 0, x.shape[0])  # A slice's gradient is row-major, as eager's is here.
    for dim, before, after in sides:
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x.clone(memory_format=torch.contiguous_format)


def _max_pool1d(x: torch.Tensor, *window: Any) -> Any:
    """Where no gradient is needed, the CPU has a kernel of its own, whose result is row-major."""
    pooled = native_definition(_aten.max_pool1d.default)(x, *window)
    return pooled.contiguous() if x.is_cpu and not pooled.requires_grad else pooled


def _refusing_dtypes(op: Any, definition: Callable[..., Any]) -> Callable[..., Any]:
    def define(*args: Any, **kwargs: Any) -> Any:
        if not eager_takes(op, args):
            dtypes = ", ".join(str(arg.dtype) for arg in args if isinstance(arg, torch.Tensor))
            raise Error(f"PyTorch has no kernel of {op} for {dtypes}")
        return definition(*args, **kwargs)

    return define
