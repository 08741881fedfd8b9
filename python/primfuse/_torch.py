"""Every use of PyTorch's private interfaces, so that a new release of PyTorch changes one file.

The extension module reads the names under "Entry points" once, when it first runs a program.
"""

import contextlib
import ctypes
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
import torch._dynamo
import torch._functorch.config
import torch.utils._device
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, SerializableAOTDispatchCompiler
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.output_code import OutputCode
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten, treespec_dumps, treespec_loads
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

from ._errors import UnsupportedError

__all__ = [
    "BypassAOTAutogradCache",
    "OutputCode",
    "TreeSpec",
    "get_decompositions",
    "suggest_memory_format",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "treespec_dumps",
    "treespec_loads",
]

# A child that is forked while another thread traces could never trace, so a fork waits for the trace to end.
os.register_at_fork(
    before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
)

# Compiles one graph of ATen ops, given its role: "inference", "forward" or "backward".
GraphCompiler = Callable[[fx.GraphModule, str], OutputCode]
# Splits a joint graph into forward and backward.
Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
WORDS: dict[str, object] = {
    **DTYPES,
    "strided": torch.strided,
    "contiguous_format": torch.contiguous_format,
    "preserve_format": torch.preserve_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}
NAMES = {value: word for word, value in WORDS.items()}
_DTYPES = frozenset(DTYPES.values())
_matches_schema = torch._C._check_schema_allow_fake_script_object
_interpret_graph = torch._C._jit_interpret_graph  # type: ignore[attr-defined]


# Entry points

_guards: Any = torch._C._dynamo.guards
empty_cpu = _guards._empty_strided_cpu
empty_on_current_gpu = _guards._empty_strided_cuda
reinterpret = _guards._reinterpret_tensor
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
exchange_gpu = getattr(torch._C, "_cuda_exchangeDevice", None)
restore_gpu = getattr(torch._C, "_cuda_maybeExchangeDevice", None)

# These have generated bindings with the operator's own signature, which skip the boxed dispatcher.
_BOUND_DIRECTLY = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten.convolution")


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """As `copy_`, but also into an expanded target, which takes the first element along each expanded dimension."""
    for dim, (extent, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and extent > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.data.copy_(source.detach())


def c_function(name: str) -> int:
    """The address of a function of PyTorch's stable C interface."""
    return ctypes.cast(getattr(_libtorch(), name), ctypes.c_void_p).value or 0


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


def handle_offset() -> int:
    """Where, in the Python object of a tensor, the `at::Tensor` lies that the C interface takes a pointer to."""
    probe, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, word)
    return next(at for at in offsets if ctypes.c_void_p.from_address(id(probe) + at).value == probe._cdata)


def key_set_offset() -> int:
    """Where, in what an `at::Tensor` points at, its dispatch keys lie."""
    with outside_tracing():
        probe, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_uint64)
    keys = torch._C._dispatch_keys(probe).raw_repr()
    return next(at for at in range(0, 256, word) if ctypes.c_uint64.from_address(probe._cdata + at).value == keys)


def lazy_keys() -> int:
    """The dispatch keys of a tensor that is more than its memory."""
    names = "Negative Conjugate ZeroTensor Batched FuncTorchBatched FuncTorchGradWrapper Functionalize Python"
    keys = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr() for name in names.split())
    return functools.reduce(operator.or_, keys)


def declared_effects(
    name: str, args: Sequence[Sequence[int]], results: int
) -> tuple[list[int], list[int | None]] | None:
    """The operands that a call of TorchScript writes, and the one that each result may be a view of.

    `args` has the operands in each argument. None if no schema fits.
    """
    try:
        packet = operator.attrgetter(name.replace("torch_prims.", "prims.", 1))(torch.ops)
        schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    except AttributeError:
        return None
    for schema in sorted(schemas, key=lambda schema: schema.is_mutable):
        formals = list(zip(schema.arguments, args, strict=False))
        if len(schema.arguments) != len(args) or not all(_fits(formal, operands) for formal, operands in formals):
            continue
        writes = [operand for formal, operands in formals if formal.is_write for operand in operands]
        shared = [(formal.alias_info.before_set, operands) for formal, operands in formals if formal.alias_info]
        aliases: list[int | None] = []
        for position in range(results if schema.returns else 0):
            info = schema.returns[min(position, len(schema.returns) - 1)].alias_info
            # The members of a list of views are not labelled.
            bases = (
                own for labels, own in shared if info and own and (not info.before_set or labels & info.before_set)
            )
            aliases.append(next(bases, [None])[0])
        return writes, aliases if any(base is not None for base in aliases) else []
    return None


