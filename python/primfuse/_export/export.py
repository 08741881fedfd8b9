"""`export`: from a module to a `.pfx` file, through `torch.export`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import _primfuse
from .._errors import Error, UnsupportedError
from .._graphs import dataflow
from .._graphs.description import Graph, describe
from .._options import Settings
from .._rewrites.composites import as_in_eager
from .._rewrites.decompositions import long_tail
from .._rewrites.flex import write_out_flex
from .._torch.operators import is_composite, operator_name
from .._torch.trees import tree_flatten, tree_map_only
from .dimensions import Dimensions
from .saved import Nesting

# These stay whole, for refs that need no library beyond a bare matrix product.
_PRODUCTS = ("aten.linear", "aten.addmm", "aten.baddbmm", "aten.scaled_dot_product_attention")


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str | Sequence[str] | None = None,
    fast_math: bool = False,
) -> None:
    """Compiles `module` for inputs like `args` and `kwargs`, and writes it with its weights to the file at `path`.

    `dynamic_shapes` is as for `torch.export.export`. `target` names one or more machines, which need not be present:
    `"cpu"`, an instruction set such as `"x86-64-v3"`, or a GPU such as `"sm_90"`. By default it is the device of the
    tensors. An op that cannot run without PyTorch raises `UnsupportedError`.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(args, tuple):
        raise Error("export takes a torch.nn.Module and a tuple of its arguments")
    kwargs = dict(sorted((kwargs or {}).items()))
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A collection that knows tensors by their identity.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    # The file takes row-major inputs, and tracing would merge two that are one tensor.
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), (args, kwargs)
    )
    with as_in_eager():
        program = _trace(module, args, kwargs, dynamic_shapes)
    write_out_flex(program.graph_module, strict=True)
    leaves, arguments = tree_flatten((args, kwargs))
    nesting = Nesting(arguments, program.call_spec.out_spec, _fixed(leaves), _keep_only_tensors(program))
    asserted = _take_assertions(program.graph_module.graph)
    dimensions = Dimensions(module, args, kwargs, program)
    graph = describe(program.graph_module, dimensions.roots)
    _refuse_untyped_calls(graph)
    weights = _name_weights(program, graph)
    maxima = dimensions.describe(graph, dynamic_shapes, asserted)

    gpus = [str(x.device) for x in (*leaves, *weights.values()) if isinstance(x, torch.Tensor) and x.is_cuda]
    targets = [target] if isinstance(target, str) else list(target or gpus[:1])
    stored = [(name, weight.detach().resolve_neg().cpu()) for name, weight in weights.items()]
    _primfuse.export(graph, stored, maxima, targets, Settings(fast_math=fast_math), nesting.dumps(), path)


def _trace(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    """The functional graph of the ops that `torch.compile` would hand over, but for products."""

    def stays(target: Any) -> bool:
        name = str(target.overloadpacket)
        return name in _PRODUCTS or (_primfuse.has_ref(name) and not is_composite(target))

    table = {**torch.export.default_decompositions().materialize(), **long_tail()}
    # Attention stays whole, but tracing it through a GPU's fused kernels would assume that lengths are aligned.
    leaves = tree_flatten((args, kwargs, list(module.parameters())))[0]
    on_gpu = any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH) if on_gpu else contextlib.nullcontext():
            program: ExportedProgram = torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
            program = program.run_decompositions({target: rule for target, rule in table.items() if not stays(target)})
    except Exception as failure:
        raise Error(f"torch.export could not trace the module: {failure}") from failure
    return program


def _fixed(leaves: Sequence[object]) -> list[tuple[int, object]]:
    return [(position, leaf) for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)]


def _keep_only_tensors(program: ExportedProgram) -> list[tuple[int, object]]:
    """Removes the constant inputs and outputs from the graph, and returns the latter."""
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"cannot export a module that updates `{spec.target}`; is it in eval() mode?")
    graph = program.graph_module.graph
    for node in graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            node.replace_all_uses_with(node.meta.get("val"))
            graph.erase_node(node)
    results = dataflow.results(program.graph_module)
    graph.output_node().args = (tuple(result for result in results if isinstance(result, torch.fx.Node)),)
    return [(position, result) for position, result in enumerate(results) if not isinstance(result, torch.fx.Node)]


def _take_assertions(graph: torch.fx.Graph) -> list[torch.SymBool]:
    """Removes the assertions about sizes and dtypes from the graph, and returns those that a call could break."""
    asserted = []
    for node in reversed(list(graph.nodes)):
        name = operator_name(node.target)
        if name == "aten._assert_scalar.default" and isinstance(node.args[0], torch.fx.Node):
            asserted.append(node.args[0].meta["val"])
        elif name != "aten._assert_tensor_metadata.default":
            is_condition = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymBool | bool)
            if node.users or not is_condition or name is not None:
                continue
        graph.erase_node(node)
    return [fact for fact in asserted if isinstance(fact, torch.SymBool)]


def _refuse_untyped_calls(graph: Graph) -> None:
    for call in graph.calls:
        if call.name.startswith("python."):
            reason = "only Python can run it"
        elif call.results and graph.types[call.results[0]] is None:
            reason = "its result is not a dense tensor of real numbers whose shape follows from the inputs' shapes"
        else:
            continue
        place = f"{call.source[0]}:{call.source[1]} (node {call.node})" if call.source else f"node {call.node}"
        raise UnsupportedError(f"{place}: error: cannot export `{call.name.removeprefix('python.')}`: {reason}")


def _name_weights(program: ExportedProgram, graph: Graph) -> dict[str, torch.Tensor]:
    """The module's tensors, under names that the graph's parameters take too."""
    held: dict[str, Any] = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    names = {spec.arg.name: spec.target for spec in specs if spec.kind != InputKind.USER_INPUT and spec.target}
    taken = {name for name, _ in graph.params}
    labels = {node: node if name in taken else name for node, name in names.items()}
    graph.params = [(labels.get(name, name), value) for name, value in graph.params]
    return {labels[node]: held[name] for node, name in names.items() if isinstance(held[name], torch.Tensor)}
