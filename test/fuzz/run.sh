#!/usr/bin/env bash
# The long run, for a build of the `sanitize` preset: the lit and unit tests, then the fuzzer
# on all the tests' graphs. Usage: run.sh BUILD [SEED [CASES]]
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$1 seed=${2:-$RANDOM} cases=${3:-20000}

# libMLIR would not undo the poisoning of its allocators' inline code, and a stock mlir-opt
# loads our plugin late. Aborting keeps a report from passing for a tool's expected error.
export ASAN_OPTIONS=allow_user_poisoning=0:verify_asan_link_order=0:detect_leaks=0:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
cmake --build "$build" --target check-dtensor-lit
ctest --test-dir "$build" --output-on-failure --no-tests=error

fuzz() {
  echo "dtensor-fuzz --$1 --seed=$seed"
  "$build/bin/dtensor-fuzz" "--$1" --seed="$seed" --findings="$build/findings/$1" "${@:2}"
}
"$build/bin/dtensor-opt" test/formats/Inputs/joint-1.mlirbc -o "$build/joint.mlir"
mapfile -t graphs < <(find test -name '*.mlir' | sort)
rm -rf "$build/findings"
fuzz programs --cases="$cases" test/formats/Inputs/program-*.so
fuzz order test/fuzz/Inputs/*.mlir
fuzz graphs --cases="$cases" "${graphs[@]}" "$build/joint.mlir"
