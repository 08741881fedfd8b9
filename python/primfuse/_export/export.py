"""`export`: from a module to a `.pfx` file, through `torch.export`."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import _primfuse
from .._errors import Error, UnsupportedError
from .._graphs import dataflow
from .._graphs.description import Graph
from .._options import Settings
from .._rewrites.composites import as_in_eager
from .._rewrites.decompositions import long_tail
from .._torch.operators import is_composite
from .._torch.tensors import is_addressable
from .._torch.trees import tree_flatten, tree_map_only
from .aliases import aliases_following_buffers
from .control import take_bodies
from .dimensions import Dimensions
from .saved import Nesting
from .updates import write_back

# These stay whole, for refs that need no library beyond a bare matrix product.
_PRODUCTS = ("aten.linear", "aten.addmm", "aten.baddbmm", "aten.scaled_dot_product_attention")


class Module(NamedTuple):
    """What the extension makes a file of."""

    graph: Graph
    bodies: list[Graph]
    weights: list[tuple[str, torch.Tensor]]
    maxima: dict[str, int]
    may_be_zero: list[str]
    note: str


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
    tensors. The buffers that the module updates become the program's state, and start as they are now. An op that
    cannot run without PyTorch raises `UnsupportedError`.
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
    with as_in_eager(), aliases_following_buffers(module):
        program = _trace(module, args, kwargs, dynamic_shapes)
    leaves, arguments = tree_flatten((args, kwargs))
    dimensions = Dimensions(module, args, kwargs, program, dynamic_shapes)
    results = _keep_only_tensors(program)
    nesting, weights = Nesting(arguments, program.call_spec.out_spec, _fixed(leaves), results), _weights(program)
    bodies: list[torch.fx.GraphModule] = []
    take_bodies(program.graph_module, bodies)
    graph, *inner = dimensions.describe([program.graph_module, *bodies])
    for own in (graph, *inner):
        _refuse_untyped_calls(own)

    gpus = [str(x.device) for x in (*leaves, *weights.values()) if isinstance(x, torch.Tensor) and x.is_cuda]
    targets = [target] if isinstance(target, str) else list(target or gpus[:1])
    stored = [(name, weight.detach().resolve_neg().cpu()) for name, weight in _named(program, graph, weights).items()]
    described = Module(graph, inner, stored, dimensions.maxima, dimensions.may_be_zero, nesting.dumps())
    try:
        _primfuse.export(described, targets, Settings(fast_math=fast_math), path)
    except UnsupportedError as failure:
        if not any(f"{name} = 0" in str(failure) for name in described.may_be_zero):
            raise
        _primfuse.export(described._replace(may_be_zero=[]), targets, Settings(fast_math=fast_math), path)
        warnings.warn(f"the saved program will not take sizes of 0: {failure}", stacklevel=2)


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
        # That is all that PyTorch says of an update of a tensor that it has taken for a constant.
        advice = "; register each tensor that it updates as a buffer" if "to be GraphModule" in str(failure) else ""
        raise Error(f"torch.export could not trace the module: {failure}{advice}") from failure
    return program


def _fixed(leaves: Sequence[object]) -> list[tuple[int, object]]:
    return [(position, leaf) for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)]


def _keep_only_tensors(program: ExportedProgram) -> list[tuple[int, object]]:
    """Leaves only tensors as inputs, and the user's as outputs. Returns the outputs that were constants."""
    graph, signature = program.graph_module.graph, program.graph_signature
    params = graph.find_nodes(op="placeholder")
    held = {spec.target: node for spec, node in zip(signature.input_specs, params, strict=True)}
    updates: dict[torch.fx.Node, Any] = {}
    results = []
    for spec, result in zip(signature.output_specs, dataflow.results(program.graph_module), strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION and spec.target and spec.target in held:
            updates[held[spec.target]] = result
        else:
            advice = "return the new value, or keep it in a buffer of the module"
            raise UnsupportedError(f"cannot export a module that updates `{spec.target}`: {advice}")
    graph.output_node().args = (tuple(result for result in results if isinstance(result, torch.fx.Node)),)
    write_back(program.graph_module, updates)
    for node in params:
        if not isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            node.replace_all_uses_with(node.meta.get("val"))
            graph.erase_node(node)
    return [(position, result) for position, result in enumerate(results) if not isinstance(result, torch.fx.Node)]


def _refuse_untyped_calls(graph: Graph) -> None:
    for call in graph.calls:
        if call.name.startswith("python."):
            reason = "only Python can run it; do that outside the module"
        elif call.results and graph.types[call.results[0]] is None:
            reason = "its result is no dense tensor whose shape follows from the inputs' shapes; use a mask instead"
        else:
            continue
        place = f"{call.source[0]}:{call.source[1]} (node {call.node})" if call.source else f"node {call.node}"
        raise UnsupportedError(f"{place}: error: cannot export `{call.name.removeprefix('python.')}`: {reason}")


def _weights(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The module's tensors, by the names of their nodes. The graph reads tied ones through the first."""
    held: dict[str, Any] = {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph_module.graph.find_nodes(op="placeholder")}
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT)
    weights = {spec.arg.name: x for spec in specs if isinstance(x := held.get(spec.target or ""), torch.Tensor)}
    first: dict[object, torch.fx.Node] = {}
    for name, x in weights.items():
        if nodes[name].users and is_addressable(x):
            same = first.setdefault((x.device, x.data_ptr(), x.dtype, x.shape, x.stride()), nodes[name])
            if same is not nodes[name]:
                nodes[name].replace_all_uses_with(same)
    return weights


def _named(program: ExportedProgram, graph: Graph, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The weights under their names in the module, which the graph's parameters take too."""
    names = {
        spec.arg.name: spec.target or "" for spec in program.graph_signature.input_specs if spec.arg.name in weights
    }
    taken = {name for name, _ in graph.params}
    labels = {node: node if name in taken else name for node, name in names.items()}
    graph.params = [(labels.get(name, name), value) for name, value in graph.params]
    return {labels[node]: weight for node, weight in weights.items()}
