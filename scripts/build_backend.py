"""The build back end of the Python package: maturin's, once it has found MLIR.

pip builds a fresh clone, which lacks the `.cargo/config.toml` that `make setup` writes.
"""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin

# Each crate that binds a part of LLVM has a variable of its own.
_PREFIX_VARIABLES = ("MLIR_SYS_220_PREFIX", "TABLEGEN_220_PREFIX", "LLVM_SYS_221_PREFIX")

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def _mlir_prefix() -> Path:
    named = os.environ.get("MLIR_PREFIX") or os.environ.get(_PREFIX_VARIABLES[0])
    programs = [f"{named}/bin/llvm-config"] if named else ["llvm-config-22", "llvm-config"]
    for program in filter(shutil.which, programs):
        version, prefix = subprocess.check_output([program, "--version", "--prefix"], text=True).splitlines()
        if version.startswith("22.") and Path(prefix, "include", "mlir-c").is_dir():
            return Path(prefix)
    raise SystemExit(
        "Building primfuse needs MLIR 22 with its headers. Install the wheel instead, or the packages that "
        "scripts/setup.sh lists, or set MLIR_PREFIX to where MLIR is."
    )


def _with_mlir(hook: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(hook)
    def build(*args: Any, **kwargs: Any) -> str:
        prefix = _mlir_prefix()
        os.environ.update(dict.fromkeys(_PREFIX_VARIABLES, str(prefix)))
        os.environ.setdefault("LIBCLANG_PATH", str(prefix / "lib"))
        return hook(*args, **kwargs)

    return build


build_wheel = _with_mlir(maturin.build_wheel)
build_editable = _with_mlir(maturin.build_editable)


def __getattr__(hook: str) -> object:
    return getattr(maturin, hook)
