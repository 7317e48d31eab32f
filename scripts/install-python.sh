#!/usr/bin/env bash
# Makes .venv, unless it is current. It holds this package and the PyTorch that we test with, and
# with the argument "dev" also the tools and libraries of the tests, the linters and the benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-demo}
# An editable install holds the checkout's path, so a move makes it stale too.
stamp=.venv/installed-$extra
wanted=$(pwd -P && cat pyproject.toml scripts/install-python.sh)
if [[ -x .venv/bin/python && -f $stamp && $(<$stamp) == "$wanted" ]]; then
  exit
fi

echo "Installing PyTorch and dtensor-mlir[$extra] in .venv"
if ! .venv/bin/pip --version &>/dev/null; then
  "${PYTHON:-python3}" -m venv --clear .venv
fi
.venv/bin/pip install --quiet --editable ".[$extra]"
if [[ $extra == dev ]]; then
  # It asks for wandb, which we do not use, and for an older datasets than TRL's.
  .venv/bin/pip install --quiet --no-deps torchtitan==0.3.0
fi
echo "$wanted" | tee .venv/installed-demo >"$stamp"
