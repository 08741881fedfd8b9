#!/usr/bin/env bash
# Installs what is missing of MLIR 22 and of .venv, then builds primfuse into .venv. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "setup: $*" >&2
  exit 1
}

install_mlir() {
  local packages=(libmlir-22-dev mlir-22-tools llvm-22-dev llvm-22-tools libpolly-22-dev libclang-22-dev libzstd-dev
    zlib1g-dev g++)
  command -v apt-get >/dev/null || fail "install MLIR 22, then run: make setup MLIR_PREFIX=<its prefix>"
  [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" != installed ] || return 0
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get)
  [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
  echo "setup: installing MLIR 22"
  "${apt[@]}" update -qq
  "${apt[@]}" install -qq --yes --no-install-recommends "${packages[@]}" ||
    fail "apt has no MLIR 22; add the packages of apt.llvm.org, or run: make setup MLIR_PREFIX=<its prefix>"
}

# Tells cargo where MLIR is, so that plain cargo commands and editors work too.
configure_cargo() {
  mkdir -p .cargo
  cat >.cargo/config.toml <<CONFIG
# Written by scripts/setup.sh.
[env]
MLIR_SYS_220_PREFIX = "$1"
TABLEGEN_220_PREFIX = "$1"
LLVM_SYS_221_PREFIX = "$1"
LIBCLANG_PATH = "${LIBCLANG_PATH:-$1/lib}"
PYO3_PYTHON = "$PWD/.venv/bin/python"
CONFIG
}

install_python_packages() {
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv ||
    fail "cannot make a virtual environment; on Debian, install python3-venv"
  [ .venv/installed -nt pyproject.toml ] && return 0
  echo "setup: installing PyTorch and the development tools into .venv"
  .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip >/dev/null
  .venv/bin/python -m pip install --quiet --upgrade "pip>=25.1"
  .venv/bin/python -m pip install --quiet --group dev
  touch .venv/installed
}

command -v cargo >/dev/null || fail "install Rust first: https://rustup.rs"

remembered=$(sed -n 's/^MLIR_SYS_220_PREFIX = "\(.*\)"$/\1/p' .cargo/config.toml 2>/dev/null || true)
[ -d "$remembered" ] || remembered=
prefix=${MLIR_PREFIX:-${MLIR_SYS_220_PREFIX:-$remembered}}
if [ -z "$prefix" ]; then
  install_mlir
  prefix=$(llvm-config-22 --prefix)
fi
version=$("$prefix/bin/llvm-config" --version 2>/dev/null || true)
[[ $version == 22.* && -d $prefix/include/mlir-c ]] || fail "$prefix does not hold MLIR 22 with its headers"

configure_cargo "$prefix"
install_python_packages
MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 VIRTUAL_ENV=$PWD/.venv .venv/bin/maturin develop --release --quiet
