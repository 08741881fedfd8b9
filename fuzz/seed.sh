#!/usr/bin/env bash
# Fills fuzz/corpus with the saved programs that the tests keep, and with each program of tests/lit at every stage.
set -euo pipefail
cd "$(dirname "$0")"
opt=${PRIMFUSE_OPT:-primfuse-opt}
mkdir -p corpus/{ir,torchscript,pfx}
cp ../runtime/tests/data/*.pfx corpus/pfx

# Writes the parts of standard input between `// -----` lines, without comments, as files that start with $1.
split_into() {
  sed -E '/^\s*\/\/( [^-]|$)/d' | csplit --quiet --suppress-matched --elide-empty-files --prefix="$1" - '/^\/\/ -----/' '{*}'
}

for file in ../tests/lit/*/*.{mlir,ts}; do
  name=$(basename "$(dirname "$file")")-$(basename "$file")
  [[ $file == *.ts ]] && target=torchscript || target=ir
  split_into "corpus/$target/$name-" < "$file"
  for passes in decompose decompose,fuse decompose,fuse,schedule; do
    { "$opt" "$file" --split-input-file --pass-pipeline=$passes --target=sm_90 2> /dev/null || true; } |
      split_into "corpus/ir/$name-$passes-"
  done
done
