"""Buffers that a module also reaches through plain objects, as it does those of transformers' caches.

Tracing replaces a module's buffers and nothing else, so it would take the other references for constants.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import UnsupportedError

_MAX_DEPTH = 5
_NOT_FOLLOWED = (torch.nn.Module, torch.Tensor, type, types.ModuleType, types.FunctionType)


@contextlib.contextmanager
def aliases_following_buffers(module: torch.nn.Module) -> Iterator[None]:
    """During each call of `module`, every other reference to one of its buffers holds what that buffer does."""
    names = {id(buffer): name for name, buffer in module.named_buffers()}
    own = vars(torch.nn.Module())
    roots = [value for part in module.modules() for name, value in vars(part).items() if name not in own]
    seen: set[int] = set()
    places = (place for root in roots for place in _places(root, _MAX_DEPTH, seen))
    aliases = [(holder, key, holder[key]) for holder, key in places if id(holder[key]) in names]

    def follow(*_: object) -> None:
        for holder, key, buffer in aliases:
            holder[key] = module.get_buffer(names[id(buffer)])

    def restore() -> None:
        for holder, key, buffer in aliases:
            holder[key] = buffer

    def finish(*_: object) -> None:
        replaced = [name for holder, key, x in aliases if holder[key] is not module.get_buffer(name := names[id(x)])]
        restore()
        if replaced:
            raise UnsupportedError(f"`{replaced[0]}` has two references, of which one is replaced: update it in place")

    hooks = [module.register_forward_pre_hook(follow), module.register_forward_hook(finish)] if aliases else []
    try:
        yield
    finally:
        restore()
        for hook in hooks:
            hook.remove()


def _places(value: object, depth: int, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each list or dict in `value` that holds a tensor, with the tensor's key."""
    if not depth or isinstance(value, _NOT_FOLLOWED) or id(value) in seen:
        return
    seen.add(id(value))
    holder: Any = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", None)
    holder = holder if isinstance(holder, list | tuple | dict) else ()
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        if isinstance(holder[key], torch.Tensor) and not isinstance(holder, tuple):
            yield holder, key
        else:
            yield from _places(holder[key], depth - 1, seen)
