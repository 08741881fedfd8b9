"""Where PyTorch turns a request for Inductor, or for no back end in particular, into a compiler."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo.backends import registry

# Chooses a back end's options, given those that were meant for Inductor.
Translation = Callable[[Mapping[str, object]], Mapping[str, object]]


def standing_in_for_inductor(backend: Callable[..., Any], translate: Translation) -> contextlib.ExitStack:
    """Sends those requests to `backend`, from now until the result is closed."""

    class Wrapper(torch._TorchCompileWrapper):
        def __init__(self, mode: str | None, options: Mapping[str, object] | None, dynamic: Any, *_: Any, **__: Any):
            super().__init__(backend, mode, translate(options or {}), dynamic)  # type: ignore[no-untyped-call]

    # The registry fills itself at its first use, and would refuse to register a name that is taken.
    registry.lookup_backend("inductor")
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(torch, "_TorchCompileInductorWrapper", Wrapper))
    patches.callback(registry._COMPILER_FNS.__setitem__, "inductor", registry._COMPILER_FNS["inductor"])
    registry._COMPILER_FNS["inductor"] = backend
    return patches
