#!/usr/bin/env bash
# Writes the reference of the dialects and passes, from TableGen, into build/docs.
set -euo pipefail
cd "$(dirname "$0")/.."

tblgen=("$(llvm-config-22 --bindir)/mlir-tblgen" -Iinclude "-I$(llvm-config-22 --includedir)")
mkdir -p build/docs
for ops in include/dtensor/Dialect/*/IR/*Ops.td; do
  dialect=$(basename "${ops,,}" ops.td)
  "${tblgen[@]}" -gen-dialect-doc -dialect="$dialect" "$ops" -o "build/docs/$dialect.md"
done
find include -name Passes.td -print0 | sort -z |
  xargs -0 -n1 "${tblgen[@]}" -gen-pass-doc >build/docs/passes.md
ls build/docs/*.md
