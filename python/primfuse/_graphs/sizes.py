"""PyTorch's symbolic integers, as expressions that the extension reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from .._torch.symbolic import depends_on_data, hint_of, lower_bound, sympy_expr
from .._torch.tensors import is_addressable
from .dataflow import leaves

# A constant, a symbol's name, or an operator followed by its operands.
Expr: TypeAlias = int | str | tuple[Any, ...]

_ASSOCIATIVE = {"Add": "add", "Mul": "mul", "Min": "min", "Max": "max"}
_DIVISIONS = {"FloorDiv": "div", "CleanDiv": "div", "Mod": "mod", "PythonMod": "mod"}

# Gives an equal expression. The size is any of the same trace.
Respelling: TypeAlias = Callable[[sympy.Expr, torch.SymInt], sympy.Expr]

# The magnitudes below which a program can compute with an integer, and can be handed one. Python has no limit.
COMPUTED_LIMIT, PASSED_LIMIT = 2**48, 2**63
_REMEMBERED_CALLS = 1024


class InexpressibleError(Exception):
    """The integer depends on a symbol that no input gives, or needs more than 64 bits."""


class _Source(NamedTuple):
    """Which of an input's `_sizes` holds a symbol."""

    position: int
    size: int

    def read(self, inputs: Sequence[object]) -> int:
        return int(sizes_of(inputs[self.position])[self.size])


@dataclass
class DerivedSizes:
    """The integers that the IR cannot spell, such as a size times a float, or a hash. They become extra inputs."""

    names: dict[sympy.Expr, str] = field(default_factory=dict)
    sources: dict[sympy.Symbol, _Source] = field(default_factory=dict)
    _known: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    def values(self, inputs: Sequence[object]) -> list[int]:
        given = tuple(source.read(inputs) for source in self.sources.values())
        if (values := self._known.get(given)) is None:
            if len(self._known) >= _REMEMBERED_CALLS:
                self._known.clear()
            symbols = dict(zip(self.sources, given, strict=True))
            values = self._known[given] = [_evaluate(expr, symbols) for expr in self.names]
        return values


@dataclass
class UnhintedSizes:
    """The symbols that depend on data, by name. Only a call can give them the hints that compiling needs."""

    sources: dict[str, _Source] = field(default_factory=dict)

    def values(self, inputs: Sequence[object]) -> dict[str, int]:
        return {name: source.read(inputs) for name, source in self.sources.items()}


class Symbols:
    """The symbols that a graph's inputs give values to."""

    def __init__(
        self, examples: Sequence[object] = (), computed: Sequence[object] = (), respell: Respelling | None = None
    ) -> None:
        """`examples` stand for the inputs, and `computed` for all else in the graph."""
        self.declared: dict[str, tuple[int | None, int]] = {}
        """The least value and the hint of each."""
        self.derived = DerivedSizes()
        self.unhinted = UnhintedSizes()
        self._respell = respell
        self._sources: dict[sympy.Symbol, _Source] = {}
        self._converted: dict[sympy.Expr, Expr] = {}
        for position, example in enumerate(examples):
            for which, size in enumerate(sizes_of(example)):
                if isinstance(size, torch.SymInt):
                    self._declare(size, _Source(position, which))
        self._unbounded = {symbol for symbol in self._sources if symbol.name in self.unhinted.sources}
        """Those that may be any 64-bit integer. One that counts a tensor's elements is bounded by memory."""
        for tensor in (x for x in leaves([*examples, *computed]) if self._unbounded and isinstance(x, torch.Tensor)):
            self._unbounded -= {sympy_expr(size) for size in sizes_of(tensor) if isinstance(size, torch.SymInt)}

    def expr(self, size: int | torch.SymInt) -> Expr:
        """Raises `InexpressibleError` unless `size` is a function of the declared symbols."""
        if isinstance(size, int):
            return size
        expr = sympy_expr(size)
        if expr not in self._converted:
            if not expr.free_symbols <= self._sources.keys() or abs(self._hint(expr)) >= PASSED_LIMIT:
                raise InexpressibleError
            own = self._respell(expr, size) if self._respell else expr
            self._converted[expr] = self._derive(own, size) if self._is_wide(own) else self._convert(own, size)
        return self._converted[expr]

    def _hint(self, expr: sympy.Expr) -> int:
        if any(symbol.name in self.unhinted.sources for symbol in expr.free_symbols):
            return 0
        return _evaluate(expr, {symbol: self.declared[symbol.name][1] for symbol in expr.free_symbols})

    def _is_wide(self, expr: sympy.Expr) -> bool:
        """Whether any step towards its value is too large for a program. Slicing to the end compares with 2^63 - 1."""
        steps = (step for step in sympy.preorder_traversal(expr) if getattr(step, "is_integer", False))
        large = (step for step in steps if abs(self._hint(step)) >= COMPUTED_LIMIT)
        is_unbounded = not self._unbounded.isdisjoint(expr.free_symbols)
        return bool(expr.args) and (is_unbounded or any(step != PASSED_LIMIT - 1 for step in large))

    def _declare(self, size: torch.SymInt, source: _Source) -> None:
        symbol, hint = sympy_expr(size), hint_of(size)
        if not isinstance(symbol, sympy.Symbol) or symbol in self._sources:
            return
        if depends_on_data(size):
            self.unhinted.sources[symbol.name] = source
            hint = lower_bound(size, symbol) or 0
        if hint is not None and abs(hint) < PASSED_LIMIT:
            self._sources[symbol] = source
            self.declared[symbol.name] = (lower_bound(size, symbol), hint)

    def _convert(self, expr: sympy.Expr, whole: torch.SymInt) -> Expr:
        if isinstance(expr, sympy.Integer):
            return int(expr)
        if isinstance(expr, sympy.Symbol):
            return str(expr.name)
        kind, operands = type(expr).__name__, expr.args
        if all(getattr(operand, "is_integer", False) for operand in operands):
            if kind in _ASSOCIATIVE:
                return (_ASSOCIATIVE[kind], *(self._convert(operand, whole) for operand in operands))
            if kind in _DIVISIONS and (lower_bound(whole, operands[1]) or 0) > 0:
                return (_DIVISIONS[kind], *(self._convert(operand, whole) for operand in operands))
            if kind in ("Pow", "PowByNatural") and isinstance(operands[1], sympy.Integer) and operands[1] > 0:
                return ("mul", *[self._convert(operands[0], whole)] * int(operands[1]))
        return self._derive(expr, whole)

    def _derive(self, expr: sympy.Expr, whole: torch.SymInt) -> str:
        if expr not in self.derived.names:
            name = self.derived.names[expr] = f"derived{len(self.derived.names)}"
            self.derived.sources |= {symbol: self._sources[symbol] for symbol in expr.free_symbols}
            self.declared[name] = (lower_bound(whole, expr), self._hint(expr))
        return self.derived.names[expr]


def sizes_of(value: object) -> Sequence[int | torch.SymInt]:
    """Every integer that can be read off an input."""
    if isinstance(value, torch.Tensor):
        return (*value.shape, *value.stride(), value.storage_offset()) if is_addressable(value) else ()
    return (value,) if isinstance(value, int | torch.SymInt) else ()


def _evaluate(expr: sympy.Expr, values: dict[sympy.Symbol, int]) -> int:
    return int(expr.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))
