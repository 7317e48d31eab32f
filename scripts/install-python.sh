#!/usr/bin/env bash
# Makes .venv, with this package and its development tools, unless it is current.
set -euo pipefail
cd "$(dirname "$0")/.."

# An editable install holds the checkout's path, so a move makes it stale too.
stamp=.venv/installed-from
wanted=$(pwd -P && cat pyproject.toml scripts/install-python.sh)
if [[ -x .venv/bin/python && -f $stamp && $(<$stamp) == "$wanted" ]]; then
  exit
fi

echo "Installing PyTorch, dtensor_mlir and the development tools in .venv"
if ! .venv/bin/pip --version &>/dev/null; then
  "${PYTHON:-python3}" -m venv --clear .venv
fi
.venv/bin/pip install --quiet --editable '.[dev]'
# Its trainer needs datasets, wandb and more, but the models that we test do not.
.venv/bin/pip install --quiet --no-deps torchtitan==0.3.0
echo "$wanted" >$stamp
