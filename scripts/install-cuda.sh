#!/usr/bin/env bash
# Prints the root of a CUDA 13 toolkit that has NCCL. Where there is none, it
# makes one in .venv/cuda out of NVIDIA's wheels. CUDA_ROOT names a toolkit to
# use, and CUDA_ROOT=wheels ignores the system's.
set -euo pipefail
cd "$(dirname "$0")/.."

is_complete() {
  [[ $("$1/bin/ptxas" --version 2>&1) == *"release 13."* &&
    -x $1/bin/fatbinary && -x $1/bin/nvcc && -x $1/bin/bin2c &&
    -f $1/nvvm/libdevice/libdevice.10.bc &&
    -f $1/include/cublasLt.h ]] &&
    grep -qs ncclAlltoAll "$1/include/nccl.h" /usr/include/nccl.h
}

toolkit=${CUDA_ROOT:-/usr/local/cuda}
if [[ $toolkit != wheels ]] && is_complete "$toolkit"; then
  realpath --no-symlinks "$toolkit"
  exit
fi
if [[ ${CUDA_ROOT:-wheels} != wheels ]]; then
  echo "error: CUDA_ROOT=$CUDA_ROOT is not a CUDA 13 toolkit with nvcc, libdevice," \
    "cuBLASLt and NCCL 2.28 or later; unset it to use NVIDIA's wheels" >&2
  exit 1
fi

root=$PWD/.venv/cuda
if ! is_complete "$root"; then
  # PyTorch comes first, since it chooses the versions of the libraries.
  scripts/install-python.sh >&2
  echo "Installing NVIDIA's wheels of CUDA 13 and NCCL in .venv" >&2
  .venv/bin/pip install --quiet >&2 \
    'cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvvm]==13.0.*' 'nvidia-nccl-cu13>=2.28'
  wheels=$(.venv/bin/python -c 'import nvidia; print(nvidia.__path__[0])')
  rm -rf "$root"
  mkdir "$root"
  cp --recursive --symbolic-link "$wheels"/cu13/* "$wheels"/{cudnn,nccl}/{include,lib} "$root"
  if ! is_complete "$root"; then
    echo "error: NVIDIA's wheels did not make a complete toolkit in $root" >&2
    exit 1
  fi
fi
echo "$root"
