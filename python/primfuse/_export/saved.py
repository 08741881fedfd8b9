"""`load`: running a `.pfx` file on PyTorch's tensors."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _primfuse
from .._errors import Error
from .._torch.trees import TreeSpec, tree_flatten, tree_unflatten, treespec_dumps, treespec_loads


@dataclass
class Nesting:
    """How a module's arguments and results are nested around its tensors. It is kept as the file's note."""

    arguments: TreeSpec
    """Of the positional arguments, and the keyword arguments in sorted order."""
    results: TreeSpec
    fixed_arguments: list[tuple[int, object]]
    """The leaves that are not tensors, by position."""
    fixed_results: list[tuple[int, object]]

    def dumps(self) -> str:
        try:
            specs = [treespec_dumps(spec) for spec in (self.arguments, self.results)]
            return json.dumps({"pytorch": [*specs, self.fixed_arguments, self.fixed_results]})
        except (NotImplementedError, TypeError) as failure:
            raise Error(f"cannot save how the arguments and results are nested: {failure}") from failure

    @classmethod
    def loads(cls, note: str) -> "Nesting | None":
        """None for a file that was not exported from PyTorch."""
        if not note.startswith('{"pytorch"'):
            return None
        try:
            arguments, results, *fixed = json.loads(note)["pytorch"]
            return cls(treespec_loads(arguments), treespec_loads(results), *fixed)
        except (NotImplementedError, TypeError, ValueError, KeyError) as failure:
            advice = "import the library that defines their classes first"
            raise Error(f"cannot rebuild the program's arguments and results: {failure}; {advice}") from failure

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
        leaves, spec = tree_flatten((args, dict(sorted(kwargs.items()))))
        if spec != self.arguments:
            raise Error(f"the program takes the arguments {_sketch(self.arguments)}, but was given {_sketch(spec)}")
        for position, value in reversed(self.fixed_arguments):
            given = leaves.pop(position)
            if type(given) is not type(value) or given != value:
                raise Error(f"the program was exported for the argument {value!r}, but was given {given!r}")
        return leaves

    def rebuild(self, tensors: list[object]) -> Any:
        for position, value in self.fixed_results:
            tensors.insert(position, value)
        return tree_unflatten(tensors, self.results)


def _sketch(spec: TreeSpec) -> str:
    args, kwargs = tree_unflatten([...] * spec.num_leaves, spec)
    parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"({', '.join(parts)})".replace("Ellipsis", "_")


class SavedProgram:
    """A `.pfx` file, to be called as the module that it was exported from. It records no gradients."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._program = _primfuse.SavedProgram(path)
        self._nesting = Nesting.loads(self._program.note)

    @property
    def targets(self) -> Sequence[str]:
        """The machines that it has code for, such as `x86-64-v3` and `sm_90`."""
        return self._program.targets

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on the device that the tensors are on."""
        if self._nesting is not None:
            return self._nesting.rebuild(self._run(self._nesting.tensors(args, kwargs)))
        if kwargs:
            raise Error("this program takes its inputs by position")
        outputs = self._run(args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: Sequence[object]) -> list[object]:
        return self._program.run([x.resolve_neg() if isinstance(x, torch.Tensor) else x for x in inputs])


def load(path: str | os.PathLike[str]) -> SavedProgram:
    """Reads a file that `export` or `primfuse-opt` wrote.

    It holds machine code, which calls run unchecked: trust it as you would a shared library.
    """
    return SavedProgram(path)
