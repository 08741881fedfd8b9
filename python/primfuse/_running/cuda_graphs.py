"""Replaying a program as a CUDA graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .._graphs import dataflow
from .._torch import graph_trees
from .._torch.operators import writes_argument
from .._torch.trees import tree_flatten
from . import Run

_ALIGNMENT = 16


@dataclass
class CudaGraph:
    """What recording needs to know of an FX graph. It outlives that graph, in AOTAutograd's cache."""

    gpu: int
    role: str
    capturable: bool
    static_inputs: list[int]
    written_inputs: tuple[int, ...]
    placeholders: tuple[object, ...]
    stack_traces: list[str | None]
    constants: tuple[torch.Tensor, ...]

    @classmethod
    def plan(cls, module: fx.GraphModule, role: str) -> "CudaGraph | None":
        """None if the graph does not use a GPU."""
        examples = tree_flatten([node.meta.get("val") for node in module.graph.nodes])[0]
        devices = {example.device for example in examples if isinstance(example, torch.Tensor)}
        gpus = [device.index for device in devices if device.type == "cuda"]
        if not gpus:
            return None
        inputs = module.graph.find_nodes(op="placeholder")
        written = {target for node in module.graph.nodes for target in writes_argument(node)}
        # A recording would freeze a CPU tensor's value, and a float's.
        replayable = all(isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt | int) for node in inputs)
        constants = map(dataflow.attribute, module.graph.find_nodes(op="get_attr"))
        return cls(
            gpu=gpus[0],
            role=role,
            capturable=len(devices) == 1 and replayable and graph_trees.is_capturable(module),
            static_inputs=graph_trees.static_inputs(module, role),
            written_inputs=tuple(position for position, node in enumerate(inputs) if node in written),
            placeholders=graph_trees.placeholder_info(module),
            stack_traces=[getattr(result, "stack_trace", None) for result in dataflow.results(module)],
            constants=tuple(constant for constant in constants if isinstance(constant, torch.Tensor)),
        )

    def wrap(self, run: Run) -> Run:
        """`run`, recorded at its second call and replayed from then on, where that is possible."""
        replay: Run | None = None

        def run_or_replay(inputs: list[Any]) -> Any:
            nonlocal replay
            # A misaligned input is replaced by a copy for replay, which would lose the write.
            if not self.capturable or any(inputs[at].data_ptr() % _ALIGNMENT for at in self.written_inputs):
                if self.role == "backward":
                    graph_trees.note_unrecorded_backward(self.gpu)
                return run(inputs)
            if replay is None:
                replay = graph_trees.record_and_replay(
                    run,
                    inputs,
                    self.static_inputs,
                    device_index=self.gpu,
                    is_backward=self.role == "backward",
                    is_inference=self.role == "inference",
                    stack_traces=self.stack_traces,
                    constants=self.constants,
                    placeholders=self.placeholders,
                    mutated_input_idxs=self.written_inputs,
                )
            return replay(inputs)

        return run_or_replay
