#!/usr/bin/env bash
# Installs what is missing of MLIR 22 and of .venv, then builds primfuse into .venv. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT

say() {
  echo "setup: $*"
}

fail() {
  say "$@" >&2
  exit 1
}

# COMMAND...; shows only cargo's progress, and all the rest of the output if the command fails.
quietly() {
  local progress='^ +(Blocking|Updating|Downloading|Compiling) '
  CARGO_TERM_COLOR=never "$@" 2>&1 | tee "$log" | sed -unE "/$progress/p" && return 0
  sed -E "/$progress/d" "$log" >&2
  return 1
}

install_mlir() {
  local packages=(libmlir-22-dev mlir-22-tools llvm-22-dev llvm-22-tools libpolly-22-dev libclang-22-dev libzstd-dev
    zlib1g-dev g++)
  command -v apt-get >/dev/null || fail "install MLIR 22, then run: make setup MLIR_PREFIX=<its prefix>"
  [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" != installed ] || return 0
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get)
  [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
  say "installing MLIR 22"
  quietly "${apt[@]}" update -qq || fail "cannot update apt's lists of packages"
  quietly "${apt[@]}" install -qq --yes --no-install-recommends "${packages[@]}" ||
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
  say "installing PyTorch and the development tools into .venv, which downloads several gigabytes"
  .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip >/dev/null
  quietly .venv/bin/python -m pip install --quiet --upgrade "pip>=25.1" || fail "cannot upgrade pip"
  quietly .venv/bin/python -m pip install --quiet --group dev || fail "cannot install the Python packages"
  touch .venv/installed
}

build_primfuse() {
  say "building primfuse into .venv"
  # maturin looks for patchelf on the path.
  MATURIN_NO_MISSING_BUILD_BACKEND_WARNING=1 VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH \
    quietly maturin develop --release || fail "cannot build primfuse"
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
build_primfuse
