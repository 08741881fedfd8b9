"""The ops from which a custom lowering builds its result.

    lowerings = {"aten::nan_to_num": lambda x, *rest: prims.where(prims.ne(x, x), 0.0, x)}

Elementwise ops broadcast their operands, but never promote: tensors must share a dtype, which numbers take on. An op
on 16-bit floats computes in float32 and rounds its result, as PyTorch does. Dimensions may be negative.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ._errors import Error
from ._primfuse import Node
from ._torch.spelling import DTYPES

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number"

_NARROW = [dtype for dtype in DTYPES.values() if dtype.is_floating_point and dtype.itemsize < 4]


def _operator(op: str, reflected: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: _map(op, other, self) if reflected else _map(op, self, other)


class Tensor:
    """A tensor inside a lowering. It has Python's operators, and `x[i, j]` is `gather(x, i, j)`."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._node.shape)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._node.dtype]

    def __bool__(self) -> bool:
        raise Error("a lowering cannot branch on a tensor's values; use prims.where")

    def __getitem__(self, indices: "Tensor | int | tuple[Tensor | int, ...]") -> "Tensor":
        return gather(self, *indices) if isinstance(indices, tuple) else gather(self, indices)

    def __neg__(self) -> "Tensor":
        return neg(self)

    def __invert__(self) -> "Tensor":
        return bitwise_not(self)

    def __floordiv__(self, divisor: Operand) -> "Tensor":
        return div(self - self % divisor, divisor)

    def __mod__(self, divisor: Operand) -> "Tensor":
        left = fmod(self, divisor)
        return where(ne(left, 0) & ne(left < 0, divisor < 0), left + divisor, left)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __pow__ = _operator("pow")


def _alike(operands: Sequence[Operand]) -> list[Tensor]:
    """The operands as tensors, with numbers in the dtype that the first tensor is computed in."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
    if len(dtypes) > 1:
        raise Error(f"prims do not promote {' and '.join(sorted(map(str, dtypes)))}; use prims.convert")
    dtype = dtypes.pop() if dtypes else torch.tensor(operands).dtype
    if not dtype.is_floating_point and any(isinstance(x, float) and not x.is_integer() for x in operands):
        raise Error(f"prims do not promote {dtype} to hold a float; use prims.convert")
    return [x if isinstance(x, Tensor) else full((), x, torch.float32 if dtype in _NARROW else dtype) for x in operands]


def _map(op: str, *operands: Operand) -> Tensor:
    """`op` of the operands, which for "select" start with a condition."""
    conditions = _alike(operands[:1]) if op == "select" else []
    values = _alike(operands[len(conditions) :])
    narrow = next((value.dtype for value in values if value.dtype in _NARROW), None)
    values = [convert(value, torch.float32) if narrow else value for value in values]
    result = Tensor(Node.map(op, [tensor._node for tensor in (*conditions, *values)]))
    return convert(result, narrow) if narrow and result.dtype != torch.bool else result


def _unary(op: str) -> Callable[[Operand], Tensor]:
    return lambda x: _map(op, x)


def _binary(op: str, reflected: bool = False) -> Callable[[Operand, Operand], Tensor]:
    return lambda x, y: _map(op, y, x) if reflected else _map(op, x, y)


neg, abs, sqrt, rsqrt, floor, ceil, trunc, round = map(
    _unary, ["neg", "abs", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round"]
)
exp, exp2, expm1, log, log2, log10, log1p = map(_unary, ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p"])
sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
erf, erfc, lgamma, bitwise_not = map(_unary, ["erf", "erfc", "lgamma", "not"])
# On integers, `div` truncates.
add, sub, mul, div, fmod, pow, minimum, maximum = map(_binary, ["add", "sub", "mul", "div", "rem", "pow", "min", "max"])
atan2, hypot, copysign, shift_left, shift_right = map(_binary, ["atan2", "hypot", "copysign", "shl", "shr"])
bitwise_and, bitwise_or, bitwise_xor, eq, ne, lt, le = map(_binary, ["and", "or", "xor", "eq", "ne", "lt", "le"])
gt, ge = _binary("lt", reflected=True), _binary("le", reflected=True)


def fma(x: Operand, y: Operand, addend: Operand) -> Tensor:
    """`x * y + addend`, rounded once."""
    return _map("fma", x, y, addend)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Tensor:
    """`chosen` where `condition` holds, and `otherwise` elsewhere."""
    return _map("select", condition, chosen, otherwise)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in another dtype."""
    return Tensor(x._node.convert(_dtype_name(dtype)))


