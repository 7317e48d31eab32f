# Finds the headers of CUDA, cuBLASLt and NCCL, as the target dtensor-cuda-headers; nvcc; and the
# headers of cuDNN, its frontend and CUTLASS.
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

find_program(DTENSOR_NVCC nvcc PATHS ${DTENSOR_CUDA_ROOT}/bin NO_DEFAULT_PATH REQUIRED)
find_program(DTENSOR_BIN2C bin2c PATHS ${DTENSOR_CUDA_ROOT}/bin NO_DEFAULT_PATH REQUIRED)
find_library(DTENSOR_STATIC_CUDART cudart_static
  HINTS ${DTENSOR_CUDA_ROOT}/lib ${DTENSOR_CUDA_ROOT}/lib64 REQUIRED)

# Only what calls cuDNN or CUTLASS depends on this, so a build for the CPU downloads nothing.
add_custom_target(dtensor-wheel-headers)

# dtensor_wheel_headers(<variable> <requirement> <the wheel's folder of headers>)
# Unless the user has set the variable, points it to where the build will unpack that wheel.
function(dtensor_wheel_headers variable requirement folder)
  if(${variable})
    return()
  endif()
  string(REPLACE "==" "-" name ${requirement})
  set(target ${PROJECT_SOURCE_DIR}/build/headers/${name})
  add_custom_target(${name} VERBATIM
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/install-headers.sh ${requirement} ${folder} ${target})
  add_dependencies(dtensor-wheel-headers ${name})
  set(${variable} ${target}/include PARENT_SCOPE)
endfunction()

find_path(DTENSOR_CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${DTENSOR_CUDA_ROOT}/include)
dtensor_wheel_headers(DTENSOR_CUDNN_INCLUDE_DIR nvidia-cudnn-cu13==9.19.0.56 nvidia/cudnn/include)
dtensor_wheel_headers(DTENSOR_CUDNN_FRONTEND_DIR nvidia-cudnn-frontend==1.35.1 include)
dtensor_wheel_headers(DTENSOR_CUTLASS_DIR nvidia-cutlass==4.2.0.0 cutlass_library/source/include)

# dtensor_nvcc(<output> <source> <flags>...)
# CMake's own support for CUDA does not take a toolkit that is made of wheels.
function(dtensor_nvcc output source)
  # Relative paths let ccache share the result between checkouts.
  file(RELATIVE_PATH root ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR})
  file(RELATIVE_PATH input ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${source})
  file(RELATIVE_PATH result ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_BINARY_DIR}/${output})
  # CMake misreads the relative paths in nvcc's depfile, and would compile again in every build.
  file(GLOB headers Kernels/* Plugins/* ../Support/Fingerprint.h
    ${PROJECT_SOURCE_DIR}/include/dtensor/Runtime/*)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${DTENSOR_NVCC} -std=c++17 -O3 -DNDEBUG
      -I${root}/include -I${root}/lib/Runtime -I${DTENSOR_CUDA_ROOT}/include ${ARGN}
      ${input} -o ${result}
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
    DEPENDS ${source} ${headers}
    VERBATIM)
endfunction()