def _fits(formal: Any, operands: Sequence[int]) -> bool:
    """A number may stand for a tensor that is only read, but no tensor for a number."""
    return "Tensor" in str(formal.type) if operands else not formal.is_write or "Optional" in str(formal.type)


def find_operator(name: str) -> Callable[..., object]:
    """The fastest callable for the operator that the aten dialect names so."""
    if name.endswith(".default") and name.removesuffix(".default") in _BOUND_DIRECTLY:
        bound: Callable[..., object] = getattr(torch, name.split(".")[1])
        return bound
    found = operator.attrgetter(name.replace("torch_prims.", "prims.", 1))(torch.ops)
    return _Unresolved(found) if isinstance(found, torch._ops.OpOverloadPacket) else _unwrap(found)


def _unwrap(overload: Any) -> Callable[..., object]:
    function: Callable[..., object] = overload._op if type(overload) is torch._ops.OpOverload else overload
    return function


class _Unresolved:
    """One call whose overload is not named, as in TorchScript, which passes even keyword-only arguments by position."""

    def __init__(self, packet: Any) -> None:
        self.packet = packet
        self.resolved: tuple[Callable[..., object], list[str]] | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.resolved = self.resolved or self._resolve(args, kwargs)
        function, keywords = self.resolved
        positional = len(args) - len(keywords)
        return function(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)), **kwargs)

    def _resolve(self, args: Sequence[object], kwargs: dict[str, object]) -> tuple[Callable[..., object], list[str]]:
        for overload in (getattr(self.packet, name) for name in self.packet.overloads()):
            formals = overload._schema.arguments
            keywords = [formal.name for formal in formals if formal.kwarg_only]
            # TorchScript's own overloads, such as `add` of two lists, would take a tensor as a list or a number.
            if not kwargs and len(formals) == len(args) and torch._C._dispatch_has_kernel(overload.name()):
                positional = len(args) - len(keywords)
                named = dict(zip(keywords, args[positional:], strict=True))
                with contextlib.suppress(RuntimeError):
                    if _matches_schema(overload._schema, *args[:positional], **named):
                        return _unwrap(overload), keywords
        return self.packet._op, []


# Reading graphs


def operator_name(target: object) -> str | None:
    """The aten dialect's name for an operator that is registered with the dispatcher."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return f"torch_{target}" if target.namespace == "prims" else str(target)


def has_dynamic_results(target: object) -> bool:
    """Whether the shapes of an operator's results may depend on data."""
    return isinstance(target, torch._ops.OpOverload) and torch.Tag.dynamic_output_shape in target.tags


def inlined_copy(graph: torch.Graph) -> torch.Graph:
    """A TorchScript graph with the bodies of the functions and methods that it calls."""
    inlined: torch.Graph = graph.copy()
    torch._C._jit_pass_inline(inlined)
    return inlined


def with_types(text: str, inputs: Sequence[object]) -> str:
    """TorchScript IR with the type of every tensor written out, as found by running it on copies of `inputs`."""
    graph: Any = torch._C.parse_ir(text)
    made = [value for node in graph.nodes() for value in node.outputs() if value.type().kind() == "TensorType"]
    probe = graph.copy()
    for _ in list(probe.outputs()):
        probe.eraseOutput(0)
    for node in list(probe.nodes()):
        for value in node.outputs():
            if value.type().kind() == "TensorType":
                probe.registerOutput(value)
    gpus = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        results = _interpret_graph(probe, tuple(tree_map_only(torch.Tensor, torch.clone, inputs)))
    for value, result in zip(made, results if len(made) > 1 else [results], strict=True):
        value.inferTypeFrom(result)
    return str(graph)


def is_addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements are exactly what its strides find in its storage."""
    plain = tensor.layout == torch.strided and tensor.dtype in _DTYPES and tensor.device.type in ("cpu", "cuda")
    return plain and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors, real or fake, that share a storage."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_plain_fake(value: object) -> bool:
    """Whether an example stands for an ordinary dense tensor."""
    return type(value) is FakeTensor and is_addressable(value)


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor, of any dtype, is real and has strides into a storage of its own."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or is_transformed(tensor))
    return is_plain and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether the tensor is batched, belongs to `torch.func`, or stands for zeros."""
    functorch = torch._C._functorch
    wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return wrapped or tensor._is_zerotensor()


