"""Driving AOTAutograd, and reading what it has found out about the graph that it hands over."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, SerializableAOTDispatchCompiler
from torch._functorch.aot_autograd import aot_module_simplified
from torch._inductor.output_code import OutputCode
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .tensors import is_addressable
from .trees import tree_flatten
from .version import is_older_than

# Compiles one graph of ATen ops, given its role: "inference", "forward" or "backward".
GraphCompiler = Callable[[fx.GraphModule, str], OutputCode]
# Splits a joint graph into forward and backward.
Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]


def compile_dynamo_graph(
    module: fx.GraphModule,
    examples: Sequence[object],
    compiler: GraphCompiler,
    partitioner: Partitioner,
    decompositions: dict[Any, Any],
    cache_tag: str | None,
) -> Callable[..., Any]:
    """Runs AOTAutograd. With a `cache_tag`, its traces are kept on disk apart from those of any other tag."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(_default_generator_only())
        patches.enter_context(first_call_like_the_others())
        patches.enter_context(_gradients_laid_out_as_results())
        if cache_tag is not None:
            # An entry is saved once both graphs exist, and only while these settings hold.
            patches.enter_context(torch._functorch.config.patch(bundled_autograd_cache=True))
            patches.enter_context(backward_graphs_at_once())
            tag = torch.compiler.config.cache_key_tag + cache_tag
            patches.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        compiled = aot_autograd(**_aot_settings(compiler, partitioner, decompositions, cache_tag is not None))(
            module, examples
        )
    # Without the layer that turns Dynamo off, as Dynamo puts another around whatever a back end returns.
    return getattr(compiled, "_torchdynamo_orig_callable", compiled)


def compile_module(
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    compiler: GraphCompiler,
    partitioner: Partitioner,
    decompositions: dict[Any, Any],
) -> Callable[..., Any]:
    """Runs AOTAutograd outside Dynamo. The result holds for the shapes, strides and aliasing of `tensors` only."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(tensor) for tensor in tensors]
    context = torch._guards.TracingContext(mode)
    with (
        torch._guards.tracing(context),
        _default_generator_only(),
        _gradients_laid_out_as_results(),
        first_call_like_the_others(),
    ):
        return aot_module_simplified(module, fakes, **_aot_settings(compiler, partitioner, decompositions, False))  # type: ignore[arg-type]


def first_call_like_the_others() -> contextlib.AbstractContextManager[object]:
    """Keeps AOTAutograd's wrapper from running its first call under a dispatch mode that watches custom ops.

    Under any such mode, PyTorch's matrix products ignore that an operand is a conjugated view.
    """
    return mock.patch.object(runtime_wrappers, "_FirstInvocationContext", lambda: contextlib.nullcontext, create=True)


def _aot_settings(
    compiler: GraphCompiler, partitioner: Partitioner, decompositions: dict[Any, Any], cached: bool
) -> dict[str, Any]:
    def for_role(role: str) -> Callable[..., OutputCode]:
        def compile_graph(module: fx.GraphModule, _examples: Sequence[object]) -> OutputCode:
            if role == "forward":
                # Donation is decided at each call, so `retain_graph=True` need not be refused.
                (forward_metadata().bw_donated_idxs or []).clear()
                _keep_versions_of_saved_results(module)
            return compiler(module, role)

        return SerializableAOTDispatchCompiler(OutputCode, compile_graph) if cached else compile_graph

    return {
        "inference_compiler": for_role("inference"),
        "fw_compiler": for_role("forward"),
        "bw_compiler": for_role("backward"),
        "partition_fn": partitioner,
        "decompositions": decompositions,
        "keep_inference_input_mutations": True,
    }


def _gradients_laid_out_as_results() -> contextlib.AbstractContextManager[object]:
    """Has a backward graph take the gradient of a transposed result in that layout, as later releases do."""
    if not is_older_than("2.16"):
        return contextlib.nullcontext()
    guess = MemoryFormatMeta.from_tensor

    def guess_better(result: torch.Tensor) -> Any:
        is_static = type(result) is FakeTensor and is_addressable(result) and not result._has_symbolic_sizes_strides
        is_transposed = is_static and not result.is_contiguous(memory_format=suggest_memory_format(result))
        if is_transposed and is_non_overlapping_and_dense_or_false(result):
            return MemoryFormatMeta(result.shape, result.stride())
        return guess(result)

    return mock.patch.object(MemoryFormatMeta, "from_tensor", guess_better)


@contextlib.contextmanager
def _default_generator_only() -> Iterator[None]:
    """Has checkpointed random ops on a GPU use the default generator, not copies that `manual_seed` cannot reach."""
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        yield


def _keep_versions_of_saved_results(forward: fx.GraphModule) -> None:
    """AOTAutograd gives a result that is a view its own version, which would hide a change of a saved one."""
    found, results = forward_metadata(), tree_flatten(forward.graph.output_node().args)[0]
    first = len(found.tokens) + found.num_mutated_inp_runtime_indices
    saved = results[first + found.num_outputs :]
    found.unsafe_view_out_indices[:] = [at for at in found.unsafe_view_out_indices if results[first + at] not in saved]


@contextlib.contextmanager
def replaying_no_views(applies: bool) -> Iterator[None]:
    """Has results that are views rebuilt from their strides. With overlapping inputs, a replay takes the wrong base."""
    with torch._functorch.config.patch({"view_replay_for_aliased_outputs": False} if applies else {}):
        yield


@contextlib.contextmanager
def keeping_unused_draws(applies: bool) -> Iterator[None]:
    """Has tracing keep the random ops whose results are unused, since they advance the generator."""
    with torch._inductor.config.patch({"fallback_random": True} if applies else {}):
        yield


@contextlib.contextmanager
def backward_graphs_at_once() -> Iterator[None]:
    """Has AOTAutograd hand over a backward graph with its forward graph, not at the first `backward()`."""
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        yield


def forward_metadata() -> Any:
    """What AOTAutograd has found out about the forward or inference graph that it is handing over."""
    return torch._guards.TracingContext.get().fw_metadata


def inputs_updated_afterwards(role: str) -> list[int]:
    """The inputs of the graph that AOTAutograd is handing over which its wrapper updates, from the graph's results."""
    if role == "backward":
        return []
    found = forward_metadata()
    return [len(found.tokens) + at for at in found.mutated_inp_runtime_indices if found.input_info[at].mutates_data]


