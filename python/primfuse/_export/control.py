"""Control flow in the one form that a saved program has: a body that updates tensors, if or while the first is true."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._errors import UnsupportedError
from .._graphs import dataflow
from .._graphs.description import source_line
from .._graphs.writer import Writer, erase_unused, example
from .._rewrites.inlining import copy_body, inline_bodies
from .._torch.higher_order import higher_order_name
from .._torch.symbolic import size_slack
from .._torch.tracers import on_fakes_like
from .updates import write_back

_aten = torch.ops.aten
_library = torch.library.Library("primfuse", "FRAGMENT")
for _name in ("run_if_", "run_while_"):
    _library.define(f"{_name}(Tensor(a!)[] updated, Tensor[] others, int body) -> ()")
    _library.impl(_name, lambda *_: None, "Meta")


def take_bodies(module: fx.GraphModule, bodies: list[fx.GraphModule]) -> None:
    """Rewrites each `cond`, `while_loop`, `scan` and `map`, and appends the bodies that they then name by number."""
    inline_bodies(module)
    for call in list(module.graph.nodes):
        if rewrite := _REWRITES.get(higher_order_name(call.target)):
            tensors = [x for x in dataflow.leaves(example(call)) if isinstance(x, torch.Tensor)]
            if not tensors or len(tensors) != len(example(call)):
                raise _refusal(call, "it gives something other than tensors: keep a counter in a tensor")
            if any(map(dataflow.addresses_storage, dataflow.bodies(call))):
                raise _refusal(call, "its body calls `as_strided` on an operand")
            with on_fakes_like(tensors[0]):
                results = rewrite(_Caller(module, call, bodies), *call.args)
            for item in list(call.users):
                item.replace_all_uses_with(results[item.args[1]])
                module.graph.erase_node(item)
            reads = call.all_input_nodes
            module.graph.erase_node(call)
            erase_unused(reads)


def _refusal(call: fx.Node, reason: str) -> UnsupportedError:
    place = "{}:{} ".format(*line) if (line := source_line(call)) else ""
    return UnsupportedError(f"{place}(node {call.name}): error: cannot export `{call.target}`: {reason}")


class _Caller(Writer):
    """Writes what takes the place of one call."""

    def __init__(self, module: fx.GraphModule, call: fx.Node, bodies: list[fx.GraphModule]) -> None:
        super().__init__(module, call)
        self.bodies, self.device = bodies, example(call)[0].device

    def copies(self, tensors: Sequence[fx.Node]) -> list[fx.Node]:
        return [self(_aten.clone.default, x, memory_format=torch.contiguous_format) for x in tensors]

    def zeros(self, like: torch.Tensor) -> fx.Node:
        return self(_aten.zeros.default, list(like.shape), dtype=like.dtype, device=self.device)

    def run(self, op: Any, updated: list[fx.Node], others: Sequence[Any], step: Any) -> None:
        """`step` gives the new value of each of `updated`, from a writer, the old values and `others`."""
        body = fx.GraphModule(torch.nn.Module(), fx.Graph())
        tensors = [x for x in others if isinstance(x, fx.Node) and isinstance(example(x), torch.Tensor)]
        params = [body.graph.placeholder(f"operand{at}") for at in range(len(updated) + len(tensors))]
        for param, operand in zip(params, [*updated, *tensors], strict=True):
            param.meta["val"] = example(operand)
        write, inner = Writer(body, body.graph.output(())), dict(zip(tensors, params[len(updated) :], strict=True))
        write.before.meta["stack_trace"] = self.before.meta.get("stack_trace")
        given = [inner.get(x, example(x)) if isinstance(x, fx.Node) else x for x in others]
        old = params[: len(updated)]
        write_back(body, dict(zip(old, step(write, old, given), strict=True)))
        take_bodies(body, self.bodies)
        self.bodies.append(body)
        self(op, updated, tensors, len(self.bodies) - 1)


def _apply(write: Writer, getter: fx.Node, operands: Sequence[Any]) -> list[Any]:
    body = dataflow.attribute(getter)
    if any(
        node.op == "get_attr" and not isinstance(dataflow.attribute(node), fx.GraphModule) for node in body.graph.nodes
    ):
        raise _refusal(write.before, "its body makes a constant tensor: make it a buffer of the module")
    return copy_body(write.module, write.before, body, operands)


def _flag(write: Writer, holds: Any, device: torch.device) -> fx.Node:
    """A tensor with one element, or a condition on sizes, as a boolean tensor with no dimensions."""
    if isinstance(holds, fx.Node) and isinstance(example(holds), torch.Tensor):
        return write(_aten.ne.Scalar, write(_aten.reshape.default, holds, []), 0)
    slack = size_slack(example(holds)) if isinstance(holds, fx.Node) else int(holds) - 1
    return write(_aten.ge.Scalar, write(_aten.full.default, [], slack, dtype=torch.int64, device=device), 0)


def _cond(write: _Caller, holds: Any, if_true: fx.Node, if_false: fx.Node, operands: Sequence[Any]) -> list[fx.Node]:
    results, flag = [write.zeros(like) for like in example(write.before)], _flag(write, holds, write.device)
    for is_taken, branch in ((flag, if_true), (write(_aten.logical_not.default, flag), if_false)):

        def step(inner: Writer, old: list[fx.Node], given: list[Any], branch: fx.Node = branch) -> list[fx.Node]:
            return [old[0], *_apply(inner, branch, given)]

        write.run(torch.ops.primfuse.run_if_.default, [is_taken, *results], operands, step)
    return results


def _while_loop(
    write: _Caller, goes_on: fx.Node, body: fx.Node, start: Sequence[fx.Node], others: Sequence[Any]
) -> list[fx.Node]:
    def with_flag(inner: Writer, state: list[fx.Node], given: Sequence[Any]) -> list[fx.Node]:
        return [_flag(inner, _apply(inner, goes_on, [*state, *given])[0], write.device), *state]

    def step(inner: Writer, old: list[fx.Node], given: list[Any]) -> list[fx.Node]:
        return with_flag(inner, _apply(inner, body, [*old[1:], *given]), given)

    updated = with_flag(write, write.copies(start), others)
    write.run(torch.ops.primfuse.run_while_.default, updated, others, step)
    return updated[1:]


def _scan(
    write: _Caller, body: fx.Node, start: Sequence[fx.Node], xs: Sequence[fx.Node], others: Sequence[Any]
) -> list[fx.Node]:
    def with_flag(inner: Writer, position: fx.Node) -> list[fx.Node]:
        return [inner(_aten.lt.Scalar, position, example(xs[0]).shape[0]), position]

    def step(inner: Writer, old: list[fx.Node], given: list[Any]) -> list[fx.Node]:
        position, state, stacks = old[1], old[2 : 2 + len(start)], old[2 + len(start) :]
        rows = [
            inner(_aten.squeeze.dim, inner(_aten.index_select.default, x, 0, position), 0) for x in given[: len(xs)]
        ]
        results = _apply(inner, body, [*state, *rows, *given[len(xs) :]])
        added = [inner(_aten.unsqueeze.default, y, 0) for y in results[len(start) :]]
        stacks = [inner(_aten.index_put.default, own, [position], y) for own, y in zip(stacks, added, strict=True)]
        return [*with_flag(inner, inner(_aten.add.Scalar, position, 1)), *results[: len(start)], *stacks]

    first = write(_aten.zeros.default, [1], dtype=torch.int64, device=write.device)
    updated = [*with_flag(write, first), *write.copies(start), *map(write.zeros, example(write.before)[len(start) :])]
    write.run(torch.ops.primfuse.run_while_.default, updated, [*xs, *others], step)
    return updated[2:]


_REWRITES: dict[str | None, Any] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda write, body, xs, others: _scan(write, body, [], xs, others),
}
