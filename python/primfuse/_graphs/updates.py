"""Which tensors a mutating op may be given as they are, where tracing has it work on copies."""

import operator
from collections import defaultdict

import torch
from torch import fx

from .._torch.higher_order import higher_order_name, update_of
from .._torch.tensors import is_plain_fake
from . import dataflow

WRITE_BACK = torch.ops.aten.copy_.default


def uncopied_targets(graph: fx.Graph, visible: int) -> dict[fx.Node, dict[int | str, fx.Node]]:
    """For each mutating op that has any, the targets whose old elements nothing can see once it has run.

    The graph's results after the first `visible` are saved for backward.
    """
    updates = {node: update for node in graph.nodes if (update := update_of(node))}
    if not updates:
        return {}
    readers = readers_by_storage(graph)
    saved = set(map(dataflow.storage, [*dataflow.leaves(graph.output_node().args[0])][visible:]))

    def is_spare(target: fx.Node, call: fx.Node, item: int | str) -> bool:
        if not isinstance(target, fx.Node) or not is_plain_fake(target.meta.get("val")):
            return False
        *earlier, last = readers[dataflow.storage(target)]
        # The examples of a body's results do not show which of its operands they are views of.
        is_lent = any(dataflow.bodies(reader) and reader not in updates for reader in earlier)
        if last is not call or call in earlier or is_lent:
            return False
        owner = dataflow.view_path(target)[-1]
        source = dataflow.producer(owner)
        if owner.op != "placeholder" and source not in updates:
            return source.op == "call_function" and higher_order_name(source.target) is None
        # This may be an input's own memory. Its write-back can only follow the whole of it, and its next update must
        # not reach what backward reads.
        is_saved = any(user.args[1] == item and dataflow.storage(user) in saved for user in call.users)
        return owner is target and not is_saved and (source in updates or bool(write_backs(owner, after=call)))

    found = {
        call: {item: target for item, target in update.targets.items() if is_spare(target, call, item)}
        for call, update in updates.items()
        if all(user.target is operator.getitem for user in call.users)
    }
    return {call: targets for call, targets in found.items() if targets}


def readers_by_storage(graph: fx.Graph) -> defaultdict[int | None, list[fx.Node]]:
    """The nodes that read each storage, in order, and once for each operand that lies in it."""
    readers: defaultdict[int | None, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        reads: list[fx.Node] = []
        fx.node.map_arg((node.args[1:] if node.target is WRITE_BACK else node.args, node.kwargs), reads.append)
        for read in reads:
            readers[dataflow.storage(read)].append(node)
    return readers


def write_backs(node: fx.Node, after: fx.Node) -> list[fx.Node]:
    """The calls that give an input its final elements."""
    return [user for user in node.users if user.target is WRITE_BACK and user.args[0] is node and user > after]