def has_duals(values: Sequence[object]) -> bool:
    """Whether any of the values has a tangent, for forward-mode differentiation."""
    if forward_ad._current_level < 0:
        return False
    return any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)


def was_written(fake: Any) -> bool:
    """Whether tracing has updated the fake tensor, or another view of its base."""
    return bool(fake._version)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


shares_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


def sympy_expr(size: torch.SymInt) -> sympy.Expr:
    return size.node.expr


def hint(size: int | torch.SymInt) -> int | None:
    """The value that `size` had while tracing, unless it depends on data or is a jagged tensor's ragged extent."""
    value = size if isinstance(size, int) else getattr(size.node, "hint", None)
    return int(value) if isinstance(value, int | sympy.Integer) else None


def magnitude_check(
    limits: Sequence[tuple[sympy.Expr, int]], positions: dict[sympy.Expr, int]
) -> Callable[[Sequence[Any]], bool]:
    """Whether each expression is of less than its limit's magnitude, given inputs with the symbols at `positions`."""
    printer = PythonPrinter()
    printer._print_Symbol = lambda symbol: f"inputs[{positions[symbol]}]"
    tests = " and ".join(f"{-limit} < ({printer.doprint(expr)}) < {limit}" for expr, limit in limits)
    check: Callable[[Sequence[Any]], bool] = eval(f"lambda inputs: {tests}", {"math": math, "torch": torch})
    return check


def lower_bound(context: torch.SymInt, expr: sympy.Expr) -> int | None:
    """The least value of an expression over the symbols of the same trace as `context`."""
    lower = context.node.shape_env.bound_sympy(expr).lower
    return int(lower) if isinstance(lower, sympy.Integer) else None


def written_positions(overload: Any) -> list[int]:
    return [position for position, formal in enumerate(overload._schema.arguments) if formal.is_write]


def writes_argument(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes whose tensors this node overwrites."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        for position in written_positions(node.target):
            name = node.target._schema.arguments[position].name
            actual = node.args[position] if position < len(node.args) else node.kwargs.get(name)
            yield from (leaf for leaf in tree_flatten(actual)[0] if isinstance(leaf, fx.Node))


def aten_overload(name: str) -> Any:
    """The aten op `name`, in its default overload unless one is named."""
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)


def overloads_behind(target: object) -> list[Any]:
    """The operators that one of PyTorch's functions, or a method by name, may call when it is given no `out`."""
    if isinstance(target, torch._ops.OpOverload):
        return [target]
    packet: Any = target
    if not isinstance(target, torch._ops.OpOverloadPacket):
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        homes = (torch, torch.nn.functional, torch._C._nn)
        if not isinstance(target, str) and all(getattr(home, name, None) is not target for home in homes):
            return []
        packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return [own for own in overloads if not any(formal.is_out for formal in own._schema.arguments)]


def changes_layout(overload: Any) -> bool:
    """Whether an in-place op gives its tensor another shape, strides or storage."""
    return torch.Tag.inplace_view in overload.tags or overload.name().startswith(("aten::set_", "aten::resize"))


def returns_fresh(overload: Any) -> bool:
    """Whether an op's results have memory of their own. Composite and unsafe ones do not declare all their views."""
    name = overload.name()
    if not torch._C._dispatch_has_kernel(name):  # TorchScript's own overload, for numbers or lists.
        return True
    may_hide = overload.namespace != "aten" or "unsafe" in name or "::lift" in name or is_composite(overload)
    return not may_hide and all(returned.alias_info is None for returned in overload._schema.returns)


