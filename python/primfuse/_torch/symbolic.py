"""Symbolic sizes: their expressions, their values while tracing, and what a trace assumed of them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, ToFloat
from torch.utils._sympy.printers import PythonPrinter

from .._errors import UnsupportedError


def sympy_expr(size: torch.SymInt) -> sympy.Expr:
    return size.node.expr


def hint_of(size: int | torch.SymInt) -> int | None:
    """The value that `size` had while tracing, unless it depends on data or is a jagged tensor's ragged extent."""
    value = size if isinstance(size, int) else getattr(size.node, "hint", None)
    return int(value) if isinstance(value, int | sympy.Integer) else None


def depends_on_data(size: torch.SymInt) -> bool:
    """Whether tracing has no value for `size`, as for a result of `item()` or the length of one of `nonzero`."""
    return getattr(size.node, "hint", 0) is None


def lower_bound(context: torch.SymInt, expr: sympy.Expr) -> int | None:
    """The least value of an expression over the symbols of the same trace as `context`."""
    lower = context.node.shape_env.bound_sympy(expr).lower
    return int(lower) if isinstance(lower, sympy.Integer) else None


def upper_bound(context: torch.SymInt, expr: sympy.Expr) -> int | None:
    """As `lower_bound`, the greatest value."""
    upper = context.node.shape_env.bound_sympy(expr).upper
    return int(upper) if isinstance(upper, sympy.Integer) else None


def floor_division(dividend: sympy.Expr, divisor: int) -> sympy.Expr:
    return FloorDiv(dividend, sympy.Integer(divisor))


class MagnitudeCheck:
    """Whether each expression is of less than its limit's magnitude, given inputs with the symbols at `positions`."""

    def __init__(self, limits: Sequence[tuple[sympy.Expr, int]], positions: dict[sympy.Expr, int]) -> None:
        printer = PythonPrinter()
        printer._print_Symbol = lambda symbol: f"inputs[{positions[symbol]}]"
        self._tests = " and ".join(f"{-limit} < ({printer.doprint(expr)}) < {limit}" for expr, limit in limits)

    def __call__(self, inputs: Sequence[Any]) -> bool:
        return _function_of_inputs(self._tests)(inputs)


@functools.cache
def _function_of_inputs(expression: str) -> Callable[[Sequence[Any]], bool]:
    function: Callable[[Sequence[Any]], bool] = eval(f"lambda inputs: {expression}", {"math": math, "torch": torch})
    return function


def root_size(size: torch.SymInt) -> torch.SymInt:
    """The symbol that `size`, an extent of an exported program's input, is a linear function of."""
    expr = sympy_expr(size)
    (symbol,) = expr.free_symbols
    value = (hint_of(size) - expr.subs(symbol, 0)) / expr.coeff(symbol)
    root: torch.SymInt = size.node.shape_env.create_symintnode(symbol, hint=int(value))
    return root


def _facts(context: torch.SymInt, asserted: Sequence[torch.SymBool]) -> list[Any]:
    """What the trace of `context` assumed or `asserted` of its sizes."""
    shape_env = context.node.shape_env
    assumed = [guard.expr for guard in shape_env.guards] + [fact.node.expr for fact in asserted]
    assumed += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    return [sympy.to_nnf(_in_integers(shape_env.replace(fact)), simplify=False) for fact in dict.fromkeys(assumed)]


def solve_equalities(context: torch.SymInt, asserted: Sequence[torch.SymBool]) -> None:
    """Replaces each symbol that the trace's assumptions make a rising linear function of another."""
    shape_env, facts = context.node.shape_env, _facts(context, asserted)
    exact = {
        FloorDiv(*fact.lhs.args): sympy.Mul(fact.lhs.args[0], 1 / fact.lhs.args[1]) for fact in facts if _divides(fact)
    }
    for fact in facts:
        zero = shape_env.replace((fact.lhs - fact.rhs).xreplace(exact)) if isinstance(fact, sympy.Eq) else sympy.S.Zero
        symbols = sorted(zero.free_symbols, key=str)
        if len(symbols) == 2 and zero.is_polynomial(*symbols) and sympy.total_degree(zero, *symbols) == 1:
            for symbol, other in (symbols, symbols[::-1]):
                value = sympy.expand(symbol - zero / zero.coeff(symbol))
                if value.coeff(other).is_Integer and value.coeff(other) > 0 and value.subs(other, 0).is_Integer:
                    shape_env._set_replacement(symbol, value, "an equality")
                    break


def _divides(fact: Any) -> bool:
    return isinstance(fact, sympy.Eq) and fact.rhs == 0 and type(fact.lhs).__name__ in ("Mod", "PythonMod")


def size_conditions(context: torch.SymInt, asserted: Sequence[torch.SymBool]) -> list[torch.SymInt]:
    """What the trace of `context` assumed or `asserted` of its sizes, as integers that must not be negative."""
    shape_env, facts = context.node.shape_env, _facts(context, asserted)
    # Tracing assumes of every size that it is not 1, and records that only now and then.
    symbols = {symbol for fact in facts for symbol in fact.free_symbols}
    implied = {sympy.true, *(sympy.Ne(symbol, 1) for symbol in symbols), *(symbol >= 2 for symbol in symbols)}
    return [shape_env.create_symintnode(_slack(fact), hint=None) for fact in facts if fact not in implied]


def _in_integers(fact: Any) -> Any:
    """A comparison of sizes that were made floats and scaled exactly, as tracing does when it solves for one."""
    if not isinstance(fact, sympy.Rel) or {type(call) for call in fact.atoms(sympy.Function)} != {ToFloat}:
        return fact
    exact = {number: sympy.Rational(number) for number in fact.atoms(sympy.Float)}
    scale = math.lcm(*(number.q for number in exact.values()))
    difference = (fact.lhs - fact.rhs).xreplace(exact).replace(ToFloat, lambda size: size)
    return type(fact)(sympy.expand(scale * difference), 0) if scale <= 1024 else fact


def size_slack(holds: torch.SymBool) -> torch.SymInt:
    """An integer that is negative just where a condition on sizes is false."""
    slack: torch.SymInt = holds.node.shape_env.create_symintnode(_slack(sympy.to_nnf(holds.node.expr)), hint=None)
    return slack


def _slack(fact: Any) -> sympy.Expr:
    if fact in (sympy.true, sympy.false):
        return sympy.Integer(bool(fact) - 1)
    if isinstance(fact, sympy.And | sympy.Or):
        return (Min if isinstance(fact, sympy.And) else Max)(*map(_slack, fact.args))
    if isinstance(fact, sympy.Eq | sympy.Ne):
        distance = Max(fact.lhs - fact.rhs, fact.rhs - fact.lhs)
        return -distance if isinstance(fact, sympy.Eq) else distance - 1
    if isinstance(fact, sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt):
        return fact.gts - fact.lts - int(isinstance(fact, sympy.Lt | sympy.Gt))
    raise UnsupportedError(f"cannot export a program that assumes {fact} of its sizes")
