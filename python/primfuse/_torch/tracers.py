"""Driving the tracers that come before AOTAutograd: `make_fx` and Dynamo."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._errors import UnsupportedError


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


@contextlib.contextmanager
def no_recompile_limit() -> Iterator[None]:
    with torch._dynamo.config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30):
        yield


@contextlib.contextmanager
def on_fakes_like(example: Any) -> Iterator[None]:
    """Has ops run on the fake tensors of the trace that gave `example`, without adding to its guards."""
    mode = example.fake_mode
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, unguarded, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def trace_on_fakes(function: Callable[..., object], examples: Sequence[object]) -> fx.GraphModule:
    """The ATen ops that `function` runs, inside `on_fakes_like`."""
    return make_fx(function)(*examples)
