"""Undoing the copies with which tracing makes a mutating op look pure.

Tracing turns `x.add_(1); op_(x)` into the first of these graphs. The second has no copy, if `op` runs between stages.

    a = add(x, 1); b = op(copy of a); x.copy_(b)
    a = add(x, 1); x.copy_(a); op(x)
"""

import operator
from collections.abc import Mapping

from torch import fx

from .._graphs import dataflow
from .._graphs.sizes import sizes_of
from .._graphs.updates import WRITE_BACK, readers_by_storage, uncopied_targets, write_backs


def update_in_place(graph: fx.Graph, visible: int) -> dict[fx.Node, list[int | str]]:
    """Returns the targets that each mutating op is to get as they are. The graph now depends on that."""
    updates, readers = uncopied_targets(graph, visible), readers_by_storage(graph)
    successors = {target: _item(call, key) for call, targets in updates.items() for key, target in targets.items()}
    returned = set(map(dataflow.storage, graph.output_node().all_input_nodes))
    for call, targets in updates.items():
        for target in targets.values():
            home = _final_home(target, successors, returned)
            if home is None or any(reader >= call for reader in readers[dataflow.storage(home)]):
                _follow(target, call, successors[target])
                continue
            with graph.inserting_before(call):
                graph.call_function(WRITE_BACK, (home, target)).meta["val"] = home.meta["val"]
            call.replace_input_with(target, home)
            _follow(home, call, successors[target])
    return {call: list(targets) for call, targets in updates.items()}


def _item(call: fx.Node, key: int | str) -> fx.Node:
    """The node that takes this item of the call's result. It is added if the graph has no use for it."""
    if (item := next((user for user in call.users if user.args[1] == key), None)) is None:
        with call.graph.inserting_after(call):
            item = call.graph.call_function(operator.getitem, (call, key))
        item.meta["val"] = call.meta["val"][key]
    return item


def _final_home(target: fx.Node, successors: Mapping[fx.Node, fx.Node], returned: set[int | None]) -> fx.Node | None:
    """The input that an intermediate result is written back to after its updates, if that can take its place."""
    last = target
    while last in successors:
        last = successors[last]
    homes = (user.all_input_nodes[0] for user in last.users if user.target is WRITE_BACK and user.args[1] is last)
    layout = _layout(target)
    home = next((node for node in homes if node.op == "placeholder" and _layout(node) == layout), None)
    return None if target.op == "placeholder" or dataflow.storage(last) in returned else home


def _layout(node: fx.Node) -> object:
    example = node.meta["val"]
    return example.dtype, example.device, [str(size) for size in sizes_of(example)]


def _follow(target: fx.Node, call: fx.Node, updated: fx.Node) -> None:
    """An updated input is now the call's result. Its write-back goes there, or is needless if it comes from there."""
    for write_back in write_backs(target, after=call):
        write_back.update_arg(0, updated)
        write_back.meta["val"] = updated.meta["val"]
        if write_back.args[1] is updated:
            write_back.replace_all_uses_with(updated)
            call.graph.erase_node(write_back)
