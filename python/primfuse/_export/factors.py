"""A dynamic size times a float, as in resizing, in the integer arithmetic that a saved program has."""

import math
import re
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import fx

from .._errors import UnsupportedError
from .._graphs.writer import example
from .._torch.operators import operator_name
from .._torch.symbolic import floor_division, upper_bound

_MAX_DENOMINATOR = 1000
# Beyond this many, trying every size takes too long.
_MAX_TRIED = 1 << 24


def state_resized_sizes(module: fx.GraphModule) -> None:
    """Gives each resizing by factors the sizes that tracing found. Its ref would take the input's for constants."""
    for node in module.graph.nodes:
        if re.fullmatch(r"aten\._?upsample_\w+\.vec", operator_name(node.target) or "") and node.args[1] is None:
            node.update_arg(1, list(example(node).shape[2:]))


def without_floats(expr: sympy.Expr, context: torch.SymInt) -> sympy.Expr:
    """`expr`, with each float factor that is rounded down made a fraction that agrees at every size in range."""

    def rewrite(rounded: Any) -> sympy.Expr:
        factor, size = rounded.args[0].as_coeff_Mul()
        if type(size).__name__ != "ToFloat" or not factor > 0:
            return rounded
        ratio = _equivalent(float(factor), upper_bound(context, size.args[0]))
        return floor_division(size.args[0] * ratio.numerator, ratio.denominator)

    return expr.replace(lambda part: type(part).__name__ in ("TruncToInt", "FloorToInt"), rewrite)


def _equivalent(factor: float, largest: int | None) -> Fraction:
    ratio = Fraction(factor).limit_denominator(_MAX_DENOMINATOR)
    if ratio == factor:
        return ratio
    if largest is None or largest > _MAX_TRIED:
        raise UnsupportedError(f"cannot export a size times {factor} with no bound: give its `Dim` a `max`")
    sizes = torch.arange(largest + 1, device="cpu")
    differs = (sizes.double() * factor).long() != sizes * ratio.numerator // ratio.denominator
    if differs.any():
        size = int(differs.nonzero()[0])
        problem = f"{size} * {factor} rounds to {math.floor(size * factor)} in floats, unlike {size} * {ratio}"
        advice = f"write `size * {ratio.numerator} // {ratio.denominator}`, or keep the size below {size}"
        raise UnsupportedError(f"cannot export a dynamic size times {factor}: {problem}; {advice}")
    return ratio
