#!/usr/bin/env bash
# Builds the wheel into dist/. With micromamba it is for glibc 2.28, as PyTorch's is, and otherwise for this machine's.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PATH=$PWD/.venv/bin:$PATH MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1
export PRIMFUSE_OLD_SYSTEM=$PWD/target/manylinux

notices=python/primfuse/THIRD_PARTY_NOTICES.txt
trap 'rm -f $notices' EXIT
rm -rf dist

if [ "$(uname -m)" != x86_64 ] || ! command -v micromamba >/dev/null; then
  echo "wheel: it will need this machine's glibc; one for 2.28 takes x86-64 and micromamba" >&2
  python scripts/wheel/notices.py >$notices
  maturin build --release --out dist
  exit
fi

[ -x "$PRIMFUSE_OLD_SYSTEM/bin/python" ] || micromamba create --quiet --yes --prefix "$PRIMFUSE_OLD_SYSTEM" \
  --channel conda-forge sysroot_linux-64=2.28 gxx_impl_linux-64=14 zlib zstd-static python=3.10
python scripts/wheel/notices.py "$PRIMFUSE_OLD_SYSTEM/share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION" >$notices
maturin build --release --out dist --compatibility manylinux_2_28 -- \
  -C linker-flavor=gcc -C "linker=$PWD/scripts/wheel/link.sh"
