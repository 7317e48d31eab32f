#!/bin/sh
# Runs @SCRIPT@ from this bundle. PYTHON names an interpreter that has PyTorch.
here=$(dirname "$(readlink -f "$0")")
export DTENSOR_MLIR_BUILD="$here/build"
export PYTHONPATH="$here/python:$here/packages${PYTHONPATH:+:$PYTHONPATH}"
if [ -z "$CUDA_ROOT" ] && ptxas=$(command -v ptxas || command -v /usr/local/cuda/bin/ptxas); then
  toolkit=$(dirname "$(dirname "$(readlink -f "$ptxas")")")
  export CUDA_ROOT="$toolkit"
fi
exec "${PYTHON:-python3}" "$here/@SCRIPT@" "$@"
