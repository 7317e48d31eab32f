# Finds the headers of CUDA, cuBLASLt and NCCL, as the target dtensor-cuda-headers.
# DTENSOR_CUDA_ROOT holds bin/ptxas, nvvm/libdevice, include and lib.

set(DTENSOR_CUDA_ROOT /usr/local/cuda CACHE PATH "A CUDA 13 toolkit")
find_path(DTENSOR_NCCL_INCLUDE_DIR nccl.h HINTS ${DTENSOR_CUDA_ROOT}/include)
if(NOT DTENSOR_NCCL_INCLUDE_DIR OR NOT EXISTS ${DTENSOR_CUDA_ROOT}/include/cublasLt.h)
  message(FATAL_ERROR "Building needs the headers of CUDA 13, cuBLASLt and NCCL, which are not in "
    "${DTENSOR_CUDA_ROOT}. scripts/install-cuda.sh finds or installs them, and prints the folder "
    "to give as -DDTENSOR_CUDA_ROOT, or as CUDA_ROOT to pip.")
endif()

add_library(dtensor-cuda-headers INTERFACE)
target_include_directories(dtensor-cuda-headers SYSTEM INTERFACE
  $<BUILD_INTERFACE:${DTENSOR_CUDA_ROOT}/include> $<BUILD_INTERFACE:${DTENSOR_NCCL_INCLUDE_DIR}>)
