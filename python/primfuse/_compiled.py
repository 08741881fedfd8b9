"""One graph of ATen ops, as AOTAutograd calls and caches it."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import fx

from . import _fx, _primfuse, _torch
from ._cuda_graphs import CudaGraph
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
        run: Callable[[list[Any]], Any] = self._run_with_sizes if self._graph.derived.names else self.program.run
        self.run = self._cuda_graph.wrap(run) if self._cuda_graph else run

    def _run_with_sizes(self, inputs: list[Any]) -> Any:
        inputs.extend(self._graph.derived.values(inputs))
        return self.program.run(inputs)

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
