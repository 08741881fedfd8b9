"""`load`: running a `.pfx` file on PyTorch's tensors."""

import contextlib
import copy
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _primfuse
from .._errors import Error
from .._torch.trees import TreeSpec, name_return_types, tree_flatten, tree_unflatten, treespec_dumps, treespec_loads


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
        name_return_types()
        try:
            specs = [treespec_dumps(spec) for spec in (self.arguments, self.results)]
            return json.dumps({"pytorch": [*specs, self.fixed_arguments, self.fixed_results]})
        except (NotImplementedError, TypeError) as failure:
            advice = "use tuples, lists and dicts, or register the class as PyTorch asks"
            raise Error(f"cannot save how the arguments and results are nested: {failure}; {advice}") from failure

    @classmethod
    def loads(cls, note: str) -> "Nesting | None":
        """None for a file that was not exported from PyTorch."""
        if not note.startswith('{"pytorch"'):
            return None
        name_return_types()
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

    def has_keyword(self, name: str) -> bool:
        return name in tree_unflatten([...] * self.arguments.num_leaves, self.arguments)[1]

    def rebuild(self, tensors: list[object]) -> Any:
        for position, value in self.fixed_results:
            tensors.insert(position, value)
        return tree_unflatten(tensors, self.results)


def _sketch(spec: TreeSpec) -> str:
    args, kwargs = tree_unflatten([...] * spec.num_leaves, spec)
    parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"({', '.join(parts)})".replace("Ellipsis", "_")


class SavedProgram:
    """A `.pfx` file, to be called as the module that it was exported from. It records no gradients.

    Each call advances its state, if it has any. `str(program)` describes it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._adopt(_primfuse.SavedProgram(path))
        self._nesting = Nesting.loads(self._program.note)
        self._is_seeded = self._program.is_seeded
        self._takes_seed = self._is_seeded and not (self._nesting and self._nesting.has_keyword("seed"))
        self._default_device = "cuda:0" if all(target.startswith("sm_") for target in self.targets) else "cpu"

    def _adopt(self, program: _primfuse.SavedProgram) -> None:
        self._program = program
        # The runtime has a lock too, but a thread would wait for that one with the GIL.
        self._turn = threading.Lock() if program.has_state else contextlib.nullcontext()

    @property
    def targets(self) -> Sequence[str]:
        """The machines that it has code for, such as `x86-64-v3` and `sm_90`."""
        return self._program.targets

    def __str__(self) -> str:
        return str(self._program)

    def reset(self) -> None:
        """Returns the state to what was exported."""
        with self._turn:
            self._program.reset()

    def fork(self) -> "SavedProgram":
        """A program with the same code and weights, and a copy of the state."""
        other = copy.copy(self)
        with self._turn:
            other._adopt(self._program.fork())
        return other

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on the device that the tensors are on.

        Random numbers follow from the integer `seed=`, unless the module has an argument of that name. By default it is
        drawn from PyTorch's generator for the CPU.
        """
        seed = kwargs.pop("seed", None) if self._takes_seed else None
        if self._nesting is not None:
            return self._nesting.rebuild(self._run(self._nesting.tensors(args, kwargs), seed))
        if kwargs:
            raise Error("this program takes its inputs by position")
        outputs = self._run(args, seed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, given: Sequence[object], seed: object) -> list[object]:
        inputs = [x.resolve_neg() if isinstance(x, torch.Tensor) else x for x in given]
        if self._is_seeded:
            seed = int(torch.randint(-(2**63), 2**63 - 1, (), device="cpu")) if seed is None else seed
            if not isinstance(seed, int) or not -(2**63) <= seed < 2**63:
                raise Error(f"the seed must be an integer of 64 bits with a sign, not {seed!r}")
            device = next((x.device for x in inputs if isinstance(x, torch.Tensor)), self._default_device)
            inputs.append(torch.full((), seed, device=device))
        with self._turn:
            return self._program.run(inputs)


def load(path: str | os.PathLike[str]) -> SavedProgram:
    """Reads a file that `export` or `primfuse-opt` wrote.

    It holds machine code, which calls run unchecked: trust it as you would a shared library.
    """
    return SavedProgram(path)
