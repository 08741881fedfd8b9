"""The package's modules depend on each other in one direction, and load no more than their job needs."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import primfuse
from harness import run_script

PACKAGE = Path(primfuse.__file__).parent
# Each may import those before it.
LAYERS = ["_torch", "_graphs", "_rewrites", "_running", "_capture", "_export"]


def imports():
    """For each module of the package, the others that it imports."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }

    def imported_by(file):
        package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{name.name}" if f"{base}.{name.name}" in files else base for name in node.names)

    # The root imports the public names lazily, and is named by whoever imports the extension.
    return {module: set(imported_by(file)) for module, file in files.items() if module != "primfuse"}


def test_imports_run_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    assert {folder.parent.name for folder in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    heights = {module: at for at, layer in enumerate(LAYERS) for module in graph if module.split(".")[1] == layer}
    upward = [(user, used) for user in heights for used in graph[user] if heights.get(used, 0) > heights[user]]
    assert not upward


def test_pytorch_and_its_tracers_are_imported_only_when_needed():
    run_script("""
import sys, primfuse
assert "torch" not in sys.modules
primfuse.load
assert "torch._dynamo" not in sys.modules
for name in primfuse.__all__:
    getattr(primfuse, name)
""")
