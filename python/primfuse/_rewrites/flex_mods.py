"""Inlining a `score_mod`, its gradient or a `mask_mod`, which are graphs for one score, for all the scores at once.

A value that differs between scores gains four leading dimensions, of extent 1 where it does not vary along them.
Rows of a table and gradients of rows stay pending, so `bias[h][m][n]` is one read, and its gradient one scatter.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .._errors import UnsupportedError
from .._graphs.dataflow import leaves, op_name
from .._graphs.writer import Writer, example
from .._torch.flex import SCATTER
from .._torch.modes import outside_tracing
from .._torch.operators import is_random, operator_name, writes_argument
from .._torch.tracers import trace_on_fakes
from .flex_ops import APPROXIMATE, APPROXIMATED

_aten = torch.ops.aten
_RANK = 4
_HALVES = (torch.float16, torch.bfloat16)
_IDENTITIES = ("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy")
# Elementwise, though PyTorch does not tag them so.
_ELEMENTWISE = ("_to_copy", "floor_divide", "full_like", "ones_like", "zeros_like")
# A divisor between these has a reciprocal that float32 holds in full.
_INVERTIBLE = 2.0**-126, 2.0**126


@dataclass(frozen=True)
class Each:
    """A value for each score."""

    node: fx.Node

    @property
    def is_scalar(self) -> bool:
        return bool(example(self.node).dim() == _RANK)


@dataclass(frozen=True)
class _Rows:
    """For each score, the part of `table` at these leading indices."""

    table: fx.Node
    indices: list[fx.Node]


@dataclass(frozen=True)
class _Scattered:
    """For each score, zeros of this `shape` to which each term is added at its leading indices."""

    shape: list[Any]
    terms: list[tuple[list[fx.Node], Each]]


@dataclass(frozen=True)
class _Total:
    """A gradient that has been summed over the visible scores. What is linear and the same for all may follow."""

    node: fx.Node


class Inliner:
    """Inlines the functions of one attention. Whatever is the same for all scores stays a plain node."""

    def __init__(self, write: Writer, shape: Sequence[Any], query: torch.Tensor) -> None:
        self._write, self._shape, self._device = write, list(shape), query.device
        self._is_narrow, self._working = query.dtype in _HALVES, torch.promote_types(query.dtype, torch.float32)
        self.visible: fx.Node | None = None
        """Which scores count, unless all do."""
        self._positions = [Each(self._position(dim)) for dim in range(_RANK)]

    def mask(self, function: fx.GraphModule, captures: Sequence[Any]) -> fx.Node:
        shown: fx.Node = self._node(self._inline(function, [*self._positions, *captures]))
        return shown

    def scores(self, function: fx.GraphModule, scores: fx.Node, captures: Sequence[Any]) -> fx.Node:
        return self.spread(self._node(self._inline(function, [Each(scores), *self._positions, *captures], [0])))

    def gradients(
        self, joint: fx.GraphModule, scores: fx.Node, gradient: fx.Node, captures: Sequence[Any]
    ) -> tuple[fx.Node | None, list[fx.Node | None]]:
        """Those of the scores and of each capture, to which hidden scores add nothing. None stands for zeros."""
        arguments = [Each(scores), *self._positions, Each(gradient), *captures]
        of_scores, *others = self._inline(joint, arguments, [0, 1 + _RANK])
        of_captures = [None if own is None else self._total(own) for own in others[_RANK:]]
        return None if of_scores is None else self.where_visible(self.spread(self._node(of_scores)), 0.0), of_captures

    def spread(self, x: fx.Node) -> fx.Node:
        """`x` in the shape and dtype of the scores."""
        return self._expanded(self._write.to(x, self._working), self._shape)

    def where_visible(self, x: fx.Node, otherwise: float) -> fx.Node:
        if self.visible is None:
            return x
        visible, tail = self.visible, example(x).dim() - _RANK
        if tail:
            visible = self._write(_aten.view.default, visible, [*example(visible).shape, *[1] * tail])
        return self._write(_aten.where.self, visible, x, self.number(otherwise, example(x).dtype))

    def number(self, value: float, dtype: torch.dtype) -> fx.Node:
        return self._write(_aten.scalar_tensor.default, value, dtype=dtype, device=self._device)

    def apply(self, function: str, x: fx.Node) -> fx.Node:
        """One of the `APPROXIMATED` functions, on the way to the attention's result."""
        if self._is_narrow and example(x).dtype == torch.float32:
            return self._write(APPROXIMATE, function, x)
        return self._write(getattr(_aten, function).default, x)

    def _position(self, dim: int) -> fx.Node:
        """In 64 bits, as eager has them. Fusion turns arithmetic on those into indices, as narrow as will fit."""
        line = self._write(_aten.arange.default, self._shape[dim], device=self._device)
        return self._write(_aten.view.default, line, [self._shape[dim] if own == dim else 1 for own in range(_RANK)])

    def _expanded(self, x: fx.Node, leading: Sequence[Any]) -> fx.Node:
        shape = example(x).shape
        if len(shape) >= _RANK and list(map(_is_one, shape[:_RANK])) == list(map(_is_one, leading)):
            return x
        return self._write(_aten.expand.default, x, [*leading, *shape[_RANK:]])

    def _inline(self, function: fx.GraphModule, arguments: Sequence[Any], floats: Sequence[int] = ()) -> Any:
        """`floats` are the positions of the score among the arguments, and then of any gradient."""
        if any(any(writes_argument(node)) for node in function.graph.nodes):
            examples = [example(node) for node in function.graph.find_nodes(op="placeholder")]
            function = trace_on_fakes(torch.func.functionalize(function), examples)
        params = function.graph.find_nodes(op="placeholder")
        values: dict[fx.Node, Any] = dict(zip(params, arguments, strict=True))
        # Only what follows from the score is approximated: a function of positions may be on its way to an index.
        inexact, gradients = {params[at] for at in floats}, {params[at] for at in floats[1:]}
        for node in function.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._constant(operator.attrgetter(node.target)(function), node)
            elif node.op == "call_function":
                for marked in (inexact, gradients):
                    marked.update([] if marked.isdisjoint(node.all_input_nodes) else [node])
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                # The graph was traced on a score of the query's dtype, which its gradients and numbers inherit.
                if kwargs.get("dtype") in _HALVES and (node in gradients or op_name(node) == "scalar_tensor"):
                    kwargs = {**kwargs, "dtype": torch.float32}
                values[node] = self._call(node, args, kwargs, self._is_narrow and node in inexact)
        return fx.node.map_arg(function.graph.output_node().args[0], values.__getitem__)

    def _constant(self, constant: object, node: fx.Node) -> fx.Node:
        if not isinstance(constant, torch.Tensor):
            raise UnsupportedError("its function has control flow")
        if constant.dim():
            return self._write.constant(constant, example(node))
        with outside_tracing():
            number = constant.item()
        return self._write(_aten.scalar_tensor.default, number, dtype=constant.dtype, device=constant.device)

    def _call(self, node: fx.Node, args: Any, kwargs: Any, may_approximate: bool) -> Any:
        target, name = node.target, op_name(node)
        if is_random(target) or any(writes_argument(node)):
            raise UnsupportedError(f"its function calls `{target}`, which is not pure")
        if name in _IDENTITIES:
            return args[0]
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if name.startswith("new_") and isinstance(args[0], Each):
            return self._write(target, args[0].node, *args[1:], **kwargs)
        if target is _aten.index.Tensor and (rows := self._rows(*args)):
            return rows
        if operator_name(target) == SCATTER:
            return self._scatter(*args)
        if target is _aten.add.Tensor and not kwargs and any(isinstance(arg, _Scattered | _Total) for arg in args):
            if all(isinstance(arg, _Scattered) for arg in args):
                return _Scattered(args[0].shape, args[0].terms + args[1].terms)
            return _Total(self._write(target, *map(self._total, args)))

        args, kwargs = fx.node.map_aggregate((args, kwargs), self._settled)
        operands = list(leaves([args, list(kwargs.values())]))
        varying = [operand for operand in operands if isinstance(operand, Each)]
        if any(isinstance(operand, _Total) for operand in operands):
            if varying:
                raise UnsupportedError("its function differentiates a whole table that differs between scores")
            return _Total(self._on_nodes(target, args, kwargs))
        if not varying:
            return self._on_nodes(target, args, kwargs)
        is_elementwise = name in _ELEMENTWISE or torch.Tag.pointwise in getattr(target, "tags", ())
        if not is_elementwise or not all(map(_is_scalar, operands)):
            return self._mapped(target, args, kwargs)
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._node)
        shortcut = self._shortcut(name, args) if may_approximate and not kwargs else None
        return Each(shortcut or self._write(target, *args, **kwargs))

    def _on_nodes(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: x.node if isinstance(x, _Total) else x)
        return self._write(target, *args, **kwargs)

    def _settled(self, value: Any) -> Any:
        if isinstance(value, _Rows):
            return Each(self._write(_aten.index.Tensor, value.table, value.indices))
        return _Total(self._total(value)) if isinstance(value, _Scattered) else value

    def _node(self, value: Any) -> Any:
        """With four dimensions for a 0-d tensor too, which then has its full say in promotion."""
        value = self._settled(value)
        if isinstance(value, _Total):
            raise UnsupportedError("its function differentiates a whole table that differs between scores")
        if isinstance(value, fx.Node) and getattr(example(value), "device", None) == self._device:
            return self._write(_aten.view.default, value, [1] * _RANK)
        return value.node if isinstance(value, Each) else value

    def _shortcut(self, name: str, args: Sequence[Any]) -> fx.Node | None:
        """A cheaper way to a function of float32, which errs by no more than a result of 16 bits allows."""
        tensors = [example(arg) for arg in args if isinstance(arg, fx.Node)]
        if not all(getattr(tensor, "dtype", None) == torch.float32 for tensor in tensors):
            return None
        match name, args:
            case _, [x] if name in APPROXIMATED:
                return self.apply(name, x)
            case "mul", [fx.Node() as x, int() | float() as factor]:
                return self._times(x, factor)
            case "div", [fx.Node() as x, int() | float() as divisor] if _is_invertible(divisor):
                return self._times(x, 1 / divisor)
            case "div", [fx.Node() as x, fx.Node() as divisor]:
                return self._write(_aten.mul.Tensor, x, self.apply("reciprocal", divisor))
        return None

    def _times(self, x: fx.Node, factor: float) -> fx.Node:
        match x.args:
            case [fx.Node() as inner, float() as first] if x.target is _aten.mul.Tensor:
                if example(inner).dtype == torch.float32 and _is_invertible(first * factor):
                    x, factor = inner, first * factor
        return self._write(_aten.mul.Tensor, x, float(factor))

    def _rows(self, table: Any, indices: Sequence[Any]) -> _Rows | None:
        """None unless the table is the same for all scores, and is read at single indices that are not."""
        indices = [self._settled(index) for index in indices]
        if not isinstance(table, _Rows) and not (isinstance(table, fx.Node) and any(map(_is_each, indices))):
            return None
        if not all(index is not None and _is_scalar(index) for index in indices):
            return None
        table = table if isinstance(table, _Rows) else _Rows(table, [])
        return _Rows(table.table, [*table.indices, *map(self._node, indices)])

    def _scatter(self, shape: list[Any], indices: Sequence[Any], values: Any) -> _Scattered | _Total:
        indices = [self._settled(index) for index in indices]
        if isinstance(values, Each | _Scattered) and all(map(_is_scalar, indices)):
            terms = values.terms if isinstance(values, _Scattered) else [([], values)]
            leading = [self._node(index) for index in indices]
            return _Scattered(shape, [([*leading, *inner], term) for inner, term in terms])
        if any(map(_is_each, indices)):
            raise UnsupportedError("its function differentiates a whole table that differs between scores")
        return _Total(self._added(self._zeros(shape), indices, self._total(values)))

    def _total(self, gradient: Any) -> fx.Node:
        """The sum of a gradient over the visible scores."""
        if isinstance(gradient, _Scattered):
            total = self._zeros(gradient.shape)
            for indices, term in gradient.terms:
                moves = any(example(index).dim() and not _is_one(example(index).shape[-1]) for index in indices)
                total = self._added(total, indices, self._counted(term) if moves else self._row_sums(term))
            return total
        if isinstance(gradient, Each):
            return self._write(_aten.sum.dim_IntList, self._row_sums(gradient), list(range(_RANK)))
        # Any other does not depend on the result's gradient, and so is zero.
        return gradient.node if isinstance(gradient, _Total) else self._write.to(gradient, self._working)

    def _counted(self, term: Each) -> fx.Node:
        return self.where_visible(self.spread(term.node), 0.0)

    def _row_sums(self, term: Each) -> fx.Node:
        return self._write(_aten.sum.dim_IntList, self._counted(term), [_RANK - 1], True)

    def _zeros(self, shape: list[Any]) -> fx.Node:
        return self._write(_aten.zeros.default, shape, dtype=self._working, device=self._device)

    def _added(self, total: fx.Node, indices: Sequence[fx.Node], values: fx.Node) -> fx.Node:
        if example(values).dim() >= _RANK and any(example(index).dim() for index in indices):
            indices = [self._expanded(index, example(values).shape[:_RANK]) for index in indices]
        return self._write(_aten.index_put.default, total, indices, self._write.to(values, self._working), True)

    def _mapped(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Any op, by PyTorch's own rule for `vmap`. Tracing that is slow, so the usual ops do not come here."""
        operands = [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, Each | fx.Node)]
        operands = list(dict.fromkeys(operands))
        shapes = [example(operand.node).shape for operand in operands if isinstance(operand, Each)]
        leading = [1 if all(_is_one(own[dim]) for own in shapes) else self._shape[dim] for dim in range(_RANK)]
        inputs = [self._expanded(x.node, leading) if isinstance(x, Each) else x for x in operands]

        def call(*values: Any) -> Any:
            given: dict[Any, Any] = dict(zip(operands, values, strict=True))
            filled: Any = fx.node.map_aggregate((args, kwargs), lambda x: given.get(x, x))
            return target(*filled[0], **filled[1])

        mapped = call
        for _ in range(_RANK):
            mapped = torch.vmap(mapped, tuple(0 if isinstance(operand, Each) else None for operand in operands))
        graph = trace_on_fakes(lambda *values: mapped(*values), [example(node) for node in inputs]).graph
        copies = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                own_args, own_kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self._write(node.target, *own_args, **own_kwargs)
            elif node.op == "get_attr":
                raise UnsupportedError(f"its function calls `{target}`, which cannot be mapped over the scores")
        return fx.node.map_arg(graph.output_node().args[0], lambda node: Each(copies[node]))  # type: ignore[arg-type, return-value]


def _is_one(extent: object) -> bool:
    return isinstance(extent, int) and extent == 1


def _is_each(value: object) -> bool:
    return isinstance(value, Each)


def _is_scalar(value: object) -> bool:
    """Whether, for one score, it is no tensor of one dimension or more."""
    if isinstance(value, Each):
        return value.is_scalar
    return not (isinstance(value, fx.Node) and isinstance(example(value), torch.Tensor) and example(value).dim())


def _is_invertible(number: float) -> bool:
    return _INVERTIBLE[0] <= abs(number) <= _INVERTIBLE[1]
