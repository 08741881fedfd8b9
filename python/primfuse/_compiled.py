"""One graph of ATen ops, as AOTAutograd calls and caches it."""

import dataclasses
import pickle
from typing import Any

from torch import fx

from . import _fx, _primfuse, _torch
from ._cuda_graphs import CudaGraph
from ._donation import Donor, Run
from ._options import Settings


class CompiledGraph(_torch.OutputCode):
    """Takes its inputs as a list, which it empties so that each is freed at its last use.

    Kernels are compiled at the first call, so a backward graph that never runs costs little.
    """

    def __init__(self, module: fx.GraphModule, role: str, settings: Settings, cuda_graphs: bool = False) -> None:
        self._boxed_call = True  # On the instance, from where the wrappers of AOTAutograd copy it.
        self.role = role
        self._graph = _fx.describe(module)
        self._settings = settings
        self._cuda_graph = CudaGraph.plan(module, role, self._graph) if cuda_graphs else None
        self._load()

    def _load(self) -> None:
        self.program = _primfuse.Program.from_fx(self._graph, self._settings)
        self.run = self._runner(self.program)
        if self._cuda_graph:
            self.run = self._cuda_graph.wrap(self.run)
        elif self.role == "backward":
            self.run = Donor(self.run, self._overwriting)

    def _overwriting(self, donated_inputs: tuple[int, ...]) -> Run:
        settings = dataclasses.replace(self._settings, donated_inputs=donated_inputs)
        return self._runner(_primfuse.Program.from_fx(self._graph, settings))

    def _runner(self, program: _primfuse.Program) -> Run:
        derived = self._graph.derived

        def run_with_sizes(inputs: list[Any]) -> Any:
            inputs.extend(derived.values(inputs))
            return program.run(inputs)

        return run_with_sizes if derived.names else program.run

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("program", "run")}

    def prepare_for_serialization(self) -> None:
        try:
            pickle.dumps(self._graph.constants)
        except (pickle.PickleError, TypeError, AttributeError) as failure:
            raise _torch.BypassAOTAutogradCache(str(failure)) from failure

    def post_compile(self, example_inputs: Any, constants: Any, graph_kwargs: Any) -> None:
        self._load()

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """There are no Triton kernels to bundle."""
