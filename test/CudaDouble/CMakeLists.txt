# A test double for CUDA, cuBLASLt and NCCL; see docs/gpu.md. It is one library,
# which lib/cuda-double holds under the name of each.
add_library(CudaDouble SHARED
  Api.cpp
  Blas.cpp
  Collectives.cpp
  CudaRuntime.cpp
  Grid.cpp
  Kernels.cpp
  Memory.cpp
  Scheduler.cpp
  Streams.cpp)
target_link_libraries(CudaDouble PRIVATE DTensorRuntimeInternals LLVM)
# PyTorch's copies of the real libraries may be in the same process.
target_link_options(CudaDouble PRIVATE LINKER:-Bsymbolic,--as-needed,--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
set_source_files_properties(Kernels.cpp PROPERTIES COMPILE_OPTIONS -O1)

set(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/cuda-double)
file(MAKE_DIRECTORY ${folder})
foreach(name libcudart.so.13 libcublasLt.so.13 libnccl.so.2)
  file(CREATE_LINK ../libCudaDouble.so ${folder}/${name} SYMBOLIC)
endforeach()