def is_random(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


# Tracing


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_older_than(version: str) -> bool:
    return bool(torch.__version__ < version)


_ATTENTION_SWITCHES = (
    "_get_flash_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_overrideable_sdp_enabled",
    "_get_math_sdp_allow_fp16_bf16_reduction",
    "_get_sdp_priority_order",
)
_SWITCHES: list[Callable[[], object]] = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    torch._C._get_deterministic_algorithms,
    torch._C._get_deterministic_algorithms_warn_only,
    torch._C._get_deterministic_fill_uninitialized_memory,
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch.backends.mha.get_fastpath_enabled,
    lambda: [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
    lambda: getattr(torch.utils._device, "CURRENT_DEVICE", None),
    *(getattr(torch._C, name) for name in _ATTENTION_SWITCHES),
]


def global_state() -> tuple[object, ...]:
    """The switches of PyTorch that change what a trace holds. Every cache of traces has them in its key."""
    values = [read() for read in _SWITCHES]
    return tuple([tuple(value) if isinstance(value, list) else value for value in values])


def guard_attention_switches() -> None:
    """Has Dynamo compile the current frame again when another attention kernel would be chosen."""
    if torch._guards.CompileContext.try_get() is None or torch._guards.TracingContext.try_get() is None:
        return
    for name in _ATTENTION_SWITCHES:
        switch = CallFunctionNoArgsSource(AttrSource(AttrSource(ImportSource("torch"), "_C"), name))
        install_guard(switch.make_guard(GuardBuilder.EQUALS_MATCH))


@contextlib.contextmanager
def replaced_kernels(
    definitions: dict[Any, Callable[..., Any] | None],
    shape_rules: dict[Any, Callable[..., Any]],
    corrections: dict[Any, Callable[..., Any]],
) -> Iterator[None]:
    """Changes what ops do in a trace. `definitions` replace or remove those in Python, which only tracing uses.

    `shape_rules` serve fake tensors where PyTorch has none. A correction takes a fake result and the op's arguments.
    """
    keys = torch._C.DispatchKey
    defining = (keys.Autograd, keys.CompositeImplicitAutograd)

    def corrected(op: Any, mode: FakeTensorMode, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            result = op._op_dk(keys.Python, *args, **kwargs)
            return corrections[op](result, *args, **kwargs)

    # The tables are global. Dynamo traces only under this lock, so other back ends never see the change.
    with compile_lock, contextlib.ExitStack() as restorers:
        for op in {*definitions, *shape_rules, *corrections}:
            kernels, by_mode = dict(op.py_kernels), dict(op.python_key_table)
            restorers.callback(_install, op, kernels, by_mode)
            if op in definitions:
                replaced = [key for key in defining if key in kernels] or defining[1:]
                kernels = {key: kernel for key, kernel in kernels.items() if key not in defining}
                kernels |= dict.fromkeys(replaced if definitions[op] else (), definitions[op])
            if op in shape_rules:
                kernels = {keys.Meta: shape_rules[op]} | kernels
            if op in corrections:
                by_mode = by_mode | {FakeTensorMode: functools.partial(corrected, op)}
            _install(op, kernels, by_mode)
        yield


def _install(op: Any, kernels: dict[Any, Any], by_mode: dict[Any, Any]) -> None:
    op.py_kernels, op.python_key_table = kernels, by_mode
    op._dispatch_cache.clear()


def updating_through_copies(applies: Callable[[Any, torch.Tensor], bool]) -> contextlib.AbstractContextManager[object]:
    """Where `applies` to an in-place op and its target, has functionalization update a clone and copy that back."""
    dispatch = FunctionalTensorMode.__torch_dispatch__

    def redirect(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (_updates_first(op) and isinstance(target := args[0], FunctionalTensor) and applies(op, target)):
            return dispatch(mode, op, types, args, kwargs)
        clone = dispatch(mode, torch.ops.aten.clone.default, types, (target,), {})
        dispatch(mode, op, types, (clone, *args[1:]), kwargs)
        return dispatch(mode, torch.ops.aten.copy_.default, types, (target, clone), {})

    return mock.patch.object(FunctionalTensorMode, "__torch_dispatch__", redirect)


@functools.cache
def _updates_first(op: Any) -> bool:
    """Whether an aten op other than `copy_` writes the elements of its first argument alone, and returns it."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op is torch.ops.aten.copy_.default:
        return False
    returns_it = [returned.is_write for returned in op._schema.returns] == [True]
    return written_positions(op) == [0] and returns_it and not changes_layout(op)


def keeping_unused(ops: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Has tracing keep the calls of these ops, which return nothing and may raise."""
    restorers, effectful = contextlib.ExitStack(), torch.fx.node._side_effectful_functions
    for op in set(ops) - effectful:
        effectful.add(op)
        restorers.callback(effectful.discard, op)
    return restorers


def native_definition(op: Any) -> Callable[..., Any]:
    """PyTorch's C++ definition of a composite op."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Runs ops on real tensors, unseen by any trace in progress."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
        yield


def only_pure_ops() -> contextlib.AbstractContextManager[object]:
    """Raises a `ValueError` at an op that might give another result when run again."""
    return _PureOps()  # type: ignore[no-untyped-call]


class _PureOps(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise ValueError(f"{op} is not pure")
        return op(*args, **(kwargs or {}))


def trace(
    function: Callable[..., object], tensors: Sequence[torch.Tensor], decompositions: dict[Any, Any]
) -> fx.GraphModule:
    """The ATen ops that `function` runs, found without running any."""
    tracer = make_fx(
        function, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True, record_stack_traces=True
    )
    try:
        # As AOTAutograd traces, so that both see the same definitions of composite ops.
        with enable_python_dispatcher():
            return tracer(*tensors)
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as failure:
        advice = "use torch.where, or torch.compile, which can split a function there"
        raise UnsupportedError(f"cannot trace control flow that depends on a tensor's values; {advice}") from failure


def _aot_settings(
    compiler: GraphCompiler, partitioner: Partitioner, decompositions: dict[Any, Any], cached: bool
) -> dict[str, Any]:
    def for_role(role: str) -> Callable[..., OutputCode]:
        def compile_graph(module: fx.GraphModule, _examples: Sequence[object]) -> OutputCode:
            if role == "forward":
                # Donation is decided at each call, so `retain_graph=True` need not be refused.
                (_forward_metadata().bw_donated_idxs or []).clear()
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
    with torch._guards.tracing(context), _default_generator_only(), _gradients_laid_out_as_results():
        return aot_module_simplified(module, fakes, **_aot_settings(compiler, partitioner, decompositions, False))  # type: ignore[arg-type]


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
def replaying_no_views(applies: bool) -> Iterator[None]:
    """Has results that are views rebuilt from their strides. With overlapping inputs, a replay takes the wrong base."""
    with torch._functorch.config.patch({"view_replay_for_aliased_outputs": False} if applies else {}):
        yield


@contextlib.contextmanager
def _default_generator_only() -> Iterator[None]:
    """Has checkpointed random ops on a GPU use the default generator, not copies that `manual_seed` cannot reach."""
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        yield


def _forward_metadata() -> Any:
    """What AOTAutograd has found out about the forward or inference graph that it is handing over."""
    return torch._guards.TracingContext.get().fw_metadata


def _keep_versions_of_saved_results(forward: fx.GraphModule) -> None:
    """AOTAutograd gives a result that is a view its own version, which would hide a change of a saved one."""
    found, results = _forward_metadata(), tree_flatten(forward.graph.output_node().args)[0]
    first = len(found.tokens) + found.num_mutated_inp_runtime_indices
    saved = results[first + found.num_outputs :]
    found.unsafe_view_out_indices[:] = [at for at in found.unsafe_view_out_indices if results[first + at] not in saved]


def inputs_updated_afterwards(role: str) -> list[int]:
    """The inputs of the graph that AOTAutograd is handing over which its wrapper updates, from the graph's results."""
    if role == "backward":
        return []
    found = _forward_metadata()
    return [len(found.tokens) + at for at in found.mutated_inp_runtime_indices if found.input_info[at].mutates_data]


def needs_no_wrapper(outer: fx.GraphModule, input_types: Sequence[type], inner: fx.GraphModule) -> bool:
    """Whether AOTAutograd's wrapper around `inner`, the inference graph that it is handing over, would do nothing.

    `outer` is Dynamo's graph. The wrapper costs more than a small kernel does.
    """
    found, context = _forward_metadata(), torch._guards.TracingContext.get()
    results = [
        getattr(node, "meta", {}).get("example_value") for node in tree_flatten(outer.graph.output_node().args)[0]
    ]
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return (
        all(kind in plain for kind in (*input_types, *map(type, results)))
        and len(inner.graph.find_nodes(op="placeholder")) == len(input_types)
        and len(tree_flatten(inner.graph.output_node().args)[0]) == len(results)
        and not any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in found.input_info)
        and not (found.num_outputs_aliased or found.num_unsafe_view_outputs or found.dynamic_outputs or found.tokens)
        and found.grad_enabled_mutation is None
        and not context.fakify_first_call
    )


@contextlib.contextmanager
def backward_graphs_at_once() -> Iterator[None]:
    """Has AOTAutograd hand over a backward graph with its forward graph, not at the first `backward()`."""
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        yield


@contextlib.contextmanager
def no_recompile_limit() -> Iterator[None]:
    with torch._dynamo.config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30):
        yield


# Partitioning


def partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's own split, without its merging of repeated calls."""
    with torch._functorch.config.patch(cse=False):
        return min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **settings)


