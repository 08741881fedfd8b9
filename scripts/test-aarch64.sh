#!/usr/bin/env bash
# Cross-compiles the compiler and the runtime for AArch64, and runs their Rust tests under qemu. Needs Debian on x86-64,
# `make setup`, and the packages qemu-user and g++-aarch64-linux-gnu. Arguments go to `cargo test`, in place
# of `--tests`.
set -euo pipefail
cd "$(dirname "$0")/.."
triple=aarch64-unknown-linux-gnu
work=$PWD/target/aarch64
root=$work/root
libraries=$root/usr/lib/aarch64-linux-gnu

# Arm's MLIR cannot be installed beside the host's, so it is unpacked.
unpack_mlir() {
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$work/lists"
    -o "Dir::Cache=$work/cache" -o APT::Sandbox::User="$(id -un)")
  local packages=(libmlir-22-dev llvm-22-dev libpolly-22-dev libzstd-dev libzstd1 zlib1g-dev zlib1g)
  mkdir -p "$work"/{lists/partial,cache,packages}
  "${apt[@]}" update
  (cd "$work/packages" && "${apt[@]}" download "${packages[@]}")
  for package in "$work"/packages/*.deb; do dpkg -x "$package" "$root"; done
  ln -sf "$root/lib/aarch64-linux-gnu/libz.so.1" "$libraries/libz.so"
  touch "$work/unpacked"
}

[ -e "$work/unpacked" ] || unpack_mlir
rustup target add "$triple"
mkdir -p "$work/bin"
cat >"$work/bin/llvm-config" <<SCRIPT
#!/bin/sh
case "\$*" in
  *--libdir*) echo "$root/usr/lib/llvm-22/lib" ;;
  *--system-libs*) echo "-lrt -ldl -lm -lz -lzstd" ;;
  *) exec llvm-config-22 "\$@" ;;
esac
SCRIPT
chmod +x "$work/bin/llvm-config"
ln -sf "$(llvm-config-22 --bindir)/mlir-opt" "$work/bin"

export CARGO_TARGET_DIR=$work MLIR_SYS_220_PREFIX=$work PATH=$PWD/.venv/bin:$PATH
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-L $libraries"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu
  -E LD_LIBRARY_PATH=$libraries:$root/lib/aarch64-linux-gnu"
cargo test --target "$triple" -p primfuse -p primfuse-codegen -p primfuse-runtime "${@:---tests}"
