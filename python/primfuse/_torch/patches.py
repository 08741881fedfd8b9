"""Changing PyTorch's global tables, for one trace."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from .operators import changes_layout, written_positions

# A child that is forked while another thread traces could never trace, so a fork waits for the trace to end.
os.register_at_fork(
    before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
)


@contextlib.contextmanager
def replaced_kernels(
    definitions: dict[Any, Callable[..., Any] | None],
    shape_rules: dict[Any, Callable[..., Any]],
    corrections: dict[Any, Callable[..., Any]],
) -> Iterator[None]:
    """Changes what ops do in a trace. `definitions` replace or remove those in Python, which only tracing uses.

    `shape_rules` serve fake tensors where PyTorch has none. A correction takes a fake result and the op's arguments.
    """
    keys = torch._C.DispatchKey
    defining = (keys.Autograd, keys.CompositeImplicitAutograd)

    def corrected(op: Any, mode: FakeTensorMode, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            result = op._op_dk(keys.Python, *args, **kwargs)
            return corrections[op](result, *args, **kwargs)

    # The tables are global. Dynamo traces only under this lock, so other back ends never see the change.
    with compile_lock, contextlib.ExitStack() as restorers:
        for op in {*definitions, *shape_rules, *corrections}:
            kernels, by_mode = dict(op.py_kernels), dict(op.python_key_table)
            restorers.callback(_install, op, kernels, by_mode)
            if op in definitions:
                replaced = [key for key in defining if key in kernels] or defining[1:]
                kernels = {key: kernel for key, kernel in kernels.items() if key not in defining}
                kernels |= dict.fromkeys(replaced if definitions[op] else (), definitions[op])
            if op in shape_rules:
                kernels = {keys.Meta: shape_rules[op]} | kernels
            if op in corrections:
                by_mode = by_mode | {FakeTensorMode: functools.partial(corrected, op)}
            _install(op, kernels, by_mode)
        yield


def _install(op: Any, kernels: dict[Any, Any], by_mode: dict[Any, Any]) -> None:
    op.py_kernels, op.python_key_table = kernels, by_mode
    op._dispatch_cache.clear()


def updating_through_copies(applies: Callable[[Any, torch.Tensor], bool]) -> contextlib.AbstractContextManager[object]:
    """Where `applies` to an in-place op and its target, has functionalization update a clone and copy that back."""
    dispatch = FunctionalTensorMode.__torch_dispatch__

    def redirect(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (_updates_first(op) and isinstance(target := args[0], FunctionalTensor) and applies(op, target)):
            return dispatch(mode, op, types, args, kwargs)
        clone = dispatch(mode, torch.ops.aten.clone.default, types, (target,), {})
        dispatch(mode, op, types, (clone, *args[1:]), kwargs)
        return dispatch(mode, torch.ops.aten.copy_.default, types, (target, clone), {})

    return mock.patch.object(FunctionalTensorMode, "__torch_dispatch__", redirect)


@functools.cache
def _updates_first(op: Any) -> bool:
    """Whether an aten op other than `copy_` writes the elements of its first argument alone, and returns it."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op is torch.ops.aten.copy_.default:
        return False
    returns_it = [returned.is_write for returned in op._schema.returns] == [True]
    return written_positions(op) == [0] and returns_it and not changes_layout(op)


def keeping_unused(ops: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Has tracing keep the calls of these ops, which return nothing and may raise."""
    restorers, effectful = contextlib.ExitStack(), torch.fx.node._side_effectful_functions
    for op in set(ops) - effectful:
        effectful.add(op)
        restorers.callback(effectful.discard, op)
    return restorers
