"""Configures LLVM's lit. `cargo test -p primfuse-tools` runs it; docs/tools.md shows how to by hand."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import lit.formats

config, lit_config = globals()["config"], globals()["lit_config"]
root = Path(__file__).resolve().parents[2]
tools = Path(lit_config.params.get("tools", root / "target" / "debug"))
llvm = Path(sys.argv[0]).parent

config.name = "primfuse"
config.test_format = lit.formats.ShTest(execute_external=True)
config.suffixes = [".mlir", ".ts", ".test"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(tools / "lit")

# The project's Python environment brings NumPy, and through Triton also ptxas and libdevice.
folders = [str(tools), str(llvm), str(root / ".venv" / "bin"), *os.get_exec_path()]
triton = "../lib/python*/site-packages/triton/backends/nvidia"
nvidia = next((found for folder in folders for found in Path(folder).glob(triton)), None)
if nvidia:
    folders.append(str(nvidia / "bin"))
    config.environment["PRIMFUSE_LIBDEVICE"] = str(nvidia / "lib" / "libdevice.10.bc")
path = config.environment["PATH"] = os.pathsep.join(folders)


def succeeds(*command: str) -> bool:
    found = shutil.which(command[0], path=path)
    return found is not None and subprocess.run([found, *command[1:]], capture_output=True, check=False).returncode == 0


probes = {
    "ptxas": ["ptxas", "--version"],
    "numpy": ["python", "-c", "import numpy, safetensors"],
    "gpu": ["nvidia-smi", "--id=0"],
}
config.available_features.update(feature for feature, command in probes.items() if succeeds(*command))