def full(shape: Sequence[int], value: Number, dtype: torch.dtype) -> Tensor:
    """`value` everywhere, on the device of the op's arguments."""
    return Tensor(Node.full(shape, value, _dtype_name(dtype)))


def iota(shape: Sequence[int], dim: int) -> Tensor:
    """Each element's own int64 index along `dim`."""
    return Tensor(Node.iota(shape, _dim(dim, len(shape))))


def elementwise(shape: Sequence[int], element: Callable[..., Tensor]) -> Tensor:
    """The tensor whose element at `i, j, ...` is `element(i, j, ...)`.

    `elementwise((n, m), lambda i, j: x[j, n - 1 - i])` rotates `x`. Index arithmetic becomes address arithmetic.
    """
    result = element(*(iota(shape, dim) for dim in range(len(shape))))
    return broadcast(result, shape, range(len(shape) - len(result.shape), len(shape)))


def gather(x: Tensor, *indices: Tensor | int) -> Tensor:
    """`x` at one int64 index for each of its dimensions, broadcast together. An index out of range is an error."""
    if len(indices) != len(x.shape):
        raise Error(f"a tensor of shape {x.shape} takes {len(x.shape)} indices, not {len(indices)}")
    return Tensor(x._node.gather([index._node for index in _alike(indices)])) if indices else x


def broadcast(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    """`x` stretched to `shape`, with its dimension `k` becoming `dims[k]`."""
    return Tensor(x._node.broadcast(shape, [_dim(dim, len(shape)) for dim in dims]))


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """`x` with dimension `k` taken from `dims[k]`."""
    return Tensor(x._node.permute([_dim(dim, len(x.shape)) for dim in dims]))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in row-major order."""
    return Tensor(x._node.reshape(shape))


def slice(x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    """`length` elements along `dim`, from `start` by `step`, which may be negative."""
    return Tensor(x._node.slice(_dim(dim, len(x.shape)), start, length, step))


def cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`parts`, joined along `dim`."""
    return Tensor(Node.cat([part._node for part in parts], _dim(dim, len(parts[0].shape))))


def _accumulate(x: Tensor, op: Callable[[Node], Node]) -> Tensor:
    if x.dtype not in _NARROW:
        return Tensor(op(x._node))
    result = Tensor(op(convert(x, torch.float32)._node))
    return convert(result, x.dtype) if result.dtype.is_floating_point else result


def _reduction(kind: str) -> Callable[[Tensor, Sequence[int]], Tensor]:
    return lambda x, dims: _accumulate(x, lambda node: node.reduce(kind, [_dim(dim, len(x.shape)) for dim in dims]))


# Each takes a tensor and the dimensions to remove.
sum, prod, amax, amin, argmax, argmin = map(_reduction, ["sum", "prod", "max", "min", "argmax", "argmin"])


def cumsum(x: Tensor, dim: int) -> Tensor:
    """The inclusive running sum along `dim`."""
    return _accumulate(x, lambda node: node.scan("sum", _dim(dim, len(x.shape))))


def _dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise Error(f"a tensor of rank {rank} has no dimension {dim}")
    return dim % rank


def _dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, own in DTYPES.items() if own == dtype), str(dtype))


def _on_nodes(lowering: Callable[..., Any]) -> Callable[[list[Any]], list[Node]]:
    """A user's lowering, in the form that the extension calls."""

    def wrap(arg: object) -> object:
        return [wrap(item) for item in arg] if isinstance(arg, list) else Tensor(arg) if isinstance(arg, Node) else arg

    def lower(args: list[Any]) -> list[Node]:
        returned = lowering(*map(wrap, args))
        results = returned if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(result, Tensor) for result in results):
            raise Error(f"a lowering must return tensors that it built from prims, not {type(returned).__name__}")
        return [result._node for result in results]

    return lower
