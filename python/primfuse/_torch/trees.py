"""Nested arguments and results."""

import torch
from torch.utils import _pytree
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten, treespec_dumps, treespec_loads

__all__ = ["TreeSpec", "tree_flatten", "tree_map_only", "tree_unflatten", "treespec_dumps", "treespec_loads"]


def name_return_types() -> None:
    """Gives the results of ops such as `max` the names that saving their nesting needs, which PyTorch has not."""
    for kind in torch.return_types.all_return_types:
        known, name = _pytree.SUPPORTED_SERIALIZED_TYPES.get(kind), f"torch.return_types.{kind.__name__}"
        if known and known.serialized_type_name == _pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
            _pytree.SUPPORTED_SERIALIZED_TYPES[kind] = known._replace(serialized_type_name=name)
            _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = kind
