"""Compiling a TorchScript graph."""

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from .. import _primfuse, prims
from .._errors import Error, OverlapError, UnsupportedError
from .._graphs.description import Type, tensor_type
from .._options import Settings
from .._torch.switches import global_state
from .._torch.torchscript import inlined_copy, with_types
from .._torch.trees import tree_flatten


class Kernel:
    """A TorchScript graph, compiled for one set of input shapes, dtypes and devices. Strides may vary by call.

    `graph` is a `torch.Graph` or its text. Its inputs need complete types, such as `Float(3, 4)`, unless there are
    `example_inputs`. `lowerings` maps op names, such as "aten::nan_to_num", to functions that build the op's result
    from `primfuse.prims`. Gradients are not recorded.
    """

    def __init__(
        self,
        graph: torch.Graph | str,
        example_inputs: Sequence[object] | None = None,
        lowerings: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        if not isinstance(graph, torch.Graph | str):
            raise Error(f"a Kernel takes a torch.Graph or its text, not {type(graph).__name__}")
        self._text, self._constants = (graph, []) if isinstance(graph, str) else _spell_out(graph)
        self._settings = Settings(lowerings={name: prims._on_nodes(build) for name, build in (lowerings or {}).items()})
        self._programs: dict[Hashable, tuple[_primfuse.Program, list[int]]] = {}
        """Each with the inputs that it overwrites."""
        examples = None if example_inputs is None else _flatten(example_inputs)
        if examples is not None and _has_untyped_opaque_op(self._text, lowerings or {}):
            # If PyTorch cannot run the graph either, compiling it says what is missing.
            with contextlib.suppress(RuntimeError):
                self._text = with_types(self._text, [*examples, *self._constants])
        self._declared = self._import(examples, self._settings)
        self._declared.coverage()  # Compiles now, so that errors come now.

    def run(self, inputs: Sequence[object]) -> Any:
        """Runs generated code. One output is returned bare, and several as a tuple."""
        try:
            return self._call(inputs, "native")
        except OverlapError:
            return self.fallback(inputs)

    def fallback(self, inputs: Sequence[object]) -> Any:
        """The same result as `run`, with PyTorch running each op."""
        return self._call(inputs, "pytorch")

    def _call(self, inputs: Sequence[object], engine: str) -> Any:
        leaves = _flatten(inputs)
        key = (engine, global_state(), *(_describe(leaf) for leaf in leaves))
        if key not in self._programs:
            program = self._program_for(leaves, engine)
            self._programs[key] = program, program.written_inputs()
        program, written = self._programs[key]
        if written:
            torch.autograd.graph.increment_version([leaves[position] for position in written])
        with torch.no_grad():
            outputs = program.run(leaves)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _program_for(self, inputs: Sequence[object], engine: str) -> _primfuse.Program:
        settings = Settings(engine, strict=self._settings.strict, lowerings=self._settings.lowerings)
        program = self._import(inputs, settings)
        declared, given = self._declared.signature(), program.signature()
        for (name, expected, _), (_, found, _) in zip(declared, given, strict=True):
            if found != expected:
                raise Error(f"input `{name}` must be {expected}, but is {found}")
        return self._declared if (settings, given) == (self._settings, declared) else program

    def _import(self, examples: Sequence[object] | None, settings: Settings) -> _primfuse.Program:
        types = None if examples is None else [_type(example) for example in (*examples, *self._constants)]
        return _primfuse.Program.from_torchscript(self._text, types, self._constants, settings)


def _flatten(inputs: Sequence[object]) -> list[Any]:
    if not isinstance(inputs, list | tuple):
        raise Error(f"inputs come as a list or tuple, not as {type(inputs).__name__}")
    return tree_flatten(inputs)[0]


def _describe(leaf: object) -> Hashable:
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        return leaf.dtype, leaf.device, leaf.shape, leaf.stride(), leaf.is_neg()
    return _type(leaf)


def _type(example: object) -> Type:
    if isinstance(example, int):
        return example
    if isinstance(example, torch.Tensor) and (found := tensor_type(example)):
        return found
    kind = f"a {example.layout} tensor of {example.dtype}" if isinstance(example, torch.Tensor) else repr(example)
    raise UnsupportedError(f"an input must be an int, or a dense tensor of a supported dtype, not {kind}")


def _has_untyped_opaque_op(text: str, lowerings: Mapping[str, object]) -> bool:
    """Whether the graph has a result whose type neither the text nor a ref can give."""
    names = re.findall(r": Tensor = ((?!prim::)\w+::\w+)", text)
    return any(name not in lowerings and not _primfuse.has_ref(name) for name in names)


def _spell_out(graph: torch.Graph) -> tuple[str, list[torch.Tensor]]:
    """The graph's text, and the tensor constants that have become its last inputs.

    Printing a graph drops large constants, and rounds the others to six digits.
    """
    inlined: Any = inlined_copy(graph)
    lifted, numbers = [], {}
    for node in inlined.findAllNodes("prim::Constant", False):
        if node.hasAttribute("value") and node.kindOf("value") == "t":
            constant = node.t("value").detach()
            if constant.dim() == 0 and constant.is_cpu:
                # It stays in the text, as it may be a Python number, which promotes unlike a tensor.
                if constant.is_floating_point():
                    numbers[node.output().debugName()] = repr(constant.item())
                elif constant.is_complex():
                    numbers[node.output().debugName()] = f"({constant.item().real!r},{constant.item().imag!r})"
                continue
            stand_in = inlined.addInput()
            stand_in.inferTypeFrom(constant)
            node.output().replaceAllUsesWith(stand_in)
            node.destroy()
            lifted.append(constant)

    def exact(match: re.Match[str]) -> str:
        return f"{match[1]}{{{numbers[match[2]]}}}" if match[2] in numbers else match[0]

    return re.sub(r"(%(\S+) : .*= prim::Constant\[value=)\{[^}]*\}", exact, str(inlined)), lifted
