"""PyTorch's symbolic integers, as expressions that the extension reads."""

from typing import Any, TypeAlias

import sympy
import torch

from . import _torch

# A constant, a symbol's name, or an operator followed by its operands.
Expr: TypeAlias = int | str | tuple[Any, ...]

_ASSOCIATIVE = {"Add": "add", "Mul": "mul", "Min": "min", "Max": "max"}
_DIVISIONS = {"FloorDiv": "div", "CleanDiv": "div", "Mod": "mod", "PythonMod": "mod"}


class InexpressibleError(Exception):
    """The integer depends on data, on floats, or on a symbol that no input gives."""


class Symbols:
    """The symbols that a graph's inputs give values to."""

    def __init__(self) -> None:
        self.declared: dict[str, tuple[int | None, int]] = {}
        """The least value and the hint of each."""

    def declare(self, size: int | torch.SymInt) -> None:
        """Notes that an input holds `size`, which defines it if it is a bare symbol."""
        if isinstance(size, torch.SymInt):
            symbol, hint = _torch.sympy_expr(size), _torch.hint(size)
            if isinstance(symbol, sympy.Symbol) and hint is not None:
                self.declared[symbol.name] = (_torch.lower_bound(size, symbol), hint)

    def expr(self, size: int | torch.SymInt) -> Expr:
        """Raises `InexpressibleError` unless `size` is a function of the declared symbols."""
        return size if isinstance(size, int) else self._convert(_torch.sympy_expr(size), size)

    def _convert(self, expr: sympy.Expr, whole: torch.SymInt) -> Expr:
        if isinstance(expr, sympy.Integer):
            return int(expr)
        if isinstance(expr, sympy.Symbol) and expr.name in self.declared:
            return str(expr.name)
        kind, operands = type(expr).__name__, [self._convert(operand, whole) for operand in expr.args]
        if kind in _ASSOCIATIVE:
            return (_ASSOCIATIVE[kind], *operands)
        if kind in _DIVISIONS and (_torch.lower_bound(whole, expr.args[1]) or 0) > 0:
            return (_DIVISIONS[kind], *operands)
        if kind in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] > 0:
            return ("mul", *[operands[0]] * operands[1])
        raise InexpressibleError