def is_backward(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the backward pass."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_saved_with_version(node: fx.Node) -> bool:
    """Whether eager, if its backward pass reads this node, checks that it has not changed."""
    is_unchecked = node.meta.get("saved_tensor_with_no_vc_check", False) or is_recomputed(node)
    return not (is_unchecked or is_backward(node) or node.name.startswith("tangents"))


def is_recomputed(node: fx.Node) -> bool:
    """Whether the node is checkpointed, so that repeating it restores the state of the generator."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def mark_recomputed(node: fx.Node) -> None:
    node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}


# Donation


def retains_graph() -> bool:
    """Whether the running backward pass keeps its saved tensors."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_only_in(inputs: list[Any], position: int) -> bool:
    """Whether nothing but the list refers to the tensor at `position`, or to its storage."""
    return _references(inputs, position) == _references_to_a_lone_tensor()


def _references(inputs: list[Any], position: int) -> tuple[int, ...]:
    storage = inputs[position].untyped_storage()
    in_python = sys.getrefcount(inputs[position]), sys.getrefcount(storage)
    return *in_python, inputs[position]._use_count(), torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _references_to_a_lone_tensor() -> tuple[int, ...]:
    with outside_tracing():
        lone = [torch.empty(1, device="cpu")]
    return _references(lone, 0)


# Exporting


def is_composite(target: Any) -> bool:
    """Whether PyTorch defines an operator by others, so that AOTAutograd's graphs never hold it."""
    return bool(target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def root_size(size: torch.SymInt) -> torch.SymInt:
    """The symbol that `size`, an extent of an exported program's input, is a linear function of."""
    expr = sympy_expr(size)
    (symbol,) = expr.free_symbols
    value = (hint(size) - expr.subs(symbol, 0)) / expr.coeff(symbol)
    root: torch.SymInt = size.node.shape_env.create_symintnode(symbol, hint=int(value))
    return root


def size_conditions(context: torch.SymInt, asserted: Sequence[torch.SymBool]) -> list[torch.SymInt]:
    """What the trace of `context` assumed or `asserted` of its sizes, as integers that must not be negative."""
    shape_env = context.node.shape_env
    assumed = [guard.expr for guard in shape_env.guards] + [fact.node.expr for fact in asserted]
    assumed += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]

    def slack(fact: Any) -> sympy.Expr:
        if isinstance(fact, sympy.And | sympy.Or):
            return (Min if isinstance(fact, sympy.And) else Max)(*map(slack, fact.args))
        if isinstance(fact, sympy.Eq | sympy.Ne):
            distance = Max(fact.lhs - fact.rhs, fact.rhs - fact.lhs)
            return -distance if isinstance(fact, sympy.Eq) else distance - 1
        if isinstance(fact, sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt):
            return fact.gts - fact.lts - int(isinstance(fact, sympy.Lt | sympy.Gt))
        raise UnsupportedError(f"cannot export a program that assumes {fact} of its sizes")

    facts = [sympy.to_nnf(shape_env.replace(fact), simplify=False) for fact in dict.fromkeys(assumed)]
    # Tracing assumes of every size that it is not 1, and records that only now and then.
    symbols = {symbol for fact in facts for symbol in fact.free_symbols}
    implied = {sympy.true, *(sympy.Ne(symbol, 1) for symbol in symbols), *(symbol >= 2 for symbol in symbols)}
    return [shape_env.create_symintnode(slack(fact), hint=None) for fact in facts if fact not in implied]


# CUDA graphs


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
    return all(
        get_first_incompatible_cudagraph_node(inner) is None and all(map(is_replayable, inner.graph.nodes))
        for inner in graphs
    )


def static_inputs(module: fx.GraphModule, role: str) -> list[int]:
    """The inputs that should have the same address in every call: parameters, buffers and saved activations."""
    from torch._inductor.utils import count_tangents

    if role == "backward":
        return list(range(count_tangents(module)))
    return list(_forward_metadata().static_input_indices)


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
