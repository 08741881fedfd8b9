"""Nested arguments and results."""

from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten, treespec_dumps, treespec_loads

__all__ = ["TreeSpec", "tree_flatten", "tree_map_only", "tree_unflatten", "treespec_dumps", "treespec_loads"]
