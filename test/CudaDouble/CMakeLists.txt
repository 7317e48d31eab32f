# A test double for CUDA, cuBLASLt, cuDNN, CUB, CUTLASS and NCCL; see docs/internals/testing.md.
# It is one library, which lib/cuda-double holds under the name of each.

set(kernels ${PROJECT_SOURCE_DIR}/lib/Runtime/CUDA/Kernels/Kernels.cu)
find_program(DTENSOR_CLANG clang++ PATHS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)
# The double runs kernels that call no function, so everything is inlined.
add_custom_command(OUTPUT OwnKernels.c DEPENDS ${kernels} DEPFILE OwnKernels.d
  COMMAND ${DTENSOR_CLANG} -x cuda --cuda-device-only --cuda-gpu-arch=sm_90 -nocudainc -nocudalib
    --cuda-feature=+ptx78 -Wno-unknown-cuda-version -std=c++17 -O2 -fno-unroll-loops -S -emit-llvm
    -Wno-pass-failed -mllvm -inline-threshold=100000
    -I${CMAKE_CURRENT_SOURCE_DIR}/DeviceHeaders -I${PROJECT_SOURCE_DIR}/include
    -MD -MF OwnKernels.d -MT OwnKernels.c ${kernels} -o OwnKernels.ll
  COMMAND ${DTENSOR_BIN2C} --const --padd 0 --name ownKernelsAsText OwnKernels.ll > OwnKernels.c)

add_library(CudaDouble SHARED
  Api.cpp
  Blas.cpp
  Cub.cpp
  CudaRuntime.cpp
  Cudnn.cpp
  CudnnConvolution.cpp
  CudnnGraph.cpp
  Cutlass.cpp
  Grid.cpp
  Kernels.cpp
  Memory.cpp
  Nccl/Collectives.cpp
  Nccl/Windows.cpp
  OwnKernels.c
  Peers/Access.cpp
  Peers/Links.cpp
  Peers/Turns.cpp
  Peers/Watch.cpp
  Scheduler.cpp
  Streams.cpp)
target_link_libraries(CudaDouble PRIVATE DTensorRuntimeInternals LLVM)
target_include_directories(CudaDouble PRIVATE .)
target_include_directories(CudaDouble SYSTEM PRIVATE ${DTENSOR_CUDNN_INCLUDE_DIR})
# The real frontend runs on the double's cuDNN.
add_dependencies(CudaDouble DTensorCudnn)
# PyTorch's copies of the real libraries may be in the same process.
target_link_options(CudaDouble PRIVATE LINKER:-Bsymbolic,--as-needed,--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
set_source_files_properties(Kernels.cpp PROPERTIES COMPILE_OPTIONS -O1)

set(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/cuda-double)
file(MAKE_DIRECTORY ${folder})
foreach(name libcudart.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2 libDTensorCub.so
    libDTensorCutlass.so)
  file(CREATE_LINK ../libCudaDouble.so ${folder}/${name} SYMBOLIC)
endforeach()
