"""PyTorch's two ways to keep a compiled function: `aot_compile`, and Dynamo's precompile cache."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as _Bundled
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact as BackendCacheArtifact
from torch._dynamo.precompile_context import PrecompileContext
from torch._guards import CompileContext
from torch._subclasses import FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .aot import first_call_like_the_others


def is_to_be_saved(module: fx.GraphModule) -> bool:
    """Whether either way has handed over this graph from Dynamo."""
    return getattr(module, "_backend_id", None) is not None


def offer_to_precompile_cache(module: Any, artifact: Callable[[str], BackendCacheArtifact[Any]]) -> None:
    """Has the cache keep the artifact for a key, in place of the bare trace that AOTAutograd has offered."""
    # `aot_compile` runs the back end outside any frame's compilation.
    if CompileContext.try_get() is not None:
        PrecompileContext.record_artifact(artifact(module._backend_id))


def traced_graphs(compiled: Any) -> list[Any]:
    """Copies of what the back end made of the forward and backward graphs behind AOTAutograd's wrapper."""
    entry = compiled.serialize()
    return [own.result for own in (entry.compiled_fw, entry.compiled_bw) if own is not None]


def dump_trace(compiled: Any) -> bytes | None:
    """None if AOTAutograd could not keep it."""
    is_kept = getattr(compiled, "serialize", None) is not None and compiled.serialize() is not None
    return _Bundled.serialize_compile_artifacts(_Bundled(compiled)) if is_kept else None


def load_trace(data: bytes) -> Callable[..., Any]:
    with first_call_like_the_others():
        compiled: Callable[..., Any] = _Bundled.deserialize_compile_artifacts(data).compiled_fn
    return compiled


def dump_graph(module: fx.GraphModule) -> bytes | None:
    """A graph from Dynamo, without its notes. None if it holds something that cannot be pickled."""
    try:
        return GraphPickler.dumps(_bare(module), Options(ops_filter=None))
    except (pickle.PickleError, NotImplementedError, RuntimeError, TypeError, AttributeError):
        return None


def _bare(module: fx.GraphModule) -> fx.GraphModule:
    bare = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in bare.graph.nodes:
        node.meta = {}
    for name, body in list(bare.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(bare, name, _bare(body))
    return bare


def load_graph(data: bytes) -> fx.GraphModule:
    module: Any = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    assert isinstance(module, fx.GraphModule)
    module.recompile()
    return module
