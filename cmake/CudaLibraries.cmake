# Finds the headers of CUDA, cuBLASLt and NCCL, as the target dtensor-cuda-headers.
# DTENSOR_CUDA_ROOT holds bin/ptxas, nvvm/libdevice, include and lib.

set(DTENSOR_CUDA_ROOT /usr/local/cuda CACHE PATH "A CUDA 13 toolkit")
find_path(DTENSOR_NCCL_INCLUDE_DIR nccl.h HINTS ${DTENSOR_CUDA_ROOT}/include REQUIRED)

add_library(dtensor-cuda-headers INTERFACE)
target_include_directories(dtensor-cuda-headers SYSTEM INTERFACE
  ${DTENSOR_CUDA_ROOT}/include ${DTENSOR_NCCL_INCLUDE_DIR})
