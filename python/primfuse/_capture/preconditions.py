"""What a trace assumes of its inputs, and no tracer guards. A call that breaks an assumption runs in eager."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from .._errors import OverlapError
from .._graphs.dataflow import op_name
from .._graphs.effects import Effects
from .._graphs.sizes import COMPUTED_LIMIT, PASSED_LIMIT
from .._running.aliasing import overlap, span
from .._torch.switches import attention_switches
from .._torch.symbolic import MagnitudeCheck, hint_of, sympy_expr
from .._torch.tensors import base_of, has_duals, has_memory, storage_id, was_written

# Each can be pickled, to go with a saved function.
Precondition: TypeAlias = Callable[[Sequence[Any]], bool]

# The ops that can name an absolute position in a storage, with how many arguments come before it.
_ARGUMENTS_BEFORE_OFFSET = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


def preconditions(module: fx.GraphModule, examples: Sequence[object]) -> list[Precondition]:
    """Those of a graph from Dynamo or `make_fx`. Most graphs have none."""
    found = (find(module, examples) for find in (_same_offsets, _same_overlap, _own_versions, _narrow_integers))
    return [precondition for precondition in found if precondition is not None]


def unless_broken(
    assumed: Sequence[Precondition], compiled: Callable[..., Any], in_eager: Callable[..., Any]
) -> Callable[..., Any]:
    """Runs `compiled` on the inputs that its trace holds for, and `in_eager` on others."""

    def run(*args: Any) -> Any:
        if has_duals(args) or (assumed and not all(holds(args) for holds in assumed)):
            return in_eager(*args)
        try:
            return compiled(*args)
        except OverlapError:
            # The functional graph assumed separate inputs. Only Dynamo's still has the writes in their order.
            return in_eager(*args)

    return run


def is_about_tensors(precondition: Precondition) -> bool:
    """Whether the graph may rely on AOTAutograd's wrapper to arrange its inputs."""
    return not isinstance(precondition, MagnitudeCheck)


def same_attention_switches() -> Precondition:
    """For a graph that is saved. Others have guards for these, which Dynamo cannot read back."""
    return functools.partial(_are_switched, attention_switches())


def _are_switched(traced: list[object], _inputs: Sequence[Any]) -> bool:
    return attention_switches() == traced


