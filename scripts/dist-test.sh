#!/usr/bin/env bash
# Checks primfuse as its users get it, from outside the checkout: the wheel with the newest PyTorch, an install from git
# with the oldest, and Rust projects that name the crates by git URL. The git checks see only what is committed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(realpath "${1:?usage: dist-test.sh WHEEL}")
python=${PYTHON:-python3}
url=file://$root
commit=$(git -C "$root" rev-parse HEAD)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "dist-test: $*" >&2
  exit 1
}

# FILE MEGABYTES
check_size() {
  local bytes
  bytes=$(stat -c %s "$1")
  echo "dist-test: $(basename "$1") has $bytes bytes"
  [ "$bytes" -lt $(($2 * 1000000)) ] || fail "$1 must stay under $2 MB"
}

# NAME REQUIREMENT...; uv, where it is installed, saves most of the time.
make_environment() {
  "$python" -m venv "$1"
  if command -v uv >/dev/null; then
    uv pip install --quiet --python "$1/bin/python" "${@:2}"
  else
    "$1/bin/pip" install --quiet "${@:2}"
  fi
}

# NAME COMMAND...; no compiler is on the path, and no variable points at MLIR or libdevice.
as_user() {
  env -i HOME="$work/home-$1" PATH="$work/$1/bin" "${@:2}"
}

cp "$root/tests/installed.py" .

echo "dist-test: the wheel, with the newest PyTorch"
[[ $wheel == *-abi3-* ]] || fail "$wheel is not an abi3 wheel"
check_size "$wheel" 70
make_environment wheel "$wheel" transformers
as_user wheel python installed.py

old=$root/target/manylinux
if [[ $wheel == *manylinux_2_28* ]]; then
  echo "dist-test: the wheel, with glibc 2.28"
  "$python" -m zipfile --extract "$wheel" unpacked
  grep -q "LLVM" unpacked/primfuse/THIRD_PARTY_NOTICES.txt || fail "the wheel lacks its notices"
  glibc=$old/x86_64-conda-linux-gnu/sysroot/lib64
  PYTHONHOME=$old PYTHONPATH=unpacked PRIMFUSE_CACHE_DIR=$work/old LD_BIND_NOW=1 \
    "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$old/lib" "$old/bin/python" -c '
import os, sys
from primfuse._primfuse import run_main
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
sys.exit(run_main())' "$root/runtime/tests/data/branches.mlir" --device=cpu --check
fi

echo "dist-test: pip install git+$url, with the oldest PyTorch"
make_environment git "torch==2.11.*"
git/bin/pip install --quiet "git+$url@$commit"
as_user git python installed.py

echo "dist-test: a Rust project that links only the runtime"
mkdir embed
git -C "$root" archive "$commit:examples/embed" | tar -x -C embed
sed -i "s|path = \"../../runtime\"|git = \"$url\", rev = \"$commit\"|" embed/Cargo.toml
(cd embed && cargo build --quiet --release)
! grep -E '^name = "(melior|mlir-sys|llvm-sys|egg|pyo3)"' embed/Cargo.lock || fail "the runtime links the compiler"
check_size "$CARGO_TARGET_DIR/release/embed" 15
wheel/bin/python embed/export.py minilm
wheel/bin/python embed/check.py "$CARGO_TARGET_DIR/release/embed" minilm

echo "dist-test: the chat example"
mkdir chat
git -C "$root" archive "$commit:examples/chat" | tar -x -C chat
sed -i "s|path = \"../../runtime\"|git = \"$url\", rev = \"$commit\"|" chat/Cargo.toml
(cd chat && cargo build --quiet --release)
wheel/bin/python chat/export.py smollm --weights=float32
wheel/bin/python chat/check.py "$CARGO_TARGET_DIR/release/chat" smollm

echo "dist-test: a Rust project that links the compiler"
cargo new --quiet --vcs none compiler
cp "$root/examples/rms_norm.rs" compiler/src/main.rs
cp "$root/Cargo.lock" compiler
cp -r "$root/.cargo" compiler
(cd compiler && cargo add --quiet primfuse --git "$url" --rev "$commit" && cargo run --quiet --release)

echo "dist-test: passed"
