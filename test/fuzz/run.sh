#!/usr/bin/env bash
# The long run, for a build of the `sanitize` preset: the lit tests, then the fuzzers on all the
# tests' graphs and on exported ones. Usage: run.sh BUILD [SEED [CASES]]
set -euo pipefail
cd "$(dirname "$0")/../.."
build=$1 seed=${2:-$RANDOM} cases=${3:-20000}

# libMLIR would not undo the poisoning of its allocators' inline code, and a stock mlir-opt
# loads our plugin late. Aborting keeps a report from passing for a tool's expected error.
export ASAN_OPTIONS=allow_user_poisoning=0:verify_asan_link_order=0:detect_leaks=0:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
cmake --build "$build" --target check-dtensor-lit

fuzz() {
  echo "Fuzzing $1 with --seed=$seed"
  "$build/bin/$2" --seed="$seed" --cases="$cases" --findings="$build/findings/$1" "${@:3}"
}
.venv/bin/python test/fuzz/export_corpus.py "$build/corpus"
mapfile -t graphs < <(find test examples "$build/corpus" -name '*.mlir' | sort)
rm -rf "$build/findings"
fuzz readers dtensor-fuzz-readers test/formats/Inputs/program-*.so test/fuzz/Inputs/tensor*
echo "Fuzzing bytecode with --seed=$seed"
PATH=$build/bin:$PATH .venv/bin/python test/fuzz/damage_bytecode.py test/formats/Inputs/*.mlirbc \
  --seed="$seed" --cases=$((cases / 20)) --findings="$build/findings/bytecode"
fuzz order dtensor-fuzz --order test/fuzz/Inputs/*.mlir
fuzz graphs dtensor-fuzz test/formats/Inputs/graph-1.mlir test/fuzz/Inputs/plan.json "${graphs[@]}"
