"""Inductor's CUDA graph trees. They are slow to import, so each function imports what it needs."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from .aot import forward_metadata

# Control flow waits for a value on the GPU, and a replay skips side effects. These others only launch kernels.
_REPLAYABLE_HIGHER_ORDER_OPS = (
    "auto_functionalized",
    "flex_attention",
    "invoke_subgraph",
    "map_impl",
    "out_dtype",
    "scan",
    "triton_kernel_wrapper",
)


def is_capturable(module: fx.GraphModule) -> bool:
    """Whether no op, in the graph or in those inside it, waits for the GPU or is tagged as unsafe."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    def is_replayable(node: fx.Node) -> bool:
        if not isinstance(node.target, torch._ops.HigherOrderOperator):
            return node.target is not torch.ops.aten._linalg_check_errors.default
        wrapped = [arg for arg in node.args if isinstance(arg, torch._ops.OpOverload)]
        is_tagged = any(torch.Tag.cudagraph_unsafe in op.tags for op in wrapped)
        return node.target.name().startswith(_REPLAYABLE_HIGHER_ORDER_OPS) and not is_tagged

    graphs = [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    nodes = [node for inner in graphs for node in inner.graph.nodes]
    # PyTorch's test cannot read the example of a Triton kernel, which is a dict. Its items have their own.
    readable: Any = SimpleNamespace(
        graph=SimpleNamespace(nodes=[x for x in nodes if not isinstance(x.meta.get("val"), dict)])
    )
    return get_first_incompatible_cudagraph_node(readable) is None and all(map(is_replayable, nodes))


def static_inputs(module: fx.GraphModule, role: str) -> list[int]:
    """The inputs that should have the same address in every call: parameters, buffers and saved activations."""
    from torch._inductor.utils import count_tangents

    if role == "backward":
        return list(range(count_tangents(module)))
    return list(forward_metadata().static_input_indices)


def placeholder_info(module: fx.GraphModule) -> tuple[object, ...]:
    from torch._inductor.cudagraph_utils import get_placeholder_info

    return tuple(get_placeholder_info(module.graph))


def record_and_replay(
    run: Callable[[list[Any]], Any], inputs: list[Any], static: Sequence[int], **settings: Any
) -> Callable[[list[Any]], Any]:
    """`run`, managed by the CUDA graph trees that Inductor uses, with which it shares one memory pool."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl

    return cudagraphify_impl(run, inputs, static, **settings)


def note_unrecorded_backward(gpu: int) -> None:
    """Tells the CUDA graph trees that a forward graph's backward has run, so that its outputs may be reused."""
    from torch._inductor.cudagraph_trees import get_manager

    if (manager := get_manager(gpu, create_if_none_exists=False)) is not None:
        manager.set_to_running_backward()
