"""Which traces go to AOTAutograd's cache on disk, and what keeps them apart there."""

import hashlib
from pathlib import Path

from torch import fx

from .. import _primfuse
from .._options import Options
from .._torch.precompile import is_to_be_saved
from .._torch.switches import global_state

# Below this many nodes, tracing again is about as quick as hashing the graph and saving its trace.
_NODES_WORTH_CACHING = 64


def _digest(package: Path) -> str:
    """Changes whenever a module is edited or moved."""
    digest = hashlib.sha256()
    for source in sorted(package.rglob("*.py")):
        digest.update(bytes(source.relative_to(package)) + b"\0" + source.read_bytes())
    return digest.hexdigest()


# An entry holds what the rewrites made of a graph, and pickles of this package's classes, so the extension's build
# alone does not date it. This is read now, while the files on disk are those that were loaded.
SOURCES = _digest(Path(__file__).parents[1])


def cache_tag(module: fx.GraphModule, options: Options, training: bool) -> str | None:
    """What the trace of a graph from Dynamo depends on beyond PyTorch's own key. None if it is not to be kept."""
    is_worthwhile = _primfuse.BUILD_ID is not None and len(module.graph.nodes) >= _NODES_WORTH_CACHING
    if not is_worthwhile and not is_to_be_saved(module):
        return None
    return f"primfuse {_primfuse.BUILD_ID} {SOURCES} {options} {options.settings()} {training} {global_state()}"
