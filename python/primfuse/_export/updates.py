"""Turning the new values that a functional graph returns into updates in place."""

from collections.abc import Mapping

import torch
from torch import fx

from .._graphs.writer import Writer, example
from .._torch.tracers import on_fakes_like

_aten = torch.ops.aten


def write_back(module: fx.GraphModule, updates: Mapping[fx.Node, fx.Node]) -> None:
    """Ends the graph by copying each value into its input. The values and results may be views of those inputs."""
    updates = {target: value for target, value in updates.items() if value is not target}
    if not updates:
        return
    output = module.graph.output_node()
    write = Writer(module, output)
    with on_fakes_like(example(next(iter(updates)))):

        def kept(node: fx.Node) -> fx.Node:
            return write(_aten.clone.default, node) if isinstance(example(node), torch.Tensor) else node

        output.args = fx.node.map_arg(output.args, kept)
        for target, value in [(target, kept(value)) for target, value in updates.items()]:
            write.in_place(_aten.copy_.default, target, value)
