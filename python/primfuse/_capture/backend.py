"""The back end that `torch.compile(fn, backend="primfuse")` finds through the package's entry point."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import Error, FallbackWarning
from .._graphs.dataflow import op_name
from .._options import Options
from .._rewrites.attention import drop_redundant_masks
from .._rewrites.composites import as_in_eager
from .._rewrites.decompositions import decomposition_table
from .._rewrites.partition import partition
from .._rewrites.repairs import repair
from .._rewrites.small_attention import claim_small_attention
from .._running.compiled import CompiledGraph
from .._running.head_start import starting_early
from .._torch.aot import (
    compile_dynamo_graph,
    inputs_updated_afterwards,
    keeping_unused_draws,
    replaying_no_views,
    without_wrapper,
)
from .._torch.precompile import is_to_be_saved
from .._torch.switches import guard_attention_switches, is_autocasting
from .identities import keeping_identities, repeated_results
from .preconditions import is_about_tensors, preconditions, same_attention_switches, unless_broken, updated_overlaps
from .rounding import rounded_convolutions
from .saving import SavableGraph
from .trace_cache import cache_tag


def backend(
    module: fx.GraphModule,
    examples: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo."""
    return compile_graph(module, examples, Options.parse(mode, options))


def compile_graph(
    module: fx.GraphModule, examples: Sequence[object], options: Options, made: list[CompiledGraph] | None = None
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo. Its forward and backward graphs are appended to `made`, if that is given."""

    settings, training = options.settings(), needs_gradients(examples)
    # The wrapper turns gradients and autocast off for the ops that PyTorch runs.
    may_unwrap = not training and not is_autocasting()
    # `compiler` lives until the backward graph is compiled, so it must not hold the examples.
    input_types = [type(example) for example in examples]
    unwrapped: Callable[..., Any] | None = None
    records = options.cuda_graphs

    def compiler(aten_module: fx.GraphModule, role: str) -> CompiledGraph:
        nonlocal records, unwrapped
        # A training graph's layouts would reach its gradients, which round or not by rules of their own.
        rounded = rounded_convolutions(aten_module, settings) if role == "inference" else ()
        own = dataclasses.replace(settings, rounded_convolutions=rounded)
        graph = CompiledGraph(aten_module, role, own, records, inputs_updated_afterwards(role), made is not None)
        # A backward graph is recorded for saved tensors at the addresses that a recorded forward graph gives them.
        records = graph.is_recorded
        if made is not None:
            made.append(graph)
        if role == "inference" and may_unwrap:
            unwrapped = without_wrapper(module, input_types, aten_module, graph.run)
        return graph

    repair(module)
    assumed, overlaps = preconditions(module, examples), bool(updated_overlaps(module, examples))
    drop_redundant_masks(module)
    claim_small_attention(module, options.simulate)
    if _has_attention(module) and is_to_be_saved(module):
        assumed.append(same_attention_switches())
    elif _has_attention(module):
        guard_attention_switches()
    tag = cache_tag(module, options, training) if made is None else None
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    try:
        with as_in_eager(values), replaying_no_views(overlaps), keeping_unused_draws(options.eager_random):
            decompositions = decomposition_table(training)
            partitioner = functools.partial(partition, compiled_with=settings)
            compiled = compile_dynamo_graph(module, examples, compiler, partitioner, decompositions, tag)
    except (RuntimeError, AssertionError) as failure:
        is_ours = isinstance(failure, Error) and not settings.strict
        # AOTAutograd cannot trace every such overlap, as at some dynamic sizes. Dynamo's own exceptions must pass.
        if not is_ours and not (type(failure) in (RuntimeError, AssertionError) and overlaps):
            raise
        warnings.warn(f"primfuse left a graph to PyTorch: {failure}", FallbackWarning, stacklevel=2)
        return SavableGraph.of(module, None, []) if is_to_be_saved(module) else module.forward

    if is_to_be_saved(module):
        return SavableGraph.of(module, compiled, assumed)
    if unwrapped and not any(map(is_about_tensors, assumed)):
        compiled = unwrapped
    elif training:
        compiled = starting_early(compiled, len(examples))
    return keeping_identities(repeated_results(module), unless_broken(assumed, compiled, module))


def _has_attention(module: fx.GraphModule) -> bool:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    return any("attention" in op_name(node) for graph in graphs for node in graph.nodes)


def needs_gradients(inputs: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
