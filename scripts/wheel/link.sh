#!/usr/bin/env bash
# Links as `cc` would, but against the glibc in $PRIMFUSE_OLD_SYSTEM, and with the newer libraries inside the result.
set -euo pipefail
old=$PRIMFUSE_OLD_SYSTEM
args=()
while (($#)); do
  case $1 in
    -L) [[ $2 =~ ^(/usr)?/lib(64|/x86_64-linux-gnu)?/?$ ]] || args+=("$1" "$2"); shift ;;
    -o) result=$2; args+=("$1") ;;
    -lstdc++) args+=(-l:libstdc++.a) ;;
    -lz | -lzstd) args+=("$old/lib/lib${1#-l}.a") ;;
    # LLVM names these, but none of the parts that use them is linked.
    -lz3 | -lxml2) ;;
    *) args+=("$1") ;;
  esac
  shift
done
"$old/bin/x86_64-conda-linux-gnu-gcc" "$(dirname "$0")/old_glibc.c" -O2 -fPIC -fvisibility=hidden "${args[@]}"
# That compiler adds its own folder.
patchelf --remove-rpath "$result"