def without_wrapper(
    outer: fx.GraphModule, input_types: Sequence[type], inner: fx.GraphModule, run: Callable[[list[Any]], Any]
) -> Callable[..., Any] | None:
    """What can stand in for AOTAutograd's wrapper around `run`, the code of the inference graph that it hands over.

    `inner` is that graph, and `outer` Dynamo's. The wrapper costs more than a small kernel does.
    """
    if not _wrapper_only_takes_notes(outer, input_types, inner):
        return None
    updated = list(forward_metadata().mutated_graph_handled_indices_seen_by_autograd)
    dynamic = [(at, info.dynamic_dims) for at, info in enumerate(forward_metadata().output_info) if info.dynamic_dims]

    def run_and_note(*args: Any) -> Any:
        if updated:
            torch._C._increment_version([args[position] for position in updated])
        results = run([*args])
        # A later graph that gets such a result is traced at dynamic sizes from the start.
        for position, dims in dynamic:
            runtime_wrappers.maybe_mark_dynamic_helper(results[position], dims)
        return results

    return run_and_note if updated or dynamic else lambda *args: run([*args])


def _wrapper_only_takes_notes(outer: fx.GraphModule, input_types: Sequence[type], inner: fx.GraphModule) -> bool:
    found, context = forward_metadata(), torch._guards.TracingContext.get()
    results = [
        getattr(node, "meta", {}).get("example_value") for node in tree_flatten(outer.graph.output_node().args)[0]
    ]
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return (
        all(kind in plain or kind is torch.SymInt for kind in input_types)
        and all(type(result) in plain for result in results)
        and len(inner.graph.find_nodes(op="placeholder")) == len(input_types)
        and len(tree_flatten(inner.graph.output_node().args)[0]) == len(results)
        and not found.mutated_inp_runtime_indices
        and not any(x.mutates_metadata or x.mutates_storage_metadata for x in found.input_info)
        and not (found.num_outputs_aliased or found.num_unsafe_view_outputs or found.tokens)
        and (not found.dynamic_outputs or hasattr(runtime_wrappers, "maybe_mark_dynamic_helper"))
        and found.grad_enabled_mutation is None
        and not context.fakify_first_call
    )