def _same_offsets(module: fx.GraphModule, examples: Sequence[object]) -> Precondition | None:
    """An input's offset matters only where a graph names an absolute position in a storage."""

    def names_offset(node: fx.Node) -> bool:
        before = _ARGUMENTS_BEFORE_OFFSET.get(op_name(node))
        given = () if before is None else (*node.args[before:], node.kwargs.get("storage_offset"))
        return any(argument is not None for argument in given)

    if not any(map(names_offset, module.graph.nodes)):
        return None
    dense = [(at, x) for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    offsets = [(at, offset) for at, x in dense if isinstance(offset := x.storage_offset(), int)]
    return functools.partial(_have_offsets, offsets)


def _have_offsets(offsets: Sequence[tuple[int, int]], inputs: Sequence[Any]) -> bool:
    return all(inputs[position].storage_offset() == offset for position, offset in offsets)


def updated_overlaps(module: fx.GraphModule, examples: Sequence[Any]) -> list[list[int]]:
    """The positions of each group of inputs that overlap, and of which the graph may update one."""
    by_storage: defaultdict[int, list[int]] = defaultdict(list)
    for position, example in enumerate(examples):
        if isinstance(example, torch.Tensor) and has_memory(example):
            by_storage[storage_id(example)].append(position)
    groups = [group for group in by_storage.values() if len(group) > 1 and _any_overlap([examples[at] for at in group])]
    if not groups:
        return []
    effects, nodes = Effects(module.graph), module.graph.find_nodes(op="placeholder")
    return [group for group in groups if not all(effects.keeps_elements(nodes[at]) for at in group)]


def _same_overlap(module: fx.GraphModule, examples: Sequence[Any]) -> Precondition | None:
    """AOTAutograd replaces updated inputs that overlap by their base, and fixes where each lies in that."""
    updated, nodes = updated_overlaps(module, examples), module.graph.find_nodes(op="placeholder")
    if any(_has_another_base(examples[group[0]], nodes[group[0]]) for group in updated):
        return _never
    if updated and _returns_views_of_one_result(module):
        return _never
    placements = [(group, _placement([examples[at] for at in group])) for group in updated]
    return functools.partial(_are_placed, placements) if placements else None


def _never(_inputs: Sequence[Any]) -> bool:
    return False


def _are_placed(placements: Sequence[tuple[list[int], Hashable]], inputs: Sequence[Any]) -> bool:
    return all(_placement([inputs[at] for at in group]) == placement for group, placement in placements)


def _own_versions(module: fx.GraphModule, examples: Sequence[Any]) -> Precondition | None:
    """AOTAutograd updates an input that has a gradient after the forward graph has saved its tensors.

    Another view of the same base shares its version counter, and would count as changed in the backward pass.
    """
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [at for at, x in enumerate(fakes) if isinstance(x, torch.Tensor)]
    updated = [at for at in tensors if examples[at].grad_fn is not None and was_written(fakes[at])]
    if not updated or not torch.is_grad_enabled():
        return None
    merged = {(at, other) for group in updated_overlaps(module, examples) for at in group for other in group}
    pairs = [(at, other) for at in updated for other in tensors if other != at and (at, other) not in merged]
    return functools.partial(_have_other_bases, pairs)


def _have_other_bases(pairs: Sequence[tuple[int, int]], inputs: Sequence[Any]) -> bool:
    return all(base_of(inputs[at]) is not base_of(inputs[other]) for at, other in pairs)


def _returns_views_of_one_result(module: fx.GraphModule) -> bool:
    """AOTAutograd rebuilds such views from a position among the results, which it miscounts once inputs are merged."""

    def storages(nodes: Sequence[fx.Node]) -> list[int]:
        fakes = (node.meta.get("example_value") for node in nodes)
        return [storage_id(x) for x in fakes if isinstance(x, torch.Tensor) and x.layout == torch.strided]

    given = set(storages(module.graph.find_nodes(op="placeholder")))
    made = [storage for storage in storages(module.graph.output_node().all_input_nodes) if storage not in given]
    return len(set(made)) < len(made)


def _has_another_base(example: torch.Tensor, node: fx.Node) -> bool:
    """The base of a tensor that is no view is its whole storage, of which Dynamo's fake may have only a part."""
    fake = node.meta.get("example_value", example)
    sizes = {hint_of(x.untyped_storage().nbytes()) for x in (example, fake)}
    return base_of(example) is example and len(sizes) > 1


def _any_overlap(tensors: Sequence[torch.Tensor]) -> bool:
    spans = sorted(filter(None, map(span, tensors)), key=lambda own: own.start)
    return any(map(overlap, spans, spans[1:]))


def _placement(tensors: Sequence[torch.Tensor]) -> Hashable:
    """Where the tensors lie, in each other's storage and in their bases."""
    storage, bases = storage_id(tensors[0]), [base_of(tensor) for tensor in tensors]
    own = [(storage_id(tensor) == storage, tensor.storage_offset()) for tensor in tensors]
    layouts = [(base is bases[0], base.dtype, base.shape, base.stride(), base.storage_offset()) for base in bases]
    return *own, *layouts, tensors[0].untyped_storage().nbytes()


def _narrow_integers(module: fx.GraphModule, examples: Sequence[object]) -> Precondition | None:
    """Python's integers have no limit. The program's have, where those of the trace were within it."""
    symbols = {sympy_expr(x): position for position, x in enumerate(examples) if isinstance(x, torch.SymInt)}
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    hints = {sympy_expr(x): hint_of(x) for x in values if isinstance(x, torch.SymInt)}
    known = {expr: hint for expr, hint in hints.items() if hint is not None and expr.free_symbols <= symbols.keys()}
    operands = {symbol for expr in known if not expr.is_Symbol for symbol in expr.free_symbols}
    conditions = []
    for expr, hint in known.items():
        is_computed_with = not expr.is_Symbol or expr in operands
        limit = COMPUTED_LIMIT if is_computed_with and abs(hint) < COMPUTED_LIMIT else PASSED_LIMIT
        if expr.free_symbols and abs(hint) < limit:
            conditions.append((expr, limit))
    return MagnitudeCheck(conditions, symbols) if conditions else None
