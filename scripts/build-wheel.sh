#!/usr/bin/env bash
# Writes a wheel that needs no LLVM into dist. The `dev` tools must be on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

plain=$(mktemp --directory)
trap 'rm -rf "$plain"' EXIT
rm -f dist/dtensor_mlir-*.whl
DTENSOR_MLIR_PORTABLE=1 hatchling build --target wheel --directory "$plain" >&2
# The lightest compression by default, since most of the wheel is LLVM.
auditwheel repair "$plain"/*.whl --wheel-dir dist --zip-compression-level "${WHEEL_COMPRESSION:-1}"
